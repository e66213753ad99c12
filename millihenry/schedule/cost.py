"""Estimates how long a nest with dots takes, for each of its tilings, and how long the library would."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from millihenry.ir.access import Access, bytes_moved
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.index.atoms import Axis
from millihenry.ir.index.ranges import interval
from millihenry.ir.interning import memoised
from millihenry.ir.program import Nest
from millihenry.schedule.candidates import Array
from millihenry.schedule.coefficients import COEFFICIENTS
from millihenry.schedule.dots import LARGEST_BOX, LEAST_BLOCK, WARP_GROUP_ROWS, can_flatten, least_depth
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Choice, Tiling, can_loop, longest, power_of_two
from millihenry.schedule.work import LINE, Counter, Flavours, Work, arithmetic_seconds, flops_of, pattern_of, slowness

DOTS = COEFFICIENTS["dots"]
MOST_TILE_REGISTERS = 184  # of a thread's 255: addresses and the epilogue need the rest
REUSED_REGISTERS = 12  # for each dot past the second, since the results of those inside a loop are not all live at once
OTHER_REGISTERS = 32
CACHE_OPS = 8  # scalar instructions that take as long as a byte from L2: both go by the SMs' clock, and not by memory
ATOMICS = 0.2  # as the coefficient of stores is; measured on float32 totals of 4 MB, which stay in L2
MOST_RESIDENT = 12  # programs on an SM
LEAST_FOR_8_WARPS = 128 * 64  # elements of a tile

_FLAVOURS = [
    (warps, stages, descriptors, persistent)
    for warps in (4, 8)
    for descriptors, persistent in ((False, False), (True, False), (True, True))
    for stages in (1, 2, 3, 4, 6)
]
_EVERY = Flavours(*map(np.array, zip(*_FLAVOURS, strict=True)))

Shape = tuple[tuple[int, ...], tuple[str, ...]]  # blocks and modes


def seconds(work: Work, tiling: Tiling | Flavours, target: Target, c: Mapping[str, float] = DOTS) -> Array:
    """Programs on one SM overlap each other's latencies, but share its throughput."""
    count, share = np.ceil(work.programs / target.processors), target.processors
    by_registers = target.registers / (WARP * tiling.warps * np.minimum(work.registers + OTHER_REGISTERS, 255))
    fitting = np.minimum(target.shared_bytes / (shared_bytes(work, tiling) + 512), by_registers)
    waves = np.where(tiling.persistent, count, np.ceil(count / np.clip(np.floor(fitting), 1, MOST_RESIDENT)))
    tensor = np.maximum(c["tensor"] * work.flops + c["short"] * work.slow_flops, c["operands"] * work.operand_reads)
    per_thread = c["steps"] * work.iterations + c["copies"] * work.copies + c["vectors"] * work.vectors
    issued = c["scalar"] * work.scalar_ops + c["pointers"] * work.pointer_bytes + per_thread * WARP * tiling.warps
    scalar = issued * share / target.scalar_rate
    cache = c["lines"] * LINE * work.lines + c["stores"] * work.stored_bytes + ATOMICS * work.atomic_bytes
    busy = share * (tensor / target.tensor_rate + cache * CACHE_OPS / target.scalar_rate) + scalar
    stalls = scalar * c["stalls"] * 4 / tiling.warps  # a scheduler with few warps cannot issue in every cycle
    waiting = work.iterations * c["latency"] * 1e-6 / np.maximum(tiling.stages - 1, 1)
    start = np.where(tiling.persistent & (count > 1), c["restart"], c["start"]) + c["descriptors"] * work.descriptors
    hidden = np.where(tiling.stages > 2, 2.5, 1)  # one stage is being read, and one is not yet free
    late = c["late"] * work.late_bytes * share / target.bandwidth
    alone = start * 1e-6 + overlapped([busy + stalls, waiting], hidden) + late
    # As in a closed queue: one program takes its own time, and many take that for which they keep the SM busy.
    power = 1 + c["sharing"]
    wave = ((count / waves * busy) ** power - busy**power + alone**power) ** (1 / power)
    # Stages crowd out other programs. With one for each SM that is as well: launched early, two might share an SM.
    on_chip = waves * wave * (1 + c["stages"] * tiling.stages * (work.programs > target.processors))
    # Power holds the tensor cores to the library's rate. What lies below that still orders the tilings.
    least = c["library_tensor"] * work.flops * work.programs / target.tensor_rate
    on_chip = np.maximum(on_chip, least + (on_chip - least) / 4)
    memory = c["memory"] * work.memory_bytes / target.bandwidth
    launch = c["launch"] * target.launch_seconds + work.descriptors * 1e-7
    tail = 1 + work.is_uneven / (3 * waves)  # the longest programs are left running
    return launch + overlapped([on_chip, memory], c["overlap"]) * tail


