"""The built-in scans."""

import pytest
import torch

from millihenry.schedule.target import Target
from tests.support import DEVICE, TINY, check, compiled, ramp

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


def test_a_running_logarithm_keeps_the_digits_of_terms_that_are_tiny_beside_the_first():
    x = torch.tensor([0.0, -30, -20, -25, -12], device=DEVICE)
    torch.testing.assert_close(compiled(lambda x: x.logcumsumexp(0))(x), x.logcumsumexp(0), rtol=1e-5, atol=0)


@TARGETS
def test_counts_are_scanned_in_32_bits_and_without_positions_that_nothing_reads(options):
    def longest_run(x):
        count = (x > 0).cumsum(1)
        return (count - torch.where(x > 0, 0, count).cummax(1).values).amax(1), x.argmin(1)

    (kernel,) = check(longest_run, torch.randn(9, 70), **options).kernels
    assert all(x.dtype != torch.int64 for fold in kernel.nest.folds for x in fold.operands)
    assert all(len(fold.operands) == 1 for fold in kernel.nest.folds if fold.at is not None)


def test_totals_that_may_pass_32_bits_keep_64():
    def fn(small, flags):
        return small.cumsum(0), (flags * 2**29).cumsum(0), (flags * (2**31 - 1)).amin(), (flags * -(2**31)).cummax(0)

    check(fn, torch.full([9], 2**31 - 1, dtype=torch.int32), torch.ones(9, dtype=torch.bool))


@pytest.mark.parametrize(("shape", "dim"), [((64, 70), 1), ((70, 256), 0)])
def test_a_costly_scan_stays_within_one_warp_where_rows_are_plenty(shape, dim):
    target = Target(processors=4, block=64, row=256)
    tiling = check(lambda x: x.logcumsumexp(dim), torch.randn(shape), target=target).kernels[0].tiling
    assert tiling.warps == 1
