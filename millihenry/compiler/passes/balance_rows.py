"""Hands the whole chunks of long jagged rows to programs of their own, since one row may hold most of the work.

    y[i] = reduce(add, [x[start + r] for r in range(length)])
becomes
    ends[i] = scan(add, [length // 4096 ...], at=i)
    for c in loops(256): partial[c] = reduce(add, [x[...] for r in range(4096)])  # of the row that `ends` gives it
    y[i] = reduce(add, [x[start + r] for r in range(length % 4096)]) + reduce(add, [partial[...] ...])

The number of chunks is fixed, so the host reads no length. If they run out, a row does the rest itself.
"""

from collections.abc import Iterator

from millihenry.ir.folds import combined, reduce, scan, simple
from millihenry.ir.index.arithmetic import Guard, extreme, floordiv, guard, maximum, minimum, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.index.ranges import interval
from millihenry.ir.loops import fresh_names, per_nest, reindexed, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.rewrite import Substitution, substitute
from millihenry.ir.search import bisect
from millihenry.ir.values import Buffer, Fold, Value, apply, holds, index_value, indirect, load, walk, where
from millihenry.schedule.reductions import chunks_of_long_rows

MOST_ROWS = 2**40  # their ends would not fit in any memory


def balance_rows(program: Program) -> Program:
    names = fresh_names(program, "chunks")
    return per_nest(program, lambda nest: _balanced(nest, program, names), with_dots=False)


def _balanced(nest: Nest, program: Program, names: Iterator[str]) -> list[Nest]:
    folds = [fold for fold in nest.folds if varies(fold.axis.extent)]
    if not folds or not _can_balance(nest, folds) or not (found := chunks_of_long_rows(folds[0], nest, program)):
        return [nest]
    (size, count), length, unused = found, folds[0].axis.extent, unused_names(nest)
    (row,), slot = axes_of(length), Axis(next(unused), count)
    wanted = index_value(floordiv(length, size))
    (so_far,) = scan(simple("add", wanted.dtype), step := Axis("r", row.extent), [substitute(wanted, {row: step})], row)
    ends = stored(next(names), [row], apply("minimum", so_far, index_value(count)))
    own = Axis(next(unused), _rest_of(length, ends.buffer, row, size))
    first = indirect(_before(ends.buffer, row), count + 1)
    taken = Axis(next(unused), indirect(load(ends.buffer, [row]) - index_value(first), count - first + 1))
    owner, inner, position = _chunk(slot, ends.buffer, length, size, next(unused))
    partials: list[Store] = []
    results = {}
    for fold in folds:
        others = [axis for axis in nest.axes if axis in fold.axes and axis is not row]
        terms = map(Substitution({row: owner, fold.axis: position}).value, fold.operands)
        stores = [stored(next(names), [slot, *others], x) for x in reduce(fold.combine, inner, [*terms])]
        handed = reduce(fold.combine, taken, [load(store.buffer, [first + taken, *others]) for store in stores])
        partials += stores
        results[fold] = combined(fold.combine, reindexed(fold, own, own), handed)
    return [Nest((ends,), nest.origins), Nest(tuple(partials), nest.origins), with_results(nest, results)]


def _can_balance(nest: Nest, folds: list[Fold]) -> bool:
    """Whether one pass along each row is all that the nest does with its length."""
    length = folds[0].axis.extent
    if any(varies(axis.extent) for axis in nest.axes) or any(fold.at is not None for fold in nest.folds):
        return False
    inside = {*walk(x for fold in folds for x in (*fold.operands, index_value(length)))}
    is_alike = all(fold.axis.extent == length and not fold.order and fold.axes <= {*nest.axes} for fold in folds)
    is_plain = all(fold in folds or fold in inside for fold in nest.folds) and inside.isdisjoint(folds)
    return is_alike and is_plain and len(axes_of(length)) == 1 and extreme(length, True) is not None


def _before(ends: Buffer, row: Index) -> Value:
    return load(ends, [row - 1], guard(row - 1))


def _rest_of(length: Index, ends: Buffer, row: Axis, size: int) -> Index:
    handed = (load(ends, [row]) - _before(ends, row)) * size
    longest = extreme(length, True)
    assert longest is not None
    return minimum(length, indirect(index_value(length) - handed, longest + 1))


def _chunk(slot: Axis, ends: Buffer, length: Index, size: int, name: str) -> tuple[Index, Axis, Index]:
    """Its row, an axis through it, and the position that this stands for. A row's chunks count back from its end."""
    (rows,), number = ends.shape, index_value(slot)
    is_used = guard(indirect(load(ends, [rows - 1], guard(rows - 1)), slot.extent + 1) - 1 - slot)

    def is_past(at: Index, needed: Guard) -> Value:
        return load(ends, [at], (*needed, *is_used)) > number

    owner = indirect(bisect(rows, min(interval(rows)[1], MOST_ROWS), is_past), rows)
    whole = Substitution(dict.fromkeys(axes_of(length), owner)).index(length)
    start = indirect(index_value(whole) - (number + 1 - _before(ends, owner)) * size, whole + 1)
    steps = indirect(where(holds(is_used), index_value(size), 0), size + 1)
    inner = Axis(name, minimum(steps, maximum(whole - start, 0)))
    return owner, inner, normal(start + inner)
