"""An outline under a tiling: which programs there are, and which part of each dimension is in a block."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, cached_property

from millihenry.ir.access import points, windowed
from millihenry.ir.contraction import dequantises
from millihenry.ir.index.arithmetic import ceildiv, floordiv, normal, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate
from millihenry.ir.index.ranges import factor
from millihenry.ir.repair import level, running_peak
from millihenry.ir.sorting import sorts_in
from millihenry.ir.values import Apply, Fold, Load
from millihenry.schedule.dots import tiled_dots
from millihenry.schedule.masks import bounds_from, live_conditions
from millihenry.schedule.space import Outline, large_accesses
from millihenry.schedule.tiling import Tiling, longest, must_hold

BAND, UNEVEN_BAND = 8, 16  # tiles


@cache
def _deals_from_the_front() -> bool:
    """Where addresses do not decide, Triton 3.6 gives threads to a block's first dimension, and later ones its last."""
    import triton

    return triton.__version__.startswith("3.6.")


class Grid:
    def __init__(self, outline: Outline, tiling: Tiling) -> None:
        self.outline, self.nest, self.tiling = outline, outline.nest, tiling
        self.dims = {dim.axis: dim for dim in outline.dims}
        self.blocks = dict(zip(self.dims, tiling.blocks, strict=True))
        self.modes = dict(zip(self.dims, tiling.modes, strict=True))
        scans = any(fold.at is not None for fold in self.nest.folds)
        self.dots = {} if scans else tiled_dots(self.nest, self.blocks)
        self.factors = {factor for dot in self.dots.values() for factor in (dot.left, dot.right)}
        sides = [axis for dot in self.dots.values() for axis in (dot.row, dot.column)]
        is_plain = not (self.dots or sorts_in(self.nest) or "chain" in tiling.modes)
        order = reversed(self.dims) if is_plain and _deals_from_the_front() else (*sides, *self.dims)
        self.tiled = tuple(axis for axis in dict.fromkeys(order) if self.blocks[axis] > 1)
        self.backward = {fold.axis for fold in self.nest.folds if fold.at is not None and fold.reverse}
        # Triton reverses a scan by many shuffles. Where no vector access is at stake, the block counts down instead.
        self.mirrored = {
            axis for axis in self.backward if not self.dims[axis].contiguous and not must_hold(outline, self.dims[axis])
        }
        self.tiles = {  # how many there are along each dimension that programs share out
            axis: ceildiv(longest(dim), self.blocks[axis])
            for axis, dim in self.dims.items()
            if self.modes[axis] in ("grid", "chain")
        }
        self.programs = prod(self.tiles.values())
        self.program = Axis("program", self.programs)
        self.tile = self._in_bands() if self.dots else self._in_order(self.tiles)

    def _in_order(self, counts: Mapping[Axis, Index]) -> dict[Axis, Index]:
        return dict(zip(counts, unflatten(self.program, list(counts.values())), strict=True))

    def _in_bands(self) -> dict[Axis, Index]:
        """Programs that run together take a few rows and a few columns of tiles, whose operands then stay in L2."""
        dot, *others = self.dots.values()
        along = frozenset() if others else dot.left.axes ^ dot.right.axes  # also one that numbers held tiles
        is_side = {axis: self.blocks[axis] > 1 or axis in along for axis in self.tiles}
        order = sorted(self.tiles, key=lambda axis: (is_side[axis], self.blocks[axis] > 1, -estimate(axis.extent)))
        counts, sides = {axis: self.tiles[axis] for axis in order}, [axis for axis in order if is_side[axis]]
        pair, most = sides, BAND
        if len(sides) == 1 < len(order) and sides[0] in self._uneven:  # the long tiles of several matrices start first
            pair, most = order[-2:], UNEVEN_BAND
            if factor(counts[pair[0]]) % (BAND // 2):
                return self._in_order({axis: counts[axis] for axis in reversed(order)})
        banded = next((axis for axis in pair if len(pair) == 2 and factor(counts[axis]) % (BAND // 2) == 0), None)
        if banded is None:
            return self._in_order(counts)
        within = Axis("band", math.gcd(factor(counts[banded]), most))
        other, bands = pair[pair[0] is banded], floordiv(counts[banded], within.extent)
        batch = {axis: count for axis, count in counts.items() if axis not in pair}
        tile = self._in_order(batch | {banded: bands, other: counts[other], within: within.extent})
        return tile | {banded: normal(tile[banded] * within.extent + tile[within])}

    def peak(self, fold: Fold) -> Fold | None:
        """The maximum that a sum is taken beside. Without dots, `merge_reductions` has a way that suits long rows."""
        return running_peak(fold) if self.dots else None

    def level(self, fold: Fold) -> int:
        return level(fold) if self.dots else fold.height

    def frame(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The dimensions of the blocks that a fold or an effect is computed in. A dot's have only their own two."""
        return tuple(axis for axis in self.tiled if axis in axes) if self.dots else self.tiled

    def start(self, axis: Axis) -> Index:
        """Of this program's block, along a dimension that is no loop."""
        tile = self.tile.get(axis, 0)
        is_reversed = (self.modes[axis] == "chain" and axis in self.backward) or self._uneven.get(axis)
        return normal((self.tiles[axis] - 1 - tile if is_reversed else tile) * self.blocks[axis])

    def inside(self, axes: Iterable[Axis]) -> list[Index]:
        """Conditions that switch off the elements of a block that lie beyond these dimensions."""
        conditions = []
        for axis, dim in self.dims.items():
            if axis in axes:
                block, mode, bounding = self.blocks[axis], self.modes[axis], axes_of(axis.extent)
                is_exact = axis.extent == block if mode == "held" else factor(axis.extent) % block == 0
                is_ragged = bounding if mode != "loop" else bounding.intersection(self.tiled)
                conditions += [axis.extent - 1 - axis] * bool(not is_exact or is_ragged)
                conditions += [axis - dim.start] * (dim.start != 0)
        return [normal(condition) for condition in conditions]

    @cached_property
    def _uneven(self) -> dict[Axis, bool]:
        """Along these a mask changes the length of a loop. True if the last tile is then the longest."""
        conditions = [
            (each, fold.axis) for fold in self.dots for each in live_conditions(fold, self.peak(fold) or fold)
        ]
        found = {axis: False for each, _ in conditions for axis in axes_of(each)}
        ends = (end for each, axis in conditions for is_first, end in bounds_from([each], axis) if not is_first)
        return {
            axis: grows for axis, grows in (found | dict.fromkeys(axes_of(*ends), True)).items() if axis in self.tiles
        }

    @cached_property
    def is_short_of_instructions(self) -> bool:
        return bool(self.dots or windowed(self.nest)) or any(map(dequantises, self.nest.folds))

    @cached_property
    def gathers_again(self) -> bool:
        """Whether it gathers a table's rows many times. The results must then not push the table out of the cache."""
        gathers = (each for each in large_accesses(self.nest) if isinstance(each, Load) and each.inputs)
        return any(points(each.axes) >= 2 * estimate(each.buffer.numel) and not each.guard for each in gathers)

    @cached_property
    def divides(self) -> bool:
        """An exact division takes a slow path for zeros, so masked elements should not hold any."""
        return any(
            isinstance(node, Apply) and node.op == "div" and node.axes >= {*self.dims} for node in self.nest.nodes
        )
