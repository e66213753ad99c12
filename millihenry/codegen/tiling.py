"""The cost model that cuts an outline's dimensions into blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from millihenry.codegen.outline import Dim, Outline, large_accesses
from millihenry.ir.atoms import Index, estimate, varies
from millihenry.ir.index import extreme
from millihenry.ir.program import Store
from millihenry.ir.ranges import at_most, interval
from millihenry.ir.target import Target
from millihenry.ir.values import Load

WARP = 32
MOST_WARPS = 16
MOST_LANES = 1 << 20  # Triton's limit on a block


@dataclass(frozen=True)
class Tiling:
    """For each dimension of an outline, the lanes of a block (a power of two) and how its blocks are visited.

    "grid" gives each block to a program. "held" is one block that covers a sweep, "loop" a serial loop over blocks,
    and "chain" a scan across programs, each of which looks back for its carry.
    """

    blocks: tuple[int, ...]
    modes: tuple[str, ...]
    warps: int
    stages: int = 1  # how many steps of a loop have their loads in flight


def power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def longest(dim: Dim) -> Index:
    """The most that the dimension's extent can be, for the host to compute."""
    end = extreme(dim.axis.extent, True)
    return 2**62 if end is None else end


def must_hold(outline: Outline, dim: Dim) -> bool:
    """No loop order serves scans in both directions."""
    return len({scan.reverse for scan in outline.scans(dim)}) > 1


