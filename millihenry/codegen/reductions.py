"""Lowers reductions: within a block, and over a loop with an accumulator for each element of the block."""

from collections.abc import Callable, Sequence

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import ZERO, blocks, full, operand, value
from millihenry.codegen.scope import Scope
from millihenry.ir.folds import combined, simple_op
from millihenry.ir.index.atoms import Axis
from millihenry.ir.values import Combiner, Fold, Load, Param, Predicate, Value, const, walk, where
from millihenry.schedule.space import large_accesses


def reduction(fold: Fold, scope: Scope) -> list[K.Expr]:
    if scope.context.grid.modes[fold.axis] == "loop":
        loop(fold.axis, scope, [each for each in pending(fold.axis, scope) if each.height == fold.height])
        return scope.known[fold]
    assert fold.combine.identity is not None
    operands = masked(fold.axis, fold.operands, fold.combine.identity, scope)
    return _within_block(fold, blocks(operands, fold.axes | {fold.axis}, scope), scope)


def bind(axis: Axis, first: K.Expr, scope: Scope) -> None:
    """Gives the axis the positions of a block that starts at `first`."""
    grid, dtype = scope.context.grid, scope.context.index_dtype
    if axis in scope.frame:
        steps = scope.arange(axis, grid.blocks[axis])
        steps = steps.to(dtype) if dtype == torch.int64 else steps
        steps = grid.blocks[axis] - 1 - steps if axis in grid.mirrored else steps
        positions = steps if first == ZERO else first + steps
    else:
        positions = full(const(0, dtype)) if first == ZERO else first
    positions = K.broadcast(positions, scope.shape(axis.axes))  # a ragged axis varies with its extent too
    is_nested = scope.parent is not None and scope.parent.hoisted([axis]).axis is axis  # the outer loop needs its own
    shape = positions.shape
    variable = scope.fresh(f"{axis.name}_", dtype, shape) if is_nested else K.Var(axis.name, dtype, shape)
    scope.add(K.Assign((variable,), (positions,)))
    scope.known[axis], scope.firsts[axis] = variable, first


def pending(axis: Axis, scope: Scope) -> list[Fold]:
    """The reductions along `axis` that belong in this scope and are not computed yet."""
    grid = scope.context.grid
    return [
        fold
        for fold in grid.nest.folds
        if fold.axis is axis and fold.at is None and fold not in scope.known and scope.hoisted(fold.axes) is scope
        if all(grid.modes[free] != "loop" or scope.hoisted([free]).axis is free for free in fold.axes)
    ]


def loop(axis: Axis, scope: Scope, folds: list[Fold], body: Callable[[Scope], None] | None = None) -> None:
    """One pass along the axis, which serves several reductions and `body`."""
    context, grid = scope.context, scope.context.grid
    block, stop = grid.blocks[axis], operand(axis.extent, scope)
    if stop.shape:
        stop = scope.assign(K.Reduce("maximum", (stop,)), "j")
    inner, reread = scope.loop(axis), _reread(axis, scope)
    assert inner.counter is not None
    inner.evictions = dict.fromkeys(reread, "evict_first" if body else "evict_last")
    # A second pass starts where the first ended, which is what the cache is likeliest to hold.
    is_reversed = axis in grid.backward or (body and reread and not grid.outline.scans(grid.dims[axis]))
    bind(axis, inner.assign((stop - 1) // block * block - inner.counter, "j") if is_reversed else inner.counter, inner)
    totals = {fold: _accumulate(fold, scope, inner) for fold in folds}
    if body is not None:
        body(inner)
    if body is not None and context.in_place and scope.parent is None and grid.nest.folds:
        scope.add(K.Barrier())
    start = full(const(0, torch.int64)) if context.index_dtype == torch.int64 else ZERO
    if type(axis.extent) is int and axis.extent >= 2**31:  # Triton would take it as unsigned, and extend its sign
        stop = full(const(axis.extent, torch.int64))
    scope.add(K.For(inner.counter, start, stop, K.literal(block), grid.tiling.stages, tuple(inner.statements)))
    for fold in folds:
        scope.known[fold] = _within_block(fold, totals[fold], scope)


def _accumulate(fold: Fold, outer: Scope, inner: Scope) -> list[K.Var]:
    assert fold.combine.identity is not None
    axes = fold.axes | {fold.axis}
    totals = [outer.assign(full(start, outer.shape(axes)), "total") for start in fold.combine.identity]
    old = [inner.register(total, axes) for total in totals]
    new = masked(fold.axis, combined(fold.combine, old, fold.operands), old, inner)
    inner.add(K.Assign(tuple(totals), tuple(blocks(new, axes, inner))))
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
    is_sum = simple_op(fold.combine) == "add" and operands[0].dtype.itemsize >= 4  # Triton would widen a narrower one
    return reduced("add" if is_sum else combiner_function(fold.combine, scope), operands, fold.axis, scope)
