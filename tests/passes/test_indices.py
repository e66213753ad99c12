"""The passes that reason about indices: propagation, bounds, splitting axes, narrowing ranges, inverting scatters."""

import pytest
import torch

from millihenry.compiler.passes.compress_padding import compress_padding
from millihenry.compiler.passes.inline import inline
from millihenry.compiler.passes.invert_scatters import invert_scatters
from millihenry.compiler.passes.narrow_ranges import narrow_ranges
from millihenry.compiler.passes.propagate_indices import propagate_indices
from millihenry.compiler.passes.prove_bounds import prove_bounds
from millihenry.compiler.passes.split_axes import split_axes
from millihenry.ir.index.atoms import varies
from millihenry.ir.text.printer import to_text
from tests.passes.harness import after, arguments, checks, runners
from tests.support import to_device

THROUGH_ARANGE = """
    n = size(low=2, hint=5)
    m = size(low=2, hint=7)
    def program(x: f32[{length}], k: i64[4], sizes: f32[n, m]):
        counted = i64[n]
        for i in loops(n):
            counted[i] = index(i) + {shift}
        y = f32[4]
        for i in loops(4):
            position = counted[indirect(k[i], below=n, wrap=True)]
            y[i] = x[indirect(position, below={length}, wrap=True)]
            check(k[i], below=n, wrap=True)
            check(position, below={length}, wrap=True)
        return y
"""


@pytest.mark.parametrize(("length", "shift"), [("m", 0), ("n + 1", 1), ("n - 1", 0)])
def test_an_index_through_arange_has_one_wrap_and_one_check(length, shift):
    text = THROUGH_ARANGE.format(length=length, shift=shift)
    program = after([inline, propagate_indices, prove_bounds], text, k=torch.tensor([0, 3, -2, -5]))
    assert len(program.body) == len(checks(program)) == to_text(program).count("indirect(") == 1


@pytest.mark.parametrize(("length", "index"), [("n + 1", 5), ("n + 1", -6), ("n - 1", 4), ("n - 1", -1)])
def test_the_merged_check_refuses_what_either_did(length, index):
    program = after([inline, propagate_indices, prove_bounds], THROUGH_ARANGE.format(length=length, shift=0))
    for run in runners(program):
        with pytest.raises(IndexError):
            run(to_device(arguments(program, k=torch.tensor([0, index, 0, 0]))))


def test_arithmetic_that_wraps_stays_a_value():
    text = """
        def program(x: f32[1]):
            y = bool[9]
            for i in loops(9):
                y[i] = i8(index(i)) * 50 > 0
            return y
    """
    assert "i8(" in to_text(after([propagate_indices], text))


@pytest.mark.parametrize(
    ("value", "left"),
    [
        ("k[i] % 6", 0),
        ("k[i] % 7", 1),
        ("minimum(maximum(k[i], 0), 5)", 0),
        ("minimum(k[i], 5)", 1),
        ("k[i] & 3", 0),
        ("index(i + 2)", 0),
        ("i64(i8(k[i] % 6) * 50)", 1),
    ],
)
def test_checks_go_only_where_ranges_prove_them(value, left):
    text = f"""
        def program(k: i64[4]):
            for i in loops(4):
                check({value}, below=6)
            return ()
    """
    assert len(checks(after([prove_bounds], text, k=torch.zeros(4)))) == left


@pytest.mark.parametrize(("extent", "axes"), [("4 * n", 2), ("4 * n - 1", 1)])
def test_an_axis_splits_where_the_divisor_divides_it(extent, axes):
    text = f"""
        n = size(low=1, hint=3)
        def program(x: f32[4, n]):
            y = f32[{extent}]
            for e in loops({extent}):
                y[e] = x[e % 4, e // 4]
            return y
    """
    program = after([split_axes], text)
    assert len(program.nests[0].axes) == axes
    assert ("%" in to_text(program)) == (axes == 1)


PADDED = """
    def program(x: f32[4, 8], lengths: i64[4]):
        y = f32[4]
        for i in loops(4):
            n = indirect(lengths[i], below=100)
            y[i] = reduce({op}, [where(holds(t < n), x[i, t], {padding}) * 2 for t in range(8)])
        return y
"""


@pytest.mark.parametrize(("op", "padding"), [("add", "0"), ("add", "1.5"), ("add", "-inf"), ("maximum", "1")])
def test_a_padded_row_is_reduced_to_its_own_length(op, padding):
    program = after([narrow_ranges], PADDED.format(op=op, padding=padding), lengths=torch.tensor([3, 0, 8, 11]))
    assert varies(program.nests[0].folds[0].axis.extent)


def test_padding_that_varies_is_still_visited():
    program = after(
        [narrow_ranges], PADDED.format(op="add", padding="f32(index(t))"), lengths=torch.tensor([3, 0, 8, 1])
    )
    assert program.nests[0].folds[0].axis.extent == 8


def test_padded_reductions_are_stored_as_jagged_rows():
    text = """
        def program(x: f32[9, 4], offsets: i64[4]):
            scores = f32[3, 50]
            for b, t in loops(3, 50):
                start = indirect(offsets[b], below=10)
                length = indirect(offsets[b + 1] - start, below=10 - start)
                scores[b, t] = reduce(
                    add, [where(holds(t < length), load(x[start + t, d], when=t < length), 1) for d in range(4)]
                )
            y = f32[3]
            for b in loops(3):
                y[b] = reduce(maximum, [scores[b, t] for t in range(50)])
            return y
    """
    program = after([compress_padding], text, offsets=torch.tensor([0, 4, 4, 9]))
    assert max(buffer.numel for nest in program.nests for buffer in nest.writes) == 9


def test_a_one_hot_sum_is_one_load():
    text = PADDED.format(op="add", padding=0).replace("t < n", "t == n").replace("100", "8")
    assert not after([narrow_ranges], text, lengths=torch.tensor([3, 0, 7, 1])).nests[0].folds


@pytest.mark.parametrize(
    ("store", "inverted"),
    [
        ("y[0, 2 * i + j] += x[i, j]", True),
        ("y[i, 3 * j + 1] = x[i, j]", True),
        ("accumulate(y[i, i + j], maximum, x[i, j])", True),
        ("y[i, indirect(k[i], below=12)] += x[i, j]", True),
        ("y[indirect(k[i], below=4), j] += x[i, j]", False),
    ],
)
def test_a_scatter_becomes_a_gather_where_its_index_can_be_solved(store, inverted):
    text = f"""
        def program(old: f32[4, 12], x: f32[4, 3], k: i64[4]):
            y = f32[4, 12](base=old)
            for i, j in loops(4, 3):
                {store}
            return y
    """
    assert (not after([invert_scatters], text).nests[0].bases) == inverted


def test_a_small_update_of_an_input_stays_a_scatter():
    text = """
        def program(cache: f32[4, 12], x: f32[4]):
            y = f32[4, 12](base=cache)
            for i in loops(4):
                y[i, 5] = x[i]
            update(cache, y)
            return ()
    """
    assert after([invert_scatters], text).nests[0].bases
