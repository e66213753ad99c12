"""The cost model that chooses a tiling. Its figures come from timing many tilings of many kernels on an H100.

It decides which sweeps to hold in registers, then how much a program takes on, and last deals out those lanes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from millihenry.codegen.outline import SHORT_RUN, Dim, Outline, large_accesses
from millihenry.codegen.tiling import WARP, Tiling, can_chain, longest, must_hold, power_of_two
from millihenry.codegen.traffic import access_bytes, step
from millihenry.ir.atoms import estimate, indirects_of, varies
from millihenry.ir.index import replace
from millihenry.ir.ops import OPS
from millihenry.ir.ranges import factor, interval
from millihenry.ir.target import Target
from millihenry.ir.values import Apply, Load

STAGED_BYTES = 80 * 1024  # of shared memory for loads in flight; the smallest GPU that we build for has 99 KB
PROGRAM_BYTES = 2048  # the least that a program must move, or starting programs takes longer than running them
HEAVY = 40  # instructions for each element, past which a thread runs short of registers
MOST_LANES = 2**20  # of a block, in Triton
MEASURED_BLOCK = 1024  # the `Target.block` that the lane counts below are for


class _Share(NamedTuple):
    """What one program takes on at a time."""

    warps: int
    each: int  # elements for each thread
    stages: int = 1


def choose(outline: Outline, target: Target, may_assume: bool) -> Tiling:
    """With `may_assume`, a sweep of dynamic length may be held on the assumption that it stays near its hint."""
    return _Planner(outline, target, may_assume).tiling()


def _is_jagged(dim: Dim) -> bool:
    return bool(indirects_of(dim.axis.extent))


def _snug(dim: Dim, most: int) -> int:
    """The largest block up to `most` that leaves at most an eighth of its lanes idle, unless that is a tiny one."""
    extent = max(estimate(longest(dim)), 1)
    block = min(most, power_of_two(extent))
    while block > 32 and 8 * (-extent % block) > extent and -extent % (block // 2) < -extent % block:
        block //= 2
    return block


class _Planner:
    def __init__(self, outline: Outline, target: Target, may_assume: bool) -> None:
        self.outline, self.nest, self.target, self.vector = outline, outline.nest, target, outline.vector
        self.modes = {dim: "grid" if dim.spread else "loop" for dim in outline.dims}
        self.blocks = dict.fromkeys(outline.dims, 1)
        self.sweeps = [dim for dim in reversed(outline.dims) if not dim.spread]
        self.spread = [dim for dim in reversed(outline.dims) if dim.spread]
        # The sets of dimensions that share a block.
        domains = [*(effect.axes for effect in self.nest.effects), *({*f.axes, f.axis} for f in self.nest.folds)]
        self.groups = {frozenset(dim for dim in outline.dims if dim.spread or dim.axis in axes) for axes in domains}
        self.large = large_accesses(self.nest)
        self.streams = sum(isinstance(access, Load) for access in self.large)  # the large loads
        # Lanes run across the rows, over one cache line, where those and not the sweep are contiguous.
        self.across = next((dim for dim in self.spread if dim.contiguous and self.sweeps), None)
        if self.across is not None and not any(dim.contiguous for dim in self.sweeps):
            self.blocks[self.across] = _snug(self.across, min(8 * self.vector, max(target.block // 2, 1)))
        else:
            self.across = None
        # The sides of a transposing tile.
        sides = [dim for dim in self.spread if dim.contiguous]
        self.sides = sides if len(sides) > 1 and not self.sweeps else []
        self.is_sliver = any(estimate(dim.axis.extent) < SHORT_RUN for dim in self.sides)
        self.loops: list[Dim] = []
        self.choose_modes(may_assume)

    def choose_modes(self, may_assume: bool) -> None:
        """Holds, loops or chains each sweep. The lanes across them narrow if programs are few, and widen if many."""
        outline, target = self.outline, self.target
        plain = not any(_is_jagged(dim) or outline.scans(dim) for dim in self.sweeps)
        if self.across is not None and plain and self.programs < target.processors // 2:
            self.blocks[self.across] = min(self.blocks[self.across], 2 * self.vector)
        for dim in self.sweeps:
            length = power_of_two(estimate(longest(dim)))
            bounded = interval(longest(dim))[1] <= length or (may_assume and not varies(dim.axis.extent - dim.start))
            if must_hold(outline, dim):
                if interval(longest(dim))[1] > MOST_LANES:
                    raise ValueError(f"scans in both directions share a nest only up to a length of {MOST_LANES}")
                self.modes[dim], self.blocks[dim] = "held", power_of_two(interval(longest(dim))[1])
            elif bounded and self.worth_holding(dim, length):
                self.modes[dim], self.blocks[dim] = "held", length
        self.loops = [dim for dim in self.sweeps if self.modes[dim] == "loop"]
        if self.across is not None and plain:
            # Stores that do not fill their sectors gain most from a wide tile.
            widest = 32 * self.vector if self.writes_as_it_goes and not self.aligned else 64
            plenty = (8 if self.writes_as_it_goes else 16) * target.processors
            for _ in range(2):
                if self.programs >= plenty and 2 * self.blocks[self.across] <= widest:
                    self.blocks[self.across] = _snug(self.across, 2 * self.blocks[self.across])
        for dim in self.loops:
            long = estimate(dim.axis.extent) > (8 if self.across is None else 2) * target.block
            if long and 4 * self.programs < 3 * target.processors and can_chain(outline, dim):
                self.modes[dim] = "chain"
                if self.across is not None:  # each lane across takes a share of the threads that look back
                    self.blocks[self.across] = min(self.blocks[self.across], 2 * self.vector)

    def lanes_around(self, dim: Dim | None) -> int:
        """The largest block that has this dimension. Sweeps that never meet do not multiply."""
        groups = (group for group in self.groups if dim is None or dim in group)
        return max((math.prod(self.blocks[each] for each in group) for group in groups), default=1)

    @property
    def lanes(self) -> int:
        return self.lanes_around(None)

    @property
    def elements(self) -> int:
        """In a row."""
        return max(estimate(longest(dim)) for dim in self.sweeps)

    @property
    def instructions(self) -> int:
        """About how many each element takes."""
        every = {dim.axis for dim in self.outline.dims}
        steps = (node.op for node in self.nest.nodes if isinstance(node, Apply) and node.axes >= every)
        return sum(OPS[op].cost if op in OPS else 1 for op in steps)

    @property
    def programs(self) -> int:
        return math.prod(-(-estimate(dim.axis.extent) // self.blocks[dim]) for dim in self.spread)

    @property
    def aligned(self) -> bool:
        """Whether the largest access can move 16 bytes at a time."""
        address = self.large[0].index[0] if self.large else 0
        along = {dim.axis for dim in self.outline.dims if step(address, dim.axis) == 1}
        starts = replace(address, lambda atom: self.vector * atom if atom in along else atom)
        return not along or factor(starts) % self.vector == 0

    @property
    def writes_as_it_goes(self) -> bool:
        """Whether a loop stores each step in the one pass that it makes."""
        return any(self.passes(dim) == 1 and dim.axis in store.axes for dim in self.loops for store in self.nest.stores)

    def passes(self, dim: Dim) -> int:
        reductions = {fold.height for fold in self.nest.folds if fold.axis is dim.axis and fold.at is None}
        return max(len(reductions) + bool(self.outline.later_stores(dim)), 1)

    def worth_holding(self, dim: Dim, length: int) -> bool:
        """A short sweep is held to save the loop; a long one if it is read more than once and fits in registers."""
        lanes, steady = length * self.lanes_around(dim), not varies(dim.axis.extent)
        if self.across is None and not dim.contiguous and lanes > length:  # rows, beside a row that is held
            return steady and lanes <= 4 * self.target.block and self.passes(dim) > 2
        if lanes <= self.target.block * self.vector // 2:
            return steady or length <= 2 * power_of_two(estimate(dim.axis.extent))
        if self.passes(dim) < 2:
            return lanes <= 4 * self.target.block and dim.contiguous
        loaded = sum(isinstance(access, Load) and dim.axis in access.axes for access in self.large)
        # A row of halves that would fill the registers is small enough for the cache to serve the later passes.
        return lanes * max(loaded, self.vector // 4, 1) <= self.target.row and (dim.contiguous or steady)

    def share(self) -> _Share:
        if not self.sweeps:
            if self.sides:
                return _Share(4, 8) if self.is_sliver else _Share(16, 2 * self.vector if self.aligned else 16)
            is_wide = estimate(self.spread[0].axis.extent) >= self.target.block if self.spread else False
            return _Share(4, self.vector * (2 if len(self.large) <= 3 or is_wide else 1))
        held = self.lanes if self.across is None else 1
        if 1 < held <= self.target.block and (not self.aligned or any(dim.start != 0 for dim in self.sweeps)):
            # Within one warp, a row of awkward length needs no barriers.
            lanes = PROGRAM_BYTES * self.programs * held / max(sum(map(access_bytes, self.large)), 1)
            return (
                _Share(max(held // 512, 1), 32)
                if self.loops
                else _Share(1, min(max(power_of_two(lanes / WARP), 16), 64))
            )
        if not self.loops and self.across is not None and self.programs < self.target.processors:
            return _Share(16, 4)
        if not self.loops:
            is_roomy = held > self.target.block and 8 * self.elements < 5 * held  # fewer warps skip more idle lanes
            each = self.vector if self.instructions > HEAVY else 4 * self.vector if self.lanes > 2 * self.vector else 16
            return _Share(2 if is_roomy else 4, each)
        if held > 1:
            totals = sum(len(fold.operands) for fold in self.nest.folds if fold.axis is self.loops[0].axis)
            warps = 4 if totals > 2 and held <= 2 * self.target.block else 8  # for the registers
            return _Share(warps, 16, stages=1 if _is_jagged(self.loops[0]) else 3)
        return self.loop_share(self.loops[0])

    def loop_share(self, dim: Dim) -> _Share:
        scans, each_processor = self.outline.scans(dim), self.programs / self.target.processors
        totals = sum(len(fold.operands) for fold in self.nest.folds)
        if self.modes[dim] == "chain":  # look-back costs as much for a small tile as for a large one
            words = sum(-(-value.dtype.itemsize // 4) for scan in scans for value in scan.operands)
            return _Share(8 if self.across else 4 if dim.start == 0 else 2, max(64 // power_of_two(words), 4))
        if _is_jagged(dim):
            return self.jagged_share(dim)
        if self.across is not None:
            if scans:  # one warp passes its carry on without a barrier
                alone = _Share(1, 64 if self.streams == 1 else 16, stages=3 if self.vector == 4 else 4)
                return alone if each_processor > 2 else _Share(4, 16, stages=3)
            if each_processor < 1:  # latency is all that counts: little code, and all loads at once
                return _Share(16, 4)
            if not self.aligned:
                is_writing = self.writes_as_it_goes
                return (
                    _Share(4, 16, 3 if self.vector > 4 else 1)
                    if is_writing
                    else _Share(8, 16 if self.streams == 1 else 8)
                )
            is_light = self.streams == 1 and (totals <= 2 or not varies(dim.axis.extent))  # in registers
            whole_lines = factor(self.across.axis.extent) % min(self.blocks[self.across], 32) == 0
            is_staged = whole_lines and (self.vector > 4 or self.writes_as_it_goes)  # staged loads bypass the L1 cache
            return _Share(4, 32 if is_light else 16, stages=3 if is_staged else 1)
        if self.passes(dim) > 1:  # few rows at a time, so that the cache still holds them for the next pass
            return _Share(32, 16 if totals <= 2 and self.streams == 1 else 8)
        if scans:
            return _Share(8, 32, stages=4) if each_processor < 4 else _Share(32 // self.vector, 16, stages=3)
        if each_processor < 16:
            return _Share(16, self.vector * (2 if each_processor < 4 else 1))
        return _Share(4, 4 * self.vector, stages=4)

    def jagged_share(self, dim: Dim) -> _Share:
        """A row's every stage is paid for, however short it is. Long rows get many threads: the longest ends last."""
        length = estimate(dim.axis.extent)
        if self.lanes < WARP and 2 * length * self.lanes <= MEASURED_BLOCK:  # several rows to a program
            return _Share(2, 4 if self.lanes == 1 else 8)
        if length < 2 * WARP:
            return _Share(2, 16, stages=3)
        if self.passes(dim) > 1:
            return _Share(8, 8) if self.vector == 4 else _Share(4, 16, stages=3)
        if dim.contiguous:  # staging is slow for loads that are not whole vectors
            return _Share(4, 2 * self.vector)
        costs = (OPS[node.op].cost for node in self.nest.nodes if isinstance(node, Apply) and node.op in OPS)
        return _Share(4, 2 * self.vector, stages=3 if max(costs, default=0) > 2 else 6)

    def tiling(self) -> Tiling:
        share, blocks, target = self.share(), self.blocks, self.target
        least = 2 * self.lanes if "chain" in self.modes.values() else 1
        budget = max(share.warps * WARP * share.each * target.block // MEASURED_BLOCK, least)

        def room(dim: Dim) -> int:
            return max(budget // self.lanes_around(dim), 1)

        for dim in self.loops:
            length = power_of_two(estimate(dim.axis.extent))
            if _is_jagged(dim):
                length = max(length // 2, min(length, 8))
            elif dim.contiguous and self.nest.folds and self.passes(dim) == 1 and not self.outline.scans(dim):
                # Every lane's total is combined at the end: many steps make that cheap, if rows can fill the block.
                plenty = self.programs >= 16 * target.processors
                length = max(length // 64, room(dim) // 4, 1) if plenty and length > room(dim) else length
            blocks[dim] = min(length, room(dim))
        spread = self.spread
        if self.sides:
            blocks[spread[0]] = _snug(spread[0], power_of_two(math.sqrt(budget)))
            spread = [*self.sides[::-1], *spread[len(self.sides) :]] if self.is_sliver else spread[1:] + spread[:1]
        for dim in spread:
            filling = power_of_two(self.programs / target.processors + 1) // 2
            filling = max(filling, target.block // 8 * room(dim) // budget)
            waits = any(dim.axis in loop.axis.axes and _is_jagged(loop) for loop in self.loops)  # for its longest row
            if not waits or room(dim) >= (4 if share.warps <= 2 else 8):
                wanted = blocks[dim] * max(min(room(dim), filling), 1)
                if self.is_sliver and not dim.contiguous:  # Triton deals threads to this before the tile's long side
                    wanted = min(wanted, 8)
                blocks[dim] = max(blocks[dim], _snug(dim, wanted))
        if self.lanes > budget:  # a held row
            warps = min(max(self.lanes // (WARP * 32), share.warps), 16)
        else:
            warps = min(max(self.lanes // (WARP * min(share.each, self.vector)), 1), share.warps)
        return Tiling(tuple(blocks.values()), tuple(self.modes.values()), warps, self.stages(share.stages))

    def stages(self, wanted: int) -> int:
        looped = {dim.axis: dim for dim in self.loops if self.modes[dim] == "loop"}
        if not any(_is_jagged(dim) or estimate(axis.extent) >= 4 * self.blocks[dim] for axis, dim in looped.items()):
            return 1
        staged = sum(
            each.dtype.itemsize * math.prod(block for dim, block in self.blocks.items() if dim.axis in each.axes)
            for each in self.nest.loads
            if not each.axes.isdisjoint(looped)
        )
        fitting = 1 + STAGED_BYTES // max(staged, 1)
        return min(wanted, fitting) if fitting > 2 else 1
