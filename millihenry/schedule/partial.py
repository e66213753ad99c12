"""A tiling while it is being chosen, with the facts about its outline that the heuristics go by."""

import math

from millihenry.ir.access import Access, bytes_moved, stride_along
from millihenry.ir.index.arithmetic import replace
from millihenry.ir.index.atoms import estimate, indirects_of
from millihenry.ir.index.ranges import factor
from millihenry.ir.values import Load
from millihenry.schedule.space import SHORT_RUN, Dim, Outline, large_accesses
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import must_hold
from millihenry.schedule.work import arithmetic_seconds

MEASURED_BLOCK = 1024  # the `Target.block` that the launch configurations are for
# On an SM: two for each scheduler. Along rows a warp has half the loads in flight, so it takes twice that.
BUSY_WARPS = 8


def is_jagged(dim: Dim) -> bool:
    return bool(indirects_of(dim.axis.extent))


class PartialTiling:
    """It starts with blocks of one element, and a loop for every serial dimension."""

    def __init__(self, outline: Outline, target: Target) -> None:
        self.outline, self.nest, self.target, self.vector = outline, outline.nest, target, outline.vector
        self.modes = {dim: "grid" if dim.spread else "loop" for dim in outline.dims}
        self.blocks = dict.fromkeys(outline.dims, 1)
        self.serial = [dim for dim in reversed(outline.dims) if not dim.spread]
        self.parallel = [dim for dim in reversed(outline.dims) if dim.spread]
        self.large = large_accesses(self.nest)
        self.streams = sum(isinstance(access, Load) for access in self.large)  # the large loads
        # The sets of dimensions that share a block.
        domains = [
            *(effect.axes for effect in self.nest.effects),
            *({*f.axes - {f.at}, f.axis} for f in self.nest.folds),
        ]
        self.groups = {frozenset(dim for dim in outline.dims if dim.spread or dim.axis in axes) for axes in domains}
        contiguous = [dim for dim in self.parallel if dim.contiguous]
        # In an outer reduction, such as a sum of each column, a parallel dimension is the contiguous one.
        is_outer = contiguous and self.serial and not any(dim.contiguous for dim in self.serial)
        self.columns = contiguous[0] if is_outer else None
        self.transposed = (
            contiguous if len(contiguous) > 1 and not self.serial else []
        )  # the dimensions of a transpose's tile
        self.has_narrow_side = any(estimate(dim.axis.extent) < SHORT_RUN for dim in self.transposed)

    @property
    def loops(self) -> list[Dim]:
        """The serial dimensions that take more than one block, innermost first."""
        return [dim for dim in self.serial if self.modes[dim] != "held"]

    def elements_around(self, dim: Dim | None) -> int:
        """The largest block that has this dimension. Dimensions that never meet do not multiply."""
        groups = (group for group in self.groups if dim is None or dim in group)
        return max((math.prod(self.blocks[each] for each in group) for group in groups), default=1)

    @property
    def elements(self) -> int:
        return self.elements_around(None)

    @property
    def programs(self) -> int:
        return math.prod(-(-estimate(dim.axis.extent) // self.blocks[dim]) for dim in self.parallel)

    @property
    def programs_per_sm(self) -> float:
        return self.programs / self.target.processors

    @property
    def aligned(self) -> bool:
        return all(map(self.moves_vectors, self.large[:1]))

    def moves_vectors(self, access: Access) -> bool:
        """Whether it can move 16 bytes at a time."""
        (address,) = access.index
        along = {dim.axis for dim in self.outline.dims if stride_along(address, dim.axis) == 1}
        starts = replace(address, lambda atom: self.vector * atom if atom in along else atom)
        return not along or factor(starts) % self.vector == 0

    def accumulators(self, along: Dim | None = None) -> int:
        return sum(len(fold.operands) for fold in self.nest.folds if along is None or fold.axis is along.axis)

    @property
    def reads_all_pairs(self) -> bool:
        """Whether all rows read the same records field by field, as a function of all pairs of points does."""
        if self.serial or len(self.parallel) != 2:
            return False
        steps = ([stride_along(each.index[0], dim.axis) for dim in self.parallel] for each in self.nest.loads)
        return sum(inner not in (None, -1, 0, 1) and outer == 0 for inner, outer in steps) > 1

    @property
    def scans_in_warps(self) -> bool:
        """Whether each warp should scan on its own. Across warps it takes up to twice the instructions."""
        if len(self.serial) != 1 or not self.outline.scans(dim := self.serial[0]) or must_hold(self.outline, dim):
            return False
        if is_jagged(dim) or self.passes(dim) > 1 or self.programs_per_sm < BUSY_WARPS * (1 if self.columns else 2):
            return False
        return 2 * arithmetic_seconds(self.nest, self.target) > bytes_moved(self.nest) / self.target.bandwidth

    def passes(self, dim: Dim) -> int:
        reductions = {fold.height for fold in self.nest.folds if fold.axis is dim.axis and fold.at is None}
        return max(len(reductions) + bool(self.outline.later_stores(dim)), 1)

    @property
    def writes_as_it_goes(self) -> bool:
        """Whether a loop stores each step in the one pass that it makes."""
        return any(self.passes(dim) == 1 and dim.axis in store.axes for dim in self.loops for store in self.nest.stores)
