"""How an outline's dimensions are cut into blocks, and which such cuts are right."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from millihenry.ir.contraction import dots_in, needs_dot
from millihenry.ir.index.arithmetic import extreme
from millihenry.ir.index.atoms import Index, estimate, varies
from millihenry.ir.index.ranges import at_most, interval
from millihenry.ir.program import Store
from millihenry.ir.sorting import wanted
from millihenry.ir.values import Sort
from millihenry.schedule.dots import tiled_dots
from millihenry.schedule.space import Dim, Outline
from millihenry.schedule.target import Target

WARP = 32
MOST_WARPS = 32
MOST_ROUNDS = 8
LONGEST_HELD = 256  # of a dot's dimensions


@dataclass(frozen=True)
class Tiling:
    """For each dimension of an outline, the size of a block (a power of two) and how its blocks are visited.

    "grid" gives each block to a program. "held" is one persistent block that covers a serial dimension, "loop" a loop
    over blocks, and "chain" a scan across programs by decoupled look-back.
    """

    blocks: tuple[int, ...]
    modes: tuple[str, ...]
    warps: int
    stages: int = 1  # how many iterations of a loop have their loads in flight
    descriptors: bool = False  # a matmul's plain operands and results go through TMA
    persistent: bool = False  # one program on each SM goes through the tiles in turn


class Choice(NamedTuple):
    seconds: float
    tiling: Tiling
    is_priced: bool = True  # otherwise rules chose it, and the seconds are the floor


def power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def longest(dim: Dim) -> Index:
    """The most that the dimension's extent can be, for the host to compute."""
    end = extreme(dim.axis.extent, True)
    return 2**62 if end is None else end


def must_hold(outline: Outline, dim: Dim) -> bool:
    """No loop order serves scans in both directions, and a sort gives all of its positions at once."""
    scans = outline.scans(dim)
    return len({scan.reverse for scan in scans}) > 1 or any(isinstance(each, Sort) for each in scans)


def can_hold(dim: Dim, may_assume: bool) -> bool:
    """Whether the block that covers its hint covers it always, or may be assumed to."""
    is_bounded = interval(longest(dim))[1] <= power_of_two(estimate(longest(dim)))
    return is_bounded or (may_assume and not varies(dim.axis.extent - dim.start))


def by_rounds(fold: Sort) -> bool:
    """Whether a held row is better searched once for each position that is read than put through a sorting network."""
    return wanted(fold) <= MOST_ROUNDS


def can_loop(outline: Outline, dim: Dim) -> bool:
    """A parallel dimension may be looped over too, around a dot whose other dimensions are all held or parallel."""
    if not dim.spread:
        return not must_hold(outline, dim)
    is_short = all(each.spread or at_most(each.axis.extent, LONGEST_HELD) for each in outline.dims)
    return is_short and bool(dots_in(outline.nest)) and all(dim.axis in effect.axes for effect in outline.nest.effects)


def can_chain(outline: Outline, dim: Dim) -> bool:
    nest = outline.nest
    return (
        len(outline.scans(dim)) == len(nest.folds) > 0
        and all(other.spread for other in outline.dims if other is not dim)
        and not any(isinstance(effect, Store) and dim.axis not in effect.axes for effect in nest.effects)
        and not varies(dim.axis.extent - dim.start if dim.start == 0 else longest(dim))
    )


def assumptions(outline: Outline, tiling: Tiling) -> list[Index]:
    """What must be non-negative for the tiling to be right. Raises if nothing could make it so."""
    if not isinstance(tiling, Tiling):
        raise TypeError(f"the option tiling must return a Tiling, not {tiling!r:.80}")
    if not len(outline.dims) == len(tiling.blocks) == len(tiling.modes):
        raise ValueError(f"{tiling} must have a block and a mode for each of {len(outline.dims)} dimensions")
    if tiling.warps != power_of_two(tiling.warps) or tiling.warps > MOST_WARPS or tiling.stages < 1:
        raise ValueError(f"{tiling} must have 1, 2, 4, 8, 16 or 32 warps, and at least 1 stage")
    if tiling.persistent and "chain" in tiling.modes:
        raise ValueError(f"{tiling}: a persistent program cannot wait for another")
    needed = []
    for dim, block, mode in zip(outline.dims, tiling.blocks, tiling.modes, strict=True):
        allowed = ["grid" if dim.spread else "held"] + ["loop"] * can_loop(outline, dim)
        allowed += ["chain"] * ("loop" in allowed and not dim.spread and block > 1 and can_chain(outline, dim))
        if mode not in allowed or block != power_of_two(block):
            raise ValueError(f"{tiling}: {dim.axis} takes a power of two, and one of the modes {allowed}")
        if mode == "held" and not at_most(dim.axis.extent, block):
            if at_most(block + 1, longest(dim)):
                raise ValueError(f"{tiling}: a block of {block} cannot hold {dim.axis}")
            needed.append(block - longest(dim))
    if fixed := set(filter(needs_dot, outline.nest.folds)):
        dots = tiled_dots(outline.nest, dict(zip((dim.axis for dim in outline.dims), tiling.blocks, strict=True)))
        if not fixed <= dots.keys() or tiling.warps not in (4, 8) or any(map(outline.scans, outline.dims)):
            raise ValueError(f"{tiling}: a product in a fixed order needs a dot of 64 rows or more, on 4 or 8 warps")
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
        elements = math.prod(each.blocks)
        if 1 <= each.warps <= MOST_WARPS and elements <= min(target.row, 128 * WARP * each.warps):
            yield each
