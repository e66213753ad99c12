"""Where a nest has too few rows to fill the GPU, splits its reductions into partial results and a second nest.

This is sound because a reduction's combine function is associative and commutative.
"""

from __future__ import annotations

from collections.abc import Iterator

from millihenry.codegen.traffic import by_stride, row_axes
from millihenry.compiler.passes.chunks import choose_chunks
from millihenry.compiler.passes.names import fresh_names
from millihenry.compiler.passes.rows import (
    can_carry_columns,
    long_reductions,
    main_address,
    rows_per_program,
    too_few_rows,
)
from millihenry.ir.atoms import Axis, varies
from millihenry.ir.folds import reduce
from millihenry.ir.index import prod, unflatten
from millihenry.ir.program import Nest, Program, Statement, Store
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.values import Buffer, Pick, Value, load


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


def _split_lowest(nest: Nest, program: Program, shared: bool, names: Iterator[str]) -> list[Nest] | None:
    """Split the reductions that need no other long one. If others need them, their results are stored too."""
    long = long_reductions(nest, program)
    first = min(long, key=lambda fold: fold.height)
    folds = [fold for fold in long if (fold.height, fold.axis, fold.axes) == (first.height, first.axis, first.axes)]
    if any(varies(axis.extent) for axis in first.axes) or any(fold.at is not None for fold in nest.folds):
        return None
    address, chunks = main_address(nest, program), choose_chunks(first, nest, program, shared)
    rows = by_stride([axis for axis in nest.axes if axis in first.axes], [address])
    picking, (inner, position) = chunks.axes(first.axis.extent), chunks.within(first.axis.extent, "part")
    counts, restrict = [axis.extent for axis in picking], Substitution({first.axis: position})
    over_chunks = Axis("part", prod(counts))
    picked = dict(zip(picking, unflatten(over_chunks, counts), strict=True))
    # Partial results lie as the data does where lanes run across rows, and otherwise each row's lie together.
    is_across = rows_per_program(nest, program) > 1
    order = by_stride([*picking, *rows], [restrict.index(address)]) if is_across else [*rows, *picking]

    def stored(value: Value, axes: list[Axis]) -> Store:
        buffer = Buffer(next(names), value.dtype, tuple(axis.extent for axis in axes), "")
        return Store(buffer, tuple(axes), tuple(axes), value)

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
