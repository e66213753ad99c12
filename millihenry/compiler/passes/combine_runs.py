"""Pre-aggregates atomics: adds up neighbouring updates of a scatter that have the same index.

    for e in loops(n): y[k[e]] += u[e]
becomes
    if k[2 * e] != k[2 * e + 1]: y[k[2 * e]] += u[2 * e]
    y[k[2 * e + 1]] += where(k[2 * e] == k[2 * e + 1], u[2 * e] + u[2 * e + 1], u[2 * e + 1])

but in runs of eight. Where rows are wide and many, the updates are first sorted by index, so that repeats are adjacent.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from millihenry.compiler.passes.fusion.fuse import MOST_NODES
from millihenry.ir.access import points
from millihenry.ir.index.arithmetic import Guard, ceildiv, guard, minimum, normal, prod, unflatten
from millihenry.ir.index.atoms import Axis, axes_of, estimate, indirects_of, varies
from millihenry.ir.loops import fresh_names, moved, unused_names
from millihenry.ir.program import Call, Effect, Nest, Origin, Program, Statement, Store
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Buffer, Value, apply, cast, holds, index_value, indirect, load, where
from millihenry.schedule.target import target_of

RUN = 8  # updates that a thread takes in turn


def combine_runs(program: Program) -> Program:
    names, strides = fresh_names(program, "order"), dict(program.strides)
    body: list[Statement] = []
    for statement in program.body:
        found = _flattened(statement, program) if isinstance(statement, Nest) else None
        if found is not None:
            nest, axis = found
            (store,), target = nest.stores, target_of(program)
            width = points(store.axes) // max(estimate(axis.extent), 1)
            if 2 * width >= target.block and points(store.axes) >= 256 * target.processors * target.block:
                sorting, nest = _sorted(nest, axis, names)
                strides.update({buffer: (1,) for each in sorting for buffer in each.writes})
                body += sorting
            statement = _in_runs(nest, axis)
        body.append(statement)
    return replace(program, body=tuple(body), strides=strides)


def _flattened(nest: Nest, program: Program) -> tuple[Nest, Axis] | None:
    """The nest with one axis for the updates, if it is a large scatter whose index takes them only through loads."""
    if (
        len(nest.stores) != 1
        or nest.stores[0].combine is None
        or nest.folds
        or RUN * len(nest.nodes) > MOST_NODES
        or any(varies(a.extent) for a in nest.axes)
    ):
        return None
    (store,) = nest.stores
    symbols = indirects_of(*store.index)
    plain = axes_of(*(index for index in store.index if index not in symbols))
    updates = [axis for axis in store.axes if axis in axes_of(*symbols)]
    large = points(store.axes) >= RUN * target_of(program).processors * target_of(program).block
    if not updates or not large or not plain.isdisjoint(updates) or store.guard:
        return None
    extents = [axis.extent for axis in updates]
    flat = Axis(next(unused_names(nest)), prod(extents))
    return moved(nest, dict(zip(updates, unflatten(flat, extents), strict=True)), dict.fromkeys(updates, (flat,))), flat


def _sorted(nest: Nest, axis: Axis, names: Iterator[str]) -> tuple[list[Statement], Nest]:
    symbol = indirects_of(*nest.stores[0].index)[0]
    # Any order will do, so keys may wrap. The last rows come first: filling the base has just left them in the cache.
    narrow = torch.int16 if type(symbol.below) is int and symbol.below <= 1 << 16 else torch.int32
    keys, order = (Buffer(next(names), dtype, (axis.extent,), "") for dtype in (narrow, torch.int64))
    origin = Origin("aten.sort.default", nest.origins[-1].line if nest.origins else "")
    return [
        Nest(
            (Store(keys, (axis,), (axis,), cast(index_value(symbol.below - 1 - symbol - (1 << 15)), narrow)),),
            nest.origins,
        ),
        Call("aten.sort.default", (keys,), (), (None, order), "library", origin),
    ], moved(nest, {axis: indirect(load(order, [axis]), axis.extent)}, {axis: (axis,)})


def _in_runs(nest: Nest, axis: Axis) -> Nest:
    (store,) = nest.stores
    assert store.combine is not None
    group = Axis(axis.name, ceildiv(axis.extent, RUN))
    effects: list[Effect] = []
    steps: list[tuple[Store, list[Value], Guard]] = []
    for step in range(RUN):
        # A step past the end repeats the last update's loads and checks, and stores nothing.
        move = Substitution({axis: minimum(group * RUN + step, axis.extent - 1)})
        copies = [e.rebuilt(move, tuple(group if a is axis else a for a in e.axes)) for e in nest.effects]
        effects += (copy for copy in copies if not isinstance(copy, Store))
        real = guard(axis.extent - 1 - group * RUN - step)
        steps += (
            (copy, [move.value(symbol.source) for symbol in indirects_of(*store.index)], real)
            for copy in copies
            if isinstance(copy, Store)
        )
    total = steps[0][0].value
    for (update, keys, real), (following, next_keys, next_real) in itertools.pairwise(steps):
        continues = functools.reduce(
            Value.__and__, map(functools.partial(apply, "eq"), keys, next_keys), holds(next_real)
        )
        ends = normal(indirect(cast(~continues, torch.int32), 2) - 1)
        effects.append(replace(update, value=total, guard=guard(*real, ends)))
        total = where(continues, apply(store.combine, total, following.value), following.value)
    effects.append(replace(steps[-1][0], value=total, guard=steps[-1][2]))
    return Nest(tuple(dict.fromkeys(effects)), nest.origins)
