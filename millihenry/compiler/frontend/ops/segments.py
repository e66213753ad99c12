"""`segment_reduce`: a fold over each jagged row, and its gradient."""

import math
from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import Scalar, Tensor, scalar, with_item
from millihenry.compiler.frontend.ops.assertions import check_equal
from millihenry.compiler.frontend.ops.dtypes import accumulator
from millihenry.compiler.frontend.ops.jagged import JaggedRows
from millihenry.compiler.frontend.ops.pointwise import is_nan
from millihenry.compiler.frontend.ops.scans import running
from millihenry.compiler.frontend.ops.scatters import COMBINES
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import guard, loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Value, apply, cast, index_value, where

aten = torch.ops.aten
_COMBINES = COMBINES | {"max": "maximum", "min": "minimum"}


def _segments(build: Builder, total: Index, lengths: Tensor | None, offsets: Tensor | None) -> JaggedRows:
    if offsets is not None:
        return JaggedRows(offsets, total)
    assert lengths is not None
    ends = build.store(running("add", lengths.to(torch.int64), -1))
    shape = (*ends.shape[:-1], ends.shape[-1] + 1)
    starts = Tensor(shape, ends.dtype, lambda at: ends.guarded([*at[:-1], at[-1] - 1], guard(at[-1] - 1), 0))
    return JaggedRows(starts, total)


@lowers(aten.segment_reduce)
def segment_reduce(
    build: Builder,
    data: Tensor,
    reduction: str,
    lengths: Tensor | None = None,
    indices: None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
) -> Tensor:
    dim, op, dtype = data.dim(axis), _COMBINES[reduction], accumulator(data.dtype)
    rows = _segments(build, data.shape[dim], lengths, offsets).checked(build)
    if offsets is None and not unsafe:
        batch = loops(rows.shape[:-1])
        complaint = "the sum of the lengths differs from the data's size"
        check_equal(build, rows.offsets[[*batch, rows.shape[-1]]], rows.total, complaint, batch)

    def element(at: Sequence[Index]) -> Value:
        start, length = rows.span(at[: dim + 1])
        step = Axis("r", length)
        result = reduce_by(op, step, cast(data[with_item(at, dim, start + step)], dtype))
        count = cast(index_value(length), dtype)
        if initial is not None:
            result, count = apply(op, result, scalar(initial, dtype)), apply("maximum", count, 1)
        return result / count if reduction == "mean" else result

    return Tensor(build.result.shape, dtype, element)


@lowers(aten._segment_reduce_backward)
def segment_reduce_backward(
    build: Builder,
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduction: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Scalar | None = None,
) -> Tensor:
    dim, dtype, at = data.dim(axis), accumulator(data.dtype), loops(grad.shape)
    start, length = _segments(build, data.shape[dim], lengths, offsets).span(at[: dim + 1])
    step, other = Axis("t", length), Axis("r", length)
    mine, theirs = (cast(data[with_item(at, dim, start + each)], dtype) for each in (step, other))
    value, result = cast(grad[at], dtype), cast(output[at], dtype)

    def count(condition: Value) -> Value:
        return reduce_by("add", other, cast(condition, dtype))

    def is_or_nan(x: Value, wanted: Value | int) -> Value:
        return apply("eq", x, wanted) | is_nan(x)

    if reduction == "mean":
        value /= cast(index_value(length), dtype)
    elif reduction == "prod":  # the product of the others, without dividing by a zero or a NaN
        rest = reduce_by("mul", other, where(is_or_nan(theirs, 0), 1, theirs))
        rest *= scalar(1 if initial is None else initial, dtype)
        rest = where(count(is_or_nan(theirs, 0)) > 1, 0, rest)
        rest = where(count(is_nan(theirs)) > cast(is_nan(mine), dtype), math.nan, rest)
        value *= where(is_or_nan(mine, 0), rest, result / mine)
    elif reduction != "sum":  # as in eager, ties share only a positive gradient
        value = where(is_or_nan(mine, result), where(value > 0, value / count(is_or_nan(theirs, result)), value), 0)
    axes = (*at[: dim + 1], step, *at[dim + 1 :])
    return store_at(build, Tensor.full(data.shape, 0, data.dtype), axes, with_item(at, dim, start + step), value)
