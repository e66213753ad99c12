"""A table of launch configurations for memory-bound kernels, by kind. It comes from timing many tilings on an H100."""

from typing import NamedTuple

from millihenry.ir.access import access_bytes
from millihenry.ir.contraction import dequantises, matrix_vector_products
from millihenry.ir.index.atoms import estimate, varies
from millihenry.ir.index.ranges import factor
from millihenry.ir.ops import OPS
from millihenry.ir.sorting import sorts_in
from millihenry.ir.values import Apply, Sort
from millihenry.schedule.partial import MEASURED_BLOCK, PartialTiling, is_jagged
from millihenry.schedule.space import Dim, repeated_folds
from millihenry.schedule.tiling import WARP, by_rounds, longest, power_of_two

PROGRAM_BYTES = 2048  # the least that a program must move, or starting programs takes longer than running them
HEAVY = 40  # instructions for each element, past which a thread runs short of registers


class LaunchConfig(NamedTuple):
    warps: int
    per_thread: int  # elements at a time
    stages: int = 1


def launch_config(tiling: PartialTiling) -> LaunchConfig:
    """For a tiling that has its modes, and the blocks of what is held and of the columns."""
    if not tiling.serial:
        return _pointwise(tiling)
    held = tiling.elements if tiling.columns is None else 1
    if sorts := sorts_in(tiling.nest):
        return _sorted_rows(tiling, sorts)
    if tiling.scans_in_warps:  # chosen by counting instructions, and not timed
        return LaunchConfig(1, 8 if tiling.columns is None else 16, stages=3)
    if 1 < held <= tiling.target.block and (not tiling.aligned or any(dim.start != 0 for dim in tiling.serial)):
        return _awkward_rows(tiling, held)
    if not tiling.loops:
        return _held_rows(tiling, held)
    dim = max(tiling.loops, key=lambda dim: any(dim.axis in access.axes for access in tiling.large))
    if held > 1:
        return _loop_over_held_rows(tiling, dim, held)
    if tiling.modes[dim] == "chain":
        return _chain(tiling, dim)
    if is_jagged(dim):
        return _jagged_rows(tiling, dim)
    return _long_rows(tiling, dim) if tiling.columns is None else _outer_reduction(tiling, dim, tiling.columns)


def _pointwise(tiling: PartialTiling) -> LaunchConfig:
    if tiling.transposed:
        return (
            LaunchConfig(4, 8)
            if tiling.has_narrow_side
            else LaunchConfig(16, 2 * tiling.vector if tiling.aligned else 16)
        )
    if (
        sum(not tiling.moves_vectors(access) for access in tiling.large) > 5
    ):  # a stencil: few elements keep its loads close
        return LaunchConfig(4, 4)
    is_wide = bool(tiling.parallel) and estimate(tiling.parallel[0].axis.extent) >= tiling.target.block
    return LaunchConfig(4, tiling.vector * (2 if len(tiling.large) <= 3 or is_wide else 1))


