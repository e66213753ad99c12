"""Stores a padded intermediate as jagged rows, where it cannot be inlined because each element is a reduction.

If the padding does not vary along a row, one element a row stands for all of it. The padded tensor then becomes a
choice between that and the real elements, which is inlined, so its readers can be narrowed in turn. Rows do not
overlap, since each ends where the next starts and a check reports offsets that decrease.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from millihenry.compiler.passes.inline import inline
from millihenry.compiler.passes.narrow_ranges import where_failed
from millihenry.compiler.passes.split_reductions import fresh_names
from millihenry.ir.atoms import Axis, Index, Indirect, atoms_of
from millihenry.ir.index import guard, minimum, normal
from millihenry.ir.program import Call, Nest, Program, Statement, Store
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import Buffer, Holds, cast, holds, index_value, load, where


def compress_padding(program: Program) -> Program:
    whole = {*program.kept, *(b for s in program.body if isinstance(s, Call) for b in s.reads)}
    whole.update(base for statement in program.body for _, base in statement.bases)
    names = fresh_names(program, "rows")
    body: list[Statement] = []
    for statement in program.body:
        match statement:
            case Nest([Store(base=None, guard=()) as store]) if store.value.height and store.buffer not in whole:
                found = (_compressed(store, *row, names) for row in _rows(statement, store))
                if stores := next(filter(None, found), None):
                    body += (Nest((each,), statement.origins) for each in stores)
                    continue
        body.append(statement)
    return program if len(body) == len(program.body) else compress_padding(inline(program.with_body(body)))


def _rows(nest: Nest, store: Store) -> Iterator[tuple[Axis, Axis, Indirect, Indirect]]:
    """`(row, step, start, length)` for each guard `step < length` on the axes of the store."""
    conditions = (each for node in nest.nodes if isinstance(node, Holds) for each in node.guard)
    for condition in conditions if store.index == store.axes else ():
        for step in store.axes:
            length = normal(condition + step + 1)
            if isinstance(length, Indirect) and len(length.axes) == 1 and length.axes <= {*store.axes} - {step}:
                (row,) = length.axes
                for start in atoms_of(length.below):
                    if isinstance(start, Indirect) and normal(length.below + start) == start.below:
                        following = cast(substitute(start.source, {row: row + 1}), torch.int64)
                        if length.source is following - index_value(start):
                            yield row, step, start, length


def _compressed(
    store: Store, row: Axis, step: Axis, start: Indirect, length: Index, names: Iterator[str]
) -> list[Store]:
    inside = guard(length - 1 - step)
    padding = where_failed(inside, store.value)
    if step in padding.axes:
        return []
    others = tuple(axis for axis in store.axes if axis not in (row, step))
    real, outside = (
        Buffer(next(names), store.buffer.dtype, (size, *(axis.extent for axis in others)), "")
        for size in (normal(start.below - 1), row.extent)
    )
    ragged = Axis(step.name, minimum(length, step.extent))
    choice = where(holds(inside), load(real, (start + step, *others), inside), load(outside, (row, *others)))
    return [
        Store(real, (row, ragged, *others), (normal(start + ragged), *others), substitute(store.value, {step: ragged})),
        Store(outside, (row, *others), (row, *others), padding),
        Store(store.buffer, store.axes, store.index, choice),
    ]
