"""Views and rearrangements, which are index maps, and the copies and scatters that go with them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Tensor, with_item, without_item
from millihenry.ir.index.arithmetic import between, ceildiv, loops, maximum, minimum, mod, normal
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import at_most, nonnegative
from millihenry.ir.values import bitcast

aten = torch.ops.aten
prims = torch.ops.prims

Source = Callable[[At], Sequence[Index]]


def lowers_view(*names: str) -> Callable[[Any], Any]:
    """Registers a lowering for views, and for their `_copy` forms where there are any."""
    return lowers(*(getattr(aten, n) for name in names for n in (name, f"{name}_copy") if hasattr(aten, n)))


@lowers_view("alias", "detach", "clone", "lift_fresh", "_lazy_clone")
def identity(build: Builder, x: Tensor, **_: Any) -> Tensor:
    if not x.ndim and x.whole and x.buffer in build.constants:
        return Tensor.full((), build.constants[x.buffer].item(), x.dtype)
    return x


@lowers(aten.copy.default)
def copy(build: Builder, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return source.fitted(target.shape)


@lowers_view("view", "_unsafe_view", "_reshape_alias", "_reshape", "squeeze", "unsqueeze")
def reshape(build: Builder, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(build.result.shape)


@lowers(aten.view.dtype, aten.view_copy.dtype)
def view_as_dtype(build: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype) or build.escapes:
        return build.call(build.node.target, x, dtype, role="host", aliases=True)
    return x.map(lambda value: bitcast(value, dtype), dtype)


@lowers_view("expand")
def expand(build: Builder, x: Tensor, size: Sequence[Index], **_: Any) -> Tensor:
    return x.broadcast(build.result.shape)


@lowers_view("permute")
def permute(build: Builder, x: Tensor, dims: list[int]) -> Tensor:
    return x.permute(dims)


@lowers_view("transpose", "t")
def transpose(build: Builder, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swapped = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return x.permute([swapped.get(dim, dim) for dim in range(x.ndim)])


def _from_start(position: Index, size: Index) -> Index:
    """`position`, plus `size` if it is negative."""
    if nonnegative(position):
        return position
    return normal(position + size * (1 if at_most(position, -1) else minimum(maximum(-position, 0), 1)))


def sliced(shape: At, dim: int, start: Index | None, end: Index | None, step: Index) -> tuple[At, Source]:
    size = shape[dim]
    first = 0 if start is None else minimum(maximum(_from_start(start, size), 0), size)
    is_open = end is None or (type(end) is int and end >= 2**62)
    stop = size if is_open else minimum(_from_start(end, size), size)
    length = ceildiv(maximum(stop - first, 0), step)
    return with_item(shape, dim, length), lambda at: with_item(at, dim, first + step * at[dim])


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(build: Builder, x: Tensor, dim: int, start: Index | None, end: Index | None, step: Index) -> Tensor:
    return x.reindex(*sliced(x.shape, x.dim(dim), start, end, step))


@lowers(aten.slice_scatter.default)
def slice_scatter(
    build: Builder, x: Tensor, source: Tensor, dim: int, start: Index | None, end: Index | None, step: Index
) -> Tensor:
    return scattered(build, x, source, sliced(x.shape, x.dim(dim), start, end, step)[1])


@lowers(aten.slice_backward.default)
def slice_backward(build: Builder, grad: Tensor, shape: At, dim: int, start: Index, end: Index, step: Index) -> Tensor:
    return slice_scatter(build, Tensor.full(shape, 0, grad.dtype), grad, dim, start, end, step)


def scattered(build: Builder, x: Tensor, source: Tensor, target: Source, **how: Any) -> Tensor:
    axes = loops(source.shape)
    return store_at(build, x, axes, target(axes), source[axes], **how)


def _selected(build: Builder, shape: At, dim: int, index: Index) -> Source:
    position = _from_start(index, shape[dim])
    # PyTorch takes a data-dependent index on trust.
    build.demand(between(0, position, shape[dim]), f"the index is out of range for dimension {dim}")
    return lambda at: (*at[:dim], position, *at[dim:])


@lowers(aten.select.int, aten.select_copy.int)
def select(build: Builder, x: Tensor, dim: int, index: Index) -> Tensor:
    return x.reindex(without_item(x.shape, x.dim(dim)), _selected(build, x.shape, x.dim(dim), index))


@lowers(aten.select_scatter.default)
def select_scatter(build: Builder, x: Tensor, source: Tensor, dim: int, index: Index) -> Tensor:
    return scattered(build, x, source, _selected(build, x.shape, x.dim(dim), index))


@lowers(aten.select_backward.default)
def select_backward(build: Builder, grad: Tensor, shape: At, dim: int, index: Index) -> Tensor:
    return select_scatter(build, Tensor.full(shape, 0, grad.dtype), grad, dim, index)


@lowers_view("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(build: Builder, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    dim = x.dim(dim)

    def piece(shape: At, start: Index) -> Tensor:
        return x.reindex(shape, lambda at: with_item(at, dim, start + at[dim]))

    shapes = [meta.shape for meta in build.result]
    return list(map(piece, shapes, itertools.accumulate((shape[dim] for shape in shapes), initial=0)))


@lowers_view("unbind")
def unbind(build: Builder, x: Tensor, dim: int) -> list[Tensor]:
    return [select(build, x, dim, index) for index in range(len(build.result))]


def _diagonal(ndim: int, offset: int, first: int, second: int) -> Source:
    def source(at: At) -> list[Index]:
        others = iter(at[:-1])
        along = {first % ndim: at[-1] + max(-offset, 0), second % ndim: at[-1] + max(offset, 0)}
        return [along[dim] if dim in along else next(others) for dim in range(ndim)]

    return source


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(build: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return x.reindex(build.result.shape, _diagonal(x.ndim, offset, first, second))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(build: Builder, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    return scattered(build, x, source, _diagonal(x.ndim, offset, first, second))


@lowers(aten.diagonal_backward.default)
def diagonal_backward(build: Builder, grad: Tensor, shape: At, offset: int, first: int, second: int) -> Tensor:
    return diagonal_scatter(build, Tensor.full(shape, 0, grad.dtype), grad, offset, first, second)


def _windows(ndim: int, dim: int, step: Index) -> Source:
    return lambda at: with_item(at[:-1], dim % ndim, at[dim % ndim] * step + at[-1]) if ndim else ()


@lowers_view("unfold")
def unfold(build: Builder, x: Tensor, dim: int, size: Index, step: Index) -> Tensor:
    return x.reindex(build.result.shape, _windows(x.ndim, dim, step))


@lowers(aten.unfold_backward.default)
def unfold_backward(build: Builder, grad: Tensor, shape: At, dim: int, size: Index, step: Index) -> Tensor:
    windows = _windows(len(shape), dim, step)
    if at_most(size, step):
        return scattered(build, Tensor.full(shape, 0, grad.dtype), grad, windows)
    wide = torch.promote_types(grad.dtype, torch.float32) if grad.dtype.is_floating_point else torch.int64
    return scattered(build, Tensor.full(shape, 0, wide), grad, windows, combine="add")


@lowers(aten.flip.default, prims.rev.default)
def flip(build: Builder, x: Tensor, dims: list[int]) -> Tensor:
    flipped = {x.dim(dim) for dim in dims}
    return x.reindex(x.shape, lambda at: [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)])


@lowers(aten.roll.default)
def roll(build: Builder, x: Tensor, shifts: list[Index], dims: list[int]) -> Tensor:
    if not dims:
        return roll(build, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    by = [sum(shift for shift, dim in zip(shifts, dims, strict=True) if x.dim(dim) == d) for d in range(x.ndim)]
    return x.reindex(x.shape, lambda at: [mod(i - shift, n) for i, shift, n in zip(at, by, x.shape, strict=True)])


@lowers(aten.repeat.default)
def repeat(build: Builder, x: Tensor, repeats: list[Index]) -> Tensor:
    new = len(repeats) - x.ndim
    return x.reindex(build.result.shape, lambda at: list(map(mod, at[new:], x.shape)))
