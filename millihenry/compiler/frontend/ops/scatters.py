"""Writing through tensors of indices. Each operator is a copy of its first argument, and then one store."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Scalar, Tensor, scalar, with_item, without_item
from millihenry.compiler.frontend.ops.dtypes import accumulator
from millihenry.compiler.frontend.ops.indexing import MASKS, at_least_1d, checked, select
from millihenry.ir.index.arithmetic import dense_strides, guard, linearise, loops, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.values import Value, apply, bitcast, cast, const, index_value, indirect, neutral, where

aten = torch.ops.aten
COMBINES = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
COMBINES |= {"amax": "maximum", "amin": "minimum"}


@dataclass(frozen=True)
class Scatter:
    """Where an operator writes: at `index`, for every point of `axes`. An index may come up more than once."""

    build: Builder
    axes: tuple[Axis, ...]
    index: At

    def put(self, x: Tensor, value: Value, combine: str | None = None) -> Tensor:
        """Combines in a dtype that has atomics. The result is wider than `x` if that takes widening."""
        if combine is None:
            return self._store(x, cast(value, x.dtype), None)
        dtype = accumulator(x.dtype)
        x, value = x.to(dtype), cast(value, dtype)
        if combine in ("add", "mul") or not dtype.is_floating_point:
            return self._store(x, value, combine)
        keys = x.map(lambda each: _sort_key(each, combine), _sort_key(value, combine).dtype)
        return self._store(keys, _sort_key(value, combine), combine).map(lambda k: bitcast(_mirror(k), dtype), dtype)

    def reduce(self, x: Tensor, value: Value, reduction: str, include_self: bool) -> Tensor:
        combine = COMBINES[reduction]
        dtype, x = x.dtype, x.to(accumulator(x.dtype))
        if not include_self:
            identity = const(0, x.dtype) if combine == "add" else neutral(combine, x.dtype)
            assert identity is not None
            x = self.put(x, identity)
        total = self.put(x, value, combine)
        if reduction != "mean":
            return total
        counts = self.put(Tensor.full(x.shape, int(include_self), torch.int32), const(1, torch.int32), "add")
        # In eager, the sum and the count of narrow integers wrap before they are divided.
        divide, dtype = ("div", x.dtype) if dtype.is_floating_point else ("floordiv", dtype)
        total, counts = total.to(dtype), counts.to(dtype).map(lambda count: where(apply("eq", count, 0), 1, count))
        return Tensor(x.shape, dtype, lambda at: apply(divide, total[at], counts[at]))

    def _store(self, x: Tensor, value: Value, combine: str | None) -> Tensor:
        return store_at(self.build, x, self.axes, self.index, value, combine=combine, repeats=True)


def _mirror(bits: Value) -> Value:
    """Turns sign and magnitude into two's complement, and back."""
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _sort_key(value: Value, combine: str) -> Value:
    """An integer that is ordered as the float is. NaN becomes the one that wins, which is itself a NaN's key."""
    limits = torch.iinfo(dtype := torch.int64 if value.dtype == torch.float64 else torch.int32)
    return where(
        apply("ne", value, value), limits.max if combine == "maximum" else limits.min, _mirror(bitcast(value, dtype))
    )


def _elements(build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor | Scalar) -> tuple[Scatter, Value]:
    """As `scatter` does: an index for each element."""
    indices, dim = at_least_1d(indices), x.dim(dim)
    if 0 in indices.shape:  # eager then accepts any rank and dtype
        return Scatter(build, loops([0]), (0,) * x.ndim), const(0, x.dtype)
    axes = loops(indices.shape)
    pick = checked(build, indices, dim, at_least_1d(x).shape[dim])
    value = source[axes] if isinstance(source, Tensor) and source.ndim else scalar(source, x.dtype)
    return Scatter(build, axes, with_item(axes, dim, pick(axes))[: x.ndim]), value


def _slices(
    build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor | Scalar, wraps: bool = False
) -> tuple[Scatter, Value]:
    """As `index_add` does: an index for each slice along `dim`."""
    shape, indices, dim = at_least_1d(x).shape, at_least_1d(indices), x.dim(dim)
    axes = loops(with_item(shape, dim, indices.shape[0]))
    pick = checked(build, indices, dim, shape[dim], wraps)
    value = source[axes] if isinstance(source, Tensor) and source.ndim else scalar(source, x.dtype)
    return Scatter(build, axes, with_item(axes, dim, pick([axes[dim]]))[: x.ndim]), value


