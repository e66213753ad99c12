"""Lowers reductions: within a block, and over a loop with an accumulator for each element of the block."""

from collections.abc import Callable, Sequence

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen import online, ordered
from millihenry.codegen.dots import dot, zeros
from millihenry.codegen.grid import Grid
from millihenry.codegen.scalars import ZERO, blocks, full, operand, value
from millihenry.codegen.scope import Scope
from millihenry.codegen.skipping import Skipping
from millihenry.ir.folds import combined, simple_op
from millihenry.ir.index.atoms import Axis
from millihenry.ir.values import Combiner, Fold, Load, Param, Predicate, Projection, Value, const, walk, where
from millihenry.schedule.space import large_accesses


def reduction(fold: Fold, scope: Scope) -> list[K.Expr]:
    grid = scope.context.grid
    if fold not in scope.folds and grid.modes[fold.axis] == "loop":
        loop(fold.axis, scope, [each for each in pending(fold.axis, scope) if grid.level(each) == grid.level(fold)])
    elif fold not in scope.folds:
        own, tiled = scope.framed(grid.frame({*fold.axes, fold.axis})), grid.dots.get(fold)
        results = [scope.assign(dot(fold, tiled, scope))] if tiled else _of_block(fold, fold.operands, own)
        scope.folds[fold] = [ordered.finished(fold, results, scope)] if fold.order else results
    if not grid.dots:
        return list(scope.folds[fold])
    return [scope.let(K.aligned(each, scope.shape(fold.axes)), fold.axes) for each in scope.folds[fold]]


def _of_block(fold: Fold, terms: Sequence[Value], scope: Scope) -> list[K.Expr]:
    assert fold.combine.identity is not None
    operands = masked(fold.axis, terms, fold.combine.identity, scope)
    return _within_block(fold, blocks(operands, fold.axes | {fold.axis}, scope), scope)


def start(axis: Axis, first: K.Expr, scope: Scope) -> None:
    """Says where the block starts along the axis. A kernel with dots binds it later, in each frame that uses it."""
    scope.firsts[axis] = first
    if not scope.context.grid.dots:
        scope.bind(axis)


def pending(axis: Axis, scope: Scope) -> list[Fold]:
    """The reductions along `axis` that belong in this scope and are not computed yet."""
    grid = scope.context.grid
    return [
        fold
        for fold in grid.nest.folds
        if fold.axis is axis and fold.at is None and fold not in scope.folds and scope.hoisted(fold.axes) is scope
        if all(grid.modes[free] != "loop" or scope.hoisted([free]).axis is free for free in fold.axes)
    ]


