"""Lets partial column sums ride along with a nest that folds over the rows of the same data, as in a norm's gradient.

Each program then takes a chunk of rows, holds one row at a time in registers, and keeps an accumulator a column.
"""

from __future__ import annotations

import functools

from millihenry.codegen.traffic import access_bytes, by_stride, bytes_moved, points, row_axes
from millihenry.compiler.passes.align_axes import aligned
from millihenry.compiler.passes.fuse import MOST_NODES, join
from millihenry.compiler.passes.merging import bytes_saved, merge_nests
from millihenry.compiler.passes.split_axes import moved, unused_names
from millihenry.compiler.passes.split_reductions import can_carry_columns, chunked
from millihenry.ir.index import dot, prod, unflatten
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


def _in_chunks(nest: Nest, partial: Nest, length: int, program: Program) -> Nest | None:
    """A nest of row folds with its rows cut into the chunks of `partial`."""
    (chunk,) = (axis for axis in partial.axes if axis.name == "chunk")
    if chunk in nest.axes:
        return nest
    largest = max(nest.loads, key=access_bytes)
    rows = by_stride(row_axes(nest), [dot(largest.index, program.strides_of(largest.buffer))])
    extents = [axis.extent for axis in rows]
    own_chunk, row = chunked(prod(extents), length, next(unused_names(nest, partial)))
    everywhere = all(axis in effect.axes for axis in rows for effect in nest.effects)
    if own_chunk is not chunk or not everywhere or not can_carry_columns(nest, program):
        return None
    indices = dict(zip(rows, unflatten(chunk * length + row, extents), strict=True))
    return moved(nest, indices, dict.fromkeys(rows, (chunk, row)))


def _shared(program: Program, first: Nest, second: Nest) -> Nest | None:
    partial = second if _chunk_length(second) else first
    length = _chunk_length(partial)
    if length is None or not first.folds or not second.folds or len(first.nodes) + len(second.nodes) > MOST_NODES:
        return None
    if 4 * bytes_saved(first, second) < min(bytes_moved(first), bytes_moved(second)):
        return None
    other = _in_chunks(first if partial is second else second, partial, length, program)
    if other is None:
        return None
    merged = join(*(aligned(other, partial, program) if partial is second else aligned(partial, other, program)))
    if merged is None or [axis.name for axis in row_axes(merged) if axis.extent != 1] != ["chunk"]:
        return None
    return merged if points(row_axes(merged)) >= program.target.processors else None
