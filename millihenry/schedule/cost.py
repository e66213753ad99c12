"""Estimates how long a nest with dots takes, for each of its tilings, and how long the library would.

A program's work is counted on the outline. The few coefficients are fitted by `benchmarks/calibrate.py`.
"""

import collections
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, NamedTuple

from millihenry.ir.access import Access, bytes_moved, points, stride_along
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.index.arithmetic import replace as with_atoms
from millihenry.ir.index.atoms import Axis, FloorDiv, atoms_of, axes_of, estimate, varies
from millihenry.ir.index.ranges import factor, interval
from millihenry.ir.interning import memoised
from millihenry.ir.ops import OPS
from millihenry.ir.program import Nest, Store
from millihenry.ir.values import Apply, Fold, Load, Node, walk
from millihenry.schedule.dots import (
    LARGEST_BOX,
    LEAST_BLOCK,
    WARP_GROUP_ROWS,
    can_flatten,
    descriptor,
    least_depth,
    tiled_dot,
)
from millihenry.schedule.space import VECTOR_BYTES, Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Tiling, longest, power_of_two

COEFFICIENTS: dict[str, float] = json.loads(resources.files(__package__).joinpath("calibration.json").read_text())
MOST_TILE_REGISTERS = 176  # of a thread's 255: addresses and the epilogue need the rest
OTHER_REGISTERS = 48
SECTOR = 32  # bytes: the least that a load fetches
TABLE_BYTES = 8192  # stay in what the tiles leave of the L1 cache
LOOKUP_OPS = 4  # an SM has a quarter as many lanes that load as lanes that compute

Extents = Mapping[Axis, int]


@dataclass(frozen=True)
class Work:
    """What a kernel does. All but `programs` and `memory_bytes` are for one program."""

    programs: int
    memory_bytes: float
    flops: float  # as if of half precision
    slow_flops: float  # those of them in dots too short for a warp group
    operand_reads: float  # elements that tensor cores fetch from shared memory
    scalar_ops: float
    loaded_bytes: float
    pointer_bytes: float  # those of them that threads must address
    stored_bytes: float
    iterations: float
    registers: float  # of a thread, for tiles
    staged_bytes: int  # of shared memory, for each stage of the pipeline
    other_shared_bytes: int
    stored_shared: int  # those of them that results pass through, when the pipeline's are free
    descriptors: int


class Choice(NamedTuple):
    seconds: float
    tiling: Tiling


def seconds(work: Work, tiling: Tiling, target: Target, c: Mapping[str, float] = COEFFICIENTS) -> float:
    """Programs on one SM overlap each other's latencies, but share its throughput."""
    count, share = math.ceil(work.programs / target.processors), target.processors
    by_registers = target.registers / (WARP * tiling.warps * (work.registers + OTHER_REGISTERS))
    resident = (
        1
        if tiling.persistent
        else max(int(min(target.shared_bytes / (shared_bytes(work, tiling) + 1024), by_registers, 4)), 1)
    )
    tensor = c["tensor"] * work.flops + c["short"] * work.slow_flops + c["operands"] * work.operand_reads
    tensor *= share / target.tensor_rate
    scalar = (c["scalar"] * work.scalar_ops + c["pointers"] * work.pointer_bytes) * share / target.scalar_rate
    cache = c["cache"] * (work.loaded_bytes + work.stored_bytes) * share / target.bandwidth
    threads = min(resident, count) * tiling.warps / 4  # for each scheduler: one alone cannot issue every cycle
    busy = _overlapped([tensor, scalar * (1 + c["issue"] / threads), cache], c["overlap"])
    waiting = work.iterations * (c["iteration"] + c["latency"] / max(tiling.stages - 1, 0.5)) * 1e-6
    ends = c["start"] * 1e-6 + c["epilogue"] * work.stored_bytes * share / target.bandwidth
    alone = _overlapped([busy, waiting], 3) + ends * (c["persistent"] if tiling.persistent and count > 1 else 1)
    on_chip = _overlapped([count * busy, max(count / resident, 1) * alone], 8)
    memory = c["memory"] * work.memory_bytes / target.bandwidth
    return target.launch_seconds + _overlapped([on_chip, memory], 4) + work.descriptors * 1e-7


