import pytest
import torch
import torch.nn.functional as F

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
