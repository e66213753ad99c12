"""Operators whose sizes or positions come from the data. Each is a running total, and then stores at the totals."""

from collections.abc import Sequence
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import only_if, store_at
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor
from millihenry.compiler.frontend.ops.assertions import check_equal
from millihenry.compiler.frontend.ops.dtypes import counter
from millihenry.compiler.frontend.ops.scans import running
from millihenry.ir.index.arithmetic import dense_strides, equal, guard, linearise, loops, unflatten
from millihenry.ir.index.atoms import Axis, Index, Size, estimate
from millihenry.ir.values import Value, apply, cast, const, holds, index_value, indirect, where

aten = torch.ops.aten


def _host_size(build: Builder, count: Value, high: int | None = None, hint: int = 1024) -> Size:
    """Hands the host a count, which it waits for. A negative one, which some check reports, is taken as 0."""
    count = cast(count, torch.int64)
    return build.item(
        build.store(Tensor.full((), where(count < 0, 0, count), count.dtype)), build.new_size(0, high, hint)
    )


def last(x: Tensor) -> Value:
    """The last element of a vector, or 0 if it is empty."""
    return x.guarded([x.shape[0] - 1], guard(x.shape[0] - 1), 0)


def _counts(build: Builder, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each element of the flattened mask is true, as 0 or 1, and how many are up to and including it."""
    flags = mask.reshape([mask.numel]).to(torch.bool).to(counter(mask.numel))
    return flags, build.store(running("add", flags, 0))


def _compact(build: Builder, target: Tensor | Meta, flags: Tensor, counts: Tensor, values: Tensor) -> Tensor:
    """Stores the flagged values at the front of the target, as far as they fit."""
    axes, room = loops(flags.shape), target.shape[0]
    rank = counts[axes] - 1
    wanted = cast(flags[axes], torch.bool) & (cast(rank, torch.int64) < index_value(room))
    return store_at(build, target, axes, [indirect(rank, room)], values[axes], only_if(wanted) + guard(room - 1))


def _iota(length: Index) -> Tensor:
    return Tensor((length,), torch.int64, lambda at: index_value(at[0]))


def true_positions(build: Builder, mask: Tensor) -> Tensor:
    """The row-major positions of the non-zero elements. Each mask is counted once, since the host waits for that."""
    key = (true_positions, mask[loops(mask.shape)]), mask.shape
    if key not in build.copies:
        flags, counts = _counts(build, mask)
        high = mask.numel if type(mask.numel) is int else None
        count = _host_size(build, last(counts), high, estimate(mask.numel) // 2)
        positions = _compact(build, Meta.dense([count], torch.int64), flags, counts, _iota(mask.numel))
        build.copies[key] = build.buffer(positions)
    return Tensor.of(build.copies[key])


def _coordinates(positions: Tensor, x: Tensor) -> Tensor:
    def element(at: Sequence[Index]) -> Value:
        value: Value = const(0, torch.int64)
        for dim, coordinate in enumerate(unflatten(indirect(positions[at[:1]], x.numel), x.shape)):
            value = where(holds(equal(at[1], dim)), index_value(coordinate), value)
        return value

    return Tensor((positions.shape[0], x.ndim), torch.int64, element)


@lowers(aten.nonzero)
def nonzero(build: Builder, x: Tensor) -> Tensor:
    return _coordinates(true_positions(build, x), x)


@lowers(aten.nonzero_static)
def nonzero_static(build: Builder, x: Tensor, size: Index, fill_value: int = -1) -> Tensor:
    positions = _compact(build, Tensor.full([size], -1, torch.int64), *_counts(build, x), _iota(x.numel))
    found = _coordinates(positions, x)
    return Tensor(found.shape, torch.int64, lambda at: where(positions[at[:1]] < 0, fill_value, found[at]))


@lowers(aten._unique.default)
def unique(build: Builder, x: Tensor, is_sorted: bool, with_inverse: bool) -> tuple[Tensor, Tensor]:
    """The gradient of `index_fill` needs it."""
    if with_inverse:
        return NotImplemented
    results = Meta.dense([x.numel], x.dtype), None
    ordered, _ = build.call(aten.sort.default, x.reshape([x.numel]), result=results)

    def is_new(at: Sequence[Index]) -> Value:
        later = guard(at[0] - 1)
        return ~holds(later) | apply("ne", ordered[at], ordered.guarded([at[0] - 1], later))

    flags, counts = _counts(build, Tensor(ordered.shape, torch.bool, is_new))
    target = Meta.dense([_host_size(build, last(counts))], x.dtype)
    return _compact(build, target, flags, counts, ordered), Tensor.full([0], 0, torch.int64)


@lowers(aten.masked_scatter)
def masked_scatter(build: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype != torch.bool:  # eager refuses it
        return NotImplemented
    shape, available = build.result.shape, source.numel
    x, mask, source = x.broadcast(shape), mask.broadcast(shape), source.reshape([available])
    _, counts = _counts(build, mask)
    build.check((), last(counts), available + 1, message="the mask has {index} true elements, more than the source has")

    def element(at: Sequence[Index]) -> Value:
        rank = indirect(counts[[linearise(at, dense_strides(shape))]] - 1, available)
        return where(cast(mask[at], torch.bool), source.guarded([rank], guard(available - 1)), x[at])

    return Tensor(shape, x.dtype, element)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(build: Builder, grad: Tensor, mask: Tensor, shape: Sequence[Index]) -> Tensor:
    zeros = Tensor.full(shape, 0, grad.dtype)
    flags, counts = _counts(build, mask.broadcast(grad.shape))
    return _compact(build, zeros.reshape([zeros.numel]), flags, counts, grad.reshape([grad.numel])).reshape(shape)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(build: Builder, repeats: Tensor, output_size: Index | None = None) -> Tensor:
    """Each row stores its own number, so no element has to search for its row."""
    (row,) = rows = loops(repeats.shape)
    counts = repeats.to(torch.int64)
    ends = build.store(running("add", counts, 0))
    if output_size is None:
        output_size = _host_size(build, last(ends), hint=4 * estimate(repeats.numel))
    negative = where(counts[rows] < 0, counts[rows], 0)
    build.check(rows, negative, 1, message="repeats cannot be negative, but one is {index}")
    check_equal(build, last(ends), output_size, "the sum of the repeats differs from output_size")
    start = indirect(ends[rows] - counts[rows], output_size + 1)
    step = Axis("i1", indirect(counts[rows], output_size - start + 1))
    return store_at(build, Meta.dense([output_size], repeats.dtype), [row, step], [start + step], index_value(row))


@lowers(aten._local_scalar_dense)
def item(build: Builder, x: Tensor) -> Any:
    return build.call(aten._local_scalar_dense.default, x, role="host")
