"""Merges nests that share reads or feed each other, in order of the bytes that it saves.

    for i in loops(8): m[i] = reduce(maximum, [x[i, r] for r in range(64)])
    for i, j in loops(8, 64): y[i, j] = x[i, j] - m[i]
becomes
    for i, j in loops(8, 64): y[i, j] = x[i, j] - reduce(maximum, [x[i, r] for r in range(64)])

The second nest's loads from the first are replaced by the stored expressions, which is sound for any two nests.
The result is kept if it computes no reduction twice, and, where it is less parallel, is estimated to be faster.
"""

import functools

from millihenry.compiler.passes.fusion.align_axes import aligned
from millihenry.compiler.passes.fusion.merging import Score, bytes_saved, merge_nests
from millihenry.ir.access import bytes_moved, inverse, points, windowed
from millihenry.ir.contraction import dots_in
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.atoms import Axis, estimate, varies
from millihenry.ir.index.ranges import interval
from millihenry.ir.inlining import Inliner, joined
from millihenry.ir.loops import moved
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Sort
from millihenry.schedule import estimates
from millihenry.schedule.reductions import is_underfilled
from millihenry.schedule.space import grid_axes
from millihenry.schedule.target import Target, target_of

MOST_NODES = 768  # Triton's time grows faster than a kernel: a search of 2,500 nodes takes it minutes
MOST_BUFFERS = 96  # far below CUDA's limit on a kernel's parameters
SERIAL_PER_FOLD = 4  # a store's serial loop may be this many times as long as the fold that it joins


def fuse(program: Program, score: Score = bytes_saved) -> Program:
    fused = once_per_form(functools.partial(_fused, program), program)

    def rule(first: Nest, second: Nest, _: object) -> Nest | None:
        merged = fused(first, second)
        return merged if isinstance(merged, Nest) else None

    return merge_nests(program, rule, score)


def why_apart(program: Program, first: Nest, second: Nest) -> str:
    """Why two nests of a fused program, of which the first comes earlier, are not one."""
    if not bytes_saved(first, second):
        return "they have no buffer in common"
    merged = _fused(program, first, second)
    return merged if isinstance(merged, str) else "another statement must run between them, or the score was against it"


def _fused(program: Program, first: Nest, second: Nest) -> Nest | str:
    """One nest for both, or the reason against it."""
    if dots_in(first) or dots_in(second):
        return "a matrix product fuses only where that is estimated to be faster"
    buffers = {*first.reads, *second.reads, *first.writes, *second.writes}
    if len(first.nodes) + len(second.nodes) > MOST_NODES or len(buffers) > MOST_BUFFERS:
        return "the kernel would be too large"
    siblings = first.stores and second.stores and set(first.writes).isdisjoint(second.reads)
    if siblings and 8 * bytes_saved(first, second) < min(bytes_moved(first), bytes_moved(second)):
        return "they share too few bytes to be worth keeping buffers alive for longer"
    is_looped = any(
        windowed(one) and other.folds and not one.folds for one, other in ((first, second), (second, first))
    )
    if (is_looped and not shares_windows(first, second)) or not windowed(second).isdisjoint(first.writes):
        return "overlapping windows are tiled for the loads that they share"
    first, second = _as_epilogue(first, second) or aligned(first, second, program)
    merged = join(first, second)
    if merged is None:
        return "a program would need what other programs compute"
    if not _scans_fit(merged, target_of(program)):
        return "their scans cannot share a loop"
    if not _keeps_folds_parallel(merged, first, second):
        return "their shapes differ, or parallelism would be lost"
    return (
        merged if _is_faster(merged, first, second, program) else "so much parallelism would be lost that it is slower"
    )


def shares_windows(first: Nest, second: Nest) -> bool:
    """Whether the second reads the first's result, and windows of the same buffers, which one kernel could share."""
    return (
        bool(windowed(first)) and windowed(first) <= windowed(second) and not {*first.writes}.isdisjoint(second.reads)
    )


