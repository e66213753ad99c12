import pytest
import torch

from millihenry.compiler.passes.split_sorts import split_sorts
from millihenry.ir.interpreter import interpret
from millihenry.ir.text.parser import ParseError
from millihenry.runtime.host import operator
from tests.passes.harness import after, read, written


def first_of(length, count, members="x[i, t], index(t)"):
    return f"""
    def program(x: i32[2, {length}]):
        key = i32[2, {count}]
        other = i64[2, {count}]
        for i, j in loops(2, {count}):
            a, b = sort([({members}) for t in range({length})], at=j)
            key[i, j] = a
            other[i, j] = b
        return key, other
    """


def test_tuples_compare_member_by_member():
    x = torch.tensor([[3, 1, 3, 0], [5, 5, 5, -1]], dtype=torch.int32)
    keys, others = interpret(read(first_of(4, 3, "x[i, t], index(-t)")), [x], operator)
    assert keys.tolist() == [[0, 1, 3], [-1, 5, 5]] and others.tolist() == [[-3, -1, -2], [-3, -2, -1]]


def test_a_long_row_is_searched_by_blocks():
    assert len(written(after([split_sorts], first_of(41, 3), x=torch.randint(9, (2, 41))))) == 3


def test_ties_that_position_does_not_settle_are_not_split():
    assert len(written(after([split_sorts], first_of(41, 3, "x[i, t], index(-t)")))) == 1


@pytest.mark.parametrize(
    ("text", "reason"), [(first_of(4, 5), "beyond its ends"), (first_of(4, 2, "f32(x[i, t]), index(t)"), "integers")]
)
def test_ill_formed(text, reason):
    with pytest.raises(ParseError, match=reason):
        read(text)
