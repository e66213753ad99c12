"""Counts what a nest with dots does under many tilings at once: on tensor cores, in threads, and to memory."""

import collections
import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from millihenry.ir.access import Access, points, stride_along
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.index.arithmetic import replace as with_atoms
from millihenry.ir.index.atoms import (
    Atom,
    Axis,
    FloorDiv,
    Index,
    Indirect,
    atoms_of,
    axes_of,
    estimate,
    indirects_of,
    varies,
)
from millihenry.ir.index.ranges import factor
from millihenry.ir.interning import memoised
from millihenry.ir.ops import OPS
from millihenry.ir.program import Nest, Store
from millihenry.ir.repair import running_peak
from millihenry.ir.values import Apply, Const, Fold, Load, Node, walk
from millihenry.schedule.candidates import Array
from millihenry.schedule.dots import WARP_GROUP_ROWS, Dot, descriptor, is_streamed, tiled_dots
from millihenry.schedule.masks import bounds_from, is_uniform, live_conditions, wanted_rows
from millihenry.schedule.space import VECTOR_BYTES, Dim, Outline
from millihenry.schedule.sweeps import Place, Places, Sweep, places
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Tiling, longest

SECTOR = 32  # bytes: the least that memory moves
UNALIGNED_STORES = 3  # times as dear, measured on rows of 50,257 bfloat16: each sector is written in parts
SCALAR_ACCESS_OPS = 16  # for each element that is not part of a vector
LINE = 128  # bytes of one request to the cache
TABLE_BYTES = 8192  # stay in what the tiles leave of the L1 cache
SHOWN = 0.6  # of the tiles of a mask that is known only at run time, as a guess
SCAN_COMBINES = 4  # for each element, counted in the machine code of scans within one warp
SKEW = 3  # times the mean length
LOOKUP_OPS = {False: 24, True: 160}  # as measured, by whether the results feed a warp group's dot

Extents = Mapping[Axis, int]


class Flavours(NamedTuple):
    """What tilings have beside their blocks and modes."""

    warps: Array
    stages: Array
    descriptors: Array
    persistent: Array


class Work(NamedTuple):
    """What a kernel does. All but `programs` and `memory_bytes` are for one program.

    Each is a number, or an array that broadcasts to a row for each shape of block and a column for each flavour.
    """

    programs: Array
    memory_bytes: Array
    flops: Array  # as if of half precision
    slow_flops: Array  # those of them in dots too short for a warp group
    operand_reads: Array  # elements that tensor cores fetch from shared memory
    scalar_ops: Array
    pointer_bytes: Array  # loaded or stored, which threads must address
    copies: Array  # of tiles that TMA loads
    vectors: Array  # rows and columns that a loop loads, each of which must be spread over a tile
    stored_bytes: Array
    atomic_bytes: Array
    late_bytes: Array  # loaded bytes that no pipeline fetches ahead
    lines: Array  # of the cache, which loads touch
    iterations: Array
    is_uneven: Array  # the lengths of loops depend on data
    registers: Array  # of a thread, for tiles
    staged_bytes: Array  # of shared memory, for each stage of the pipeline
    other_shared_bytes: Array
    stored_shared: Array  # those of them that results pass through, when the pipeline's are free
    descriptors: Array


def instructions(node: Node) -> float:
    if isinstance(node, Apply) and node.op in ("floordiv", "mod", "truncdiv") and isinstance(node.operands[1], Const):
        return 2  # a multiplication or a shift
    if isinstance(node, Apply):
        return OPS[node.op].cost if node.op in OPS else 0.5 if node.op == "cast" else float(node.op == "where")
    if type(node) is Fold and node.at is not None:
        return SCAN_COMBINES * sum(map(instructions, walk(node.combine.results)))
    return 2 * len(node.operands) if isinstance(node, Fold) else 0


def arithmetic_seconds(nest: Nest, target: Target) -> float:
    return sum(instructions(node) * points(domain(node)) for node in nest.nodes) / target.scalar_rate


