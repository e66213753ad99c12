"""Concatenation and padding."""

import functools
from collections.abc import Callable, Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Meta, Scalar, Tensor, with_item
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import Guard, between, guard, loops, maximum, minimum
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Value, cast, holds, where

aten = torch.ops.aten

_MOST_GUARDED = 8  # every element of a guarded cat pays for each of its pieces


def _joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    length = sum(piece.shape[dim] for piece in pieces)

    def element(at: At) -> Value:
        end, later = length, None
        for piece in reversed(pieces):
            start = end - piece.shape[dim]
            value = piece.guarded(with_item(at, dim, at[dim] - start), between(start, at[dim], end))
            end, later = start, value if later is None else where(holds(guard(end - 1 - at[dim])), value, later)
        assert later is not None
        return later

    return Tensor(with_item(pieces[0].shape, dim, length), pieces[0].dtype, element)


@lowers(aten.cat.default)
def cat(build: Builder, tensors: Sequence[Tensor], dim: int) -> Tensor:
    shape, dtype = build.result.shape, build.result.dtype
    dim %= len(shape)
    pieces = [x.to(dtype) for x in tensors if x.ndim == len(shape) and x.shape[dim] != 0]
    if len(pieces) <= _MOST_GUARDED:
        return _joined(pieces, dim) if pieces else Tensor.full(shape, 0, dtype)
    result: Tensor | Meta = build.result
    start = 0
    for first in range(0, len(pieces), _MOST_GUARDED):
        group = _joined(pieces[first : first + _MOST_GUARDED], dim)
        axes = loops(group.shape)
        result = joined = store_at(build, result, axes, with_item(axes, dim, start + axes[dim]), group[axes])
        start += group.shape[dim]
    return joined


def _unpadded(at: At, padding: Sequence[Index]) -> list[Index]:
    """Padding comes in pairs, from the last dimension backwards."""
    before = [0] * (len(at) - len(padding) // 2) + list(padding[::2])[::-1]
    return [i - shift for i, shift in zip(at, before, strict=True)]


@lowers(aten.constant_pad_nd)
def pad_with_constant(build: Builder, x: Tensor, padding: Sequence[Index], value: Scalar) -> Tensor:
    def element(at: At) -> Value:
        source = _unpadded(at, padding)
        inside = (condition for i, size in zip(source, x.shape, strict=True) for condition in between(0, i, size))
        return x.guarded(source, guard(*inside), value)

    return Tensor(build.result.shape, x.dtype, element)


Border = Callable[[Index, Index], Index]  # brings a position back into a dimension of some size


def _reflect(i: Index, size: Index) -> Index:
    return minimum(maximum(i, -i), 2 * (size - 1) - i)


def _replicate(i: Index, size: Index) -> Index:
    return minimum(maximum(i, 0), size - 1)


def _source(border: Border, x: Tensor, padding: Sequence[Index], at: At) -> list[Index]:
    return [border(i, size) for i, size in zip(_unpadded(at, padding), x.shape, strict=True)]


def _pad(border: Border, build: Builder, x: Tensor, padding: Sequence[Index]) -> Tensor:
    return x.reindex(build.result.shape, functools.partial(_source, border, x, padding))


@lowers(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)
def reflection_backward(build: Builder, grad: Tensor, x: Tensor, padding: Sequence[Index]) -> Tensor:
    """Each element gathers from its own place, and from its mirror images."""
    dtype = working(x.dtype)

    def total(at: At, inside: Guard, dim: int, pads: Sequence[Index]) -> Value:
        if not pads:
            return cast(grad.guarded(at, inside, 0), dtype)
        i, last, before = at[dim], x.shape[dim] - 1, pads[0]
        own, left, right = (
            total(with_item(at, dim, j), guard(*inside, differs, *between(0, j, grad.shape[dim])), dim - 1, pads[2:])
            for j, differs in [(before + i, 0), (before - i, i - 1), (before + 2 * last - i, last - 1 - i)]
        )
        return own + left + right

    return Tensor(x.shape, dtype, lambda at: total(at, (), x.ndim - 1, padding))


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_backward(build: Builder, grad: Tensor, x: Tensor, padding: Sequence[Index]) -> Tensor:
    total = grad.to(working(x.dtype))
    for back, before in enumerate(padding[::2], 1):
        total = _onto_edges(build, total, x.ndim - back, before, x.shape[-back])
    return total


def _onto_edges(build: Builder, grad: Tensor, dim: int, before: Index, size: Index) -> Tensor:
    """Takes the margins off one dimension, and adds their sums to its first and last elements."""
    padded = grad.shape[dim]

    def margin(start: Index, end: Index) -> Tensor:
        step = Axis("r", maximum(end - start, 0))
        shape = with_item(grad.shape, dim, 1)
        return Tensor(shape, grad.dtype, lambda at: reduce_by("add", step, grad[with_item(at, dim, start + step)]))

    left, right = (
        build.store(margin(0, minimum(before, padded))),
        build.store(margin(maximum(before + size, 0), padded)),
    )

    def element(at: At) -> Value:
        i, edge = at[dim], with_item(at, dim, 0)
        own = grad.guarded(with_item(at, dim, before + i), between(0, before + i, padded), 0)
        return own + left.guarded(edge, guard(-i), 0) + right.guarded(edge, guard(i + 1 - size), 0)

    return Tensor(with_item(grad.shape, dim, size), grad.dtype, element)


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(functools.partial(_pad, _reflect))
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(functools.partial(_pad, _replicate))
