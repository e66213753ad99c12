"""Tiles by rule the kernels whose time the cost function cannot tell: jagged loops, sorts, and scans that look back.

The numbers come from timing many tilings of the `jagged/`, `select/` and `scan/cumsum_flat` benchmarks on an H100.
"""

import math
from typing import NamedTuple

from millihenry.ir.index.atoms import estimate, indirects_of, varies
from millihenry.ir.ops import OPS
from millihenry.ir.sorting import sorts_in
from millihenry.ir.values import Apply, Load
from millihenry.schedule.candidates import MOST_UNROLLED, forced_block, frames
from millihenry.schedule.space import Dim, Outline, large_accesses
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Tiling, by_rounds, can_chain, can_hold, longest, must_hold, power_of_two

MEASURED_BLOCK = 1024  # the `Target.block` that the launches are for
STAGED_BYTES = 80 * 1024  # of shared memory for loads in flight, so that two programs still fit on an SM


class _Launch(NamedTuple):
    warps: int
    per_thread: int  # elements at a time
    stages: int = 1


def by_rules(outline: Outline, target: Target, may_assume: bool) -> Tiling | None:
    """None for any other kind of kernel. What stays in registers comes first, then the warps, then the blocks."""
    is_irregular = any(map(_is_jagged, outline.dims)) or sorts_in(outline.nest)
    if not is_irregular and not any(map(outline.scans, outline.dims)):
        return None
    tiling = _Partial(outline, target)
    tiling.choose_modes(may_assume)
    looks_back = "chain" in tiling.modes.values()
    if not is_irregular and not looks_back:
        return None
    launch = tiling.launch()
    budget = max(
        launch.warps * WARP * launch.per_thread * target.block // MEASURED_BLOCK, 2 * tiling.elements() * looks_back, 1
    )
    tiling.distribute(budget, launch.warps)
    if (elements := tiling.elements()) > budget:  # a held row
        warps = min(max(elements // (WARP * 32), launch.warps), 16)
    else:
        warps = min(max(elements // (WARP * min(launch.per_thread, outline.vector)), 1), launch.warps)
    while warps < 16 and elements // (WARP * warps) * len(outline.nest.nodes) > MOST_UNROLLED:
        warps *= 2
    return Tiling(tuple(tiling.blocks.values()), tuple(tiling.modes.values()), warps, tiling.stages(launch.stages))


def _is_jagged(dim: Dim) -> bool:
    return bool(indirects_of(dim.axis.extent))


def _fit_block(dim: Dim, most: int) -> int:
    """The largest block up to `most` that masks at most an eighth of the elements, unless that is a tiny one."""
    extent = max(estimate(longest(dim)), 1)
    block = min(most, power_of_two(extent))
    while block > 32 and 8 * (-extent % block) > extent and -extent % (block // 2) < -extent % block:
        block //= 2
    return block


class _Partial:
    """A tiling while it is chosen. It starts with blocks of one element, and a loop for every serial dimension."""

    def __init__(self, outline: Outline, target: Target) -> None:
        self.outline, self.nest, self.target, self.vector = outline, outline.nest, target, outline.vector
        self.modes = {dim: "grid" if dim.spread else "loop" for dim in outline.dims}
        self.blocks, self.frames = dict.fromkeys(outline.dims, 1), frames(outline)
        self.serial = [dim for dim in reversed(outline.dims) if not dim.spread]
        self.parallel = [dim for dim in reversed(outline.dims) if dim.spread]
        self.large = large_accesses(self.nest)
        # In an outer reduction, such as a sum of each column, a parallel dimension is the contiguous one.
        is_outer = not any(dim.contiguous for dim in self.serial)
        self.columns = next((dim for dim in self.parallel if dim.contiguous and is_outer), None)

    @property
    def loops(self) -> list[Dim]:
        """The serial dimensions that take more than one block, innermost first."""
        return [dim for dim in self.serial if self.modes[dim] != "held"]

    @property
    def programs_per_sm(self) -> float:
        return (
            math.prod(-(-estimate(dim.axis.extent) // self.blocks[dim]) for dim in self.parallel)
            / self.target.processors
        )

    def elements(self, around: Dim | None = None) -> int:
        """Of the largest block, or of the largest that has this dimension."""
        having = (frame for frame in self.frames if around is None or around.axis in frame)
        return max((math.prod(n for dim, n in self.blocks.items() if dim.axis in frame) for frame in having), default=1)

    def passes(self, dim: Dim) -> int:
        reductions = {fold.height for fold in self.nest.folds if fold.axis is dim.axis and fold.at is None}
        return max(len(reductions) + bool(self.outline.later_stores(dim)), 1)

    def choose_modes(self, may_assume: bool) -> None:
        """Holds, loops or chains each serial dimension. A block of columns starts at a cache line."""
        columns, blocks, block = self.columns, self.blocks, self.target.block
        if columns is not None:
            blocks[columns] = _fit_block(columns, min(8 * self.vector, max(block // 2, 1)))
        for dim in self.serial:
            length = power_of_two(estimate(longest(dim)))
            if must_hold(self.outline, dim):
                self.modes[dim], blocks[dim] = "held", forced_block(dim)
            elif can_hold(dim, may_assume) and self._is_worth_holding(dim, length):
                self.modes[dim], blocks[dim] = "held", length
        for dim in self.loops:
            is_long = estimate(dim.axis.extent) > (8 if columns is None else 2) * block
            if is_long and self.programs_per_sm < 3 / 4 and can_chain(self.outline, dim):
                self.modes[dim] = "chain"
                if columns is not None:  # each column takes some of the threads that look back
                    blocks[columns] = min(blocks[columns], 2 * self.vector)

    def _is_worth_holding(self, dim: Dim, length: int) -> bool:
        """A short dimension is held to save the loop; a long one if it is read more than once and fits in registers."""
        target, elements, is_steady = self.target, length * self.elements(dim), not varies(dim.axis.extent)
        if any(fold.axis is dim.axis for fold in sorts_in(self.nest)):  # a network over more takes long to build
            return is_steady and length <= 4 * target.block
        if self.columns is None and not dim.contiguous and elements > length:  # rows, beside a row that is held
            return is_steady and elements <= 4 * target.block and self.passes(dim) > 2
        if elements <= target.block * self.vector // 2:
            return is_steady or length <= 2 * power_of_two(estimate(dim.axis.extent))
        if self.passes(dim) < 2:
            return elements <= 4 * target.block and dim.contiguous
        loaded = sum(isinstance(access, Load) and dim.axis in access.axes for access in self.large)
        return elements * max(loaded, self.vector // 4, 1) <= target.row and (dim.contiguous or is_steady)

    def launch(self) -> _Launch:
        if sorts := sorts_in(self.nest):  # within one warp a sort needs no barriers
            if self.loops:
                return _Launch(16 if self.programs_per_sm < 4 else 4, 8)
            per_thread = 16 if all(map(by_rounds, sorts)) else 8  # the time to build it grows with a thread's share
            return _Launch(min(max(self.elements() // (WARP * per_thread), 1), 16), per_thread)
        if not self.loops:
            return _Launch(4, 16)
        dim = max(self.loops, key=lambda dim: any(dim.axis in access.axes for access in self.large))
        if self.modes[dim] == "chain":  # looking back costs as much for a small tile as for a large one
            words = sum(-(-value.dtype.itemsize // 4) for scan in self.outline.scans(dim) for value in scan.operands)
            warps = 8 if self.columns is not None else 4 if dim.start == 0 else 2
            return _Launch(warps, max(min(64 // power_of_two(words), 16 * self.vector), 4))
        return self._jagged_rows(dim) if self.columns is not None or self.elements() == 1 else _Launch(8, 16)

    def _jagged_rows(self, dim: Dim) -> _Launch:
        """A row pays for every stage, however short it is. Long rows get many threads, since the longest ends last."""
        length, elements = estimate(dim.axis.extent), self.elements()
        if elements < WARP and 2 * length * elements <= MEASURED_BLOCK:  # several rows to a program
            return _Launch(2, 4 if elements == 1 else 8)
        if length < (2 * WARP if self.nest.folds else WARP):
            return _Launch(2, 16, stages=3)
        if self.passes(dim) > 1:
            return _Launch(8, 8) if self.vector == 4 else _Launch(4, 16, stages=3)
        if dim.contiguous:  # staging is slow for loads that are not whole vectors
            return _Launch(4, 2 * self.vector)
        costs = (OPS[node.op].cost for node in self.nest.nodes if isinstance(node, Apply) and node.op in OPS)
        return _Launch(4, 2 * self.vector, stages=3 if max(costs, default=0) > 2 else 6)

    def distribute(self, budget: int, warps: int) -> None:
        """Grows the blocks to this many elements: first those of the loops, and then those of the grid."""
        for dim in self.loops:
            length = power_of_two(estimate(dim.axis.extent))
            length = max(length // 2, min(length, 8)) if _is_jagged(dim) else length
            self.blocks[dim] = min(length, max(budget // self.elements(dim), 1))
        for dim in self.parallel:
            room = max(budget // self.elements(dim), 1)
            waits = any(dim.axis in loop.axis.axes and _is_jagged(loop) for loop in self.loops)  # for its longest row
            if not waits or room >= (4 if warps <= 2 else 8):
                filling = max(power_of_two(self.programs_per_sm + 1) // 2, self.target.block // 8 * room // budget)
                self.blocks[dim] = max(self.blocks[dim], _fit_block(dim, self.blocks[dim] * max(min(room, filling), 1)))

    def stages(self, wanted: int) -> int:
        looped = {dim.axis: dim for dim in self.loops if self.modes[dim] == "loop"}
        if not any(_is_jagged(dim) or estimate(axis.extent) >= 4 * self.blocks[dim] for axis, dim in looped.items()):
            return 1
        staged = sum(
            each.dtype.itemsize * math.prod(block for dim, block in self.blocks.items() if dim.axis in each.axes)
            for each in self.nest.loads
            if not each.axes.isdisjoint(looped)
        )
        fitting = 1 + min(STAGED_BYTES, self.target.shared_bytes * 13 // 16) // max(staged, 1)
        return min(wanted, fitting) if fitting > 2 else 1