def domain(node: Node) -> frozenset[Axis]:
    """A scan takes a step for each position at which it is read."""
    return (node.axes - axes_of(node.at or 0)) | {node.axis} if isinstance(node, Fold) else node.axes


def flops_of(fold: Fold) -> int:
    return 2 * points(domain(fold))


def slowness(fold: Fold) -> float:
    """How much longer a dot's FLOP takes than one of half precision."""
    found = as_dot(fold)
    assert found is not None
    return 24 if found.is_float32 else found.left.dtype.itemsize / 2


class _Placed(NamedTuple):
    places: Places
    visited: set[Place]  # by any of them
    ops: dict[tuple[frozenset[Axis], Place], float]  # scalar instructions, for each shape of block in each place
    live: dict[Sweep, tuple[float, frozenset[Axis]]]  # how much of a loop masks leave, and along what that varies
    conditions: dict[Sweep, tuple[Index, ...]]
    uneven: dict[Axis, float]  # that share, for the loops whose bounds are loaded


@memoised
def _live_share(conditions: tuple[Index, ...], axis: Axis) -> float:
    """With the other axes at several places along their ranges, and loaded lengths at typical values."""
    bounds, length = list(bounds_from(conditions, axis)), max(estimate(axis.extent), 1)

    def visited(place: float) -> int:
        def typical(atom: Atom) -> int:
            if isinstance(atom, Indirect) and varies(atom.below):  # most of the work is in the longer jagged rows
                return SKEW * estimate(atom)
            return int(estimate(atom.extent) * place) if isinstance(atom, Axis) else estimate(atom)

        ends = [(is_first, estimate(with_atoms(bound, typical))) for is_first, bound in bounds]
        first = max([0, *(at for is_first, at in ends if is_first)])
        return max(min([length, *(at for is_first, at in ends if not is_first)]) - first, 0)

    return statistics.fmean(visited((n + 0.5) / 11) for n in range(11)) / length  # prime, to suit any digit of an axis


def _typical_length(dim: Dim) -> int:
    """Rows whose lengths are loaded share out their data, so that each is far shorter than it could be."""
    is_shared = isinstance(extent := dim.axis.extent, Indirect) and varies(extent.below)
    return max(estimate(extent) - 1 if is_shared else estimate(longest(dim)), 1)  # its bound is one past the end


