"""Unroll and jam: where neighbouring windows overlap, has one thread take several, so that they share their loads.

    for i, j in loops(8, 64): y[i, j] = x[i, j] + x[i + 1, j] + x[i + 2, j]
becomes
    for i, j in loops(4, 64):
        y[2 * i, j] = x[2 * i, j] + x[2 * i + 1, j] + x[2 * i + 2, j]
        y[2 * i + 1, j] = x[2 * i + 1, j] + x[2 * i + 2, j] + x[2 * i + 3, j]

A reduction over windows takes several terms a step in the same way. A small operand that a row of results would read at
a stride, as the weights of a channels-last convolution, is first copied and widened, to be read in vectors.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from millihenry.compiler.passes.fusion.fuse import shares_windows
from millihenry.ir.access import (
    Access,
    access_bytes,
    address_of,
    buffer_bytes,
    bytes_moved,
    points,
    stride_along,
    windowed,
)
from millihenry.ir.contraction import contraction
from millihenry.ir.folds import combined, reduce
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.arithmetic import dense_strides, exact_quotient, loops, prod, unflatten
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, Mod, atoms_of, axes_of, estimate, varies
from millihenry.ir.loops import fresh_names, moved, per_nest, stored, with_results
from millihenry.ir.ops import HALVES
from millihenry.ir.program import Nest, Origin, Program, Store
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.values import Apply, Buffer, Fold, Value, apply, cast, load
from millihenry.schedule.space import large_accesses, parallel_axes
from millihenry.schedule.target import target_of

FACTORS = (2, 3, 4, 7, 8)
MOST_COPIES = 8
MOST_LOADS = 32  # that a thread's registers hold, unless one window alone has nearly as many
LEAST_GAIN = 1.25  # in shifted loads for each result
LEAST_RUN = 32  # contiguous bytes that each copy must keep
LEAST_LAUNCHES = 2  # that a kernel's traffic must be worth, if one is spent on a copy for it


def unroll_windows(program: Program) -> Program:
    names, strides = fresh_names(program, "turned"), dict(program.strides)
    program = replace(program, strides=strides)

    # These are still apart only if their sums must be split. `split_reductions` joins them, unless their steps differ.
    writers = {buffer: nest for nest in program.nests if windowed(nest) and not nest.folds for buffer in nest.writes}
    pairs = (
        (writers[buffer], nest) for nest in program.nests if nest.folds for buffer in writers.keys() & {*nest.reads}
    )
    waiting = {nest for pair in pairs if shares_windows(*pair) for nest in pair}
    jammed = once_per_form(functools.partial(_jammed, program), program)

    def unrolled(nest: Nest) -> Sequence[Nest]:
        is_plain = len(nest.stores) == len(nest.effects) and not nest.bases
        if not is_plain or not windowed(nest) or any(varies(axis.extent) for axis in nest.axes):
            return [nest]
        most_copies = 1 if nest in waiting else MOST_COPIES
        *copies, nest = _with_turned_operands(nest, program, names, strides)
        return [*copies, jammed(nest, max(MOST_LOADS, 3 * len(nest.loads) // 2), most_copies)]

    return per_nest(program, unrolled, with_dots=False)


def _jammed(program: Program, nest: Nest, most_loads: int, most_copies: int) -> Nest:
    """Along the axis that saves the most loads, and then along others. There must still be work for every SM."""
    target, work = target_of(program), max(points(each.axes) for each in nest.loads)
    buffers = windowed(nest)

    def shifted(way: Nest) -> int:
        return sum(each.buffer in buffers for each in way.loads)

    counts = [n for n in FACTORS if n <= most_copies and work >= 2 * n * target.processors * target.block]
    ways = [
        (len(way.loads) / count, count, way)
        for count in counts
        for way in (_along_folds if nest.folds else _along_axes)(nest, count, program)
        if len(way.loads) <= most_loads and LEAST_GAIN * shifted(way) <= count * shifted(nest)
    ]
    if not ways:
        return nest
    _, count, best = min(ways, key=lambda way: way[:2])
    return _jammed(program, best, most_loads, most_copies // count)


def _keeps_runs(nest: Nest, move: Substitution, program: Program) -> bool:
    """Whether one step, from the origin, leaves each large access where it is or takes it far enough."""

    def is_far(access: Access) -> bool:
        address = address_of(access, program)
        origin = Substitution(dict.fromkeys(axes_of(address), 0))
        step = estimate(origin.index(move.index(address)) - origin.index(address))
        return step == 0 or abs(step) * access.buffer.dtype.itemsize >= LEAST_RUN

    return all(map(is_far, large_accesses(nest)))


def _along_axes(nest: Nest, count: int, program: Program) -> Iterator[Nest]:
    for axis in nest.axes:
        steps = exact_quotient(axis.extent, count)
        is_shared = all(axis in store.axes for store in nest.stores)
        if steps is not None and is_shared and _keeps_runs(nest, Substitution({axis: 1}), program):
            yield _copied(nest, axis, *_steps(axis, count, steps, 1))


def _along_folds(nest: Nest, count: int, program: Program) -> Iterator[Nest]:
    """Along each digit of their axis, if they are plain reductions of the whole nest. Stores beside them keep step."""
    axis = nest.folds[0].axis
    if any(f.axis is not axis or f.at is not None or f.height > 1 for f in nest.folds) or varies(axis.extent):
        return
    if any(fold.order for fold in nest.folds):
        return
    beside = [each for each in nest.axes if each.extent == axis.extent and each not in parallel_axes(nest)]
    digits = (atom.left if isinstance(atom, Mod) else atom for atom in atoms_of(*nest.indices))
    for unit in dict.fromkeys(
        [1, *(each.right for each in digits if isinstance(each, FloorDiv) and each.left is axis)]
    ):
        steps = exact_quotient(axis.extent, count * unit)
        if steps is not None and _keeps_runs(nest, Substitution(dict.fromkeys([axis, *beside], unit)), program):
            outer, moves = _steps(axis, count, steps, unit)
            way = with_results(nest, {fold: reduce(fold.combine, outer, _terms(fold, moves)) for fold in nest.folds})
            for each in beside:
                way = _copied(way, each, *_steps(each, count, steps, unit))
            yield way


def _steps(axis: Axis, count: int, steps: Index, unit: Index) -> tuple[Axis, list[Substitution]]:
    """A shorter axis, and the positions, `unit` apart, that each of its steps stands for."""
    outer = Axis(axis.name, prod([steps, unit]))
    high, low = unflatten(outer, [steps, unit])
    return outer, [Substitution({axis: (count * high + n) * unit + low}) for n in range(count)]


def _copied(nest: Nest, axis: Axis, outer: Axis, moves: Sequence[Substitution]) -> Nest:
    copies = (moved(nest, move, {axis: (outer,)}) for move in moves)
    return Nest(tuple(dict.fromkeys(effect for copy in copies for effect in copy.effects)), nest.origins)


def _terms(fold: Fold, moves: Sequence[Substitution]) -> Sequence[Value]:
    def add(total: Sequence[Value], term: Sequence[Value]) -> Sequence[Value]:
        if contraction(fold) and isinstance(term[0], Apply) and term[0].op == "mul":
            return [apply("fma", *term[0].operands, total[0])]
        return combined(fold.combine, total, term)

    return functools.reduce(add, ([*map(move.value, fold.operands)] for move in moves))


def _with_turned_operands(
    nest: Nest, program: Program, names: Iterator[str], strides: dict[Buffer, tuple[Index, ...]]
) -> list[Nest]:
    """The copies, whose layouts it adds to `strides`, and then the nest."""
    target, large = target_of(program), large_accesses(nest)
    if bytes_moved(nest) < LEAST_LAUNCHES * target.launch_seconds * target.bandwidth:
        return [nest]
    rows = {axis for each in large for axis in each.axes if stride_along(address_of(each, program), axis) == 1}
    copies, changes = dict[Buffer, Store](), dict[Value, Value]()
    for each in nest.loads:
        old, dims = each.buffer, [dim for dim, index in enumerate(each.index) if not rows.isdisjoint(axes_of(index))]
        is_small = 64 * buffer_bytes(old) <= access_bytes(large[0]) and not each.inputs
        if is_small and len(dims) == 1 and program.strides_of(old)[dims[0]] != 1 and old not in copies:
            axes = loops(old.shape)
            copies[old] = stored(
                next(names), axes, cast(load(old, axes), torch.float32 if old.dtype in HALVES else old.dtype)
            )
            strides[copies[old].buffer] = dense_strides(old.shape, sorted(range(len(axes)), key=dims.__contains__))
        if old in copies and not each.inputs:
            wide = load(copies[old].buffer, each.index, each.guard)
            changes |= {each: cast(wide, each.dtype), cast(each, wide.dtype): wide}
    return [*(Nest((store,), (Origin("copy"),)) for store in copies.values()), nest.rebuilt(Rewriter(changes))]
