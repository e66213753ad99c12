"""Library calls whose operands we lay out. The others, which `calls` lists, are made just as eager makes them."""

from __future__ import annotations

from typing import Any

import torch

from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.lowerings import lowers
from millihenry.compiler.frontend.tensor import Meta, Tensor, with_item
from millihenry.ir.index import dense_strides, guard
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

CHANNELS_LAST = (0, 2, 3, 1)
FEWEST_CHANNELS = 4  # that cuDNN's half-precision kernels take without first making a padded copy


def uses_cudnn(build: Builder) -> bool:
    return build.device.type == "cuda"


@lowers(aten.convolution.default)
def convolution(build: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """cuDNN computes channels-last, and transposes other layouts on the way in and out. ATen then adds the bias with
    a kernel of its own, where a nest can fuse.
    """
    if not uses_cudnn(build) or x.ndim != weight.ndim:
        return NotImplemented
    *_, transposed, _, groups = settings
    operands: list[Any] = [x, weight]
    meta = build.result
    if x.ndim == 4 and build.inference:  # a backward would need these tensors as eager lays them out
        if x.dtype in HALVES and groups == 1 and not transposed and x.shape[1] in range(2, FEWEST_CHANNELS):
            operands = list(map(_with_zero_channels, operands))
        operands = [build.require(each, dense_strides(each.shape, CHANNELS_LAST)) for each in operands]
        meta = Meta.dense(meta.shape, meta.dtype, CHANNELS_LAST)
    result = build.call(aten.convolution.default, *operands, None, *settings, result=meta)
    return result if bias is None else Tensor(meta.shape, meta.dtype, lambda at: result[at] + bias[at[1:2]])


def _with_zero_channels(x: Tensor) -> Tensor:
    shape = with_item(x.shape, 1, FEWEST_CHANNELS)
    return Tensor(shape, x.dtype, lambda at: x.guarded(at, guard(x.shape[1] - 1 - at[1]), 0))
