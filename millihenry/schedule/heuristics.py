"""Chooses the tiling of a memory-bound kernel, by rules: what stays in registers, then the warps, then the blocks."""

import math

from millihenry.ir.contraction import dots_in
from millihenry.ir.index.atoms import estimate, varies
from millihenry.ir.index.ranges import interval
from millihenry.ir.sorting import sorts_in
from millihenry.ir.values import Load
from millihenry.schedule.cost import ranked
from millihenry.schedule.launch_configs import LaunchConfig, launch_config
from millihenry.schedule.partial import MEASURED_BLOCK, PartialTiling, is_jagged
from millihenry.schedule.space import Dim, Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Tiling, can_chain, longest, must_hold, power_of_two
from millihenry.schedule.windows import tiling_for_windows

STAGED_BYTES = 80 * 1024  # of shared memory for loads in flight, so that two programs still fit on an SM
MOST_UNROLLED = 4096  # operations in one thread's code: building takes more than linear time in them
MOST_ELEMENTS = 2**20  # of a block, in Triton


def choose(outline: Outline, target: Target, may_assume: bool) -> Tiling:
    """With `may_assume`, a dimension of dynamic length may be held on the assumption that it stays near its hint."""
    if dots_in(outline.nest) and (found := ranked(outline, target, may_assume)):
        return found[0].tiling
    if for_windows := tiling_for_windows(outline, target):
        return for_windows
    tiling = PartialTiling(outline, target)
    _choose_modes(tiling, may_assume)
    config = launch_config(tiling)
    least = 2 * tiling.elements if "chain" in tiling.modes.values() else 1
    budget = max(config.warps * WARP * config.per_thread * target.block // MEASURED_BLOCK, least)
    _distribute_to_loops(tiling, budget)
    _distribute_to_grid(tiling, budget, config)
    if tiling.elements > budget:  # a held row
        warps = min(max(tiling.elements // (WARP * 32), config.warps), 16)
    else:
        warps = min(max(tiling.elements // (WARP * min(config.per_thread, tiling.vector)), 1), config.warps)
    while warps < 16 and tiling.elements // (WARP * warps) * len(tiling.nest.nodes) > MOST_UNROLLED:
        warps *= 2
    return Tiling(tuple(tiling.blocks.values()), tuple(tiling.modes.values()), warps, _stages(tiling, config.stages))


def _fit_block(dim: Dim, most: int) -> int:
    """The largest block up to `most` that masks at most an eighth of the elements, unless that is a tiny one."""
    extent = max(estimate(longest(dim)), 1)
    block = min(most, power_of_two(extent))
    while block > 32 and 8 * (-extent % block) > extent and -extent % (block // 2) < -extent % block:
        block //= 2
    return block


def _choose_modes(tiling: PartialTiling, may_assume: bool) -> None:
    """Predicate, loops or chains each serial dimension. A block of columns starts at a cache line."""
    outline, target, columns, blocks = tiling.outline, tiling.target, tiling.columns, tiling.blocks
    plain = not any(is_jagged(dim) or outline.scans(dim) for dim in tiling.serial)
    if columns is not None:
        blocks[columns] = _fit_block(columns, min(8 * tiling.vector, max(target.block // 2, 1)))
        if plain and tiling.programs < target.processors // 2:
            blocks[columns] = min(blocks[columns], 2 * tiling.vector)
        _narrow_for_warps(tiling, columns)
    for dim in tiling.serial:
        length, most = power_of_two(estimate(longest(dim))), interval(longest(dim))[1]
        bounded = most <= length or (may_assume and not varies(dim.axis.extent - dim.start))
        if must_hold(outline, dim):
            if most > MOST_ELEMENTS:
                raise ValueError(
                    f"scans in both directions share a nest, and a sort is read, only up to a length of {MOST_ELEMENTS}"
                )
            tiling.modes[dim], blocks[dim] = "held", power_of_two(most)
        elif bounded and _is_worth_holding(tiling, dim, length):
            tiling.modes[dim], blocks[dim] = "held", length
    if columns is not None and plain:
        _widen(tiling, columns)
    for dim in tiling.loops:
        is_long = estimate(dim.axis.extent) > (8 if columns is None else 2) * target.block
        if is_long and tiling.programs_per_sm < 3 / 4 and can_chain(outline, dim):
            tiling.modes[dim] = "chain"
            if columns is not None:  # each column takes some of the threads that look back
                blocks[columns] = min(blocks[columns], 2 * tiling.vector)


def _narrow_for_warps(tiling: PartialTiling, columns: Dim) -> None:
    """Down to a sector of memory, if that gives a costly scan enough warps."""
    widest = tiling.blocks[columns]
    while not tiling.scans_in_warps and tiling.blocks[columns] > 2 * tiling.vector:
        tiling.blocks[columns] //= 2
    if not tiling.scans_in_warps:
        tiling.blocks[columns] = widest


def _is_worth_holding(tiling: PartialTiling, dim: Dim, length: int) -> bool:
    """A short dimension is held to save the loop; a long one if it is read more than once and fits in registers."""
    target, elements, steady = tiling.target, length * tiling.elements_around(dim), not varies(dim.axis.extent)
    if any(fold.axis is dim.axis for fold in sorts_in(tiling.nest)):  # a network over more takes long to build
        return steady and length <= 4 * target.block
    if tiling.scans_in_warps:
        return elements <= target.block // 2
    if tiling.columns is None and not dim.contiguous and elements > length:  # rows, beside a row that is held
        return steady and elements <= 4 * target.block and tiling.passes(dim) > 2
    if elements <= target.block * tiling.vector // 2:
        return steady or length <= 2 * power_of_two(estimate(dim.axis.extent))
    if tiling.passes(dim) < 2:
        return elements <= 4 * target.block and dim.contiguous
    loaded = sum(isinstance(access, Load) and dim.axis in access.axes for access in tiling.large)
    # A row of halves that would fill the registers is small enough for the cache to serve the later passes.
    return elements * max(loaded, tiling.vector // 4, 1) <= target.row and (dim.contiguous or steady)


def _widen(tiling: PartialTiling, columns: Dim) -> None:
    """While programs are plenty. Stores that do not fill their sectors gain most from it."""
    if tiling.accumulators() > 2 and not tiling.writes_as_it_goes:
        return
    widest = 32 * tiling.vector if tiling.writes_as_it_goes and not tiling.aligned else 64
    for _ in range(2):
        if tiling.programs_per_sm >= (8 if tiling.writes_as_it_goes else 16) and 2 * tiling.blocks[columns] <= widest:
            tiling.blocks[columns] = _fit_block(columns, 2 * tiling.blocks[columns])


def _headroom(tiling: PartialTiling, dim: Dim, budget: int) -> int:
    """By what factor the dimension's block can still grow."""
    return max(budget // tiling.elements_around(dim), 1)


def _distribute_to_loops(tiling: PartialTiling, budget: int) -> None:
    for dim in tiling.loops:
        length, room = power_of_two(estimate(dim.axis.extent)), _headroom(tiling, dim, budget)
        only_reduces = tiling.nest.folds and tiling.passes(dim) == 1 and not tiling.outline.scans(dim)
        if is_jagged(dim):
            length = max(length // 2, min(length, 8))
        elif dim.contiguous and only_reduces and tiling.programs_per_sm >= 16 and length > room:
            # Every element's total is combined at the end: many iterations make that cheap, if rows can fill the block.
            length = max(length // 64, room // 4, 1)
        tiling.blocks[dim] = min(length, room)


def _distribute_to_grid(tiling: PartialTiling, budget: int, config: LaunchConfig) -> None:
    order, blocks = tiling.parallel, tiling.blocks
    if tiling.transposed:
        blocks[order[0]] = _fit_block(order[0], power_of_two(math.sqrt(budget)))
        order = (
            [*tiling.transposed[::-1], *order[len(tiling.transposed) :]]
            if tiling.has_narrow_side
            else order[1:] + order[:1]
        )
    elif tiling.reads_all_pairs:
        blocks[order[1]] = _fit_block(order[1], min(4, budget))
    for dim in order:
        room = _headroom(tiling, dim, budget)
        waits = any(dim.axis in loop.axis.axes and is_jagged(loop) for loop in tiling.loops)  # for its longest row
        if not waits or room >= (4 if config.warps <= 2 else 8):
            filling = max(power_of_two(tiling.programs_per_sm + 1) // 2, tiling.target.block // 8 * room // budget)
            wanted = blocks[dim] * max(min(room, filling), 1)
            if (
                tiling.has_narrow_side and not dim.contiguous
            ):  # Triton gives threads to this before the tile's long side
                wanted = min(wanted, 8)
            blocks[dim] = max(blocks[dim], _fit_block(dim, wanted))


def _stages(tiling: PartialTiling, wanted: int) -> int:
    looped = {dim.axis: dim for dim in tiling.loops if tiling.modes[dim] == "loop"}
    if not any(is_jagged(dim) or estimate(axis.extent) >= 4 * tiling.blocks[dim] for axis, dim in looped.items()):
        return 1
    staged = sum(
        each.dtype.itemsize * math.prod(block for dim, block in tiling.blocks.items() if dim.axis in each.axes)
        for each in tiling.nest.loads
        if not each.axes.isdisjoint(looped)
    )
    fitting = 1 + min(STAGED_BYTES, tiling.target.shared_bytes * 13 // 16) // max(staged, 1)
    return min(wanted, fitting) if fitting > 2 else 1
