"""From an outline and its tiling to the kernel IR: numbers the programs, and puts each effect inside its loops."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.codegen import accesses, online, reductions, scans, sorts
from millihenry.codegen import kernel as K
from millihenry.codegen.grid import Grid
from millihenry.codegen.scalars import index, operand, value
from millihenry.codegen.scope import Context, Scope
from millihenry.codegen.skipping import any_live
from millihenry.ir.index.atoms import Axis, axes_of
from millihenry.ir.program import Check, Effect, Store, roots_of
from millihenry.ir.values import Apply, Fold, Load, Node, Sort, walk
from millihenry.schedule.dots import can_flatten
from millihenry.schedule.masks import shared_guards
from millihenry.schedule.space import Outline
from millihenry.schedule.tiling import Tiling


@dataclass(frozen=True)
class LoweredKernel:
    body: K.Body
    context: Context


def lower(outline: Outline, tiling: Tiling, index_dtype: torch.dtype, asserts: bool, in_place: bool) -> LoweredKernel:
    grid, looks_back = Grid(outline, tiling), "chain" in tiling.modes
    context = Context(grid, index_dtype, asserts, in_place, _LOWERINGS, scratch=int(looks_back))
    scope, program = Scope(context, grid.tiled), K.Var("program", index_dtype)
    for axis, mode in grid.modes.items():
        if mode != "loop":
            reductions.start(axis, operand(grid.start(axis), scope), scope)
    is_wanted = any_live(shared_guards(grid.nest, grid.tiles) if grid.dots else (), scope)
    before = len(scope.statements)
    _effects(grid.nest.effects, scope)
    if is_wanted:  # a tile of padding is left at once
        scope.statements[before:] = [K.If(is_wanted, tuple(scope.statements[before:]))]
    if tiling.persistent:
        outer = Scope(context, grid.tiled, numbers=scope.numbers)  # for what the loop's bound needs
        first, step, stop = K.PROGRAM_ID.to(index_dtype), K.PROGRAMS.to(index_dtype), index(grid.programs, outer)
        flatten = can_flatten(grid.factors, [axis for axis, mode in grid.modes.items() if mode == "loop"])
        turns = K.For(program, first, stop, step, tiling.stages, tuple(scope.statements), flatten=flatten)
        return LoweredKernel((*outer.statements, turns), context)
    # A program may wait only for those that have started, so with look-back they draw numbers as they start.
    number = K.Atomic("add", scans.SCRATCH, scans.SCRATCH, K.literal(1), None) if looks_back else K.PROGRAM_ID
    return LoweredKernel((K.Assign((program,), (number.to(index_dtype),)), *scope.statements), context)


def _fold(fold: Fold, scope: Scope) -> list[K.Expr]:
    return reductions.reduction(fold, scope) if fold.at is None else scans.scan(fold, scope)


_LOWERINGS: dict[type, Any] = {Load: accesses.load, Fold: _fold, Sort: sorts.sort, online.Running: online.so_far}


def _effects(effects: Sequence[Effect], scope: Scope, bound: frozenset[Axis] = frozenset()) -> None:
    """Loops first, then what needs none: by then the loops have computed its reductions on the side."""
    context, grid = scope.context, scope.context.grid
    scanned = {fold.at for fold in grid.nest.folds}
    by_loop: dict[Axis | None, list[Effect]] = {}
    for effect in effects:
        loops = [axis for axis in effect.axes if grid.modes[axis] == "loop" and axis not in bound]
        loops.sort(key=lambda axis: axis in scanned and not any(axis in axes_of(a.extent) for a in effect.axes))
        by_loop.setdefault(loops[0] if loops else None, []).append(effect)
    here = by_loop.pop(None, [])
    for axis, inner in by_loop.items():
        assert axis is not None
        needed = set(walk(root for effect in inner for root in roots_of(effect)))
        folds = [fold for fold in reductions.pending(axis, scope) if needed.isdisjoint([fold, grid.peak(fold)])]
        folds = [fold for fold in folds if grid.level(fold) == max(map(grid.level, folds))]
        reductions.loop(axis, scope, folds, functools.partial(_effects, inner, bound=bound | {axis}))
    framed = {effect: scope.framed(grid.frame(effect.axes)) for effect in here}
    for effect in here:
        for node in _ahead_of_branches(effect, framed[effect]):
            value(node, framed[effect])
    for effect in here:  # every load comes before the first store
        for root in roots_of(effect):
            value(root, framed[effect])
    if context.in_place and (len(here) > 1 or (here and grid.nest.folds and scope.parent is None)):
        scope.add(K.Barrier())
    checks = [effect for effect in here if isinstance(effect, Check)]
    for check in () if context.asserts else checks:
        accesses.report(check, framed[check])
    for effect in here:
        if isinstance(effect, Store):
            accesses.store(effect, framed[effect])
    accesses.assert_all(checks if context.asserts else (), scope)


def _ahead_of_branches(effect: Effect, scope: Scope) -> list[Node]:
    """Its loads, and then its scalars' divisions and roots. Those branch, and whole blocks would wait in registers."""
    nodes = () if scope.context.grid.nest.folds else list(walk(roots_of(effect)))
    branching = [x for x in nodes if isinstance(x, Apply) and x.op in ("div", "sqrt") and not scope.shape(x.axes)]
    return [*(x for x in nodes if isinstance(x, Load) and not x.inputs), *branching] if branching else []
