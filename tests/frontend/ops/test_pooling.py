import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, check, compiled

WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "ceil_mode": True},
    {"kernel_size": 5, "stride": 1, "padding": 2},
]
SHAPES = {1: (2, 2, 9), 2: (2, 2, 8, 7), 3: (1, 2, 5, 6, 5)}


@pytest.mark.parametrize("rank", SHAPES)
def test_max_pool(rank):
    pool, windows = getattr(F, f"max_pool{rank}d"), [*WINDOWS, {"kernel_size": 2, "stride": 1, "dilation": 2}]
    ties = torch.randint(6, SHAPES[rank]).float()
    check(lambda x: [pool(x, **window, return_indices=True) for window in windows], ties, grad=True)


def test_max_pool_of_special_values():
    x = torch.full((1, 2, 5, 5), -math.inf)
    x[0, 1, 1:3, 1:3] = math.nan
    check(lambda x: [F.max_pool2d(x, k, 2, 1, return_indices=True) for k in (3, 5)], x)


@pytest.mark.parametrize("rank", SHAPES)
def test_average_pool(rank):
    pool = getattr(F, f"avg_pool{rank}d")
    windows = [
        *WINDOWS,
        WINDOWS[2] | {"count_include_pad": False},
        *[WINDOWS[1] | {"divisor_override": 4}] * (rank > 1),
    ]
    check(lambda x: [pool(x, **window) for window in windows], torch.randn(SHAPES[rank]), grad=True)


@pytest.mark.parametrize("rank", SHAPES)
def test_adaptive_pool(rank):
    average, largest = getattr(F, f"adaptive_avg_pool{rank}d"), getattr(F, f"adaptive_max_pool{rank}d")
    check(lambda x: [(average(x, n), largest(x, n, True)) for n in (1, 3, 10)], torch.randn(SHAPES[rank]), grad=True)


def test_half_precision_channels_last():
    x = torch.randn(2, 3, 6, 6).bfloat16().contiguous(memory_format=torch.channels_last)
    check(lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 4)), x, grad=True)


def test_the_backward_of_max_pool_keeps_two_bytes_a_window():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        y = compiled(lambda x: F.max_pool2d(x, 3, 2, 1))(torch.randn(2, 3, 8, 8, device=DEVICE, requires_grad=True))
    assert sum(kept.nbytes for kept in saved) == 2 * y.numel()


def test_symbolic_sizes():
    def fn(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)

    # PyTorch 2.11 itself guards on whether the stride divides each size.
    check(fn, torch.randn(2, 3, 8, 7), grad=True, dynamic=True, also=[(torch.randn(3, 2, 10, 13),)])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling(mode):
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode=mode), F.interpolate(x, size=(3, 7), mode=mode)

    check(fn, torch.randn(1, 2, 4, 5), grad=True)


def test_unpooling_and_patches():
    def fn(x):
        patches = F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2)
        folded = F.fold(patches, (6, 6), (2, 3), dilation=(2, 1), padding=1, stride=2)
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), patches, folded

    check(fn, torch.randn(2, 2, 6, 6).contiguous(memory_format=torch.channels_last), grad=True)
