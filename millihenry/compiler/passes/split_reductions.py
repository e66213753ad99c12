"""Where a nest has too few rows to fill the GPU, splits its reductions into partial results and a second nest.

This is sound because a reduction's combine function is associative and commutative.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from millihenry.codegen.outline import SHORT_RUN, vector_length
from millihenry.codegen.tiling import power_of_two
from millihenry.codegen.traffic import access_bytes, by_stride, points, row_axes, step
from millihenry.compiler.passes.chunks import Chunks
from millihenry.ir.atoms import Axis, Index, Indirect, Mod, estimate, varies
from millihenry.ir.folds import reduce
from millihenry.ir.index import dot, linear, normal, prod, unflatten
from millihenry.ir.program import Nest, Program, Statement, Store, buffers_in
from millihenry.ir.ranges import factor
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.target import Target
from millihenry.ir.values import Buffer, Fold, Pick, Value, load

COLUMN_LANES = 32  # the rows that one program takes when they, and not the folded axis, are contiguous
PROGRAMS_PER_PROCESSOR = 8


def main_address(nest: Nest, program: Program) -> Index:
    largest = max(nest.loads, key=access_bytes, default=None)
    return 0 if largest is None else dot(largest.index, program.strides_of(largest.buffer))


def _woven_run(fold: Fold, address: Index) -> int | None:
    """How many elements the fold reads in a run, if that is a few and the next row's follow: a group's channels."""
    for atoms, weight in linear(address).items():
        match atoms:
            case (Mod(left=left, right=int(run)),) if left is fold.axis and weight == 1 and run < 2 * COLUMN_LANES:
                is_woven = any(step(address, row) == run for row in fold.axes) and factor(fold.axis.extent) % run == 0
                return run if is_woven else None
    return None


def rows_per_program(nest: Nest, program: Program) -> int:
    address = main_address(nest, program)
    across = any(step(address, axis) == 1 for axis in row_axes(nest)) or any(_woven_run(f, address) for f in nest.folds)
    return min(COLUMN_LANES, program.target.block // 4, max(points(row_axes(nest)), 1)) if across else 1


def _is_padded(fold: Fold, nest: Nest) -> bool:
    """Whether it sweeps one jagged row and its padding, which moves no bytes."""
    conditions = (condition for each in nest.loads for condition in each.guard)
    lengths = (normal(condition + fold.axis + 1) for condition in conditions)
    return any(isinstance(length, Indirect) and fold.axis not in length.axes for length in lengths)


def _long_reductions(nest: Nest, program: Program) -> list[Fold]:
    long = [f for f in nest.folds if f.at is None and not varies(f.axis.extent) and f.axes <= set(nest.axes)]
    long = [fold for fold in long if not _is_padded(fold, nest)]
    lanes = rows_per_program(nest, program) if long else 1
    return [fold for fold in long if estimate(fold.axis.extent) * lanes > program.target.row // min(lanes, 4)]


def too_few_rows(nest: Nest, program: Program) -> bool:
    """Whether the nest has long reductions, and too few programs to work on them."""
    if not _long_reductions(nest, program):
        return False
    lanes = rows_per_program(nest, program)
    return points(row_axes(nest)) // lanes < (4 if lanes > 1 else 2) * program.target.processors


def can_carry_columns(nest: Nest, program: Program) -> bool:
    """Whether it reduces rows that are short enough to keep accumulators for their columns beside them."""
    plain = all(fold.at is None and not varies(fold.axis.extent) for fold in nest.folds)
    return plain and 0 < max((4 * estimate(fold.axis.extent) for fold in nest.folds), default=0) <= program.target.row


def split_reductions(program: Program) -> Program:
    names = fresh_names(program, "partial")
    # Rows that other nests fold over: `share_sweeps` wants a chunk of them for each of its programs.
    carriers = [nest for nest in program.nests if can_carry_columns(nest, program)]
    carriers = [nest for nest in carriers if rows_per_program(nest, program) == 1]
    swept = {(b, prod(a.extent for a in row_axes(n))) for n in carriers for b in (*n.reads, *n.writes)}
    body: list[Statement] = []
    for statement in program.body:
        while isinstance(statement, Nest) and too_few_rows(statement, program):
            shared = any((buffer, fold.axis.extent) in swept for buffer in statement.reads for fold in statement.folds)
            parts = _split_lowest(statement, program, shared, names)
            if parts is None:
                break
            *earlier, statement = parts
            body += earlier
            if len(earlier) == 1:
                break
        body.append(statement)
    return program.with_body(body)


def fresh_names(program: Program, stem: str) -> Iterator[str]:
    buffers = (*buffers_in(program.inputs), *program.constants, *(b for each in program.body for b in each.writes))
    taken = {buffer.name for buffer in buffers}
    return (name for n in itertools.count() if (name := f"{stem}{n}") not in taken)


def _phases(fold: Fold, nest: Nest, program: Program) -> int:
    """How many of the fold's positions to take side by side, so that with the rows they make whole vectors."""
    address, vector = main_address(nest, program), vector_length(nest)
    if run := _woven_run(fold, address):
        return run
    stride = step(address, fold.axis)
    inner = [axis for axis in fold.axes if 0 < estimate(step(address, axis) or 0) < estimate(stride or 0)]
    if type(stride) is not int or stride != prod(axis.extent for axis in inner):
        return 1
    unit = COLUMN_LANES if stride < SHORT_RUN and points(fold.axes) > stride else vector
    return math.gcd(unit // math.gcd(stride, unit), factor(fold.axis.extent))


def _chunk_length(extent: int, rows: int, lanes: int, shared: bool, target: Target) -> int:
    wanted, least = PROGRAMS_PER_PROCESSOR * target.processors, max(4 * target.block // lanes, 2)
    if not shared or lanes == 1:
        # For each chunk. One program takes several chunks of a few columns.
        programs = rows if lanes == 1 else 1 / 4 if rows < SHORT_RUN else math.ceil(rows / (4 * lanes))
        return max(power_of_two(extent * programs / wanted), least)
    if rows <= target.block:
        return max(power_of_two(extent / wanted), least // 8, 2)
    # Wide programs are few to a processor, and their partial results are large. So make fewer, in whole waves.
    wanted //= min(power_of_two(rows / target.block), 4)
    return max(-(-extent // (4 * wanted)) * 4, least // 8)


def _split_lowest(nest: Nest, program: Program, shared: bool, names: Iterator[str]) -> list[Nest] | None:
    """Split the reductions that need no other long one. If others need them, their results are stored too."""
    long = _long_reductions(nest, program)
    first = min(long, key=lambda fold: fold.height)
    folds = [fold for fold in long if (fold.height, fold.axis, fold.axes) == (first.height, first.axis, first.axes)]
    if any(varies(axis.extent) for axis in first.axes) or any(fold.at is not None for fold in nest.folds):
        return None
    lanes = rows_per_program(nest, program)
    rows = by_stride([axis for axis in nest.axes if axis in first.axes], [main_address(nest, program)])
    length = _chunk_length(estimate(first.axis.extent), max(points(rows), 1), lanes, shared, program.target)
    chunks = Chunks(length, _phases(first, nest, program) if lanes > 1 and not shared else 1)
    picking, (inner, position) = chunks.axes(first.axis.extent), chunks.within(first.axis.extent, "part")
    counts, restrict = [axis.extent for axis in picking], Substitution({first.axis: position})
    over_chunks = Axis("part", prod(counts))

    def stored(value: Value, axes: list[Axis]) -> Store:
        buffer = Buffer(next(names), value.dtype, tuple(axis.extent for axis in axes), "")
        return Store(buffer, tuple(axes), tuple(axes), value)

    order = (
        by_stride([*picking, *rows], [restrict.index(main_address(nest, program))]) if lanes > 1 else [*rows, *picking]
    )
    picked = dict(zip(picking, unflatten(over_chunks, counts), strict=True))

    partials, results, finish = [], [], Rewriter()
    for fold in folds:
        stores = [stored(v, order) for v in reduce(fold.combine, inner, [*map(restrict.value, fold.operands)])]
        partials += stores
        parts = [load(store.buffer, [picked.get(axis, axis) for axis in order]) for store in stores]
        for slot, total in enumerate(reduce(fold.combine, over_chunks, parts)):
            if len(folds) < len(long):
                results.append(stored(total, rows))
                total = load(results[-1].buffer, rows)
            finish.done[Pick(fold, slot)] = total
    earlier = [Nest(tuple(stores), nest.origins) for stores in (partials, results) if stores]
    return [*earlier, nest.rebuilt(finish)]