def _sorted_rows(tiling: PartialTiling, sorts: list[Sort]) -> LaunchConfig:
    """Within one warp a sort needs no barriers. Its code, and so the time to build it, grows with a thread's share."""
    if tiling.loops:
        return LaunchConfig(16 if tiling.programs_per_sm < 4 else 4, 8)
    per_thread = 16 if all(map(by_rounds, sorts)) else 8
    return LaunchConfig(min(max(tiling.elements // (WARP * per_thread), 1), 16), per_thread)


def _awkward_rows(tiling: PartialTiling, held: int) -> LaunchConfig:
    """Within one warp, a short row that is not whole vectors needs no barriers."""
    if tiling.loops:
        return LaunchConfig(max(held // 512, 1), 32)
    elements = PROGRAM_BYTES * tiling.programs * held / max(sum(map(access_bytes, tiling.large)), 1)
    return LaunchConfig(1, min(max(power_of_two(elements / WARP), 16), 64))


def _held_rows(tiling: PartialTiling, held: int) -> LaunchConfig:
    if tiling.columns is not None and tiling.programs_per_sm < 1:
        return (
            LaunchConfig(16, 4) if tiling.accumulators() <= 2 else LaunchConfig(4, 16)
        )  # every warp repeats the shuffles
    products = matrix_vector_products(tiling.nest)
    if tiling.columns is None and (repeated_folds(tiling.nest) or any(map(dequantises, products))):
        # The work on the vector is shared by a few rows of the matrices.
        return LaunchConfig(4, min(max(4 // len(products), 1) * held // (4 * WARP), 64) or 1)
    length = max(estimate(longest(dim)) for dim in tiling.serial)
    warps = 2 if held > tiling.target.block and 8 * length < 5 * held else 4  # fewer warps skip more masked elements
    every = {dim.axis for dim in tiling.outline.dims}
    steps = (node.op for node in tiling.nest.nodes if isinstance(node, Apply) and node.axes >= every)
    if sum(OPS[op].cost if op in OPS else 1 for op in steps) > HEAVY:
        return LaunchConfig(warps, tiling.vector)
    if tiling.streams > 2 and tiling.columns is None and held <= tiling.target.block:
        return LaunchConfig(8, 2 * tiling.vector)
    return LaunchConfig(warps, 4 * tiling.vector if tiling.elements > 2 * tiling.vector else 16)


def _loop_over_held_rows(tiling: PartialTiling, dim: Dim, held: int) -> LaunchConfig:
    warps = 4 if tiling.accumulators(dim) > 2 and held <= 2 * tiling.target.block else 8  # for the registers
    return LaunchConfig(warps, 16, stages=1 if is_jagged(dim) else 3)


def _chain(tiling: PartialTiling, dim: Dim) -> LaunchConfig:
    """Looking back costs as much for a small tile as for a large one."""
    words = sum(-(-value.dtype.itemsize // 4) for scan in tiling.outline.scans(dim) for value in scan.operands)
    warps = 8 if tiling.columns is not None else 4 if dim.start == 0 else 2
    return LaunchConfig(warps, max(min(64 // power_of_two(words), 16 * tiling.vector), 4))


def _jagged_rows(tiling: PartialTiling, dim: Dim) -> LaunchConfig:
    """A row pays for every stage, however short it is. Long rows get many threads, since the longest ends last."""
    length = estimate(dim.axis.extent)
    if tiling.elements < WARP and 2 * length * tiling.elements <= MEASURED_BLOCK:  # several rows to a program
        return LaunchConfig(2, 4 if tiling.elements == 1 else 8)
    if length < (2 * WARP if tiling.nest.folds else WARP):
        return LaunchConfig(2, 16, stages=3)
    if tiling.passes(dim) > 1:
        return LaunchConfig(8, 8) if tiling.vector == 4 else LaunchConfig(4, 16, stages=3)
    if dim.contiguous:  # staging is slow for loads that are not whole vectors
        return LaunchConfig(4, 2 * tiling.vector)
    costs = (OPS[node.op].cost for node in tiling.nest.nodes if isinstance(node, Apply) and node.op in OPS)
    return LaunchConfig(4, 2 * tiling.vector, stages=3 if max(costs, default=0) > 2 else 6)


def _long_rows(tiling: PartialTiling, dim: Dim) -> LaunchConfig:
    if tiling.passes(dim) > 1:  # few rows at a time, so that the cache still holds them for the next pass
        return LaunchConfig(32, 16 if tiling.accumulators() <= 2 and tiling.streams == 1 else 8)
    if tiling.outline.scans(dim):
        return (
            LaunchConfig(8, 32, stages=4)
            if tiling.programs_per_sm < 4
            else LaunchConfig(32 // tiling.vector, 16, stages=3)
        )
    if tiling.programs_per_sm < 16:
        return LaunchConfig(16, tiling.vector * (2 if tiling.programs_per_sm < 4 else 1))
    return LaunchConfig(4, 4 * tiling.vector, stages=4)


def _outer_reduction(tiling: PartialTiling, dim: Dim, columns: Dim) -> LaunchConfig:
    is_narrow = tiling.vector > 4  # the elements are under four bytes
    if tiling.outline.scans(dim):
        if tiling.programs_per_sm <= 2:
            return LaunchConfig(4, 16, stages=3)
        return LaunchConfig(
            1, 64 if tiling.streams == 1 else 16, stages=4 if is_narrow else 3
        )  # its carry needs no barrier
    if tiling.programs_per_sm < 1:  # latency is all that counts: little code, and all loads at once
        return LaunchConfig(16, 4)
    if not tiling.aligned:
        if tiling.writes_as_it_goes:
            return LaunchConfig(4, 16, stages=3 if is_narrow else 1)
        return LaunchConfig(16 if is_narrow else 8, 16) if tiling.streams == 1 else LaunchConfig(8, 8)
    is_light = tiling.streams == 1 and (tiling.accumulators() <= 2 or not varies(dim.axis.extent))  # in registers
    whole_lines = factor(columns.axis.extent) % min(tiling.blocks[columns], 32) == 0  # staged loads bypass the L1 cache
    return LaunchConfig(
        4, 32 if is_light else 16, stages=3 if whole_lines and (is_narrow or tiling.writes_as_it_goes) else 1
    )