def loop(axis: Axis, scope: Scope, folds: list[Fold], body: Callable[[Scope], None] | None = None) -> None:
    """One pass along the axis, which serves several reductions and `body`."""
    context, grid = scope.context, scope.context.grid
    block, stop = grid.blocks[axis], operand(axis.extent, scope)
    if stop.shape:
        stop = scope.assign(K.Reduce("maximum", (stop,)), "j")
    inner, reread = scope.loop(axis), set() if grid.dots else _reread(axis, scope)
    assert inner.counter is not None
    inner.evictions = dict.fromkeys(reread, "evict_first" if body else "evict_last")
    # A second pass starts where the first ended, which is what the cache is likeliest to hold.
    is_reversed = axis in grid.backward or (body and reread and not grid.outline.scans(grid.dims[axis]))
    start(axis, inner.assign((stop - 1) // block * block - inner.counter, "j") if is_reversed else inner.counter, inner)
    begin = full(const(0, torch.int64)) if context.index_dtype == torch.int64 else ZERO
    if type(axis.extent) is int and axis.extent >= 2**31:  # Triton would take it as unsigned, and extend its sign
        stop = full(const(axis.extent, torch.int64))
    if skipping := grid.dots and body is None and Skipping(folds, scope, inner):
        begin, stop = skipping.range(begin, stop)
    for nested in filter(None, (_inner_dot(fold, grid) for fold in folds)):
        context.carried[nested] = scope.assign(zeros(nested, scope), "total")
    totals, repairs = {}, online.Repairs(folds, inner)
    for fold in folds:
        totals[fold] = _accumulate(fold, scope, inner, repairs)
    if body is not None:
        body(inner)
    if body is not None and context.in_place and scope.parent is None and grid.nest.folds:
        scope.add(K.Barrier())
    stages = grid.tiling.stages if grid.dots or grid.tiling.stages > 1 else None
    steps = K.For(inner.counter, begin, stop, K.literal(block), stages, tuple(inner.statements))
    scope.add(skipping.by_runs(steps) if skipping else steps)
    for fold in folds:
        if fold.order:
            scope.folds[fold] = [ordered.finished(fold, totals[fold], scope)]
        else:
            scope.folds[fold] = totals[fold] if grid.dots else _within_block(fold, totals[fold], scope)
    repairs.finish(scope)


def _inner_dot(fold: Fold, grid: Grid) -> Fold | None:
    """The dot that is all of a sum's term, and can add straight to that sum's total."""
    match fold.operands:
        case (Projection(inner) as term,) if inner in grid.dots and simple_op(fold.combine) == "add":
            readers: list[object] = [x for x in grid.nest.nodes if term in x.inputs] + [
                x for x in grid.nest.effects if x.value is term
            ]
            is_plain = grid.blocks[fold.axis] == 1 and grid.modes[inner.axis] == "loop" and not grid.peak(inner)
            return inner if is_plain and readers == [fold] and fold.axis in inner.axes else None
    return None


def _accumulate(fold: Fold, outer: Scope, inner: Scope, repairs: online.Repairs) -> list[K.Var]:
    """Beside dots, registers are too scarce for a total for each element, so each block is reduced at once."""
    assert fold.combine.identity is not None
    grid, axes = outer.context.grid, fold.axes | {fold.axis}
    if tiled := grid.dots.get(fold):
        total = outer.context.carried.get(fold) or outer.assign(zeros(fold, outer), "total")
        rows = inner.framed((tiled.row, tiled.column))
        tiled = tiled._replace(left=repairs.term(fold, tiled.left), right=repairs.term(fold, tiled.right))
        inner.add(K.Assign((total,), (dot(fold, tiled, inner, repairs.repaired(fold, total, rows)),)))
        return [total]
    if nested := _inner_dot(fold, grid):
        value(nested, inner.framed((grid.dots[nested].row, grid.dots[nested].column)))
        return [outer.context.carried[nested]]
    inner, kept = inner.framed(grid.frame(axes)), fold.axes if grid.dots else axes
    if fold.order:
        return ordered.across_blocks(fold, _of_block(fold, fold.operands, inner)[0], outer, inner)
    totals = [outer.assign(full(first, inner.shape(kept)), "total") for first in fold.combine.identity]
    if grid.dots:
        parts = _of_block(fold, [repairs.term(fold, x) for x in fold.operands], inner)
        old = [inner.register(repairs.repaired(fold, total, inner), axes) for total in totals]
        new: Sequence[Value] = combined(fold.combine, old, [inner.register(x, axes) for x in parts])
        repairs.update(fold, old[0], new[0], inner)
    else:
        old = [inner.register(total, axes) for total in totals]
        new = masked(fold.axis, combined(fold.combine, old, fold.operands), old, inner)
    inner.add(K.Assign(tuple(totals), tuple(blocks(new, kept, inner))))
    return totals


def _reread(axis: Axis, scope: Scope) -> set[Load]:
    """The loads that one pass along `axis` reduces, and a later one needs for its stores."""
    grid = scope.context.grid
    reduced = walk(x for fold in grid.nest.folds if fold.axis is axis and fold.at is None for x in fold.operands)
    stored = walk((s.value for s in grid.outline.later_stores(grid.dims[axis])), lambda node: axis not in node.axes)
    return {each for each in large_accesses(grid.nest) if isinstance(each, Load)} & set(reduced) & set(stored)


def masked(axis: Axis, values: Sequence[Value], otherwise: Sequence[Value], scope: Scope) -> Sequence[Value]:
    """`otherwise` where the block reaches beyond the axis."""
    conditions = tuple(scope.context.grid.inside([axis]))
    return (
        [where(Predicate(conditions), *pair) for pair in zip(values, otherwise, strict=True)] if conditions else values
    )


def combiner_function(combine: Combiner, scope: Scope) -> K.Function:
    body, dtypes = Scope(scope.context, ()), [result.dtype for result in combine.results]
    parameters = [K.Var(f"{side}{slot}", dtype) for side in "ab" for slot, dtype in enumerate(dtypes)]
    body.known = {Param(slot, each.dtype): each for slot, each in enumerate(parameters)}
    results = tuple(value(result, body) for result in combine.results)
    name = f"combine_{simple_op(combine) or 'tuples'}_{combine.key % 16**6:06x}"
    return K.Function(name, tuple(parameters), tuple(body.statements), results)


def reduced(how: K.Function | str, operands: Sequence[K.Expr], axis: Axis, scope: Scope) -> list[K.Expr]:
    """Down to scalars, if the blocks vary along no other axis."""
    position, shape = scope.frame.index(axis), operands[0].shape
    if any(side.size > 1 for side in shape if side.axis is not axis):
        return scope.unpack(K.Reduce(how, tuple(operands), position, keeps_rank=True))
    # Triton may flatten each block of a tuple in a different order, so only single elements are left to it.
    for each in [position] if len(shape) == 1 else [position, None] if len(operands) > 1 else [None]:
        operands = scope.unpack(K.Reduce(how, tuple(operands), each))
    return list(operands)


def _within_block(fold: Fold, operands: Sequence[K.Expr], scope: Scope) -> list[K.Expr]:
    if fold.axis not in scope.frame:
        return list(operands)
    if fold.order:
        return [ordered.within_block(fold, operands[0], combiner_function(fold.combine, scope), scope)]
    is_sum = simple_op(fold.combine) == "add" and operands[0].dtype.itemsize >= 4  # Triton would widen a narrower one
    return reduced("add" if is_sum else combiner_function(fold.combine, scope), operands, fold.axis, scope)
