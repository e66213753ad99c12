"""Fuses matrix products with their neighbours where that is estimated to be faster, and gives the rest to cuBLAS.

    c[i, j] = bf16(reduce(add, [f32(a[i, k]) * f32(b[k, j]) for k in range(64)])); y[i, j] = tanh(c[i, j])
becomes either
    y[i, j] = tanh(bf16(reduce(add, [f32(a[i, k]) * f32(b[k, j]) for k in range(64)])))
or
    c = aten.mm.default(a, b); y[i, j] = tanh(c[i, j])

Substitution is always sound, whatever it computes twice. Only the estimates decide.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from millihenry.compiler.passes.fusion.align_axes import aligned
from millihenry.compiler.passes.fusion.factor_sums import factored
from millihenry.compiler.passes.fusion.fuse import MOST_BUFFERS, MOST_NODES, fuse, join
from millihenry.compiler.passes.fusion.merging import bytes_saved, merge_nests
from millihenry.compiler.passes.fusion.picks import met_by_their_picks
from millihenry.compiler.passes.fusion.plans import Measure, Mode, Planner, margin, without_checks
from millihenry.compiler.passes.fusion.recompute_products import recompute_products
from millihenry.compiler.passes.fusion.reduce_in_tiles import reduce_in_tiles
from millihenry.compiler.passes.fusion.scattered_rows import over_scattered_rows, scattered_row
from millihenry.compiler.passes.unroll_pieces import side_by_side
from millihenry.ir.access import inverse, points, windowed
from millihenry.ir.contraction import contraction, dots_in
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.atoms import indirects_of, varies
from millihenry.ir.inlining import Inliner, joined
from millihenry.ir.loops import padded, per_nest
from millihenry.ir.program import Call, Nest, Program, Statement, Store
from millihenry.ir.values import Buffer
from millihenry.schedule.space import grid_axes, independent_parts

# Of a product's time. A prologue that was to save a thirtieth cost a third, since it changed how the tiles were held.
LEAST_PROLOGUE = 0.05


def fuse_contractions(
    program: Program, mode: Mode = "auto", split_k: bool = True, measure: Measure | None = None
) -> Program:
    if not any(contraction(fold) for nest in program.nests for fold in nest.folds):
        return program
    planner = Planner(replace(program, outputs=(program.outputs, *met_by_their_picks(program))), mode, split_k, measure)

    def planned(nest: Nest) -> Sequence[Statement]:
        return planner.statements(nest) if any(map(contraction, nest.folds)) else (nest,)

    result = _with_shared_copies(per_nest(fused(planner), planned), {*planner.copies.values()})
    seen = (buffer for call in result.body if isinstance(call, Call) for buffer in (*call.reads, *call.writes))
    strides = {**{buffer: result.strides_of(buffer) for buffer in seen}, **result.strides}
    return replace(result, outputs=program.outputs, strides=strides)


def _with_shared_copies(program: Program, copies: set[Store]) -> Program:
    """Each copy that plans ask for is made once, and if possible by the kernel that computes its source."""
    waiting, staged = set(copies), {store.buffer for store in copies}

    def once(nest: Nest) -> list[Nest]:
        effects = tuple(each for each in nest.effects if each in waiting or each not in copies)
        waiting.difference_update(effects)
        return [nest if effects == nest.effects else Nest(effects, nest.origins)] * bool(effects)

    def score(first: Nest, second: Nest) -> float:
        return bytes_saved(first, second) * (staged.issuperset(second.writes) and {*second.reads} <= {*first.writes})

    return fuse(per_nest(program, once), score) if copies else program


def fused(planner: Planner) -> Program:
    """Its nests are yet to be planned."""
    if_faster = once_per_form(functools.partial(_if_faster, planner), planner.program)

    def score(first: Nest, second: Nest) -> float:
        return bytes_saved(first, second) if dots_in(first) or dots_in(second) else 0

    def merged(program: Program) -> Program:
        program = merge_nests(program, if_faster, score)
        return program if planner.mode == "library" else reduce_in_tiles(program, planner)

    def is_faster(new: Program, old: Program, leeway: float) -> bool:
        plans = [merged(each).nests for each in (new, old)]
        spared = {b for nest in old.nests for b in nest.writes} - {b for nest in new.nests for b in nest.writes}
        leeway = leeway if any(spared.intersection(nest.writes) for nest in plans[1]) else 1  # it is for the memory
        new_times, old_times = ([planner.best(nest).times for nest in nests] for nests in plans)
        totals = (map(sum, zip(*times, strict=True)) for times in (new_times, old_times))
        return all(after < leeway * before for after, before in zip(*totals, strict=True))

    return merged(planner.program if planner.mode == "library" else recompute_products(planner.program, is_faster))


def _if_faster(planner: Planner, first: Nest, second: Nest, dead: Collection[Buffer]) -> Nest | None:
    if any(windowed(nest) and not dots_in(nest) for nest in (first, second)):
        return None  # no estimate knows of the loads that windows share in a kernel of their own
    merged = _merged(first, second, dead, planner.program)
    if merged is None or not dots_in(merged) or len(independent_parts(merged)) > 1:  # such parts could not use TMA
        return None
    merged = merged if planner.mode == "library" else factored(merged)
    parts = [planner.best(nest) for nest in (first, second)]
    if not dots_in(first) and parts[0].times[0] < LEAST_PROLOGUE * parts[1].times[0] < math.inf:
        return None
    if planner.mode == "library" and any(plan.is_library for plan in parts):
        return None
    needed = math.sqrt(max(map(margin, parts)))  # about half of the time at stake is the library's
    times = zip(planner.best(merged).times, *(plan.times for plan in parts), strict=True)
    return merged if all(needed * together < one + other for together, one, other in times) else None


def _merged(first: Nest, second: Nest, dead: Collection[Buffer], program: Program) -> Nest | None:
    """Its checks keep their own axes, until a plan takes them out."""
    buffers = {*first.reads, *second.reads, *first.writes, *second.writes}
    if len(first.nodes) + len(second.nodes) > MOST_NODES or len(buffers) > MOST_BUFFERS:
        return None
    row = scattered_row(first, second) if dots_in(first) else None
    scatters = (store for store in (*first.stores, *second.stores) if store.base is not None)
    if any(store.base in first.writes or (row is None and not _fills_rows(store)) for store in scatters):
        return None
    (earlier, first), (later, second) = without_checks(first), without_checks(second)
    second = padded(second) or second
    is_regular = not any(varies(axis.extent) for axis in (*first.axes, *second.axes))
    if not (first.stores and second.stores and is_regular) or any(
        f.at is not None for f in (*first.folds, *second.folds)
    ):
        return None
    if any(buffer in first.writes for check in later for buffer in check.reads):
        return None
    if len(first.writes) < len(first.stores):  # several stores share out a buffer
        return None
    if row is not None:
        merged = over_scattered_rows(first, side_by_side(second, program), row, dead)
    elif {*first.writes} <= {*dead} and all(inverse(store, store.index) is not None for store in first.stores):
        merged = second.rebuilt(Inliner({store.buffer: store for store in first.stores}))
    else:
        merged = join(*aligned(first, second, program))
    if merged is None:
        return None
    if any(len(dots_in(each)) > 1 and _rows(merged) < _rows(each) for each in (first, second)):
        return None  # its tiles would take turns in one program, in loops that masks could no longer bound
    checks = (check for nest in (*earlier, *later) for check in nest.effects)
    return Nest((*checks, *(s for s in merged.stores if s.buffer not in dead)), joined(first.origins, second.origins))


def _rows(nest: Nest) -> int:
    return points(grid_axes(nest))


def _fills_rows(store: Store) -> bool:
    """Whether it writes jagged rows, which do not overlap."""
    lengths = indirects_of(*store.axes, *store.guard)
    return not store.combine and any(varies(each.below) for each in lengths)