def library_seconds(flops: float, moved: float, target: Target, c: Mapping[str, float] = COEFFICIENTS) -> float:
    """Of cuBLAS. `flops` are as if of half precision."""
    parts = [c["library_tensor"] * flops / target.tensor_rate, c["library_memory"] * moved / target.bandwidth]
    return target.launch_seconds + c["library_start"] * 1e-6 + _overlapped(parts, c["library_overlap"])


def memory_bound_seconds(nest: Nest, target: Target) -> float:
    """Of a nest without dots."""
    ops = sum(_instructions(node) * points(_domain(node)) for node in nest.nodes)
    return target.launch_seconds + max(bytes_moved(nest) / target.bandwidth, ops / target.scalar_rate)


def shared_bytes(work: Work, tiling: Tiling) -> int:
    staged, other = work.staged_bytes * tiling.stages, work.other_shared_bytes
    return (
        staged + other
        if tiling.persistent or not work.staged_bytes
        else max(staged + other - work.stored_shared, other)
    )


def _overlapped(times: Iterable[float], power: float) -> float:
    """Between their sum, for a power of 1, and the longest."""
    return sum(each**power for each in times) ** (1 / power)


def _instructions(node: Node) -> float:
    if isinstance(node, Apply):
        return OPS[node.op].cost if node.op in OPS else 0.5 if node.op == "cast" else float(node.op == "where")
    return 2 * len(node.operands) if isinstance(node, Fold) else 0


def _domain(node: Node) -> frozenset[Axis]:
    return node.axes | {node.axis} if isinstance(node, Fold) else node.axes


def flops_of(fold: Fold) -> int:
    return 2 * points(_domain(fold))


def slowness(fold: Fold) -> float:
    """How much longer a dot's FLOP takes than one of half precision."""
    found = as_dot(fold)
    assert found is not None
    return 24 if found.is_float32 else found.left.dtype.itemsize / 2


