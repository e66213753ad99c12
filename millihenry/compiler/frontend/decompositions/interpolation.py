"""The `upsample_` operators, as one operator of our own whose gradient gathers.

PyTorch turns them into indexing before they are differentiated, so that the gradient is a scatter for each corner.
That also loses eager's special cases for a size that is kept.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions.registry import decomposes

aten = torch.ops.aten

MOST_REPEATS = 16  # up to here, eager's float32 arithmetic picks the same nearest pixel as exact arithmetic
_OPERATORS = {
    "nearest": ["upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"],
    "nearest-exact": ["_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
}
Scales = Sequence[float]  # one for each spatial dimension. 0 stands for the ratio of its sizes


def _parsed(x: Tensor, sizes: Sequence[int] | None, scales: Sequence[Any]) -> tuple[list[Any], list[float]]:
    """An operator takes sizes and a scale for each, or else either sizes or a list of scales."""
    if sizes is None:
        (scales,) = scales
        sizes = [n * int(s) if s == int(s) else torch.sym_int(n * s) for n, s in zip(x.shape[2:], scales, strict=True)]
    return list(sizes), [max(float(scale or 0), 0.0) for scale in (*scales, *[0] * len(sizes))][: len(sizes)]


def _upsample(mode: str, x: Tensor, given_sizes: Sequence[int] | None, *settings: Any) -> Tensor:
    aligned, *given_scales = settings if mode == "linear" else (False, *settings)
    sizes, scales = _parsed(x, given_sizes, given_scales)
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    scales = [0.0 if statically_known_true(n * s == m) else s for (n, m), s in zip(pairs, scales, strict=True)]
    is_dual = forward_ad.unpack_dual(x).tangent is not None
    is_rounded = mode == "linear" and x.dtype == torch.uint8
    if torch_private.active_transforms() or torch_private.is_wrapper_subclass(x) or is_dual or is_rounded:
        return NotImplemented
    factors = [k for n, m in pairs if statically_known_true(m == n * (k := torch_private.hint(m // n)))]
    is_whole = len(factors) == len(sizes) and not any(scales) and max(factors) <= MOST_REPEATS
    if mode != "linear" and is_whole and x.is_floating_point():
        return _repeated(x, factors)
    heeded = (_heeded(mode, x, sizes, scales, is_gradient) for is_gradient in (False, True))
    return _interpolate(x, sizes, mode, aligned, *heeded, False)


def _heeded(mode: str, x: Tensor, sizes: Sequence[int], scales: Scales, is_gradient: bool) -> list[float]:
    """Some of eager's kernels ignore the scale of a size that is kept or doubled. Others, and gradients, may not."""
    pairs, is_planar = list(zip(x.shape[2:], sizes, strict=True)), len(sizes) == 2
    if not any(1 < scale < 1.5 or 2 < scale < 2.5 for scale in scales):  # no size of 2 or more is kept or doubled
        return list(scales)
    if not x.is_cpu and (mode == "linear" or is_planar):
        if all(n == m for n, m in pairs):
            return [0.0] * len(sizes)
        plain: Sequence[int] = [] if mode == "linear" or is_gradient else [1]
    elif x.is_cpu and mode == "linear":
        plain = [1]
    elif x.is_cpu and mode == "nearest":
        is_interleaved = len(sizes) > 1 and x.movedim(1, -1).is_contiguous() and x.shape[1] > 3
        plain = [1, 2] if is_gradient or is_interleaved or (is_planar and sum(sizes) <= 128) else []
    else:
        plain = []
    return [0.0 if any(m == n * k for k in plain) else scale for (n, m), scale in zip(pairs, scales, strict=True)]


def _repeated(x: Tensor, factors: Sequence[int]) -> Tensor:
    spread, shape = x, list(x.shape[:2])
    for size, factor in zip(x.shape[2:], factors, strict=True):
        spread, shape = spread.unsqueeze(len(shape) + 1), [*shape, size, factor]
    sizes = [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]
    return spread.expand(shape).reshape(*x.shape[:2], *sizes).clone(memory_format=torch_private.suggested_format(x))


for _mode, _names in _OPERATORS.items():
    for _packet in (getattr(aten, name) for name in _names):
        decomposes(_packet.default, _packet.vec, early=True)(functools.partial(_upsample, _mode))


@decomposes(aten.upsample_bicubic2d.default, aten.upsample_bicubic2d.vec, early=True)
def bicubic(x: Tensor, sizes: Sequence[int] | None, aligned: bool, *scales: Any) -> Tensor:
    if x.is_cpu or not statically_known_true(sym_eq(_parsed(x, sizes, scales)[0], list(x.shape[2:]))):
        return NotImplemented
    return x.clone(memory_format=torch_private.suggested_format(x))


@torch.library.custom_op("millihenry::interpolate", mutates_args=())
def _interpolate(
    x: Tensor,
    sizes: list[int],
    mode: str,
    aligned: bool,
    scales: list[float],
    other_way: list[float],
    is_gradient: bool,
) -> Tensor:
    """`x` interpolated to `sizes`, or else the gradient of an input that had them. `other_way` has the next scales."""
    name, settings = _OPERATORS[mode][len(sizes) - 1], [aligned] * (mode == "linear") + [s or None for s in scales]
    if not is_gradient:
        return getattr(aten, name).default(x, sizes, *settings)
    return getattr(aten, f"{name}_backward").default(x, x.shape[2:], [*x.shape[:2], *sizes], *settings)


@_interpolate.register_fake
def _result(x: Tensor, sizes: list[int], *settings: Any) -> Tensor:
    layout = torch_private.suggested_format(x)
    return torch.empty(*x.shape[:2], *sizes, dtype=x.dtype, device=x.device, memory_format=layout)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, mode, aligned, scales, other_way, is_gradient = inputs
    ctx.transposed = list(x.shape[2:]), mode, aligned, other_way, scales, not is_gradient


_interpolate.register_autograd(
    lambda ctx, grad: (_interpolate(grad, *ctx.transposed), *[None] * 6), setup_context=_remember
)