def choose(outline: Outline, target: Target, may_assume: bool) -> Tiling:
    """With `may_assume`, a sweep of dynamic length may be held on the assumption that it stays near its hint."""
    dims, nest = outline.dims, outline.nest
    length = {dim: power_of_two(estimate(longest(dim))) for dim in dims}
    modes = {dim: "grid" if dim.spread else "loop" for dim in dims}
    blocks = dict.fromkeys(dims, 1)
    rows = math.prod(estimate(dim.axis.extent) for dim in dims if dim.spread)
    across = next((dim for dim in reversed(dims) if dim.spread and dim.contiguous), None)
    sweeps = [dim for dim in reversed(dims) if not dim.spread]
    budget = target.block * outline.vector // 4 * (2 if nest.folds else 1)

    def room() -> int:
        return max(budget // math.prod(blocks.values()), 1)

    if across is not None and sweeps:
        # Lanes run across the rows: 128 contiguous bytes at least, and more while the programs stay plentiful.
        least = 8 * outline.vector
        wanted = power_of_two(rows / (8 * target.processors) + 1) // 2
        blocks[across] = min(_snug(across, min(max(wanted, least), 4 * least)), max(budget // 4, 1))
    for dim in sweeps:
        bounded = interval(longest(dim))[1] <= length[dim] or (may_assume and not varies(dim.axis.extent))
        if must_hold(outline, dim):
            modes[dim], blocks[dim] = "held", power_of_two(interval(longest(dim))[1])
        elif bounded and _worth_holding(outline, dim, length[dim], math.prod(blocks.values()), room(), target):
            modes[dim], blocks[dim] = "held", length[dim]
    for dim in sweeps:
        if modes[dim] == "loop":
            if _worth_chaining(outline, dim, rows // (blocks[across] if across else 1), target):
                modes[dim], budget = "chain", 8 * target.block
            elif dim.contiguous and rows < 4 * target.processors:
                budget *= 4  # few programs: each must keep more bytes in flight
            blocks[dim] = min(power_of_two(estimate(dim.axis.extent)), room())
    spread = [dim for dim in reversed(dims) if dim.spread and (dim is not across or not sweeps)]
    if not sweeps and sum(dim.contiguous for dim in spread) > 1:  # a transposing tile: square
        budget *= 4
        blocks[spread[0]] = _snug(spread[0], power_of_two(math.sqrt(budget)))
        spread = spread[1:] + spread[:1]
    for dim in spread:
        programs = math.prod(-(-estimate(each.axis.extent) // blocks[each]) for each in dims if each.spread)
        filling = max(power_of_two(programs / target.processors + 1) // 2, target.block // 8 * room() // budget, 1)
        ragged = any(dim.axis in sweep.axis.axes and modes[sweep] != "held" for sweep in sweeps)
        if not ragged or room() > 4:
            blocks[dim] = _snug(dim, blocks[dim] * min(room(), filling))
    lanes = math.prod(blocks.values())
    each_thread = 2 * outline.vector if not nest.folds else 16 if lanes <= 2 * target.block else 32
    warps = min(max(lanes // (WARP * each_thread), min(lanes // (WARP * outline.vector), 4), 1), MOST_WARPS)
    pipelined = across is not None and any(modes[dim] == "loop" and outline.scans(dim) for dim in sweeps)
    return Tiling(tuple(blocks.values()), tuple(modes.values()), warps, 4 if pipelined else 1)


def _snug(dim: Dim, most: int) -> int:
    """The largest block up to `most` that leaves at most an eighth of its lanes idle, unless that is a tiny one."""
    extent = max(estimate(longest(dim)), 1)
    block = min(most, power_of_two(extent))
    while block > 32 and 8 * (-extent % block) > extent:
        block //= 2
    return block


def _worth_holding(outline: Outline, dim: Dim, length: int, beside: int, room: int, target: Target) -> bool:
    """A short sweep is held to save the loop; a long one if it is read more than once and fits in registers."""
    if length <= room:
        return not varies(dim.axis.extent) or length <= 2 * power_of_two(estimate(dim.axis.extent))
    nest = outline.nest
    reductions = {fold.height for fold in nest.folds if fold.axis is dim.axis and fold.at is None}
    passes = len(reductions) + any(dim.axis in store.axes for store in nest.stores)
    loaded = sum(isinstance(access, Load) and dim.axis in access.axes for access in large_accesses(nest))
    if passes < 2:
        return length * beside <= 4 * target.block and dim.contiguous
    return length * beside * max(loaded, 1) <= target.row and (dim.contiguous or not varies(dim.axis.extent))


def can_chain(outline: Outline, dim: Dim) -> bool:
    nest = outline.nest
    return (
        len(outline.scans(dim)) == len(nest.folds) > 0
        and all(other.spread for other in outline.dims if other is not dim)
        and not any(isinstance(effect, Store) and dim.axis not in effect.axes for effect in nest.effects)
        and not varies(dim.axis.extent - dim.start if dim.start == 0 else longest(dim))
    )


def _worth_chaining(outline: Outline, dim: Dim, programs: int, target: Target) -> bool:
    long = estimate(dim.axis.extent) > 8 * target.block
    return long and programs < 2 * target.processors and can_chain(outline, dim)


def assumptions(outline: Outline, tiling: Tiling) -> list[Index]:
    """What must be non-negative for the tiling to be right. Raises if nothing could make it so."""
    if not len(outline.dims) == len(tiling.blocks) == len(tiling.modes):
        raise ValueError(f"{tiling} must have a block and a mode for each of {len(outline.dims)} dimensions")
    needed = []
    for dim, block, mode in zip(outline.dims, tiling.blocks, tiling.modes, strict=True):
        allowed = ["grid"] if dim.spread else ["held"] + ["loop"] * (not must_hold(outline, dim))
        allowed += ["chain"] * ("loop" in allowed and can_chain(outline, dim))
        if mode not in allowed or block != power_of_two(block):
            raise ValueError(f"{tiling}: {dim.axis} takes a power of two, and one of the modes {allowed}")
        if mode == "held" and not at_most(dim.axis.extent, block):
            if at_most(block + 1, longest(dim)):
                raise ValueError(f"{tiling}: a block of {block} cannot hold {dim.axis}")
            needed.append(block - longest(dim))
    return needed


def neighbours(outline: Outline, tiling: Tiling, target: Target) -> Iterator[Tiling]:
    """Tilings one step away: a block halved or doubled, with or without the warps; other warps; other stages."""
    found = [replace(tiling, warps=warps) for warps in (tiling.warps // 2, tiling.warps * 2)]
    for number, (dim, block, mode) in enumerate(zip(outline.dims, tiling.blocks, tiling.modes, strict=True)):
        for scale in (0.5, 2) if mode != "held" else ():
            if 1 <= block * scale <= power_of_two(estimate(longest(dim))):
                blocks = (*tiling.blocks[:number], int(block * scale), *tiling.blocks[number + 1 :])
                found += (replace(tiling, blocks=blocks, warps=int(tiling.warps * by)) for by in (1, scale))
    if "loop" in tiling.modes:
        found += (replace(tiling, stages=stages) for stages in (1, 3, 4) if stages != tiling.stages)
    for each in found:
        lanes = math.prod(each.blocks)
        if 1 <= each.warps <= 2 * MOST_WARPS and lanes <= min(target.row, 128 * WARP * each.warps):
            yield each