class Counter:
    """Counts the work of one outline, for any tiling. `extents` stand in for the hints."""

    def __init__(self, outline: Outline, extents: Extents | None = None) -> None:
        self.outline, nest, self.dots = outline, outline.nest, dots_in(outline.nest)
        self.extents = {dim.axis: max(estimate(longest(dim)), 1) for dim in outline.dims} | dict(extents or {})
        self.factors = {x for fold in self.dots for x in (as_dot(fold) or ())[:2] if isinstance(x, Node)}
        terms = {node for fold in self.dots for node in walk(fold.operands, self.factors.__contains__)}
        self.ops = collections.defaultdict[frozenset[Axis], float](float)
        for node in nest.nodes:
            self.ops[_domain(node)] += 0 if node in terms or node in self.dots else _instructions(node)
        self.around = {
            axis: frozenset().union(*(f.axes for f in nest.folds if f.axis is axis)) for axis in self.extents
        }
        accesses: list[Access] = [*nest.loads, *nest.stores]
        self.patterns = {each: _pattern(each) for each in accesses}
        touched = {(each.buffer, frozenset(each.axes)): self._touched(each) for each in accesses}
        self.memory_bytes = sum(touched.values())

    def _touched(self, access: Access) -> float:
        elements = math.prod(self.extents[axis] / self.patterns[access][0].get(axis, 1) for axis in access.axes)
        is_static = type(access.buffer.numel) is int
        return min(elements, access.buffer.numel if is_static else math.inf) * access.buffer.dtype.itemsize

    def work(self, tiling: Tiling) -> Work | None:
        """None if some dot gets no tensor cores."""
        blocks = dict(zip(self.extents, tiling.blocks, strict=True))
        tiles = {axis: -(-extent // blocks[axis]) for axis, extent in self.extents.items()}
        modes = dict(zip(blocks, tiling.modes, strict=True))
        loops = {axis for axis, mode in modes.items() if mode == "loop"}

        def size(axes: Iterable[Axis]) -> int:
            return math.prod(blocks[axis] for axis in axes)

        def times(axes: Iterable[Axis]) -> int:
            """A value is computed in each iteration of its own loops, and of those around them."""
            own = loops.intersection(axes)
            return math.prod(tiles[axis] for axis in loops & own.union(*(self.around[axis] for axis in own)))

        totals: Any = collections.Counter()
        for fold in self.dots:
            if (dot := tiled_dot(fold, blocks)) is None:
                return None
            rows, columns, depth, count = blocks[dot.row], blocks[dot.column], blocks[fold.axis], times(_domain(fold))
            flops = 2 * rows * columns * depth * count * slowness(fold)
            is_short = rows < WARP_GROUP_ROWS
            totals.update(flops=flops, slow_flops=flops * is_short, registers=rows * columns)
            groups = tiling.warps // 4
            totals.update(
                operand_reads=count * depth * (rows * max(groups * 64 // rows, 1) + columns * max(rows // 64, 1))
            )
            for operand, side in ((dot.left, rows), (dot.right, columns)):
                nbytes, is_plain = side * depth * operand.dtype.itemsize, isinstance(operand, Load)
                if not is_plain:
                    totals.update(registers=nbytes / 4 * (1 if loops.isdisjoint(operand.axes) else 2))
                if not is_plain and (operand is dot.right or is_short):  # it goes through shared memory
                    totals.update(scalar_ops=4 * side * depth * times(operand.axes), other_shared_bytes=nbytes)
                if (
                    isinstance(operand, Load)
                    and operand.dtype.itemsize != 2
                    and self.patterns[operand][1] is not fold.axis
                ):
                    totals.update(scalar_ops=16 * side * depth * count)  # only 16-bit operands are transposed for free
        totals.update(scalar_ops=sum(ops * size(axes) * times(axes) for axes, ops in self.ops.items()))
        for access, (divisors, contiguous, is_vector) in self.patterns.items():
            itemsize, is_store = access.buffer.dtype.itemsize, isinstance(access, Store)
            elements = math.prod(max(blocks[axis] / divisors.get(axis, 1), 1) for axis in access.axes)
            nbytes, count = int(elements * itemsize), times(access.axes)
            if (
                isinstance(access, Load) and access.inputs and _fits_l1(access)
            ):  # a table: each lookup is one instruction
                totals.update(scalar_ops=LOOKUP_OPS * elements * count, registers=elements)
                continue
            by_tma = tiling.descriptors and (is_store or access in self.factors) and bool(descriptor(access, blocks))
            run = itemsize * (blocks[contiguous] if contiguous else 1)
            totals["stored_bytes" if is_store else "loaded_bytes"] += nbytes * count * max(SECTOR / run, 1)
            totals.update(descriptors=by_tma, pointer_bytes=nbytes * count * (not by_tma))
            if not is_vector or run < VECTOR_BYTES:
                totals.update(scalar_ops=16 * elements * count, registers=2 * elements * (count > 1))
            if is_store:
                totals.update(other_shared_bytes=nbytes * by_tma, stored_shared=nbytes * by_tma)
            elif not loops.isdisjoint(access.axes):
                totals.update(staged_bytes=nbytes)
            elif access in self.factors:
                totals["staged_bytes" if tiling.persistent and not loops else "other_shared_bytes"] += nbytes
            else:  # an epilogue's, which Triton fetches early
                totals.update(registers=nbytes / 8, other_shared_bytes=nbytes // 2 * tiling.persistent)
        totals.update(iterations=sum(times([axis]) for axis in loops))
        totals["registers"] /= WARP * tiling.warps
        programs = math.prod(tiles[axis] for axis in tiles if modes[axis] == "grid")
        counted: Any = {name: totals[name] for name in Work.__dataclass_fields__}
        return Work(**counted | {"programs": programs, "memory_bytes": self.memory_bytes})

    def shapes(self, target: Target) -> Iterator[Tiling]:
        """Blocks and modes. Each dot gets its longest row dimension and its longest column dimension."""
        sides, depths = set[Axis](), dict[Axis, int]()
        for fold, found in ((fold, as_dot(fold)) for fold in self.dots):
            assert found is not None
            sides.update(max(axes, key=lambda axis: (self.extents[axis], axis.key)) for axes in (found.m, found.n))
            depths[fold.axis] = max(depths.get(fold.axis, 0), least_depth(found.left))
        largest = max(min(target.block // 4, LARGEST_BOX), LEAST_BLOCK)
        options = []
        for dim in self.outline.dims:
            axis, least = dim.axis, depths.get(dim.axis, LEAST_BLOCK)
            whole = max(power_of_two(self.extents[axis]), least if axis in sides or axis in depths else 1)
            sizes = [n for n in (16, 32, 64, 128, 256) if least <= n <= max(min(whole, largest), least)]
            can_hold = not dim.spread and interval(longest(dim))[1] <= whole <= max(largest, 2 * least)
            if dim.spread:
                options.append([(n, "grid") for n in (sizes[-4:] if axis in sides else [1])])
            elif can_hold:
                options.append([(whole, "held"), *((n, "loop") for n in sizes[:-1][-2:] if len(self.dots) == 1)])
            else:
                options.append([(n, "loop") for n in sizes[-4:]])
        for chosen in itertools.product(*options):
            yield Tiling(tuple(block for block, _ in chosen), tuple(mode for _, mode in chosen), 4)

    def candidates(self, target: Target, descriptors: bool) -> Iterator[tuple[Tiling, Work]]:
        """Those that fit the registers and the shared memory."""
        on_tensor_cores = not any(found.is_float32 for found in filter(None, map(as_dot, self.dots)))
        has_tma = descriptors and target.capability == 90 and on_tensor_cores  # the others do not wait for their loads
        flavours = [(False, False), (True, False), (True, True)][: 3 if has_tma else 1]
        for shape, warps, (by_tma, persistent) in itertools.product(self.shapes(target), (4, 8), flavours):
            tiling = replace(shape, warps=warps, descriptors=by_tma, persistent=persistent)
            if warps == 8 and math.prod(sorted(shape.blocks)[-2:]) < 128 * 64:
                continue
            work = self.work(tiling)
            if work is None or work.registers > MOST_TILE_REGISTERS or (by_tma and not work.descriptors):
                continue
            loops = [axis for axis, mode in zip(self.extents, shape.modes, strict=True) if mode == "loop"]
            if persistent and (work.programs <= target.processors or loops and not can_flatten(self.factors, loops)):
                continue
            most = 6 if work.iterations > 4 else max(int(work.iterations), 2 * persistent, 1)
            for stages in (n for n in (1, 2, 3, 4, 6) if min(most, 2) <= n <= most):
                if shared_bytes(work, staged := replace(tiling, stages=stages)) + 512 <= target.shared_bytes:
                    yield staged, work


def _pattern(access: Access) -> tuple[dict[Axis, int], Axis | None, bool]:
    """By what each axis is divided in the address; the contiguous axis; and whether its vectors are aligned."""
    (address,) = access.index
    quotients = (atom for atom in atoms_of(address) if isinstance(atom, FloorDiv) and type(atom.right) is int)
    whole = {atom.left: atom.right for atom in quotients if _only_in(atom, address)}
    contiguous = next((axis for axis in access.axes if stride_along(address, axis) == 1), None)
    width = VECTOR_BYTES // access.buffer.dtype.itemsize
    starts = with_atoms(address, lambda atom: width * atom if atom is contiguous else atom)
    ends = contiguous is not None and (varies(contiguous.extent) or factor(contiguous.extent) % width == 0)
    return whole, contiguous, ends and factor(starts) % width == 0


def _fits_l1(access: Access) -> bool:
    return type(access.buffer.numel) is int and access.buffer.numel * access.buffer.dtype.itemsize <= TABLE_BYTES


def _only_in(quotient: FloorDiv, address: object) -> bool:
    others = (atom for atom in atoms_of(address) if atom is not quotient)
    return isinstance(quotient.left, Axis) and quotient.left not in axes_of(*others)


@memoised
def ranked(outline: Outline, target: Target, descriptors: bool, *extents: tuple[Axis, int]) -> list[Choice]:
    """The tilings that fit, the fastest first. There may be none."""
    found = Counter(outline, dict(extents)).candidates(target, descriptors)
    return sorted(
        (Choice(seconds(work, each, target), each) for each, work in found), key=lambda choice: choice.seconds
    )
