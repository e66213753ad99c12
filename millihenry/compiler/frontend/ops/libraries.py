"""Library calls that we arrange for the GPU. The others, which `calls` lists, are made just as eager makes them."""

from typing import Any

import torch

from millihenry.compiler.frontend.autograd import channels_last
from millihenry.compiler.frontend.autograd.channels_last import CHANNELS_LAST
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.matmuls import Factor, laid_out, product, stored
from millihenry.compiler.frontend.ops.reductions import Rows
from millihenry.compiler.frontend.ops.windows import Convolution
from millihenry.compiler.frontend.products.convolutions import is_small
from millihenry.ir.index.arithmetic import between, dense_strides, floordiv, guard, mod, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.ops import HALVES
from millihenry.ir.values import Value, cast

aten = torch.ops.aten

CHANNEL_TILE = 32  # tensor cores take this many channels a step, however few there are
FEWEST_TAPS = 16  # of a window that is worth folding into the channels


@lowers(aten.convolution.default)
def convolution(build: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """cuDNN computes channels-last, and transposes other layouts on the way in and out. ATen then adds the bias with
    a kernel of its own, where a nest can fuse.
    """
    operands: list[Any] = [x, weight]
    meta = build.result
    if x.ndim != weight.ndim:
        return NotImplemented
    rounds_twice = bias is not None and x.dtype in HALVES
    if small := _small(build, x, meta.shape, weight, *settings):
        sums = (small.transposed if settings[3] else small.forward)(x, weight)
        if rounds_twice and build.device.type == "cuda" and _uses_cudnn(x, groups=settings[-1]):
            sums = sums.to(x.dtype).to(sums.dtype)
        return _with_bias(sums, bias)
    if rounds_twice and channels_last.is_gpu(build.device) and not _uses_cudnn(x, groups=settings[-1]):
        return NotImplemented
    if _is_matmul(build, x, weight, *settings) and (result := _mix_channels(build, x, weight, meta, settings[0], bias)):
        return result
    if not channels_last.is_gpu(build.device):
        return NotImplemented
    if x.ndim == 4 and (build.inference or x.dtype in HALVES):
        if _is_thin(weight, *settings):
            operands, settings = _width_as_channels(x, weight, meta.shape[3], *settings)
        operands = [build.require(each, _channels_last(each)) for each in operands]
        meta = Meta.dense(meta.shape, meta.dtype, CHANNELS_LAST)
    result = build.call(aten.convolution.default, *operands, None, *settings, result=meta)
    return _with_bias(result, bias)


@lowers(aten.convolution_backward.default)
def convolution_backward(build: Builder, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
    """Channels-last like the forward. The bias's gradient is a nest, which can share the sweep that makes `grad`."""
    *settings, (*wanted, wants_bias) = rest
    gradients: Any = [None, None]
    if not grad.ndim == x.ndim == weight.ndim:
        return NotImplemented
    if small := _small(build, x, grad.shape, weight, *settings):
        if not settings[3]:
            source: Any = build.node.args[1]
            small, grad = small.for_gradient(
                build, grad, any(user.target is aten.convolution.default for user in source.users)
            )
        back, images = (small.forward, (grad, x)) if settings[3] else (small.transposed, (x, grad))
        gradients = [
            back(grad, weight) if wanted[0] else None,
            small.weight_gradient(build, *images) if wanted[1] else None,
        ]
        if not settings[3]:
            return *gradients, small.bias_gradient(build, grad) if wants_bias else None
        wanted = []
    elif _is_matmul(build, x, weight, *settings) and all(step == 1 for step in settings[0]):
        gradients = _matmul_gradients(build, grad, x, weight, wanted)
        wanted = [on and gradient is None for on, gradient in zip(wanted, gradients, strict=True)]
    if any(wanted) and (not channels_last.is_gpu(build.device) or x.ndim != 4 or x.dtype not in HALVES):
        return NotImplemented
    if any(wanted):
        operands = [build.require(each, _channels_last(each)) for each in (grad, x, weight)]
        metas = [
            Meta.dense(of.shape, of.dtype, CHANNELS_LAST) if on else None
            for of, on in zip((x, weight), wanted, strict=True)
        ]
        call = aten.convolution_backward.default, *operands, None, *settings, (*wanted, False)
        *gradients, _ = build.call(*call, result=(*metas, None))
    if not wants_bias:
        return *gradients, None
    return *gradients, Rows(grad, (0, *range(2, x.ndim)), keepdim=False).fold("add", working(grad.dtype))


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else Tensor(x.shape, x.dtype, lambda at: x[at] + cast(bias[at[1:2]], x.dtype))


def _small(build: Builder, x: Tensor, result: At, weight: Tensor, *settings: Any) -> Convolution | None:
    """The convolution, if its sums are short enough to spell out."""
    *steps, transposed, _, groups = settings
    is_ours = build.settings.generates_products and x.dtype.is_floating_point and x.dtype == weight.dtype
    if not is_ours or not is_small(weight.shape, groups, *steps):
        return None
    return Convolution.of(*((result, x.shape) if transposed else (x.shape, result)), weight.shape, groups, *steps)


def _is_matmul(
    build: Builder,
    x: Tensor,
    weight: Tensor,
    stride: At,
    padding: At,
    dilation: At,
    transposed: bool,
    _: At,
    groups: Index,
) -> bool:
    """Whether its window is one pixel. Left to itself, that is a matmul only where it could go back to cuBLAS."""
    is_pointwise = {*weight.shape[2:], groups} == {1} and {*padding} == {0} and not transposed
    is_view = x.dtype in HALVES and {*stride} == {1} and channels_last.is_gpu(build.device) and build.inference
    return is_pointwise and (build.settings.contractions == "generated" or build.settings.batch_invariant or is_view)


def _channels_last(x: Tensor | Meta) -> At:
    return dense_strides(x.shape, (0, *range(2, len(x.shape)), 1))


def _mix_channels(
    build: Builder, x: Tensor, weight: Tensor, meta: Meta, stride: At = (1,), bias: Tensor | None = None
) -> Tensor | None:
    """`weight` has the result's channels first."""
    x, weight = laid_out(build, x, _channels_last(x)), laid_out(build, weight)
    steps, window = [*stride] * (x.ndim - 2) if len(stride) == 1 else stride, (0,) * (x.ndim - 2)
    batch, channels, *image = meta.shape
    flat = Meta.dense([prod([batch, *image]), channels], meta.dtype)

    def pixel(at: At, k: Axis) -> Value:
        number, *position = unflatten(at[0], [batch, *image])
        return x[number, k, *(i * step for i, step in zip(position, steps, strict=True))]

    if (mixed := product(build, flat, x.shape[1], pixel, lambda at, k: weight[at[1], k, *window])) is None:
        return None
    if channels_last.is_gpu(build.device) or bias is None:  # cuDNN rounds before the bias is added
        mixed = stored(build, mixed, flat)
    return _with_bias(mixed.reshape([batch, *image, channels]).permute([0, x.ndim - 1, *range(1, x.ndim - 1)]), bias)


def _matmul_gradients(build: Builder, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> list[Any]:
    pixels = x.shape[0], *x.shape[2:]

    def factor(tensor: Tensor, dim: int) -> Factor:
        held = laid_out(build, tensor, _channels_last(tensor))
        return lambda at, k: held[(position := unflatten(k, pixels))[0], at[dim], *position[1:]]

    turned = laid_out(build, weight).permute([1, 0, *range(2, x.ndim)])
    return [
        _mix_channels(build, grad, turned, Meta.dense(x.shape, x.dtype)) if wanted[0] else None,
        product(build, Meta.dense(weight.shape, x.dtype), prod(pixels), factor(grad, 0), factor(x, 1))
        if wanted[1]
        else None,
    ]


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
