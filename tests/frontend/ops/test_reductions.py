import math

import pytest
import torch

from tests.support import TINY, check, ramp


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_sets_of_dimensions(dtype):
    def fn(x):
        choices = [(0, False), (-1, True), ((0, 2), False), ((0, 1, 2), True)]
        return [(x.sum(d, keep), x.mean(d, keep), x.amax(d, keep), x.var(d, keepdim=keep)) for d, keep in choices]

    check(fn, torch.randn(5, 3, 7, dtype=dtype).permute(2, 0, 1))


def test_gradients():
    def fn(x):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (1, 2, 3, -1, math.inf, -math.inf)]
        moments = torch.var_mean(x, 0, correction=0), torch.std_mean(x, 1), x.std()
        return x.sum(), x.mean(0), x.amin(1), x.max(), x.max(1), x.min(0, True), x.logsumexp(1), norms, moments

    check(fn, torch.randn(4, 9), grad=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64])
def test_integers_and_bools(dtype):
    def fn(x):
        truths = x.any(), x.all(1), x.any((0, 1), keepdim=True), x.all(()), x.count_nonzero(1)
        return truths, x.sum(1), x.sum(0, dtype=torch.int8), x.prod(1), x.amax(0), x.aminmax(dim=1), x.max(1)

    check(fn, torch.tensor([[0, 100, 120, 0], [3, -7, 1, 90], [0, 0, 0, 0]]).to(dtype))


def test_argmax_counts_in_logical_order_and_takes_the_first():
    x = torch.tensor([[1, 5, 5], [5, math.nan, 0], [0, math.nan, -1]])
    check(
        lambda x, y: (x.argmax(), x.argmin(0), x.max(1), y.argmax(), y.argmin(keepdim=True)), x.t(), x.nan_to_num().t()
    )


def test_empty_and_single_elements():
    def fn(empty, one):
        nothing = empty.sum(1), empty.prod(1), empty.mean(1), empty.logsumexp(1), empty.softmax(1), empty.amax(0)
        return nothing, one.sum(0), one.max(0), one.argmax(), one.var(correction=0), one.softmax(0), one.logsumexp(0)

    check(fn, torch.zeros(3, 0), torch.tensor(2.0))


def test_long_rows_with_a_large_mean():
    check(lambda x: (torch.var_mean(x, 1), x.var(0), x.sum(), x.argmax(1)), torch.randn(3, 301) + 4000, target=TINY)


def test_symbolic_sizes():
    def fn(x):
        return x.sum((0, 2)), x.mean(1), x.var(), x.argmax(), x.norm(dim=-1)

    check(fn, ramp(2, 3, 4), grad=True, dynamic=True, also=[(ramp(5, 2, 7),)])
