import pytest
import torch
import torch.nn.functional as F

from millihenry.compiler.passes.prune import prune
from tests.support import check, ramp


def test_cat_and_stack():
    def fn(a, b):
        rows = torch.cat([a.log(), b, a[:0], a.new_zeros(0)])
        return rows, torch.cat([a.t(), b.t().long()], -1), torch.stack([a, -a], 1), torch.cat([a[:0], b[:0]]) + 1

    check(fn, ramp(2, 5), ramp(3, 5), grad=True)


def test_cat_of_pieces_that_are_empty_in_another_dimension():
    check(lambda x: torch.cat([x.nonzero(), x.new_zeros(0, 13).long()], 1), torch.zeros(2, 3))


def test_cat_of_many():
    check(lambda x: torch.cat([x[:, : n % 4] * n for n in range(30)], 1) + 1, ramp(3, 4), grad=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cat_that_grows_in_a_loop_is_one_cat(dynamic):
    def grown(x):
        rows = x.new_zeros(0)
        for step in range(12):
            rows = torch.cat([rows, x * step] if step % 3 else [x * step, rows], -1)
        return rows

    forward, _ = check(grown, ramp(3, 4), grad=True, dynamic=dynamic).graphs
    assert (
        sum(store.buffer.name.startswith("cat") for nest in prune(forward.lowered).nests for store in nest.stores) == 2
    )


def test_a_nested_cat_keeps_its_dimension_its_rounding_and_its_other_readers():
    def fn(x, whole):
        pair, kept = torch.cat([x, -x]), torch.cat([x, x + 1])
        rounded = torch.cat([torch.cat([x.bfloat16(), whole]), x])
        return (
            torch.cat([pair, pair]),
            torch.cat([torch.cat([x, x], 1), x.repeat(1, 2)]),
            rounded,
            torch.cat([kept, x]),
            kept,
        )

    check(fn, ramp(3, 4), torch.full((1, 4), 257))


def test_symbolic_sizes():
    def fn(a, b):
        return torch.cat([a, b, a], 1) * 2, F.pad(a, (1, b.shape[1])), F.pad(a, (2, 1), mode="reflect")

    check(fn, ramp(2, 5), ramp(2, 3), grad=True, dynamic=True, also=[(ramp(3, 4), ramp(3, 7))])


def test_constant_padding():
    check(lambda x: [F.pad(x.log(), p, value=-2.5) for p in [(1, 2), (-1, 3, 2, -2), (0, 0)]], ramp(2, 4, 5), grad=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_from_the_border(mode):
    def fn(x):
        return F.pad(x[0, 0], (3, 1), mode), F.pad(x[0], (2, -1, 0, 3), mode), F.pad(x, (1, 2, 2, 1, 1, 0), mode)

    check(fn, ramp(1, 2, 3, 4, 5), grad=True)