def library_seconds(nest: Nest, target: Target, c: Mapping[str, float] = DOTS) -> float:
    """Of cuBLAS, whose fast kernels need aligned rows. `nest` holds addressed effects."""
    flops = sum(flops_of(fold) * slowness(fold) for fold in dots_in(nest))
    accesses: list[Access] = [*nest.loads, *nest.stores]
    matrices = [each for each in accesses if len(each.axes) > 1]
    tensor, memory = flops / target.tensor_rate, c["library_memory"] * bytes_moved(nest) / target.bandwidth
    if all(pattern_of(each).is_vector for each in matrices):
        parts = [c["library_tensor"] * tensor, memory]
    else:
        scalar_loads = bytes_moved(nest) * CACHE_OPS / target.scalar_rate
        parts = [c["library_unaligned"] * tensor, max(c["library_scalar_loads"] * scalar_loads, memory)]
    return c["library_launch"] * target.launch_seconds + overlapped(parts, c["library_overlap"])


def floor_seconds(nest: Nest, target: Target) -> float:
    """Of a nest without dots, from its bytes and its instructions alone: about the best that a tiling can do."""
    return target.launch_seconds + max(bytes_moved(nest) / target.bandwidth, arithmetic_seconds(nest, target))


def shared_bytes(work: Work, tiling: Tiling | Flavours) -> Array:
    staged, other = work.staged_bytes * tiling.stages, work.other_shared_bytes
    return other + np.where(tiling.persistent, staged, np.maximum(staged - work.stored_shared, 0))


def overlapped(times: Iterable[Any], power: Any) -> Any:
    """Between their sum, for a power of 1, and the longest."""
    return sum(each**power for each in times) ** (1 / power)


