"""The built-in scans."""

import pytest
import torch

from tests.support import TINY, check, ramp

NAN, INF = float("nan"), float("inf")
TARGETS = pytest.mark.parametrize("options", [{}, {"target": TINY}], ids=["default", "tiny"])


def every_scan(x, dim):
    return x.cumsum(dim), x.cumprod(dim), *x.cummax(dim), *x.cummin(dim), x.logcumsumexp(dim)


@pytest.mark.parametrize(
    ("shape", "dim", "options"),
    [
        ((3, 40), -1, {}),
        ((5, 40), 1, {"target": TINY}),
        ((2, 37, 3), 1, {"target": TINY}),
        ((150,), 0, {"target": TINY}),
    ],
)
def test_along_any_dimension_with_gradients(shape, dim, options):
    check(lambda x: every_scan(x, dim), 1 + torch.randn(shape, dtype=torch.float64) / 8, grad=True, **options)


def test_one_graph_serves_every_length():
    first, *more = [(1 + torch.randn(3, length, dtype=torch.float64) / 8,) for length in (5, 2, 3, 40)]
    check(lambda x: every_scan(x, 1), *first, also=more, dynamic=True, grad=True)


def test_empty_single_and_scalar():
    check(lambda x: [every_scan(y, 0) for y in (x[:0], x[:1], x[0, 0], x[:, :0])], ramp(3, 2), grad=True)


@TARGETS
def test_nan_infinities_and_ties(options):
    x = torch.randint(3, (5, 40)).float()
    x[0, [7, 30]], x[1, :35], x[2, [3, 9]], x[3, 0] = NAN, -INF, INF, NAN
    check(lambda x: (*x.cummax(1), *x.cummin(1), x.logcumsumexp(1)), x, **options)


def test_dtypes():
    def fn(flags, small, half):
        counts = flags.cumsum(1), flags.cumsum(1, dtype=torch.float32), small.cumsum(1), small.cumprod(0)
        return *counts, small.cumsum(1, dtype=torch.int8), *flags.cummax(1), *small.cummin(1), half.cumsum(1)

    check(fn, torch.rand(2, 300) < 0.9, torch.randint(100, (2, 9)).to(torch.int8), torch.rand(2, 600).bfloat16())


def test_the_gradient_of_cumprod_is_exact_at_zeros_and_does_not_grow_with_the_length():
    x = 1 + torch.randn(3, 200, dtype=torch.float64) / 8
    x[0, 4], x[1, [0, 9]] = 0, 0
    assert len(check(lambda x: torch.cumprod(x, dim=1), x, grad=True).kernels) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.sin() * 2).cumsum(1).tanh(),
        lambda x: x.flip(1).cumsum(1).flip(1),
        lambda x: x.flip(0).cumsum(0).flip(0) + x,
        lambda x: x.cumsum(1).cos().cumsum(1),
        lambda x: x.cumsum(1).amax(1),
        lambda x: x.cumsum(1) / x.sum(1, keepdim=True),
    ],
    ids=["neighbours", "reversed", "reversed leading", "two scans", "then a reduction", "beside a reduction"],
)
def test_a_scan_fuses(fn):
    report = check(fn, torch.rand(6, 20, dtype=torch.float64))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)
