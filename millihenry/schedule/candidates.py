"""Lists the tilings of a kernel without dots. There are thousands, so they are held as arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from millihenry.ir.index.atoms import Axis, estimate, varies
from millihenry.ir.index.ranges import interval
from millihenry.schedule.space import Dim, Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import MOST_WARPS, WARP, Tiling, longest, must_hold, power_of_two

MOST_ELEMENTS = 2**20  # of a block, in Triton
MOST_UNROLLED = 4096  # operations in one thread's code: building takes more than linear time in them
MOST_PER_THREAD = 64  # elements
STAGES = 3

Array = Any  # of floats, with an element for each tiling


class Tilings(NamedTuple):
    """Several that share their modes."""

    blocks: Mapping[Axis, Array]
    modes: tuple[str, ...]
    warps: Array
    stages: Array

    @staticmethod
    def of(outline: Outline, tilings: Sequence[Tiling]) -> "Tilings":
        *blocks, warps, stages = np.array([(*each.blocks, each.warps, each.stages) for each in tilings], float).T
        return Tilings(
            dict(zip((dim.axis for dim in outline.dims), blocks, strict=True)), tilings[0].modes, warps, stages
        )

    def one(self, number: int) -> Tiling:
        blocks = tuple(int(each[number]) for each in self.blocks.values())
        return Tiling(blocks, self.modes, int(self.warps[number]), int(self.stages[number]))

    def where(self, wanted: Array) -> "Tilings":
        blocks = {axis: each[wanted] for axis, each in self.blocks.items()}
        return Tilings(blocks, self.modes, self.warps[wanted], self.stages[wanted])

    def size(self, axes: Iterable[Axis]) -> Array:
        return math.prod((self.blocks[axis] for axis in axes), start=np.ones_like(self.warps))


def frames(outline: Outline) -> list[frozenset[Axis]]:
    """The sets of dimensions that share a block. Those that never meet do not multiply."""
    nest, spread = outline.nest, frozenset(dim.axis for dim in outline.dims if dim.spread)
    domains = [*(effect.axes for effect in nest.effects), *({*f.axes - {f.at}, f.axis} for f in nest.folds)]
    return list(dict.fromkeys(spread.union(axes) for axes in domains))


def candidates(outline: Outline, target: Target, may_assume: bool) -> Iterator[Tilings]:
    """With `may_assume`, a dimension of dynamic length may be held on the assumption that it stays near its hint."""
    options = [_options(outline, dim, target, may_assume) for dim in outline.dims]
    for modes in itertools.product(*options):
        sizes = [each[mode] for each, mode in zip(options, modes, strict=True)]
        *blocks, warps, stages = _product([*sizes, _powers(MOST_WARPS), [1, STAGES][: 1 + ("loop" in modes)]])
        every = Tilings(dict(zip((dim.axis for dim in outline.dims), blocks, strict=True)), modes, warps, stages)
        if len((found := every.where(_is_sensible(outline, every, target))).warps):
            yield found


def forced_block(dim: Dim) -> int:
    """For a dimension that must be held."""
    if (most := interval(longest(dim))[1]) > MOST_ELEMENTS:
        limit = f"only up to a length of {MOST_ELEMENTS}"
        raise ValueError(f"scans in both directions share a nest, and a sort is read, {limit}")
    return power_of_two(most)


def _options(outline: Outline, dim: Dim, target: Target, may_assume: bool) -> dict[str, list[int]]:
    length, most = power_of_two(estimate(longest(dim))), interval(longest(dim))[1]
    if dim.spread:
        return {"grid": _powers(min(length, target.row))}
    if must_hold(outline, dim):
        return {"held": [forced_block(dim)]}
    is_bounded = most <= length or (may_assume and not varies(dim.axis.extent - dim.start))
    can_hold = is_bounded and length <= target.row
    return ({"held": [length]} if can_hold else {}) | {"loop": _powers(min(length // (1 + can_hold), target.row))}


def _powers(most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length())]


def _product(choices: Sequence[Sequence[int]]) -> list[Array]:
    return [each.ravel() for each in np.meshgrid(*(np.array(each, float) for each in choices), indexing="ij")]


def _is_sensible(outline: Outline, every: Tilings, target: Target) -> Array:
    """No warp is idle, and a block is worth a program and fits the registers.

    What must be held is allowed whatever its size.
    """
    elements = np.max([every.size(axes) for axes in frames(outline)], 0)
    forced = math.prod(forced_block(dim) for dim in outline.dims if not dim.spread and must_hold(outline, dim))
    share = elements / (WARP * every.warps)
    is_short = (share <= MOST_PER_THREAD) & (share * len(outline.nest.nodes) <= MOST_UNROLLED) | (share <= 1)
    is_whole = np.all([every.blocks[dim.axis] >= estimate(longest(dim)) for dim in outline.dims], 0)
    is_worthwhile = (elements >= min(target.block // 8, target.row // 2)) | is_whole
    fits = (elements <= target.row) & is_short & is_worthwhile & ((share >= 1) | (every.warps == 1))
    is_forced = (elements == forced) & (forced > 1) & (every.warps == min(max(forced // (WARP * 32), 1), 16))
    loops = (dim for dim, mode in zip(outline.dims, every.modes, strict=True) if mode == "loop")
    is_long = np.any([estimate(dim.axis.extent) >= 4 * every.blocks[dim.axis] for dim in loops], 0)
    return (fits | is_forced) & ((every.stages == 1) | is_long)