def _as_epilogue(first: Nest, second: Nest) -> tuple[Nest, Nest] | None:
    """An elementwise reader of a ragged store, which covers its buffer exactly once, can run over that store's axes."""
    for store in first.stores:
        if (
            store.base is None
            and not store.guard
            and any(varies(axis.extent) for axis in store.axes)
            and not second.folds
        ):
            for each in second.loads:
                axes = [index for index in each.index if index != 0]
                covers = all(set(axes) == {a for a in effect.axes if a.extent != 1} for effect in second.effects)
                whole = all(getattr(i, "extent", 1) == n for i, n in zip(each.index, each.buffer.shape, strict=True))
                if each.buffer is store.buffer and covers and whole and len(set(axes)) == len(axes):
                    indices = dict.fromkeys(second.axes, 0) | {
                        a: i for a, i in zip(each.index, store.index, strict=True) if a != 0
                    }
                    return first, moved(second, indices, dict.fromkeys(second.axes, store.axes))
    return None


def join(first: Nest, second: Nest) -> Nest | None:
    """One nest for two on common axes, if each program would read back only what it has itself computed."""
    if any(
        base in (*other.reads, *other.writes)
        for nest, other in ((first, second), (second, first))
        for _, base in nest.bases
    ):
        return None
    stores = {store.buffer: store for store in first.stores}
    fed = [each for each in second.loads if each.buffer in stores]
    points_read = []
    for each in fed:
        store = stores[each.buffer]
        same = each.index == store.index and store.base is None and not store.guard
        if (point := {} if same else inverse(store, each.index)) is None:
            return None
        points_read.append(point)
    effects = (second.rebuilt(Inliner(stores)) if fed else second).effects
    merged = Nest((*first.effects, *effects), joined(first.origins, second.origins))
    rows = grid_axes(merged)
    for point in points_read:
        if any(index != axis if axis in rows else index in rows for axis, index in point.items()):
            return None
    return (
        merged
        if len(merged.folds) <= len(first.folds) + len(second.folds) + sum(fold.at is not None for fold in first.folds)
        else None
    )


def _scans_fit(nest: Nest, target: Target) -> bool:
    """Each scan is read along one axis of its own length; scans both ways need the row in registers."""
    scans = [fold for fold in nest.folds if fold.at is not None]
    for scan in scans:
        if isinstance(scan, Sort):  # at one position, or along an axis of any length that a block can hold
            length = scan.at.extent if isinstance(scan.at, Axis) else None
            if varies(scan.at) and (length is None or varies(length) or interval(length)[1] > target.row):
                return False
        elif not isinstance(scan.at, Axis) or scan.at.extent != scan.axis.extent:
            return False
        if any(scan.at in operand.axes and scan.at is not scan.axis for operand in scan.operands):
            return False
        opposed = any(other.reverse != scan.reverse and other.axis.extent == scan.axis.extent for other in scans)
        if opposed and 4 * interval(scan.axis.extent)[1] > target.row:
            return False
    return True


def _keeps_folds_parallel(merged: Nest, first: Nest, second: Nest) -> bool:
    """Whether only a part without reductions gives up parallel axes, and every store is made once."""
    rows = grid_axes(merged)
    if not merged.folds:
        # One domain, which checks may cover in part. Ragged loops stay as they were.
        widest = max((grid_axes(part) for part in (first, second)), key=len)
        return rows == widest and all(grid_axes(part) == rows for part in (first, second) if part.stores)
    parts = (part for part in (first, second) if part.folds or part.stores)
    return all(grid_axes(part) == rows if part.folds else rows <= grid_axes(part) for part in parts)


def _is_faster(merged: Nest, first: Nest, second: Nest, program: Program) -> bool:
    """It moves fewer bytes, so it takes pricing only if the parallel axes that are left do not fill the GPU."""
    rows = grid_axes(merged)
    serial = [{*each.axes} - rows for part in (first, second) if grid_axes(part) - rows for each in part.effects]
    if not serial or not merged.folds:
        return True
    if max(map(points, serial)) > SERIAL_PER_FOLD * max(estimate(fold.axis.extent) for fold in merged.folds):
        return False
    if not is_underfilled(merged, program):
        return True
    if not first.folds or {*first.writes}.isdisjoint(second.reads):
        return False  # `split_reductions` can join these, and keep them parallel
    if any(type(axis.extent) is not int for axes in serial for axis in axes):
        return False  # the loops may grow without bound
    # Apart they could be split, and would then come close to their floors.
    apart = estimates.floor(first, program) + estimates.floor(second, program) + target_of(program).launch_seconds
    return estimates.seconds(merged, program) < apart and estimates.is_priced(merged, program)
