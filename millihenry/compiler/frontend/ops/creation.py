"""Tensors made from numbers and positions."""

from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Scalar, Tensor, scalar
from millihenry.ir.index.arithmetic import equal, floordiv, guard, maximum
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, holds, where

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(build: Builder, value: Scalar) -> Tensor:
    return Tensor.full(build.result.shape, value, build.result.dtype)


lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(
    lambda build, *args, **kwargs: _filled(build, 0)
)
lowers(aten.ones, aten.ones_like, aten.new_ones)(lambda build, *args, **kwargs: _filled(build, 1))
lowers(aten.full.default, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, prims.scalar_tensor)(
    lambda build, *args, **kwargs: _filled(build, args[-1])
)


@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
def empty(build: Builder, *args: Any, **kwargs: Any) -> Tensor:
    """An allocation, and no kernel."""
    like = build.result
    return build.call(
        aten.empty_strided.default, like.shape, like.strides, dtype=like.dtype, device=build.device, role="host"
    )


def _as_index(number: Scalar) -> Index | None:
    if isinstance(number, float):
        return int(number) if number.is_integer() and abs(number) < 2**53 else None
    return None if isinstance(number, Tensor) else number + 0


def _sequence(build: Builder, start: Scalar, step: Scalar) -> Tensor:
    shape, dtype = build.result.shape, build.result.dtype
    first, stride = _as_index(start), _as_index(step)
    if first is not None and stride is not None:
        return Tensor(shape, dtype, lambda at: scalar(first + at[0] * stride, dtype))
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return Tensor(shape, dtype, lambda at: cast(scalar(start, wide) + scalar(at[0], wide) * scalar(step, wide), dtype))


lowers(aten.arange.default)(lambda build, end, **kwargs: _sequence(build, 0, 1))
lowers(aten.arange.start, aten.arange.start_step)(lambda build, a, b, step=1, **kwargs: _sequence(build, a, step))
lowers(prims.iota)(lambda build, length, *, start, step, **kwargs: _sequence(build, start, step))


@lowers(aten.linspace)
def linspace(build: Builder, start: Scalar, end: Scalar, steps: Index, **kwargs: Any) -> Tensor:
    """For an integer result the ends are truncated first. Each half is measured from its own end, which is exact."""
    dtype = torch.float64 if build.result.dtype.is_floating_point else build.result.dtype
    low, high = (cast(scalar(x, dtype), torch.float64) for x in (start, end))
    step, last = (high - low) / scalar(maximum(steps - 1, 1), torch.float64), scalar(steps - 1, torch.float64)

    def element(at: At) -> Value:
        position, first_half = scalar(at[0], torch.float64), guard(maximum(floordiv(steps, 2), 1) - 1 - at[0])
        return where(holds(first_half), low + step * position, high - step * (last - position))

    return Tensor((steps,), torch.float64, element)


@lowers(aten.logspace)
def logspace(build: Builder, start: Scalar, end: Scalar, steps: Index, base: Scalar, **kwargs: Any) -> Tensor:
    return linspace(build, start, end, steps).map(lambda exponent: apply("pow", scalar(base, exponent.dtype), exponent))


@lowers(aten.eye)
def eye(build: Builder, *args: Any, **kwargs: Any) -> Tensor:
    return Tensor(build.result.shape, torch.bool, lambda at: holds(equal(*at)))


@lowers(aten.tril)
def tril(build: Builder, x: Tensor, diagonal: Index) -> Tensor:
    return Tensor(x.shape, x.dtype, lambda at: x.guarded(at, guard(at[-2] + diagonal - at[-1]), 0))


@lowers(aten.triu)
def triu(build: Builder, x: Tensor, diagonal: Index) -> Tensor:
    return Tensor(x.shape, x.dtype, lambda at: x.guarded(at, guard(at[-1] - diagonal - at[-2]), 0))
