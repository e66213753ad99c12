"""Padding and unpadding. A row is a range that starts at a loaded offset and has a loaded length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import millihenry.jagged  # noqa: F401  (defines the operators)
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Meta, Scalar, Tensor, scalar
from millihenry.compiler.frontend.ops.assertions import check_equal
from millihenry.compiler.frontend.ops.compaction import last
from millihenry.ir.index.arithmetic import Guard, equal, guard, loops, maximum, minimum, prod
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.values import Value, cast, const, holds, index_value, indirect, where

aten, ours = torch.ops.aten, torch.ops.millihenry


@dataclass(frozen=True)
class JaggedRows:
    """Ranges of `total` elements, between neighbours along the last dimension of `offsets`.

    Whatever the offsets hold, a row stays among those elements.
    """

    offsets: Tensor
    total: Index

    @property
    def shape(self) -> At:
        return (*self.offsets.shape[:-1], self.offsets.shape[-1] - 1)

    def span(self, at: Sequence[Index], conditions: Guard = ()) -> tuple[Index, Index]:
        """A row's start and length. Only where the conditions hold need there be such a row."""
        start = indirect(self.offsets.guarded(at, conditions), self.total + 1)
        return start, indirect(self._length(at, start, conditions), self.total - start + 1)

    def _length(self, at: Sequence[Index], start: Index, conditions: Guard = ()) -> Value:
        return cast(self.offsets.guarded([*at[:-1], at[-1] + 1], conditions), torch.int64) - index_value(start)

    def checked(self, build: Builder) -> JaggedRows:
        axes = loops(self.shape)
        start = build.check(axes, self.offsets[axes], self.total + 1, message="the offset {index} is outside the data")
        message = "a row has the length {index}, but offsets must neither decrease nor pass the end of the data"
        build.check(axes, self._length(axes, start), self.total - start + 1, message=message)
        return self


def _levels(build: Builder, offsets: Sequence[Tensor], total: Index) -> list[JaggedRows]:
    """The elements of each level are the rows of the next."""
    totals = [*(level.shape[0] - 1 for level in offsets[1:]), total]
    return [JaggedRows(level, count).checked(build) for level, count in zip(offsets, totals, strict=True)]


@lowers(aten._jagged_to_padded_dense_forward, ours.to_padded)
def to_padded(
    build: Builder, values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[Index], padding: Scalar
) -> Tensor:
    levels = _levels(build, offsets, values.shape[0])

    def element(at: Sequence[Index]) -> Value:
        position, inside = at[0], guard()
        for rows, step in zip(levels, at[1:], strict=False):
            start, length = rows.span([position], inside)
            position, inside = start + step, guard(*inside, length - 1 - step)
        return values.guarded([position, *at[len(levels) + 1 :]], inside, scalar(padding, values.dtype))

    return Tensor(build.result.shape, values.dtype, element)


def _unpad(build: Builder, target: Tensor | Meta, dense: Tensor, levels: Sequence[JaggedRows]) -> Tensor:
    axes = list(loops(dense.shape))
    position: Index = axes[0]
    for dim, rows in enumerate(levels, 1):
        start, length = rows.span([position])
        axes[dim] = Axis(axes[dim].name, minimum(length, dense.shape[dim]))
        position = start + axes[dim]
    return store_at(build, target, axes, [position, *axes[len(levels) + 1 :]], dense[axes])


@lowers(aten._padded_dense_to_jagged_forward, ours.from_padded)
def from_padded(build: Builder, dense: Tensor, offsets: Sequence[Tensor], total: Index | None) -> Tensor:
    if total is None:
        room = prod(dense.shape[: len(offsets) + 1])  # a bad offset is reported, rather than allocated for
        end = offsets[-1].shape[0] - 1
        build.demand(guard(end), "offsets must hold one more element than there are rows")
        wanted = build.item(offsets[-1].reindex((), lambda at: [end]), build.new_size(None, hint=estimate(room) // 4))
        total = minimum(maximum(wanted, 0), room)
    levels = _levels(build, offsets, total)
    for rows, longest in zip(levels, dense.shape[1:], strict=False):
        build.check((), rows.offsets[[0]], 1, message="offsets must start at 0, not {index}")
        check_equal(build, last(rows.offsets), rows.total, "the last offset differs from the total")
        axes = loops(rows.shape)
        message = "a row of length {index} is longer than the padded tensor's rows"
        build.check(axes, index_value(rows.span(axes)[1]), longest + 1, message=message)
    return _unpad(build, Meta.dense([total, *dense.shape[len(levels) + 1 :]], dense.dtype), dense, levels)


@lowers(ours.to_padded_backward)
def to_padded_backward(build: Builder, dense: Tensor, offsets: Sequence[Tensor], total: Index) -> Tensor:
    levels, shape = _levels(build, offsets, total), build.result.shape
    zeros = Tensor.full(shape, 0, dense.dtype) if len(levels) > 1 else _zero_gaps(build, levels[0], dense.shape[1])
    return _unpad(build, zeros, dense, levels)


def _zero_gaps(build: Builder, rows: JaggedRows, longest: Index) -> Tensor:
    """Zeros before the first row, after the last, and wherever a row is cut off. There are rarely any such places."""
    (count,), total = rows.shape, rows.total
    gap, *others = loops([count + 1, *build.result.shape[1:]])
    start, length = rows.span([gap - 1], guard(gap - 1))
    begin = indirect(where(holds(guard(gap - 1)), index_value(start + minimum(length, longest)), 0), total + 1)
    end = where(holds(equal(gap, count)), index_value(total), cast(rows.offsets[[gap]], torch.int64))
    step = Axis("t", indirect(end - index_value(begin), total - begin + 1))
    return store_at(build, build.result, [gap, step, *others], [begin + step, *others], const(0, build.result.dtype))
