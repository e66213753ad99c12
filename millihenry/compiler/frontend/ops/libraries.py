"""Library calls that we arrange for the GPU. The others, which `calls` lists, are made just as eager makes them."""

from typing import Any

import torch

from millihenry.compiler.frontend.autograd import channels_last
from millihenry.compiler.frontend.autograd.channels_last import CHANNELS_LAST
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor
from millihenry.compiler.frontend.ops.reductions import Rows
from millihenry.ir.index.arithmetic import between, dense_strides, floordiv, guard, mod
from millihenry.ir.index.atoms import Index, estimate
from millihenry.ir.ops import HALVES
from millihenry.ir.values import Value

aten = torch.ops.aten

CHANNEL_TILE = 32  # tensor cores take this many channels a step, however few there are
FEWEST_TAPS = 16  # of a window that is worth folding into the channels


@lowers(aten.convolution.default)
def convolution(build: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """cuDNN computes channels-last, and transposes other layouts on the way in and out. ATen then adds the bias with
    a kernel of its own, where a nest can fuse.
    """
    if not channels_last.is_gpu(build.device) or x.ndim != weight.ndim:
        return NotImplemented
    operands: list[Any] = [x, weight]
    meta = build.result
    if bias is not None and x.dtype in HALVES and not _uses_cudnn(x, groups=settings[-1]):
        return NotImplemented
    if x.ndim == 4 and (build.inference or x.dtype in HALVES):
        if _is_thin(weight, *settings):
            operands, settings = _width_as_channels(x, weight, meta.shape[3], *settings)
        operands = [build.require(each, dense_strides(each.shape, CHANNELS_LAST)) for each in operands]
        meta = Meta.dense(meta.shape, meta.dtype, CHANNELS_LAST)
    result = build.call(aten.convolution.default, *operands, None, *settings, result=meta)
    return result if bias is None else Tensor(meta.shape, meta.dtype, lambda at: result[at] + bias[at[1:2]])


@lowers(aten.convolution_backward.default)
def convolution_backward(build: Builder, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
    """Channels-last like the forward. The bias's gradient is a nest, which can share the sweep that makes `grad`."""
    if not channels_last.is_gpu(build.device) or {grad.ndim, x.ndim, weight.ndim} != {4} or x.dtype not in HALVES:
        return NotImplemented
    *settings, (*wanted, wants_bias) = rest
    gradients = [None, None]
    if any(wanted):
        operands = [build.require(each, dense_strides(each.shape, CHANNELS_LAST)) for each in (grad, x, weight)]
        metas = [
            Meta.dense(of.shape, of.dtype, CHANNELS_LAST) if on else None
            for of, on in zip((x, weight), wanted, strict=True)
        ]
        call = aten.convolution_backward.default, *operands, None, *settings, (*wanted, False)
        *gradients, _ = build.call(*call, result=(*metas, None))
    return *gradients, Rows(grad, (0, 2, 3), keepdim=False).fold("add", grad.dtype) if wants_bias else None


def _uses_cudnn(x: Tensor, groups: Index) -> bool:
    """Whether eager does, and so rounds before it adds the bias. Its own kernels, for depthwise ones, round once."""
    is_depthwise = groups != 1 and estimate(groups) == estimate(x.shape[1])
    return torch.backends.cudnn.enabled and (not is_depthwise or (x.ndim == 4 and x.order[-1] == 1))


def _is_thin(weight: Tensor, stride: At, padding: At, dilation: At, transposed: bool, extra: At, groups: Index) -> bool:
    """Whether a large window over a few channels, as of an image, would leave the tensor cores mostly idle."""
    if weight.dtype not in HALVES or transposed or groups != 1 or not all(type(size) is int for size in weight.shape):
        return False
    filters, channels, height, width = weight.shape
    return (
        channels < 8
        and height * width >= FEWEST_TAPS
        and 1 < width <= 2 * CHANNEL_TILE // channels
        and filters >= CHANNEL_TILE
    )


def _width_as_channels(
    x: Tensor, weight: Tensor, columns: Index, stride: At, padding: At, dilation: At, *others: Any
) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The same convolution with a window one pixel wide: each row of the old window becomes channels, then zeros."""
    filters, channels, height, width = weight.shape
    used = channels * width
    folded = used + -used % CHANNEL_TILE

    def tap(source: Tensor, at: At, start: Index, step: Index) -> Value:
        column = start + step * mod(at[1], width)
        inside = guard(used - 1 - at[1], *between(0, column, source.shape[3]))
        return source.guarded((at[0], floordiv(at[1], width), at[2], column), inside, 0)

    pixels = Tensor(
        (x.shape[0], folded, x.shape[2], columns),
        x.dtype,
        lambda at: tap(x, at, at[3] * stride[-1] - padding[-1], dilation[-1]),
    )
    taps = Tensor((filters, folded, height, 1), weight.dtype, lambda at: tap(weight, at, 0, 1))
    return [pixels, taps], ((stride[0], 1), (padding[0], 0), (dilation[0], 1), *others)
