"""Sums, extrema, variances and norms over any set of dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from millihenry.compiler.frontend.fx.storage import is_used
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Scalar, Tensor, scalar
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.pointwise import power
from millihenry.ir.folds import arg_extreme, reduce, reduce_by
from millihenry.ir.index.arithmetic import prod, unflatten
from millihenry.ir.index.atoms import Axis
from millihenry.ir.values import Value, apply, cast, index_value

aten = torch.ops.aten
Dims: TypeAlias = int | Sequence[int] | None


class Rows:
    """A tensor seen as one row for each element of a reduction's result. No `dims` means all of them."""

    def __init__(self, x: Tensor, dims: Dims, keepdim: bool, in_logical_order: bool = False) -> None:
        chosen = {x.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
        self.x = x
        self.reduced = [dim for dim in (range(x.ndim) if in_logical_order else x.order) if dim in chosen]
        self.kept = [dim for dim in range(x.ndim) if keepdim or dim not in chosen]
        self.shape = tuple(1 if dim in chosen else x.shape[dim] for dim in self.kept)
        self.axis = Axis("r", prod(x.shape[dim] for dim in self.reduced))

    def item(self, at: At, dtype: torch.dtype) -> Value:
        """The element of row `at` at position `axis`, as `dtype` and then widened."""
        along = unflatten(self.axis, [self.x.shape[dim] for dim in self.reduced])
        index = dict(zip(self.kept, at, strict=True)) | dict(zip(self.reduced, along, strict=True))
        return cast(cast(self.x[[index[dim] for dim in range(self.x.ndim)]], dtype), working(dtype))

    def fold(self, op: str, dtype: torch.dtype, each: Callable[[Value], Value] = lambda item: item) -> Tensor:
        return Tensor(self.shape, working(dtype), lambda at: reduce_by(op, self.axis, each(self.item(at, dtype))))

    def mean(self, dtype: torch.dtype) -> Tensor:
        return self.fold("add", dtype).map(lambda total: total / scalar(self.axis.extent, total.dtype))


def _rows(build: Builder, x: Tensor, dims: Dims, keepdim: bool) -> Rows:
    """For a reduction that rounds. Eager's strides may depend on the batch, since `reshape` copies only if it must."""
    return Rows(x, dims, keepdim, in_logical_order=build.settings.batch_invariant)


def _fold(op: str, build: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    return _rows(build, x, dims, keepdim).fold(op, build.result.dtype)


lowers(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_fold, "add"))
lowers(aten.prod.default, aten.prod.dim_int)(functools.partial(_fold, "mul"))
lowers(aten.amax, aten.max.default)(functools.partial(_fold, "maximum"))
lowers(aten.amin, aten.min.default)(functools.partial(_fold, "minimum"))


@lowers(aten.mean.default, aten.mean.dim)
def mean(build: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    return _rows(build, x, dims, keepdim).mean(build.result.dtype)


@lowers(aten.aminmax)
def aminmax(build: Builder, x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    rows = Rows(x, dim, keepdim)
    return rows.fold("minimum", x.dtype), rows.fold("maximum", x.dtype)


def _truth(op: str, build: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if isinstance(dims, Sequence) and not dims:  # here alone, an empty list means no dimensions
        return x.map(lambda value: value, torch.bool)
    rows = Rows(x, dims, keepdim)
    return Tensor(
        rows.shape, torch.bool, lambda at: reduce_by(op, rows.axis, cast(rows.item(at, torch.bool), torch.bool))
    )


lowers(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)(functools.partial(_truth, "bit_or"))
lowers(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)(functools.partial(_truth, "bit_and"))


def extreme(largest: bool, x: Tensor, dim: int | None, keepdim: bool) -> list[Tensor]:
    """Each row's extreme, and its first position."""
    rows, dtype = Rows(x, dim, keepdim, in_logical_order=True), working(x.dtype)

    def pair(at: At) -> list[Value]:
        return reduce(arg_extreme(dtype, largest), rows.axis, [rows.item(at, x.dtype), index_value(rows.axis)])

    values = Tensor(rows.shape, dtype, lambda at: pair(at)[0])
    return [values.to(x.dtype), Tensor(rows.shape, torch.int64, lambda at: pair(at)[1])]


def _extreme_and_position(largest: bool, build: Builder, x: Tensor, dim: int, keepdim: bool) -> tuple[Any, ...]:
    if is_used(build.node, 1):
        return tuple(build.store_all(extreme(largest, x, dim, keepdim)))
    return Rows(x, dim, keepdim).fold("maximum" if largest else "minimum", working(x.dtype)), None


lowers(aten.max.dim)(functools.partial(_extreme_and_position, True))
lowers(aten.min.dim)(functools.partial(_extreme_and_position, False))
lowers(aten.argmax)(lambda build, *args: extreme(True, *args)[1])
lowers(aten.argmin)(lambda build, *args: extreme(False, *args)[1])


@lowers(aten.var_mean.correction)
def var_mean(build: Builder, x: Tensor, dims: Dims, *, correction: Scalar, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Two sweeps, which a pass merges where the row is too long to hold."""
    is_wide = build.device.type == "cpu" and "norm" not in build.origin.op  # as in eager, but not inside its norms
    rows, dtype = _rows(build, x, dims, keepdim), torch.float64 if is_wide else working(x.dtype)
    means = build.store(rows.mean(dtype))
    freedom = scalar(rows.axis.extent, dtype) - scalar(1 if correction is None else correction, dtype)

    def variance(at: At) -> Value:
        deviation = rows.item(at, dtype) - means[at]
        return reduce_by("add", rows.axis, deviation * deviation) / apply("maximum", freedom, 0)

    return Tensor(rows.shape, dtype, variance), means


@lowers(aten.std_mean.correction)
def std_mean(build: Builder, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variances, means = var_mean(build, *args, **kwargs)
    return variances.map(functools.partial(apply, "sqrt")), means


lowers(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@lowers(aten.linalg_vector_norm)
def vector_norm(build: Builder, x: Tensor, order: Scalar, dims: Dims, keepdim: bool, **kwargs: Any) -> Tensor:
    if not isinstance(order, int | float):
        return NotImplemented
    rows, dtype = _rows(build, x, dims, keepdim), build.result.dtype
    if order == 0:
        return rows.fold("add", dtype, lambda item: cast(apply("ne", item, 0), item.dtype))
    if math.isinf(order) or rows.axis.extent == 1:
        return rows.fold("maximum" if order > 0 else "minimum", dtype, functools.partial(apply, "abs"))
    totals = rows.fold("add", dtype, lambda item: power(apply("abs", item), scalar(order, item.dtype)))
    return totals.map(lambda total: power(total, scalar(1 / order, total.dtype)))
