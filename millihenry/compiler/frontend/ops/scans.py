"""Running sums, products and extremes."""

from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Tensor, with_item
from millihenry.compiler.frontend.ops.dtypes import accumulator
from millihenry.compiler.frontend.ops.pointwise import is_nan
from millihenry.ir.folds import Values, combiner, lesser_share, scan, simple
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Combiner, Value, apply, index_value, where

aten = torch.ops.aten


def scanned(combine: Combiner, leaves: Sequence[Tensor], dim: int, reverse: bool = False) -> list[Tensor]:
    """The scan of tensors of one shape."""
    if not leaves[0].ndim:
        return list(leaves)
    shape, dim = leaves[0].shape, leaves[0].dim(dim)
    step = Axis("r", shape[dim])

    def member(slot: int) -> Tensor:
        def element(at: Sequence[Index]) -> Value:
            return scan(combine, step, [leaf[with_item(at, dim, step)] for leaf in leaves], at[dim], reverse)[slot]

        return Tensor(shape, leaves[slot].dtype, element)

    return [member(slot) for slot in range(len(leaves))]


def running(op: str, x: Tensor, dim: int) -> Tensor:
    dtype = accumulator(x.dtype)
    return scanned(simple(op, dtype), [x.to(dtype)], dim)[0]


@lowers(aten.cumsum)
def cumsum(build: Builder, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return running("add", x.to(build.result.dtype), dim)


@lowers(aten.cumprod)
def cumprod(build: Builder, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return running("mul", x.to(build.result.dtype), dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(build: Builder, x: Tensor, dim: int) -> Tensor:
    """Scans the maximum, and the sum of the other terms over its own. So each result takes one logarithm."""

    def merge(a: Values, b: Values) -> Values:
        scale, is_later = lesser_share(a[0], b[0]), a[0] < b[0]
        rest = apply("fma", where(is_later, a[1], b[1]), scale, scale) + where(is_later, b[1], a[1])
        return apply("maximum", a[0], b[0]), rest

    dtype = accumulator(x.dtype)
    peak, rest = scanned(combiner(merge, [dtype] * 2), [x.to(dtype), Tensor.full(x.shape, 0, dtype)], dim)
    return Tensor(x.shape, dtype, lambda at: peak[at] + apply("log1p", rest[at]))


def _running_extreme(build: Builder, x: Tensor, dim: int, comparison: str) -> tuple[Tensor, ...]:
    """NaN beats every number, and the later element wins a tie."""

    def better(a: Values, b: Values) -> Values:
        wins = apply(comparison, b[0], a[0]) | is_nan(b[0])
        return where(wins, b[0], a[0]), where(wins, b[1], a[1])

    leaves = x.to(accumulator(x.dtype)), Tensor(x.shape, torch.int64, lambda at: index_value(at[dim] if at else 0))
    values, positions = scanned(combiner(better, [leaf.dtype for leaf in leaves]), leaves, dim)
    return tuple(build.store_all([values.to(x.dtype), positions]))


@lowers(aten.cummax)
def cummax(build: Builder, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(build, x, dim, "ge")


@lowers(aten.cummin)
def cummin(build: Builder, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(build, x, dim, "le")