@lowers(aten.scatter)
def scatter(build: Builder, x: Tensor, dim: int, indices: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    target, value = _elements(build, x, dim, indices, source)
    return target.put(x, value) if reduce is None else target.reduce(x, value, reduce, True)


@lowers(aten.scatter_add)
def scatter_add(build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(build, x, dim, indices, source, "add")


@lowers(aten.scatter_reduce)
def scatter_reduce(
    build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduction: str, include_self: bool = True
) -> Tensor:
    target, value = _elements(build, x, dim, indices, source)
    return target.reduce(x, value, reduction, include_self)


@lowers(aten.index_add)
def index_add(build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    if 0 in x.shape:  # eager then looks at no index
        return x
    target, value = _slices(build, x, dim, indices, source)
    dtype = accumulator(x.dtype)
    return target.put(x, cast(value, dtype) * scalar(alpha, dtype), "add")


@lowers(aten.index_reduce)
def index_reduce(
    build: Builder, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduction: str, include_self: bool = True
) -> Tensor:
    target, value = _slices(build, x, dim, indices, source)
    return target.reduce(x, value, reduction, include_self)


@lowers(aten.index_copy)
def index_copy(build: Builder, x: Tensor, dim: int, indices: Tensor, source: Any, wraps: bool = False) -> Tensor:
    if 0 in without_item(x.shape, x.dim(dim)):  # eager then looks at no index
        return x
    target, value = _slices(build, x, dim, indices, source, wraps)
    return target.put(x, value)


lowers(aten.index_fill)(functools.partial(index_copy, wraps=True))


@lowers(aten.put)
def put(build: Builder, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    axes, pick = loops(indices.shape), build.checked(indices, x.numel, x.numel)
    target = Scatter(build, axes, unflatten(pick(axes), x.shape))
    return target.put(x, source.reshape(indices.shape)[axes], "add" if accumulate else None)


@lowers(aten.index_put.default, aten._index_put_impl.default)
def index_put(
    build: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool = False
) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in MASKS and values.numel == 1:
        return _fill_masked(x, *given[0], scalar(values, x.dtype), accumulate)
    selection = select(build, x.shape, indices, not unsafe, values.shape)
    axes = loops(selection.shape)
    target = Scatter(build, axes, selection.source(axes))
    return target.put(x, values.fitted(selection.shape)[axes], "add" if accumulate else None)


def _fill_masked(x: Tensor, dim: int, mask: Tensor, value: Value, accumulate: bool) -> Tensor:
    """`x[mask] = number` needs no positions, and so no wait for their count."""

    def element(at: Sequence[Index]) -> Value:
        new = apply("bit_or" if x.dtype == torch.bool else "add", x[at], value) if accumulate else value
        return where(cast(mask[at[dim : dim + mask.ndim]], torch.bool), new, x[at])

    return Tensor(x.shape, x.dtype, element)


@lowers(aten._unsafe_index_put.default)
def unsafe_index_put(
    build: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    return index_put(build, x, indices, values, accumulate, unsafe=True)


@lowers(aten._unsafe_masked_index_put_accumulate)
def unsafe_masked_index_put_accumulate(
    build: Builder, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor
) -> Tensor:
    selection = select(build, x.shape, indices, checks=False)
    axes = loops(selection.shape)
    value = where(mask.broadcast(selection.shape)[axes], values.fitted(selection.shape)[axes], 0)
    return Scatter(build, axes, selection.source(axes)).put(x, value, "add")


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    build: Builder, grad: Tensor, indices: Tensor, rows: Index, padding: Index, scale_by_frequency: bool
) -> Tensor:
    axes, row = loops(grad.shape), checked(build, indices, 0, rows)
    token = axes[:-1]
    value = cast(grad[axes], accumulator(grad.dtype))
    if scale_by_frequency:
        counts = Scatter(build, token, (row(token),)).put(
            Tensor.full([rows], 0, torch.int32), const(1, torch.int32), "add"
        )
        value = value / cast(counts[[row(token)]], value.dtype)
    if padding != -1:
        value = where(apply("eq", index_value(row(token)), index_value(padding)), 0, value)
    if value.dtype != grad.dtype and 0 < 2 * estimate(indices.numel) <= estimate(rows):
        return _sum_into_few_rows(build, build.result.shape, axes, row(token), value)
    return Scatter(build, axes, (row(token), axes[-1])).put(
        Tensor.full(build.result.shape, 0, grad.dtype), value, "add"
    )


def _sum_into_few_rows(build: Builder, shape: At, axes: tuple[Axis, ...], row: Index, value: Value) -> Tensor:
    """Keeps a wide sum for each token, not for each row of the table. Equal tokens share that of the last of them."""
    token, column = axes[:-1], axes[-1]
    sizes = [axis.extent for axis in token]
    count, position = prod(sizes), linearise(token, dense_strides(sizes))
    unused = Tensor.full(shape[:1], 0, torch.int64)
    slots = Scatter(build, token, (row,)).put(unused, index_value(position + 1), "maximum")
    zeros = Tensor.full([count + 1, shape[1]], 0, value.dtype)
    sums = Scatter(build, axes, (indirect(slots[[row]], count + 1), column)).put(zeros, value, "add")

    def element(at: At) -> Value:
        slot = indirect(slots[at[:1]], count + 1)
        return sums.guarded([slot, at[1]], guard(slot - 1), 0)

    return Tensor(shape, value.dtype, element)