class Counter:
    """Counts the work of one outline, for any tiling. `extents` stand in for the hints."""

    def __init__(self, outline: Outline, extents: Extents | None = None) -> None:
        self.outline, nest, self.dots = outline, outline.nest, dots_in(outline.nest)
        self.extents = {dim.axis: _typical_length(dim) for dim in outline.dims} | dict(extents or {})
        self.factors = {x for fold in self.dots for x in (as_dot(fold) or ())[:2] if isinstance(x, Node)}
        terms = {node for fold in self.dots for node in walk(fold.operands, self.factors.__contains__)}
        self.scalars = [node for node in nest.nodes if node not in terms and node not in self.dots]
        accesses: list[Access] = [*nest.loads, *nest.stores]
        self.patterns = {each: pattern_of(each) for each in accesses}
        self.touched = {(each.buffer, frozenset(each.axes)): self._touched(each) for each in accesses}
        self.placed = functools.cache(self._placed)

    def _touched(self, access: Access) -> float:
        elements = math.prod(self.extents[axis] / self.patterns[access].divisors.get(axis, 1) for axis in access.axes)
        is_static = type(access.buffer.numel) is int
        return min(elements, access.buffer.numel if is_static else math.inf) * access.buffer.dtype.itemsize

    def _placed(self, loops: frozenset[Axis]) -> _Placed:
        found, ops = places(self.outline.nest, loops), collections.defaultdict[Any, float](float)
        for node in self.scalars:
            for place in found[node]:
                ops[domain(node), place] += instructions(node)
        folds = collections.defaultdict[Sweep, list[Fold]](list)
        for fold in (fold for fold in self.outline.nest.folds if fold.axis in loops):
            for place in found[fold]:
                folds[place[-1]].append(fold)
                ops[fold.axes, place] += running_peak(fold) is not None
        for sweep in (sweep for effect in self.outline.nest.effects for place in found[effect] for sweep in place):
            folds.pop(sweep, None)
        conditions = {sweep: live_conditions(*each) for sweep, each in folds.items()}
        bounds = {at: tuple(x for x in all_of if any(bounds_from([x], at.axis))) for at, all_of in conditions.items()}
        live = {at: (_live_share(each, at.axis), axes_of(*each) - {at.axis}) for at, each in bounds.items() if each}
        loaded = (at for at in live if indirects_of(*bounds[at]))
        visited = {place for each in found.values() for place in each}
        return _Placed(found, visited, ops, live, conditions, {at.axis: live[at][0] for at in loaded})

    def tiled(self, blocks: Sequence[int]) -> dict[Fold, Dot]:
        return tiled_dots(self.outline.nest, dict(zip(self.extents, blocks, strict=True)))

    def work(self, tiling: Tiling) -> Work | None:
        found = self.works([tiling.blocks], tiling.modes, tiling)
        return found and Work(*(np.asarray(each).item() for each in found))

    def works(self, shapes: Sequence[Sequence[int]], modes: Sequence[str], flavours: Flavours | Tiling) -> Work | None:
        """The shapes must tile the dots alike, and differ only in blocks from `LEAST_BLOCK` to `LARGEST_BOX`.

        None if some dot gets no tensor cores, or if an access has three sides: that took ten times its estimate.
        """
        tiled = {axis for axis, block in zip(self.extents, shapes[0], strict=True) if block > 1}
        if any(len(tiled.intersection(access.axes)) > 2 for access in self.patterns):
            return None
        if len((count := _Count(self, shapes, modes, flavours)).dots) < len(self.dots):
            return None
        for fold, dot in count.dots.items():
            count.add_dot(fold, dot)
        for access in self.patterns:
            count.add_access(access)
        return count.finished()


