"""The tiling of a kernel that reads overlapping windows, whose loads fill the registers and repeat in the L1 cache."""

import math

from millihenry.ir.access import windowed
from millihenry.ir.index.atoms import estimate, indirects_of
from millihenry.schedule.partial import MEASURED_BLOCK, PartialTiling
from millihenry.schedule.space import Dim, Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Tiling, longest, power_of_two

LIVE_VALUES = 168  # in a thread, at which an SM still holds enough warps to hide the loads
LINE_BYTES = 128
WARPS_PER_SM = 32


def tiling_for_windows(outline: Outline, target: Target) -> Tiling | None:
    """None for another kind of kernel. Loads are not staged, since staged ones bypass the L1 cache."""
    tiling, nest = PartialTiling(outline, target), outline.nest
    is_plain = len(tiling.serial) <= 1 and all(fold.at is None and fold.height == 1 for fold in nest.folds)
    if not is_plain or any(indirects_of(dim.axis.extent) for dim in outline.dims):
        return None
    if not any(each.buffer in windowed(nest) for each in tiling.large):
        return None
    contiguous = [dim for dim in reversed(outline.dims) if dim.contiguous]
    has_vectors = all(map(tiling.moves_vectors, tiling.large))
    per_thread = _per_thread(tiling, has_vectors, len(contiguous) > 1)
    if tiling.serial:  # without vectors a row is a program, and there may be few
        warps = 4 if has_vectors else min(max(power_of_two(WARPS_PER_SM / tiling.programs_per_sm), 4), 16)
    else:
        warps = 8 if len(contiguous) > 1 or (has_vectors and per_thread < 8) else 4
    budget = max(warps * WARP * per_thread * target.block // MEASURED_BLOCK, 1)
    others = [dim for dim in (*tiling.serial, *tiling.parallel) if not dim.contiguous]
    order = [*contiguous, *others]
    if len(contiguous) > 1:
        tiling.blocks[order[0]] = _block(order[0], power_of_two(math.sqrt(budget)))
    elif contiguous and others and has_vectors and order[0].spread:
        # A line of channels leaves room for many pixels, which then share their neighbours and their weights.
        tiling.blocks[order[0]] = _block(order[0], min(LINE_BYTES * tiling.vector // 16, budget))
    for dim in [dim for dim in order if tiling.blocks[dim] == 1] + order:
        tiling.blocks[dim] = max(_block(dim, budget * tiling.blocks[dim] // tiling.elements), tiling.blocks[dim])
    warps = min(max(tiling.elements // (WARP * per_thread), 1), warps)
    return Tiling(tuple(tiling.blocks.values()), tuple(tiling.modes.values()), warps)


def _per_thread(tiling: PartialTiling, has_vectors: bool, transposes: bool) -> int:
    """How many elements. Each has its own address and mask, unless they make a vector."""
    live = sum(bool(each.axes) for each in tiling.nest.loads) + tiling.accumulators()
    fitting = power_of_two(LIVE_VALUES * tiling.vector // (live * (8 if has_vectors else 16)) + 1) // 2
    if not has_vectors:
        return min(max(fitting, 1), 4)
    return min(max(fitting, tiling.vector // 4, 1), tiling.vector * (2 if transposes else 1))


def _block(dim: Dim, most: int) -> int:
    """The largest up to `most` that masks at most an eighth of the elements, or else a small one."""
    extent = max(estimate(longest(dim)), 1)
    block = min(max(most, 1), power_of_two(extent))
    while block > WARP and 8 * (-extent % block) > extent:
        block //= 2
    return block
