"""Has a kernel that computes a product's tiles anyway add them up by atomics, where that spares another pass over them.

    for i, j in loops(64, 64): db[i, j] = reduce(add, [ds(b, i, j) for b in range(8)])
    for b, i, e in loops(8, 64, 16): dq[b, i, e] = reduce(add, [ds(b, i, j) * k[b, j, e] for j in range(64)])
becomes
    for b, i in loops(8, 64):
        for j in loops(64): total[i, j] += ds(b, i, j)
        for e in loops(16): dq[b, i, e] = reduce(add, [ds(b, i, j) * k[b, j, e] for j in range(64)])
    for i, j in loops(64, 64): db[i, j] = total[i, j]

The order of the terms then differs from run to run.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from millihenry.compiler.passes.fusion.align_axes import aligned
from millihenry.compiler.passes.fusion.chunked_rows import shares_enough
from millihenry.compiler.passes.fusion.fuse import MOST_NODES, join
from millihenry.compiler.passes.fusion.merging import merge_nests
from millihenry.ir.access import inverse, points
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.folds import simple_op
from millihenry.ir.index.atoms import Axis, varies
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import fresh_names, per_nest, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import Buffer, Fold, const, load
from millihenry.schedule import estimates
from millihenry.schedule.target import target_of

# The totals' share of the L2 cache. With more they go to memory, and with less the programs queue for the same lines.
LEAST_SHARE, MOST_SHARE = 1 / 256, 1 / 4


def atomic_sums(program: Program, allowed: bool = True) -> Program:
    names = fresh_names(program, "total")
    for nest in program.nests if allowed else ():
        if (fold := _sum_of_tiles(nest, program)) and nest in program.body:  # it may have become a host
            program = _hosted(nest, _by_atomics(nest, fold, names), program) or program
    return program


def _sum_of_tiles(nest: Nest, program: Program) -> Fold | None:
    """The nest's one fold that is no dot, if it adds up the results of the dots, element by element."""
    dots, summing = dots_in(nest), [store for store in nest.stores if store.value.height]
    match [fold for fold in nest.folds if fold not in dots], summing:
        case [fold], [store] if dots and len(nest.effects) == len(nest.writes) and not nest.bases and not nest.sizes:
            axes = {axis for axis in store.axes if axis.extent != 1}
            is_plain = fold.at is None and not fold.order and simple_op(fold.combine) == "add"
            is_inside = all(fold.axis in dot.axes and dot.axes - {fold.axis} <= axes for dot in dots)
            is_tiled = all(x.m | x.n <= axes | {fold.axis} for x in filter(None, map(as_dot, dots)))
            is_regular = fold.axes == axes and not any(varies(axis.extent) for axis in (*axes, fold.axis))
            fits = LEAST_SHARE <= 4 * points(axes) / target_of(program).l2_bytes <= MOST_SHARE
            if is_plain and is_inside and is_tiled and is_regular and fits and fold.operands[0].dtype == torch.float32:
                return fold
    return None


def _by_atomics(nest: Nest, fold: Fold, names: Iterator[str]) -> list[Nest]:
    """The stores that need no sum, the zeros, the additions, and what is done with the totals."""
    plain, summing = ([x for x in nest.stores if bool(x.value.height) == wanted] for wanted in (False, True))
    sides = {axis for found in filter(None, map(as_dot, dots_in(nest))) for axis in found.m | found.n}
    axes = tuple(sorted((axis for axis in summing[0].axes if axis in fold.axes), key=sides.__contains__))
    zeros, each = stored(next(names), axes, const(0, torch.float32)), Axis(next(unused_names(nest)), fold.axis.extent)
    total = Buffer(next(names), torch.float32, zeros.buffer.shape, "")
    term = substitute(fold.operands[0], {fold.axis: each})
    adding = replace(zeros, buffer=total, axes=(each, *axes), value=term, base=zeros.buffer, combine="add")
    rest = with_results(Nest(tuple(summing), nest.origins), {fold: [load(total, axes)]})
    return [*(Nest((store,), nest.origins) for store in (*plain, zeros, adding)), rest]


def _hosted(nest: Nest, parts: list[Nest], program: Program) -> Program | None:
    """With the additions in the kernel to which they add the least time, if that is less than the nest takes."""
    *earlier, adding, rest = parts
    spared = estimates.seconds(nest, program) - sum(estimates.floor(each, program) for each in (*earlier, rest))
    # What the nest stores, its sum computes for itself. So must the host, or the two would share no terms.
    inliner = Inliner({x.buffer: x for x in nest.stores if not x.value.height and inverse(x, x.index) is not None})

    def joined(first: Nest, second: Nest, _: Collection[Buffer] = ()) -> Nest | None:
        first, second = first.rebuilt(inliner), second.rebuilt(inliner)
        return join(*aligned(first, second, program)) if {*first.writes}.isdisjoint(second.reads) else None

    def gain(host: Nest) -> float:
        merged = joined(host, adding) if len(host.nodes) + len(adding.nodes) <= MOST_NODES else None
        return spared + estimates.seconds(host, program) - estimates.seconds(merged, program) if merged else 0

    gains = {x: gain(x) for x in program.nests if x is not nest and dots_in(x) and shares_enough(x, nest)}
    apart = per_nest(program, lambda each: parts if each is nest else each)
    for host in sorted((host for host in gains if gains[host] > 0), key=gains.__getitem__, reverse=True):
        result = merge_nests(apart, joined, lambda *pair: {*pair} == {host, adding})  # noqa: B023
        if len(result.body) < len(apart.body):
            return result
    return None
