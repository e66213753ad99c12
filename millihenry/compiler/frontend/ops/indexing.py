"""Reading through tensors of indices. Each operator checks, and wraps, just the indices that eager does on CPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Scalar, Tensor, scalar, with_item
from millihenry.compiler.frontend.ops.assertions import check_equal
from millihenry.compiler.frontend.ops.compaction import true_positions
from millihenry.ir.index.arithmetic import guard, maximum, minimum, normal, unflatten
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import at_most
from millihenry.ir.values import apply, index_value, indirect, where

aten = torch.ops.aten
MASKS = (torch.bool, torch.uint8)
Lookup = Callable[[Sequence[Index]], Index]


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.reindex([1], lambda at: ())


def checked(build: Builder, indices: Tensor, dim: int, size: Index, wraps: bool = False) -> Lookup:
    message = f"index {{index}} is out of bounds for dimension {dim} with size {{size}}"
    return build.checked(indices, size, size if wraps else 0, message)


@lowers(aten.embedding)
def embedding(build: Builder, weight: Tensor, indices: Tensor, *gradient_options: object) -> Tensor:
    row = checked(build, indices, 0, weight.shape[0])
    return Tensor(build.result.shape, weight.dtype, lambda at: weight[[row(at[:-1]), at[-1]]])


@lowers(aten.gather)
def gather(build: Builder, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in indices.shape:  # eager then accepts any rank and dtype
        return Tensor.full(indices.shape, 0, x.dtype)
    x, dim, picks = at_least_1d(x), x.dim(dim), at_least_1d(indices)
    pick = checked(build, picks, dim, x.shape[dim])
    return Tensor(picks.shape, x.dtype, lambda at: x[with_item(at, dim, pick(at))]).reshape(indices.shape)


@lowers(aten.index_select)
def index_select(build: Builder, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    source, dim, indices = at_least_1d(x), x.dim(dim), at_least_1d(indices)
    pick = checked(build, indices, dim, source.shape[dim])
    shape = with_item(source.shape, dim, indices.shape[0])
    result = Tensor(shape, x.dtype, lambda at: source[with_item(at, dim, pick([at[dim]]))])
    return result if x.ndim else result.reshape(())


@lowers(aten.take)
def take(build: Builder, x: Tensor, indices: Tensor) -> Tensor:
    pick = build.checked(indices, x.numel, x.numel)
    return Tensor(indices.shape, x.dtype, lambda at: x[unflatten(pick(at), x.shape)])


@dataclass(frozen=True)
class Selection:
    """What `x[indices]` means: its shape, and for each of its elements the position in `x`."""

    shape: At
    source: Callable[[Sequence[Index]], At]


def broadcast_shape(shapes: Sequence[At]) -> At:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(functools.reduce(_broadcast_size, column) for column in columns)


def _broadcast_size(a: Index, b: Index) -> Index:
    """They are equal or one is 1, though which may show only as the program runs."""
    if a == b or b == 1 or at_most(2, a):
        return a
    return b if a == 1 or at_most(2, b) else normal(maximum(a, b) * minimum(a, b, 1))


def select(
    build: Builder, shape: At, indices: Sequence[Tensor | None], checks: bool = True, values: At = ()
) -> Selection:
    """NumPy's advanced indexing. `values` is the shape of what will be stored there, if anything."""
    picks: dict[int, Tensor] = {}
    masks: dict[int, Tensor] = {}
    sliced: list[int] = []
    dim = 0
    for index in indices:
        if index is None:
            sliced.append(dim)
        else:
            (masks if index.dtype in MASKS else picks)[dim] = index
        dim += index.ndim if index is not None and index.dtype in MASKS else 1
    sliced += range(dim, len(shape))
    indexed = [dim for dim in range(len(shape)) if dim not in sliced]
    # The indices' dimensions stay where they are if those are adjacent, and otherwise come first.
    first = indexed[0] if indexed and indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    common = broadcast_shape([pick.shape for pick in picks.values()] + [(1,)] * len(masks))
    after = len(sliced) - first
    wanted = values[-after - 1] if len(values) > after else 1
    positions = {}
    for dim, mask in masks.items():
        found = true_positions(build, mask)
        count, length = found.shape[0], common[-1] if common[-1] != 1 else wanted
        if length == 1:
            length = count
        else:
            counted = index_value(count)
            if common[-1] != 1:  # a single position is broadcast against the other indices
                counted = where(apply("eq", counted, 1), index_value(length), counted)
            check_equal(build, counted, length, "shape mismatch: the count of the mask's true elements is off")
            found = _stretched(found, length)
        positions[dim], common = found, (*common[:-1], length)
    result = (*(shape[dim] for dim in sliced[:first]), *common, *(shape[dim] for dim in sliced[first:]))
    if checks and 0 not in result:
        for dim, pick in picks.items():
            checked(build, pick, dim, shape[dim], wraps=True)

    def source(at: Sequence[Index]) -> At:
        inner, outer = at[first : first + len(common)], (*at[:first], *at[first + len(common) :])
        found = dict(zip(sliced, outer, strict=True))
        for dim, pick in picks.items():
            found[dim] = indirect(pick.broadcast(common)[inner], shape[dim], shape[dim])
        for dim, mask in masks.items():
            flat = indirect(positions[dim][inner[-1:]], mask.numel)
            found.update(enumerate(unflatten(flat, shape[dim : dim + mask.ndim]), dim))
        return tuple(found[dim] for dim in range(len(shape)))

    return Selection(result, source)


def _stretched(x: Tensor, length: Index) -> Tensor:
    """A vector cut to `length`, or extended by its last element."""
    last = x.shape[0] - 1
    return Tensor((length,), x.dtype, lambda at: x.guarded([minimum(at[0], last)], guard(last)))


@lowers(aten.index.Tensor)
def index(build: Builder, x: Tensor, indices: Sequence[Tensor | None], checks: bool = True) -> Tensor:
    selection = select(build, x.shape, indices, checks)
    return Tensor(selection.shape, x.dtype, lambda at: x[selection.source(at)])


@lowers(aten._unsafe_index.Tensor)
def unsafe_index(build: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return index(build, x, indices, checks=False)


@lowers(aten._unsafe_masked_index)
def unsafe_masked_index(
    build: Builder, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Scalar
) -> Tensor:
    picked = index(build, x, indices, checks=False)
    mask = mask.broadcast(picked.shape)
    return Tensor(picked.shape, x.dtype, lambda at: where(mask[at], picked[at], scalar(fill, x.dtype)))


@lowers(aten.masked_select)
def masked_select(build: Builder, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape([x.shape, mask.shape]) or (1,)
    return index(build, x.broadcast(shape), [mask.broadcast(shape)])
