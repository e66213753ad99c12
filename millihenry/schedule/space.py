"""A nest's iteration space: which of its axes are parallel, and the `Outline` that has a few dimensions for them."""

from dataclasses import dataclass
from typing import Any

import networkx as nx

from millihenry.ir.access import Access, access_bytes
from millihenry.ir.contraction import as_dot, matrix_and_vector
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.index.ranges import at_most
from millihenry.ir.program import Nest, Store
from millihenry.ir.values import Fold, walk

VECTOR_BYTES = 16
SHORT_RUN = 8  # contiguous elements that are too few for a side of a tile


@dataclass(frozen=True)
class Dim:
    """The indices of an outline use only its dimensions' axes. Its folds bind those too."""

    axis: Axis
    spread: bool  # parallel, over programs; otherwise it is serial, and each program goes through all of it
    contiguous: bool  # a large access steps through it one element at a time
    start: Index = 0  # positions before this one are peeled from a neighbouring row, only to align the accesses


@dataclass(frozen=True)
class Outline:
    nest: Nest
    dims: tuple[Dim, ...]  # in the order of a block's shape
    vector: int  # elements in a 16-byte access to the narrowest large buffer

    def scans(self, dim: Dim) -> list[Fold]:
        return [fold for fold in self.nest.folds if fold.at is dim.axis]

    def later_stores(self, dim: Dim) -> list[Store]:
        """The stores along the dimension that must wait for a reduction along it."""
        reductions = {fold for fold in self.nest.folds if fold.axis is dim.axis and fold.at is None}
        along = (store for store in self.nest.stores if dim.axis in store.axes)
        return [store for store in along if not reductions.isdisjoint(walk([store.value]))]


def large_accesses(nest: Nest) -> list[Access]:
    """Those that decide the kernel's speed, the largest first; among equals, stores lead."""
    accesses: list[Access] = [*nest.stores, *nest.loads]
    accesses.sort(key=access_bytes, reverse=True)
    return [access for access in accesses if 8 * access_bytes(access) >= access_bytes(accesses[0])]


def vector_length(nest: Nest) -> int:
    return VECTOR_BYTES // max(2, min((access.buffer.dtype.itemsize for access in large_accesses(nest)), default=4))


def repeated_folds(nest: Nest) -> dict[Fold, frozenset[Axis]]:
    """Those that make a product's vector, such as a norm. Each program computes them again, along the given axes."""
    if any(as_dot(fold) or fold.at is not None for fold in nest.folds):
        return {}
    products = ((fold, matrix_and_vector(fold)) for fold in nest.folds if fold.height > 1)
    return {x: x.axes | fold.axes for fold, found in products if found for x in walk(found[1:]) if isinstance(x, Fold)}


def parallel_axes(nest: Nest) -> tuple[Axis, ...]:
    """The axes that programs can share out with no effect lost, and no fold but a vector's computed twice."""
    repeated = repeated_folds(nest)

    def is_parallel(axis: Axis) -> bool:
        return (
            not varies(axis.extent)
            and all(axis in repeated.get(f, f.axes) and axis not in axes_of(f.at or 0) for f in nest.folds)
            and (at_most(1, axis.extent) or all(axis in effect.axes for effect in nest.effects))
        )

    return tuple(filter(is_parallel, nest.axes))


def grid_axes(nest: Nest) -> set[Axis]:
    """The parallel axes that take more than one value."""
    return {axis for axis in parallel_axes(nest) if axis.extent != 1}


def can_batch(nest: Nest) -> bool:
    """Checks and scans may need memory of their own for each launch, and a dot a kernel for each range of its sizes."""
    is_plain = len(nest.stores) == len(nest.effects) and all(fold.at is None for fold in nest.folds)
    return is_plain and not (nest.sizes and any(map(as_dot, nest.folds)))


def independent_parts(nest: Nest) -> list[Nest]:
    """Groups of stores that have no axis, fold or written buffer in common."""
    if len(nest.effects) == 1 or not can_batch(nest):
        return [nest]
    groups = nx.utils.UnionFind()
    for store in nest.stores:
        alone = Nest((store,))
        groups.union(store.buffer, *(store.axes or [None]), *{*alone.folds}.difference(repeated_folds(alone)))
    parts: dict[object, list[Any]] = {}
    for store in nest.stores:
        parts.setdefault(groups[store.buffer], []).append(store)
    return [Nest(tuple(stores), nest.origins) for stores in parts.values()]