def _shapes(counter: Counter, target: Target) -> list[Shape]:
    """Each dot gets its longest row dimension and its longest column dimension."""
    sides, padded, batch, depths = set[Axis](), set[Axis](), set[Axis](), dict[Axis, int]()
    serial = {dim.axis for dim in counter.outline.dims if not dim.spread}  # their blocks are never 1
    for fold, found in ((fold, as_dot(fold)) for fold in counter.dots):
        assert found is not None
        own = [max(axes, key=lambda x: (x in serial, counter.extents[x], x.key)) for axes in (found.m, found.n)]
        sides.update(own)
        padded.update(own if fold.order == "mma" else ())
        batch |= fold.axes - found.m - found.n
        depths[fold.axis] = max(depths.get(fold.axis, 0), least_depth(found.left))
    largest = max(min(target.block // 4, LARGEST_BOX), LEAST_BLOCK)
    options = []
    for dim in counter.outline.dims:
        axis, least = dim.axis, depths.get(dim.axis, LEAST_BLOCK)
        whole = max(power_of_two(counter.extents[axis]), least if axis in sides or axis in depths else 1)
        sizes = [n for n in (16, 32, 64, 128, 256) if least <= n <= max(min(whole, largest), least)]
        if axis in padded:
            sizes = sorted({*sizes, WARP_GROUP_ROWS})
        can_hold = not dim.spread and interval(longest(dim))[1] <= whole <= max(largest, 2 * least)
        if dim.spread:
            may_loop = axis in sides and sides & serial and len(counter.dots) == 1 and can_loop(counter.outline, dim)
            modes = ["grid", "loop"] if may_loop else ["grid"]  # a loop loads the tile of the serial side just once
            options.append([(n, mode) for n in (sizes[-4:] if axis in sides else [1]) for mode in modes])
        elif axis in batch:
            options.append([(1, "loop")])
        elif can_hold:
            options.append([(whole, "held"), *((n, "loop") for n in sizes[:-1][-2:] if len(counter.dots) == 1)])
        else:
            options.append([(n, "loop") for n in sizes[-4:]])
    return [(tuple(n for n, _ in each), tuple(mode for _, mode in each)) for each in itertools.product(*options)]


def _suits(counter: Counter, modes: tuple[str, ...], work: Work, target: Target, descriptors: bool) -> Array:
    """Which flavours have a use, and fit the registers and the shared memory."""
    on_tensor_cores = not any(found.is_float32 for found in filter(None, map(as_dot, counter.dots)))
    has_tma = descriptors and target.capability == 90 and on_tensor_cores  # the others do not wait for their loads
    loops = [axis for axis, mode in zip(counter.extents, modes, strict=True) if mode == "loop"]
    can_persist = not work.is_uneven and (not loops or can_flatten(counter.factors, loops))
    most_registers = MOST_TILE_REGISTERS + REUSED_REGISTERS * min(max(len(counter.dots) - 2, 0), 2)
    depth = np.maximum(np.floor(work.iterations), 1 + (_EVERY.persistent | work.is_uneven))
    most_stages = np.where(work.iterations > 4, 6, depth)
    return (
        (~_EVERY.descriptors | has_tma & (work.descriptors > 0))
        & (~_EVERY.persistent | can_persist & (work.programs > target.processors))
        & (np.minimum(most_stages, 2) <= _EVERY.stages)
        & (_EVERY.stages <= most_stages)
        & (work.registers <= most_registers)
        & (shared_bytes(work, _EVERY) + 512 <= target.shared_bytes)
    )


@memoised
def _priced(
    outline: Outline, target: Target, descriptors: bool, *extents: tuple[Axis, int]
) -> tuple[list[Shape], Array]:
    """A row of seconds for each shape, with a column for each flavour. Those that do not suit are infinite."""
    counter, alike = Counter(outline, dict(extents)), collections.defaultdict[Any, list[int]](list)
    shapes = _shapes(counter, target)
    for row, (shape, modes) in enumerate(shapes):
        alike[(modes, *counter.tiled(shape).values())].append(row)
    table = np.full((len(shapes), len(_FLAVOURS)), np.inf)
    for (modes, *_), rows in alike.items():
        blocks = [shapes[row][0] for row in rows]
        if work := counter.works(blocks, modes, _EVERY):
            is_large = np.sort(blocks)[:, -2:].prod(1, keepdims=True) >= LEAST_FOR_8_WARPS
            suits = _suits(counter, modes, work, target, descriptors) & (is_large | (_EVERY.warps == 4))
            table[rows] = np.where(suits, seconds(work, _EVERY, target), np.inf)
    return shapes, table


def ranked(outline: Outline, target: Target, descriptors: bool, *extents: tuple[Axis, int]) -> Iterator[Choice]:
    """The tilings that fit, the fastest first. There may be none."""
    shapes, table = _priced(outline, target, descriptors, *extents)
    for place in np.argsort(table, axis=None, kind="stable")[: np.isfinite(table).sum()]:
        row, column = divmod(place, len(_FLAVOURS))
        yield Choice(float(table[row, column]), Tiling(*shapes[row], *_FLAVOURS[column]))
