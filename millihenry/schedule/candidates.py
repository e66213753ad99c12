"""Lists the tilings of a kernel without dots. There are thousands, so they are held as arrays."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from millihenry.ir.index.atoms import Axis, estimate
from millihenry.ir.index.ranges import interval
from millihenry.ir.interning import memoised
from millihenry.schedule.space import Dim, Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import MOST_WARPS, WARP, Tiling, can_hold, longest, must_hold, power_of_two

MOST_ELEMENTS = 2**20  # of a block, in Triton
MOST_UNROLLED = 4096  # operations in one thread's code: building takes more than linear time in them
MOST_PER_THREAD = 64  # elements
MOST_SHAPES = 2**14  # of blocks, that are listed for one kernel
STAGES = 3

Array = Any  # of floats, with an element for each tiling
_Options = dict[str, list[int]]  # the blocks that a dimension may have in each mode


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

    def size(self, axes: Collection[Axis]) -> Array:
        return math.prod(self.blocks[axis] for axis in axes) if axes else np.ones_like(self.warps)


@memoised
def frames(outline: Outline) -> list[frozenset[Axis]]:
    """The sets of dimensions that share a block. Those that never meet do not multiply."""
    nest, spread = outline.nest, frozenset(dim.axis for dim in outline.dims if dim.spread)
    domains = [*(effect.axes for effect in nest.effects), *({*f.axes - {f.at}, f.axis} for f in nest.folds)]
    return list(dict.fromkeys(spread.union(axes) for axes in domains))


def candidates(outline: Outline, target: Target, may_assume: bool, given_warps: int | None = None) -> Iterator[Tilings]:
    """With `may_assume`, a dimension of dynamic length may be held on the assumption that it stays near its hint.

    Of `given_warps`, a small block leaves some idle.
    """
    for modes, sizes in _shapes(outline, [_options(outline, dim, target, may_assume) for dim in outline.dims]):
        *blocks, warps, stages = _product(
            [*sizes, _powers(given_warps or MOST_WARPS), [1, STAGES][: 1 + ("loop" in modes)]]
        )
        every = Tilings(dict(zip((dim.axis for dim in outline.dims), blocks, strict=True)), modes, warps, stages)
        if len((found := every.where(_is_sensible(outline, every, target))).warps):
            yield found._replace(warps=np.full_like(found.warps, given_warps)) if given_warps else found


def _shapes(outline: Outline, options: list[_Options]) -> Iterator[tuple[tuple[str, ...], list[list[int]]]]:
    """Each set of modes, with its blocks. If those would be too many, the serial dimensions share one limit."""
    if math.prod(sum(map(len, each.values())) for each in options) <= MOST_SHAPES:
        groups = [options]
    else:
        pairs, limits = list(zip(outline.dims, options, strict=True)), _powers(MOST_ELEMENTS)
        groups = [[each if dim.spread else _largest(each, limit) for dim, each in pairs] for limit in limits]
    for number, group in enumerate(groups):
        for modes in itertools.product(*group) if group not in groups[:number] else ():
            yield modes, [each[mode] for each, mode in zip(group, modes, strict=True)]


def _largest(options: _Options, limit: int) -> _Options:
    """The largest block within the limit, or else the least."""
    blocks = [(block, mode) for mode, sizes in options.items() for block in sizes]
    block, mode = max((each for each in blocks if each[0] <= limit), default=min(blocks))
    return {mode: [block]}


def forced_block(dim: Dim) -> int:
    """For a dimension that must be held."""
    if (most := interval(longest(dim))[1]) > MOST_ELEMENTS:
        limit = f"only up to a length of {MOST_ELEMENTS}"
        raise ValueError(f"scans in both directions share a nest, and a sort is read, {limit}")
    return power_of_two(most)


def _options(outline: Outline, dim: Dim, target: Target, may_assume: bool) -> _Options:
    length = power_of_two(estimate(longest(dim)))
    if dim.spread:
        return {"grid": _powers(min(length, target.row))}
    if must_hold(outline, dim):
        return {"held": [forced_block(dim)]}
    fits = can_hold(dim, may_assume) and length <= target.row
    return ({"held": [length]} if fits else {}) | {"loop": _powers(min(length // (1 + fits), target.row))}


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
