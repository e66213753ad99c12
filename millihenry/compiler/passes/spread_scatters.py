"""Privatises a scatter of many updates to few addresses, such as a histogram, to cut contention between atomics.

    for e in loops(n): y[k[e]] += u[e]
becomes
    for e in loops(n): copies[e // 32 % 64, k[e]] += u[e]
    y[i] = base[i] + reduce(add, [copies[c, i] for c in range(64)])

The copies are small enough to stay in the cache.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from millihenry.ir.access import points
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import floordiv, loops, maximum, minimum, mod
from millihenry.ir.index.atoms import Axis, axes_of, estimate, indirects_of, varies
from millihenry.ir.loops import fresh_names, per_nest
from millihenry.ir.ops import HALVES
from millihenry.ir.program import Nest, Program, Statement, Store
from millihenry.ir.values import Buffer, apply, load, neutral
from millihenry.schedule.target import target_of
from millihenry.schedule.tiling import WARP, power_of_two

UPDATES_PER_COPY = 32  # of an address, on average: what makes filling and reading a copy cheap beside them
FEWEST_COPIES = 4
MOST_COPIES = 512


def spread_scatters(program: Program) -> Program:
    names = fresh_names(program, "copies")
    return per_nest(program, lambda nest: _privatised(nest, program, names))


def _privatised(nest: Nest, program: Program, names: Iterator[str]) -> list[Statement]:
    if len({*nest.writes}) != 1 or any(varies(axis.extent) for axis in nest.axes):
        return [nest]
    first, target = nest.stores[0], target_of(program)
    buffer, base, combine = first.buffer, first.base, first.combine
    choosing = [axis for axis in first.axes if axis in axes_of(*indirects_of(*first.index))]
    if base is None or combine is None or not choosing or buffer.dtype in (*HALVES, torch.bool) or not buffer.shape:
        return [nest]
    updates, size = sum(points(store.axes) for store in nest.stores), max(estimate(buffer.numel), 1)
    cached = target.l2_bytes // 24  # elements: a sixth of the cache, in float32
    room = min(updates // UPDATES_PER_COPY, cached) // size
    wanted, start = min(power_of_two(room + 1) // 2, MOST_COPIES), neutral(combine, buffer.dtype)
    if wanted < FEWEST_COPIES or updates < target.processors * target.block or start is None:
        return [nest]
    count = maximum(minimum(wanted, floordiv(cached, maximum(buffer.numel, 1))), 1)  # a size may far exceed its hint

    blank, copies = (Buffer(next(names), buffer.dtype, (count, *buffer.shape), "") for _ in range(2))
    which = mod(floordiv(max(choosing, key=lambda axis: estimate(axis.extent)), WARP), count)
    updates_of_copies = (
        replace(each, buffer=copies, index=(which, *each.index), base=blank) if isinstance(each, Store) else each
        for each in nest.effects
    )
    every, axes, copy = loops(blank.shape), loops(buffer.shape), Axis("copy", count)
    total = apply(combine, load(base, axes), reduce_by(combine, copy, load(copies, (copy, *axes))))
    steps = (Store(blank, every, every, start),), tuple(updates_of_copies), (Store(buffer, axes, axes, total),)
    return [Nest(effects, nest.origins) for effects in steps]
