"""The reference interpreter, against eager."""

import functools
import operator
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from millihenry.ir.binding import bindings
from millihenry.ir.index.arithmetic import floordiv, size
from millihenry.ir.interpreter import interpret
from millihenry.ir.text.parser import parse
from millihenry.ir.values import Buffer, IRError
from tests.ir import samples


def resolve(name):
    return operator.truediv if name == "operator.truediv" else functools.reduce(getattr, name.split("."), torch.ops)


def run(text, *args):
    return interpret(parse(text), args, resolve)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_jagged_rows():
    values, offsets, pick = random(7, 4), torch.tensor([0, 3, 3, 7]), torch.tensor([2, -2, 0, -1])
    (pooled,) = run(samples.JAGGED, values, offsets, pick)
    assert_close(pooled, torch.stack([row.tanh().sum(0) for row in values.split([3, 0, 4])])[pick])
    assert run(samples.JAGGED, values[:0], offsets * 0, pick)[0].count_nonzero() == 0
    assert run(samples.JAGGED, values, offsets, pick[:0])[0].shape == (0, 4)


def test_a_failed_check_names_the_index_and_the_line():
    with pytest.raises(IndexError) as caught:
        run(samples.JAGGED, random(7, 4), torch.tensor([0, 3, 7]), torch.tensor([1, -3]))
    assert str(caught.value) == "index -3 is out of bounds for size 2\n  in aten.index.Tensor, at model.py:41"


@pytest.mark.parametrize("n", [1, 2, 7, 16])
def test_folds(n):
    x, k = random(3, n), torch.arange(3 * n).view(3, n)
    soft, best, state, spread, residue = run(samples.FOLDS, x, k)
    expected = x.clone()
    for t in reversed(range(n - 1)):
        expected[:, t] += 0.5 * expected[:, t + 1]
    assert_close((soft, best, state), (x.softmax(1), x.argmax(1), expected))
    assert_close((spread, residue), (x.var(1, correction=0), k.sum(1) % 7))
    assert state.stride() == (1, 3)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_ragged_scan_starts_at_the_end_of_its_own_row(reverse):
    text = f"""
def program(x: f32[5, 5]):
    y = f32[5, 5]
    for i in range(5):
        for j in range(i + 1):
            y[i, j] = scan(add, [x[i, t] for t in range(i + 1)], at=j, reverse={reverse})
    return y
"""
    x = random(5, 5)
    sums = x.tril().flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1)
    assert_close(run(text, x)[0], sums.where(torch.ones(5, 5).tril().bool(), torch.nan), equal_nan=True)


def test_stores_with_guards_bases_and_combines():
    x, k, table = torch.tensor([9, 2, 3, 4.0]).bfloat16(), torch.tensor([0, 3, 3, 1]).int(), torch.ones(4).bfloat16()
    largest, bits = run(samples.STORES, x, k, table, 2.0)
    assert largest.tolist() == [1, 4, 1, 3]
    assert table.tolist() == [10, 5, 1, 6]
    assert_close(bits, ~x.view(torch.int16).repeat_interleave(2) >> (torch.arange(8) % 5).clamp(max=3).short())


def test_stores_that_share_out_a_buffer():
    x = random(2, 4)
    assert_close(run(samples.PIECES, x)[0], x.flip(0) * 2)


def test_calls():
    program, seen = parse(samples.CALLS), []
    weight = torch.tensor([2.0, 4.0, 6.0])
    values = [weight, lambda *args, **kwargs: seen.append((args, kwargs)) or "handle"]
    program = replace(program, constants=dict(zip(program.constants, values, strict=True)))
    x = random(4, 5).relu()[:, :3]
    args = [4, 9, x, torch.tensor(True), lambda flag, body, operands: body(*operands)]
    found, top, chosen, ratio, handle, (count, tail) = interpret(program, args, resolve)
    assert_close((found, top, chosen), (x.nonzero(), x.amax(1), weight * -1.5 + len(found)))
    assert found.stride() == (1, len(found))
    assert (ratio, handle, count, tail.tolist()) == (len(found) / 2, "handle", len(found), [-6, -9])
    operands = (None, 'it\'s "text"', torch.float16, torch.device("cpu"), torch.strided, complex(0, -torch.inf))
    assert seen == [(operands, {"from": 2})]
    assert weight.tolist() == [2, 4, 6]


OUTSIDE = """
def program(x: f32[n], k: i64[m]):
    y = f32[n]
    for i in range(m):
        {store}
    for i in range(m):
        check(k[i], below=2)
    return y
"""


@pytest.mark.parametrize(("store", "fault"), [("y[0] = x[i]", "load from x"), ("y[i] = x[0]", "store to y")])
def test_an_access_outside_a_buffer_is_a_fault_unless_a_check_fails(store, fault):
    with pytest.raises(IRError, match=fault):
        run(OUTSIDE.format(store=store), random(2), torch.tensor([0, 0, 0]))
    with pytest.raises(IndexError):
        run(OUTSIDE.format(store=store), random(2), torch.tensor([0, 0, 2]))


def test_a_load_in_an_empty_loop_does_not_happen():
    text = """
def program(x: f32[n], ends: i64[3]):
    y = f32[3]
    for i in range(3):
        y[i] = reduce(add, [x[i] for t in range(indirect(ends[i], below=9))])
    return y
"""
    assert run(text, torch.ones(2), torch.tensor([1, 2, 0]))[0].tolist() == [1, 2, 0]
    with pytest.raises(IRError, match="load from x"):
        run(text, torch.ones(2), torch.tensor([1, 2, 1]))


def test_a_long_chain_needs_no_deep_recursion():
    chain = "        a = a + 1\n" * 3000
    text = f"def program(x: i64[2]):\n    y = i64[2]\n    for i in range(2):\n        a = x[i]\n{chain}"
    assert run(text + "        y[i] = a\n    return y", torch.tensor([0, 5]))[0].tolist() == [3000, 3005]


def test_sizes_come_from_values_then_shapes_then_strides():
    a, b, c, d, e = map(size, "abcde")
    x = Buffer("x", torch.float32, (2 * b + a, a, floordiv(e, 2), c), "")
    found = bindings([x, None, c], {x: (d + 1, b, 1, 1)}, set())
    expected = [(c, 2, "value", 0, 1, 0), (a, 0, "shape", 1, 1, 0), (b, 0, "shape", 0, 2, a), (d, 0, "stride", 0, 1, 1)]
    assert list(found) == expected
    assert list(bindings([x], {}, {a, b, c})) == []
