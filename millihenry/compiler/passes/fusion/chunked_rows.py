"""Joins a split reduction's partial results to the nest that makes or reads the same rows, by cutting those alike.

    for i, j in loops(64, 8): dx[i, j] = g[i, j] * w[j]
    for c, j in loops(4, 8): partial[c, j] = reduce(add, [g[16 * c + r, j] for r in range(16)])
becomes
    for c, j in loops(4, 8):
        for r in loops(16): dx[16 * c + r, j] = g[16 * c + r, j] * w[j]
        partial[c, j] = reduce(add, [g[16 * c + r, j] for r in range(16)])

So a norm's weight gradient is computed in the kernel of its input gradient, with an accumulator for each column.
"""

import math
from collections.abc import Mapping, Sequence

from millihenry.compiler.passes.fusion.align_axes import aligned
from millihenry.compiler.passes.fusion.fuse import MOST_NODES, join
from millihenry.compiler.passes.fusion.merging import bytes_saved
from millihenry.ir.access import by_stride, bytes_moved, inverse, windowed
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.arithmetic import prod, unflatten
from millihenry.ir.index.atoms import Axis, Mod, axes_of
from millihenry.ir.index.ranges import factor, interval
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import moved, unused_names
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Buffer, Load, Projection
from millihenry.schedule.reductions import Split, can_host_column_sums, main_address
from millihenry.schedule.space import grid_axes, parallel_axes

Partials = Mapping[Buffer, tuple[int, ...]]  # of split reductions: the dimensions that number the chunks


def partial_results(nests: Sequence[Nest]) -> Partials:
    """The buffers that one reduction writes, and another with the same combiner finishes."""
    made = {s.buffer: s.value.fold for nest in nests for s in nest.stores if isinstance(s.value, Projection)}
    found = {}
    for fold in (fold for nest in nests for fold in nest.folds if fold.at is None):
        for each in fold.operands:
            if isinstance(each, Load) and each.buffer in made and made[each.buffer].combine is fold.combine:
                dims = [dim for dim, index in enumerate(each.index) if fold.axis in axes_of(index)]
                found[each.buffer] = tuple(sorted(dims, key=lambda dim: isinstance(each.index[dim], Mod)))
    return found


def shares_enough(first: Nest, second: Nest) -> bool:
    """To be worth pricing."""
    return 4 * bytes_saved(first, second) >= min(bytes_moved(first), bytes_moved(second))


def _split_of(nest: Nest, partials: Partials) -> tuple[Split, tuple[Axis, ...]] | None:
    """How the nest's partial results are split, and the axes that pick a chunk."""
    for store in nest.stores if all(fold.at is None for fold in nest.folds) else ():
        outer = tuple(store.index[dim] for dim in partials.get(store.buffer, ()))
        if 1 <= len(outer) <= 2 and isinstance(store.value, Projection) and {*outer} <= (fold := store.value.fold).axes:
            numbers = interval(fold.axis.extent)[1], *(axis.extent for axis in outer[1:])
            if all(isinstance(number, int | float) and 0 < number < math.inf for number in numbers):
                return Split(*map(int, numbers)), outer
    return None


def with_chunked_rows(first: Nest, second: Nest, partials: Partials, program: Program) -> Nest | None:
    """One nest for both, of which either may have the partial results."""
    if dots_in(first) or dots_in(second):
        return None
    if not windowed(second).isdisjoint(first.writes):
        return None  # each tap would compute it again
    if any(buffer in partials and buffer in second.reads for buffer in first.writes):
        return None  # it would undo the split
    partial, other = (second, first) if _split_of(second, partials) else (first, second)
    found = _split_of(partial, partials)
    if found is None or len(first.nodes) + len(second.nodes) > MOST_NODES or other.bases and not other.folds:
        return None
    if not shares_enough(first, second):
        return None
    is_earlier, (other, partial) = other is first, aligned(other, partial, program)
    if (found := _split_of(partial, partials)) is None:
        return None
    columns = {*partial.axes} - {*found[1]}
    rows = [axis for axis in other.axes if axis not in columns]
    inlined = _reading_through(partial, other, rows, columns)
    cut = other if _split_of(other, partials) == found else _in_chunks(other, partial, rows, *found, program)
    if inlined is None or cut is None:
        return None
    merged = join(cut, inlined) if is_earlier else join(inlined, cut)
    if merged is None:
        return None
    samples = columns & grid_axes(other)
    return merged if grid_axes(merged) == ({*found[1], *samples} if other.folds else grid_axes(partial)) else None


def _reading_through(partial: Nest, other: Nest, rows: list[Axis], columns: set[Axis]) -> Nest | None:
    """The partial sums, computing for themselves what they read from the other nest, if that is row by row."""
    stores = {store.buffer: store for store in other.stores}
    for each in partial.loads:
        if each.buffer in stores:
            point = inverse(stores[each.buffer], each.index)
            if point is None or not axes_of(*(point.get(row, 0) for row in rows)).isdisjoint(columns):
                return None
    return partial.rebuilt(Inliner(stores))


def _in_chunks(
    nest: Nest, partial: Nest, rows: list[Axis], split: Split, outer: tuple[Axis, ...], program: Program
) -> Nest | None:
    """The nest with its rows cut into the chunks of `partial`."""
    if (
        not nest.loads
        or not {*rows} <= {*parallel_axes(nest)}
        or nest.folds
        and not can_host_column_sums(nest, program)
    ):
        return None
    rows = by_stride(rows, [main_address(nest, program)])
    extents = [axis.extent for axis in rows]
    if split.counts(prod(extents)) != tuple(axis.extent for axis in outer) or factor(prod(extents)) % split.interleave:
        return None
    if not all(axis in effect.axes for axis in rows for effect in nest.effects):
        return None
    row, position = split.within(prod(extents), outer, next(unused_names(nest, partial)))
    indices = dict(zip(rows, unflatten(position, extents), strict=True))
    return moved(nest, indices, dict.fromkeys(rows, (*outer, row)))
