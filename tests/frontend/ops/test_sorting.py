import math

import pytest
import torch

from tests.support import check


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_ties_keep_their_order(dtype):
    def fn(x):
        return x.sort(stable=True), x.sort(stable=True, dim=0, descending=True), x[0, 0].sort(), x[:0].sort(0)

    check(fn, torch.randint(-2, 3, (5, 19)).to(dtype))


def test_nan_is_the_greatest():
    x = torch.tensor([1, math.nan, -math.inf, math.inf, math.nan, 0])
    check(lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)), x)


def test_gradient():
    check(lambda x: (x.sort(0), x.t().argsort()), torch.randn(6, 3), grad=True)


def test_long_rows_are_left_to_aten():
    assert check(lambda x: x.sort(), torch.randn(65), fallback="allow").fallbacks
