"""Stores a padded intermediate as jagged rows, where it cannot be inlined because each element is a reduction.

    s[b, t] = reduce(add, [load(v[start + t, d], when=t < length) for d in range(64)])
becomes
    for t in loops(length): rows[start + t] = reduce(add, [v[start + t, d] for d in range(64)])
    s[b, t] = load(rows[start + t], when=t < length)

`s` is then inlined, so its readers can be narrowed in turn. Rows do not overlap, since each ends where the next starts
and a check reports offsets that decrease. A reduction across many padded rows first reduces each row on its own.
"""

from collections.abc import Iterator

import torch

from millihenry.compiler.passes.inline import inline
from millihenry.ir.contraction import needs_dot
from millihenry.ir.index.arithmetic import exact_quotient, guard, minimum, normal
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, Indirect, atoms_of, axes_of, varies
from millihenry.ir.loops import fresh_names, rfactor, unused_names, with_results
from millihenry.ir.program import Call, Nest, Program, Statement, Store
from millihenry.ir.rewrite import substitute, where_failed
from millihenry.ir.values import Buffer, Fold, Predicate, cast, holds, index_value, indices_of, load, walk, where


def compress_padding(program: Program) -> Program:
    whole = {*program.kept, *(b for s in program.body if isinstance(s, Call) for b in s.reads)}
    whole.update(base for statement in program.body for _, base in statement.bases)
    names = fresh_names(program, "rows")
    body: list[Statement] = []
    for statement in program.body:
        match statement:
            case Nest() if any(map(needs_dot, statement.folds)):  # whose rows cannot be ragged
                pass
            case Nest() if (parts := _row_by_row(statement, names)) is not None:
                body += parts
                continue
            case Nest([Store(base=None, guard=()) as store]) if store.value.height and store.buffer not in whole:
                found = (_compressed(store, *row, names) for row in _rows(statement, store))
                if stores := next(filter(None, found), None):
                    body += (Nest((each,), statement.origins) for each in stores)
                    continue
        body.append(statement)
    return program if len(body) == len(program.body) else compress_padding(inline(program.with_body(body)))


def _row_by_row(nest: Nest, names: Iterator[str]) -> list[Nest] | None:
    for fold in nest.folds:
        is_outermost = fold.axes <= set(nest.axes) and not any(varies(axis.extent) for axis in fold.axes)
        if fold.at is not None or fold.order or not is_outermost or (size := _row_size(fold)) is None:
            continue
        unused = unused_names(nest)
        row, within = Axis(next(unused), exact_quotient(fold.axis.extent, size)), Axis(next(unused), size)
        axes = (row, *(axis for axis in nest.axes if axis in fold.axes))
        stores, totals = rfactor(fold, [row], within, row * size + within, axes, names)
        return [Nest(tuple(stores), nest.origins), with_results(nest, {fold: totals})]
    return None


def _row_size(fold: Fold) -> Index | None:
    """How many of the fold's steps make one padded row, if it runs both along rows and from one to the next."""
    conditions = (each for node in walk(fold.operands) if isinstance(node, Predicate) for each in node.guard)
    lengths = [
        atom.source
        for condition in conditions
        for atom in atoms_of(condition)
        if isinstance(atom, Indirect) and varies(atom.below) and fold.axis in axes_of(normal(condition - atom))
    ]
    if all(fold.axis in length.axes for length in lengths):
        for atom in atoms_of(*(index for node in walk(lengths) for index in indices_of(node))):
            is_row = isinstance(atom, FloorDiv) and atom.left is fold.axis
            if is_row and exact_quotient(fold.axis.extent, atom.operands[1]) is not None:
                return atom.operands[1]
    return None


def _rows(nest: Nest, store: Store) -> Iterator[tuple[Axis, Axis, Indirect, Indirect]]:
    """`(row, step, start, length)` for each guard `step < length` on the axes of the store."""
    conditions = (each for node in nest.nodes if isinstance(node, Predicate) for each in node.guard)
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