class _Count:
    def __init__(
        self, counter: Counter, shapes: Sequence[Sequence[int]], modes: Sequence[str], flavours: Flavours | Tiling
    ) -> None:
        self.counter, self.flavours, self.dots = counter, flavours, counter.tiled(shapes[0])
        self.totals: dict[str, Array] = dict.fromkeys(Work._fields, 0)
        self.shapes = [dict(zip(counter.extents, shape, strict=True)) for shape in shapes]
        self.blocks = dict(zip(counter.extents, np.array(shapes, float).T[..., None], strict=True))
        self.modes = dict(zip(counter.extents, modes, strict=True))
        self.tiles = {axis: np.ceil(extent / self.blocks[axis]) for axis, extent in counter.extents.items()}
        self.loops = frozenset(axis for axis, mode in self.modes.items() if mode == "loop")
        self.places, visited, self.ops, self.live, self.conditions, self.uneven = counter.placed(self.loops)
        steps = {sweep: self._steps(sweep) for sweep in {sweep for place in visited for sweep in place}}
        self.iterations = {place: math.prod(steps[sweep] for sweep in place) for place in visited}

    def add(self, **amounts: Array) -> None:
        for name, amount in amounts.items():
            self.totals[name] = self.totals[name] + amount

    def size(self, axes: Iterable[Axis]) -> Array:
        return math.prod(self.blocks[axis] for axis in axes)

    def _steps(self, sweep: Sweep) -> Array:
        """A tile goes as far as any of its rows, and in whole blocks."""
        skips = [[any(is_uniform(x, shape) for x in self.conditions.get(sweep, ()))] for shape in self.shapes]
        return np.where(skips, SHOWN, 1) * self._bounded_steps(sweep)

    def _bounded_steps(self, sweep: Sweep) -> Array:
        if sweep not in self.live:
            return self.tiles[sweep.axis]
        share, across = self.live[sweep]
        edge = np.max([self.blocks[axis] for axis in (sweep.axis, *across)], 0) / self.blocks[sweep.axis]
        return np.minimum(self.tiles[sweep.axis] * share + edge / 2, self.tiles[sweep.axis])

    def times(self, part: Node | Store) -> Array:
        return sum(self.iterations[place] for place in self.places[part])

    def add_dot(self, fold: Fold, dot: Dot) -> None:
        rows, columns, depth = (self.blocks[axis] for axis in (dot.row, dot.column, fold.axis))
        count, is_short, groups = self.times(fold), rows < WARP_GROUP_ROWS, self.flavours.warps // 4
        flops = 2 * rows * columns * depth * count * slowness(fold)
        self.add(flops=flops, slow_flops=flops * is_short, registers=rows * columns)
        self.add(operand_reads=count * depth * (np.maximum(groups * 64, rows) + columns * np.maximum(rows / 64, 1)))
        for operand, side in ((dot.left, rows), (dot.right, columns)):
            nbytes = side * depth * operand.dtype.itemsize
            if not isinstance(operand, Load):
                # Its loads are fetched ahead. But one that comes from another dot takes the place of that one's result.
                self.add(
                    registers=nbytes / 4 * (0.5 if operand.height else 1 if self.loops.isdisjoint(operand.axes) else 2)
                )
                is_shared = is_short | (operand is dot.right)  # it goes through shared memory
                self.add(scalar_ops=4 * side * depth * self.times(operand) * is_shared)
                self.add(other_shared_bytes=nbytes * is_shared)
            elif operand.dtype.itemsize != 2 and self.counter.patterns[operand].contiguous is not fold.axis:
                self.add(scalar_ops=16 * side * depth * count)  # only 16-bit operands are transposed for free

    def add_access(self, access: Access) -> None:
        (divisors, contiguous, is_vector), persistent = self.counter.patterns[access], self.flavours.persistent
        itemsize, is_factor = access.buffer.dtype.itemsize, access in self.counter.factors
        elements = math.prod(self._varying(axis, divisors) for axis in access.axes)
        nbytes, count = elements * itemsize, self.times(access)
        if isinstance(access, Load) and access.inputs and _fits_l1(access):  # a table
            for_warp_group = np.any([self.blocks[dot.row] >= WARP_GROUP_ROWS for dot in self.dots.values()], 0)
            ops = np.where(for_warp_group, LOOKUP_OPS[True], LOOKUP_OPS[False])
            return self.add(scalar_ops=ops * elements * count, registers=elements)
        suits_tma = isinstance(access, Store) or is_factor or is_streamed(access, self.modes)
        by_tma = self.flavours.descriptors if suits_tma and descriptor(access, self.shapes[0]) else False
        run = itemsize * (self.blocks[contiguous] if contiguous else 1)
        self.add(descriptors=by_tma, pointer_bytes=nbytes * count * (1 - by_tma))
        if not is_vector or np.min(run) < VECTOR_BYTES:
            self.add(scalar_ops=SCALAR_ACCESS_OPS * elements * count, registers=elements * np.where(count > 1, 2, 0.5))
        if isinstance(access, Store):
            written = nbytes * count * np.maximum(SECTOR / run, 1 if is_vector else UNALIGNED_STORES)
            if access.combine:  # the tile changes its layout, beside the loop's other tiles
                return self.add(atomic_bytes=written, registers=2 * elements, other_shared_bytes=nbytes)
            self.add(stored_bytes=written)
            return self.add(other_shared_bytes=nbytes * by_tma, stored_shared=nbytes * by_tma)
        self.add(lines=nbytes * count / np.minimum(np.maximum(run, SECTOR), LINE), copies=by_tma * count)
        self.add(vectors=count * (count > 1) * (sum(self.blocks[axis] > 1 for axis in access.axes) == 1))
        if not self.loops.isdisjoint(access.axes):
            frames = {frame for fold, dot in self.dots.items() for x, frame in dot.frames(fold.axis) if x is access}
            copies = np.where(by_tma, 1, max(len(frames), 1))  # pointers fetch it again for each orientation
            is_staged = is_vector or itemsize >= 4  # an asynchronous copy takes at least 4 bytes
            self.add(**{"staged_bytes" if is_staged else "other_shared_bytes": nbytes * copies})
            is_bias = any({dot.row, dot.column} <= {*access.axes} for dot in self.dots.values()) and not is_factor
            self.add(registers=nbytes / 2 * is_bias)
        elif is_factor:
            is_staged = persistent & (not self.loops)
            self.add(staged_bytes=nbytes * is_staged, other_shared_bytes=nbytes * (1 - is_staged))
        else:  # an epilogue's. One tile stays packed until it is used; with two, the values between them pile up
            self.add(registers=np.where(self.totals["late_bytes"] >= nbytes, nbytes, nbytes / 5))
            self.add(late_bytes=nbytes, other_shared_bytes=nbytes // 2 * persistent)

    def _varying(self, axis: Axis, divisors: Mapping[Axis, int]) -> Array:
        """How many elements a block has along the axis: one, if its address is uniform there."""
        block = self.blocks[axis]
        return np.where(divisors[axis] % block, block, 1) if axis in divisors else block

    def finished(self) -> Work:
        self.add(scalar_ops=sum(n * self.size(axes) * self.iterations[at] for (axes, at), n in self.ops.items() if n))
        self.add(iterations=sum(count for place, count in self.iterations.items() if place))
        grid = {axis: count for axis, count in self.tiles.items() if self.modes[axis] == "grid"}
        guards = wanted_rows(self.counter.outline.nest)
        wanted = (np.minimum(n * _live_share(guards, axis) + 0.5, n) if guards else n for axis, n in grid.items())
        self.add(programs=np.ceil(math.prod(wanted)))
        self.add(is_uneven=bool(self.uneven) or any(isinstance(axis.extent, Indirect) for axis in self.loops))
        for (_, axes), nbytes in self.counter.touched.items():
            self.add(memory_bytes=nbytes * min([1, *(self.uneven[axis] for axis in axes if axis in self.uneven)]))
        self.totals["registers"] = self.totals["registers"] / (WARP * self.flavours.warps)
        return Work(**self.totals)


class Pattern(NamedTuple):
    divisors: dict[Axis, int]  # of axes in the address
    contiguous: Axis | None
    is_vector: bool  # whether its vectors are aligned


def pattern_of(access: Access) -> Pattern:
    (address,) = access.index
    quotients = (atom for atom in atoms_of(address) if isinstance(atom, FloorDiv) and type(atom.right) is int)
    whole = {atom.left: atom.right for atom in quotients if _only_in(atom, address)}
    contiguous = next((axis for axis in access.axes if stride_along(address, axis) == 1), None)
    width = VECTOR_BYTES // access.buffer.dtype.itemsize
    starts = with_atoms(address, lambda atom: width * atom if atom is contiguous else atom)
    ends = contiguous is not None and (varies(contiguous.extent) or factor(contiguous.extent) % width == 0)
    return Pattern(whole, contiguous, ends and factor(starts) % width == 0)


def _fits_l1(access: Access) -> bool:
    return type(access.buffer.numel) is int and access.buffer.numel * access.buffer.dtype.itemsize <= TABLE_BYTES


def _only_in(quotient: FloorDiv, address: object) -> bool:
    others = (atom for atom in atoms_of(address) if atom is not quotient)
    return isinstance(quotient.left, Axis) and quotient.left not in axes_of(*others)


def tensor_work(outline: Outline, tiling: Tiling, target: Target) -> tuple[int, float]:
    """The FLOPs of its matrix products, but for those that a mask skips, and the least seconds that they take."""
    dots = dots_in(outline.nest)
    if not (weighted := sum(flops_of(fold) * slowness(fold) for fold in dots)):
        return 0, 0.0
    work = Counter(outline).work(tiling)
    live = min(work.flops * work.programs / weighted, 1) if work else 1
    return round(live * sum(map(flops_of, dots))), live * weighted / target.tensor_rate
