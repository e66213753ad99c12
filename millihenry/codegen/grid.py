"""An outline under a tiling: which programs there are, and which part of each dimension is in a block."""

from collections.abc import Iterable
from functools import cached_property

from millihenry.ir.access import points
from millihenry.ir.index.arithmetic import ceildiv, normal, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate
from millihenry.ir.index.ranges import factor
from millihenry.ir.values import Apply, Load
from millihenry.schedule.space import Outline, large_accesses
from millihenry.schedule.tiling import Tiling, longest, must_hold


class Grid:
    def __init__(self, outline: Outline, tiling: Tiling) -> None:
        self.outline, self.nest, self.tiling = outline, outline.nest, tiling
        self.dims = {dim.axis: dim for dim in outline.dims}
        self.blocks = dict(zip(self.dims, tiling.blocks, strict=True))
        self.modes = dict(zip(self.dims, tiling.modes, strict=True))
        self.tiled = tuple(axis for axis, block in self.blocks.items() if block > 1)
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
        self.tile = dict(zip(self.tiles, unflatten(self.program, list(self.tiles.values())), strict=True))

    def start(self, axis: Axis) -> Index:
        """Of this program's block, along a dimension that is no loop."""
        tile = self.tile.get(axis, 0)
        is_reversed = self.modes[axis] == "chain" and axis in self.backward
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
