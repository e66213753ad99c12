"""Depthwise convolutions with their neighbours, written as their users write them: in plain PyTorch."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, rand, workload, WORKLOADS = (_base[name] for name in ("Job", "rand", "workload", "WORKLOADS"))
WORKLOADS.clear()


def half(*shape, grad=False):
    return rand(*shape, dtype=torch.bfloat16, grad=grad)


@workload("window")
def causal_conv1d_train():
    """Mamba's short convolution, on the channels-last output of a linear layer."""

    def fn(x, w, b):
        return F.silu(F.conv1d(x.mT, w, b, padding=3, groups=len(w))[..., : x.shape[1]]).mT

    return Job(fn, (half(8, 4096, 4096, grad=True), half(4096, 1, 4, grad=True), half(4096, grad=True)), True)


@workload("window")
def depthwise_block():
    """MobileNet: a 3 by 3 depthwise convolution, an affine map and an activation."""

    def fn(x, w, scale, shift):
        return F.hardswish(F.conv2d(x, w, padding=1, groups=len(w)) * scale + shift)

    x = half(256, 144, 56, 56).contiguous(memory_format=torch.channels_last)
    return Job(fn, (x, half(144, 1, 3, 3), half(144, 1, 1), half(144, 1, 1)))


def normalised(channels, size, taps, stride, memory_format):
    def fn(x, w, scale, shift):
        y = F.conv2d(x, w, None, stride, taps // 2, groups=len(w))
        return F.relu6(F.batch_norm(y, None, None, scale, shift, training=True))

    x = half(128, channels, size, size).contiguous(memory_format=memory_format).requires_grad_()
    return Job(fn, (x, half(channels, 1, taps, taps, grad=True), *(half(channels, grad=True) for _ in range(2))), True)


@workload("window")
def depthwise_train():
    return normalised(144, 56, 3, 1, torch.channels_last)


@workload("window")
def strided_five_train():
    return normalised(144, 56, 5, 2, torch.channels_last)


@workload("window")
def planar_train():
    return normalised(144, 56, 3, 1, torch.contiguous_format)
