"""Sorting and selection. Each reads a stable sort at some of its positions, so the lowest index wins a tie."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from millihenry.compiler.frontend.fx.storage import is_used
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor, scalar, with_item
from millihenry.compiler.frontend.ops.counting import counting_sort, few_keys
from millihenry.compiler.frontend.ops.pointwise import is_nan
from millihenry.compiler.frontend.torch_private import arguments_of
from millihenry.ir import sorting
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import floordiv, loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.index.ranges import at_most
from millihenry.ir.values import Value, apply, cast, index_value, indirect, where

aten = torch.ops.aten

LONGEST = 2048  # of a row that is sorted whole
MOST_CHOSEN = 256  # from a longer row

SORTS = aten.sort.default, aten.sort.stable

Pair = tuple[Tensor, Tensor | None]  # values, and their positions if those are needed


def _ranked(x: Tensor, dim: int, count: Index, rank: Callable[[Index], Index], descending: bool, stable: bool) -> Pair:
    """Element `i` of `count` is the one at `rank(i)` in order. Only a stable sort gives positions."""
    step, shape = Axis("r", x.shape[dim]), with_item(x.shape, dim, count)
    if 0 in shape:
        return Tensor.full(shape, 0, x.dtype), Tensor.full(shape, 0, torch.int64)

    def members(at: At) -> list[Value]:
        keys = sorting.encoded(x[with_item(at, dim, step)], descending, step if stable else None)
        return sorting.sort(step, keys, rank(at[dim]))

    values = Tensor(shape, x.dtype, lambda at: sorting.decoded(members(at), x.dtype, descending))
    return values, Tensor(shape, torch.int64, lambda at: members(at)[1]) if stable else None


def _is_short(length: Index, count: Index) -> bool:
    return at_most(length, LONGEST) or at_most(count, MOST_CHOSEN)


def _rows(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """A scalar counts as a row of one element."""
    return x.reshape(x.shape or (1,)), x.dim(dim)


def _results(build: Builder, pair: Pair) -> tuple[Any, ...]:
    return tuple(x and x.reshape(meta.shape) for x, meta in zip(pair, build.result, strict=True))


@lowers(*SORTS)
def sort(build: Builder, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> tuple[Any, ...]:
    rows, dim = _rows(x, dim)
    length, keys = rows.shape[dim], few_keys(build, rows)
    if at_most(length, LONGEST):
        if keys and x.dtype != torch.bool:  # so that the kernel sees how few bits they take
            rows = rows.map(lambda key: apply("minimum", apply("maximum", key, keys[0]), keys[-1]))
        return _results(
            build, _ranked(rows, dim, length, lambda i: i, descending, bool(stable) or is_used(build.node, 1))
        )
    if _is_permutation(build.node.args[0], dim):
        axes = loops(x.shape)
        place = indirect(scalar(length - 1, x.dtype) - x[axes] if descending else x[axes], length)
        target = Meta.dense(x.shape, torch.int64)
        positions = store_at(build, target, axes, with_item(axes, dim, place), index_value(axes[dim]))
    elif keys:
        positions = counting_sort(build, x, dim, keys[::-1] if descending else keys)
    else:
        return build.call(aten.sort.stable, x, stable=True, dim=dim, descending=descending)
    return Tensor(x.shape, x.dtype, lambda at: x[with_item(at, dim, indirect(positions[at], length))]), positions


def _is_permutation(node: Any, dim: int) -> bool:
    """Whether it holds the positions that a sort along this dimension gave. Sorting those inverts them."""
    if node.target is not operator.getitem or node.args[1] != 1 or node.args[0].target not in SORTS:
        return False
    return arguments_of(node.args[0])["dim"] % node.meta["val"].ndim == dim


@lowers(aten.topk.default)
def topk(build: Builder, x: Tensor, k: Index, dim: int, largest: bool, is_sorted: bool) -> tuple[Any, ...]:
    rows, dim = _rows(x, dim)
    if not x.ndim or x.dtype == torch.bool or not _is_short(rows.shape[dim], k):
        return build.call(aten.topk.default, x, k, dim, largest, is_sorted)
    return _results(build, _ranked(rows, dim, k, lambda i: i, largest, is_used(build.node, 1)))


def largest_positions(build: Builder, x: Tensor, k: Index) -> Tensor:
    """Along the last dimension."""
    if _is_short(x.shape[-1], k) and (found := _ranked(x, x.ndim - 1, k, lambda i: i, True, True)[1]):
        return found
    results = None, Meta.dense((*x.shape[:-1], k), torch.int64)
    return build.call(aten.topk.default, build.store(x), k, result=results)[1]


@lowers(aten.kthvalue.default)
def kthvalue(build: Builder, x: Tensor, k: Index, dim: int, keepdim: bool) -> tuple[Any, ...]:
    rows, dim = _rows(x, dim)
    if x.dtype == torch.bool or not at_most(k, LONGEST) or not _is_short(rows.shape[dim], k):
        return build.call(aten.kthvalue.default, x, k, dim, keepdim)
    return _results(build, _ranked(rows, dim, 1, lambda i: k - 1, False, is_used(build.node, 1)))


def _median(x: Tensor, dim: int, with_position: bool) -> Pair:
    """The lower of two middle elements, or else the first NaN."""
    step = Axis("r", x.shape[dim])
    values, positions = _ranked(x, dim, 1, lambda i: floordiv(step.extent - 1, 2), False, with_position)
    if not x.dtype.is_floating_point:
        return values, positions

    def unless_nan(middle: Tensor) -> Tensor:
        def element(at: At) -> Value:
            marks = where(is_nan(x[with_item(at, dim, step)]), cast(index_value(step), torch.int32), LONGEST)
            first = reduce_by("minimum", step, marks)
            return where(first < LONGEST, math.nan if middle is values else cast(first, torch.int64), middle[at])

        return Tensor(middle.shape, middle.dtype, element)

    return unless_nan(values), positions and unless_nan(positions)


def _has_median(x: Tensor, length: Index) -> bool:
    return x.dtype != torch.bool and at_most(1, length) and at_most(length, LONGEST)


@lowers(aten.median.dim)
def median(build: Builder, x: Tensor, dim: int, keepdim: bool) -> tuple[Any, ...]:
    rows, dim = _rows(x, dim)
    if not _has_median(x, rows.shape[dim]):
        return build.call(aten.median.dim, x, dim, keepdim)
    return _results(build, _median(rows, dim, is_used(build.node, 1)))


@lowers(aten.median.default)
def median_of_all(build: Builder, x: Tensor) -> Tensor:
    if not _has_median(x, x.numel):
        return build.call(aten.median.default, x)
    return _median(x.reshape([x.numel]), 0, False)[0].reshape(())
