"""Lets partial column sums ride along with a nest that makes or reads the same data, as in a norm's gradient.

Each program then takes a chunk of rows and keeps an accumulator a column. If the nest folds over its rows, the
program holds whole rows in registers, a few at a time.
"""

from __future__ import annotations

import functools

from millihenry.codegen.traffic import by_stride, bytes_moved, moving_rows, points, row_axes
from millihenry.compiler.passes.align_axes import aligned
from millihenry.compiler.passes.fuse import MOST_NODES, join
from millihenry.compiler.passes.merging import bytes_saved, merge_nests
from millihenry.compiler.passes.producers import Inliner, solve
from millihenry.compiler.passes.split_axes import moved, unused_names
from millihenry.compiler.passes.split_reductions import can_carry_columns, chunked, main_address
from millihenry.ir.atoms import Axis, axes_of
from millihenry.ir.index import prod, unflatten
from millihenry.ir.program import Nest, Program
from millihenry.ir.ranges import interval


def share_sweeps(program: Program) -> Program:
    if not any(_chunk_length(nest) for nest in program.nests):
        return program
    return merge_nests(program, functools.partial(_shared, program))


def _chunk_length(nest: Nest) -> int | None:
    """The rows in a chunk, if the nest computes partial results over chunks."""
    if not any(axis.name == "chunk" for axis in nest.axes) or any(fold.at is not None for fold in nest.folds):
        return None
    columns = [fold for fold in nest.folds if len(fold.axes) > 1 and fold.axes <= set(nest.axes)]
    top = [fold for fold in columns if any(fold in store.value.inputs for store in nest.stores)]
    return int(interval(top[0].axis.extent)[1]) if top else None


def _shared(program: Program, first: Nest, second: Nest) -> Nest | None:
    partial = second if _chunk_length(second) else first
    other, length = first if partial is second else second, _chunk_length(partial)
    if length is None or len(first.nodes) + len(second.nodes) > MOST_NODES or other.bases and not other.folds:
        return None
    if 4 * bytes_saved(first, second) < min(bytes_moved(first), bytes_moved(second)):
        return None
    is_earlier, (other, partial) = other is first, aligned(other, partial, program)
    (chunk,) = (axis for axis in partial.axes if axis.name == "chunk")
    rows = [axis for axis in other.axes if axis not in partial.axes]
    is_chunked = chunk in other.axes
    inlined = partial if is_chunked else _reading_through(partial, other, rows, chunk)
    chunks = other if is_chunked else _in_chunks(other, partial, rows, chunk, length, program)
    if inlined is None or chunks is None:
        return None
    merged = join(chunks, inlined) if is_earlier else join(inlined, chunks)
    if merged is None or points(row_axes(merged)) < program.target.processors:
        return None
    return merged if moving_rows(merged) == ({chunk} if other.folds else moving_rows(partial)) else None


def _reading_through(partial: Nest, other: Nest, rows: list[Axis], chunk: Axis) -> Nest | None:
    """The partial sums, computing for themselves what they read from the other nest, if that is row by row."""
    stores = {store.buffer: store for store in other.stores}
    for each in partial.loads:
        if each.buffer in stores:
            point = solve(stores[each.buffer], each.index)
            if point is None or not axes_of(*(point.get(row, 0) for row in rows)).isdisjoint({*partial.axes} - {chunk}):
                return None
    return partial.rebuilt(Inliner(stores))


def _in_chunks(nest: Nest, partial: Nest, rows: list[Axis], chunk: Axis, length: int, program: Program) -> Nest | None:
    """The nest with its rows cut into the chunks of `partial`."""
    if not nest.loads or not set(rows) <= set(row_axes(nest)) or (nest.folds and not can_carry_columns(nest, program)):
        return None
    rows = by_stride(rows, [main_address(nest, program)])
    extents = [axis.extent for axis in rows]
    own_chunk, row = chunked(prod(extents), length, next(unused_names(nest, partial)))
    if own_chunk is not chunk or not all(axis in effect.axes for axis in rows for effect in nest.effects):
        return None
    indices = dict(zip(rows, unflatten(chunk * length + row, extents), strict=True))
    return moved(nest, indices, dict.fromkeys(rows, (chunk, row)))
