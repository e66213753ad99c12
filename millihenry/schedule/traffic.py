"""Counts what a nest without dots does under many tilings at once: to memory, in instructions, and in registers."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from millihenry.ir.access import bytes_moved
from millihenry.ir.index.atoms import Axis, Binary, FloorDiv, Mod, atoms_of, axes_of, estimate
from millihenry.ir.interning import memoised
from millihenry.ir.program import Nest
from millihenry.ir.values import Fold, Load, Node, Value, walk
from millihenry.schedule.candidates import Array, Tilings, frames
from millihenry.schedule.exceptions import is_overrated
from millihenry.schedule.space import VECTOR_BYTES, Outline
from millihenry.schedule.streams import Stream, streams
from millihenry.schedule.sweeps import Place, places
from millihenry.schedule.tiling import WARP, longest
from millihenry.schedule.work import LINE, SECTOR, instructions

WIDE = 3  # times the instructions, for values of 64 bits


class Traffic(NamedTuple):
    """Each is an array over the tilings."""

    programs: Array
    warps: Array
    memory_bytes: Array  # of the whole kernel, each taken once
    overrated: Array  # 1 for those that `exceptions.py` names
    # Of one program:
    reread_bytes: Array  # in later passes, which L2 may or may not serve
    cache_bytes: Array  # to and from L2, in whole sectors
    runs: Array  # of consecutive bytes
    short_loads: Array  # the parts of cache lines that runs leave to other programs
    short_stores: Array
    partial_stores: Array  # runs that end inside a sector
    lines: Array  # that L1 looks up
    staged_bytes: Array  # that pass through shared memory
    shared_bytes: Array  # that it occupies
    waits: Array  # for memory, one after another
    loop_waits: Array  # in the later steps of a loop that does not fetch ahead
    stalls: Array  # steps of such a loop that end in a transposed store, which no load of the next can overtake
    barriers: Array
    # Instructions of one thread:
    ops: Array
    index_ops: Array
    accesses: Array
    shuffles: Array
    conversions: Array  # of the layout of a row or a column that meets a whole block
    steps: Array  # of loops
    scan_steps: Array  # those of them that carry a scan
    # Registers of one thread:
    loaded: Array
    totals: Array
    kept: Array  # from before a reduction until after it
    temporaries: Array
    edges: Array  # for the stores at the ends of a peeled row, which go one element at a time


class _Layout(NamedTuple):
    """How Triton deals a block out: to a thread's run along one axis, to lanes, and then to warps."""

    along: Axis | None
    run: Array
    lanes: dict[Axis, Array]
    warps: dict[Axis, Array]
    shares: dict[Axis, Array]  # a thread's elements

    def share(self, axes: Iterable[Axis]) -> Array:
        return math.prod(self.shares[axis] for axis in axes)

    def run_of(self, axis: Axis | None) -> Array:
        return self.run if axis is self.along else 1


def traffic(outline: Outline, tilings: Tilings, grown: Mapping[Axis, int] | None = None) -> Traffic:
    """`grown` gives by how much some dimensions are longer than their hints."""
    count = _Count(outline, tilings, grown or {})
    for stream in count.streams:
        count.add_stream(stream)
    for fold in outline.nest.folds:
        count.add_fold(fold)
    count.add_arithmetic()
    return count.finished()


class _Count:
    def __init__(self, outline: Outline, tilings: Tilings, grown: Mapping[Axis, int]) -> None:
        self.outline, self.nest, self.tilings, self.blocks = outline, outline.nest, tilings, tilings.blocks
        self.extents = {x.axis: max(estimate(longest(x)), 1) * grown.get(x.axis, 1) for x in outline.dims}
        self.tiles = {axis: np.ceil(extent / self.blocks[axis]) for axis, extent in self.extents.items()}
        self.modes = dict(zip(self.extents, tilings.modes, strict=True))
        self.places = places(self.nest, {axis for axis, mode in self.modes.items() if mode == "loop"})
        self.streams, self.frames = streams(outline), sorted(frames(outline), key=len)
        self.main = next((dim.axis for dim in outline.dims[-1:] if dim.contiguous), None)
        self.layout, self.times = functools.cache(self._layout), functools.cache(self._times)
        self.totals = {name: np.zeros_like(tilings.warps) for name in Traffic._fields}
        self.add(warps=tilings.warps, memory_bytes=bytes_moved(self.nest) * math.prod(grown.values()))
        self.add(overrated=is_overrated(outline, tilings))
        self.loaded, self.sums = (collections.defaultdict[Place, Array](float) for _ in range(2))
        self.depths: dict[Place, int] = {}

    def add(self, **amounts: Array) -> None:
        for name, amount in amounts.items():
            self.totals[name] = self.totals[name] + amount

    def _times(self, place: Place) -> Array:
        return math.prod(self.tiles[sweep.axis] for sweep in place)

    def frame(self, axes: frozenset[Axis]) -> frozenset[Axis]:
        return next((each for each in self.frames if axes <= each), axes)

    def around(self, axes: frozenset[Axis]) -> _Layout:
        return self.layout(frame := self.frame(axes), self.main if self.main in frame else None)

    def _layout(self, frame: frozenset[Axis], along: Axis | None) -> _Layout:
        run, lanes, warps = 1, WARP, self.tilings.warps
        if along and any(each.is_large and each.along is along and each.is_aligned for each in self.streams):
            most = np.maximum(self.tilings.size(frame) / (WARP * warps), 1)
            run = np.minimum(np.minimum(most, self.blocks[along]), self.outline.vector)
        layout = _Layout(along, run, {}, {}, {})
        for axis in sorted((axis for axis in reversed(self.extents) if axis in frame), key=lambda x: x is not along):
            wanted = self.blocks[axis] / layout.run_of(axis)
            layout.lanes[axis] = np.minimum(wanted, lanes)
            layout.warps[axis] = np.minimum(wanted / layout.lanes[axis], warps)
            lanes, warps = lanes / layout.lanes[axis], warps / layout.warps[axis]
            live = np.minimum(self.blocks[axis], self.extents[axis] if type(axis.extent) is int else np.inf)
            at_once = layout.run_of(axis) * layout.lanes[axis] * layout.warps[axis]
            layout.shares[axis] = np.ceil(live / at_once) * layout.run_of(axis)  # what is always masked is not built
        return layout

    def add_stream(self, stream: Stream) -> None:
        at, count, frame = (
            {x for each in stream.accesses for x in self.places[each]},
            len(stream.accesses),
            self.frame(stream.axes),
        )
        is_turned, times = stream.is_large and stream.along not in (None, self.main), sum(map(self.times, at))
        layout = self.layout(frame, stream.along) if is_turned else self.around(stream.axes)
        width = np.minimum(layout.run_of(stream.along), VECTOR_BYTES // stream.itemsize) if stream.is_aligned else 1
        elements = count * layout.share(stream.axes)
        lines = math.prod(
            np.clip(layout.lanes[axis] * layout.run_of(axis) * stride / LINE, 1, layout.lanes[axis])
            for axis, stride in stream.strides.items()
        )
        if stream.along in layout.lanes:
            lanes = layout.lanes[stream.along]
            lines = np.maximum(lines, np.minimum(lanes * layout.run_of(stream.along) / stream.period, lanes))
        is_staged = (stream.is_load and any(at)) & (self.tilings.stages > 1) & (width * stream.itemsize >= 4)
        repeated = (layout.lanes[axis] for axis, stride in stream.strides.items() if stride < stream.itemsize)
        lines = lines * np.where(is_staged, math.prod(repeated), 1)  # an asynchronous copy does not broadcast
        self.add(accesses=elements / width * times, lines=elements / width * times * lines * self.tilings.warps)
        nbytes = self.add_footprint(stream, times, is_staged)
        self.add(staged_bytes=(is_staged + 1.0 * is_turned) * nbytes * count * times)
        block_bytes = self.tilings.size(stream.axes) * stream.itemsize
        self.add(shared_bytes=is_staged * block_bytes * count * (self.tilings.stages - 1))
        self.add(edges=elements * (not stream.is_load and any(x.start != 0 for x in self.outline.dims)))
        if is_turned:
            self.add(barriers=2 * times, shuffles=elements * times)
            self.add(stalls=(not stream.is_load and any(at)) * (self.tilings.stages == 1) * times)
        if stream.axes != frame:  # Triton gives a load its own layout if it has an element for each thread
            least = WARP * self.tilings.warps if stream.is_load else 2
            self.add(conversions=count * times * (self.tilings.size(stream.axes) >= least))
        for place in at if stream.is_load else ():
            self.loaded[place] += elements * np.maximum(stream.itemsize / 4, 1 / width) / (1 + is_staged)
            if not stream.is_cached:
                self.depths[place] = max(self.depths.get(place, 0), stream.depth)
                self.add(reread_bytes=nbytes * self.times(place) * (1 - 1 / len(at)))

    def add_footprint(self, stream: Stream, times: Array, is_staged: Array) -> Array:
        """What a block asks of L2. L1 serves the overlap of shifted loads that are not staged. Gives its bytes."""
        run = reach = nbytes = stream.itemsize * np.ones_like(self.tilings.warps)
        runs = times
        for axis, stride in stream.strides.items():
            length, joins = self.extents[axis] / self.tiles[axis], stride <= np.maximum(run, SECTOR)
            together = np.where(joins, np.minimum(length, stream.period if axis is stream.along else np.inf), 1)
            run, runs = run + (together - 1) * stride, runs * length / together
            reach, nbytes = reach + (length - 1) * stride, nbytes * (length if stride else 1)
        is_ragged = stream.along is not None and not stream.is_aligned
        copies = 1 + sum(np.where(is_staged, 1, np.minimum(gap / reach, 1)) for gap in stream.gaps)
        if not stream.is_cached:
            self.add(cache_bytes=(np.maximum(run, SECTOR) + SECTOR * is_ragged) * runs * copies, runs=runs)
            short = stream.is_large * runs * np.maximum(1 - run / LINE, 0)
            self.add(short_loads=short * stream.is_load, short_stores=short * (not stream.is_load))
        if not stream.is_load:
            self.add(partial_stores=runs * len(stream.accesses) * ((run < SECTOR) | is_ragged))
        return nbytes

    def add_fold(self, fold: Fold) -> None:
        axes = frozenset(axis for axis in fold.axes if axis is not fold.at) | {fold.axis}
        layout, words = self.around(axes), sum(-(-each.dtype.itemsize // 4) for each in fold.operands)
        cost, is_looped = max(sum(map(_cost, walk(fold.combine.results))), 1), self.modes[fold.axis] == "loop"
        elements, results = layout.share(axes), layout.share(axes - {fold.axis})
        lanes, warps = np.log2(layout.lanes[fold.axis]), np.log2(layout.warps[fold.axis])
        for place in self.places[fold]:
            times = self.times(place)
            if fold.at is None:  # a loop has a total for each element, and reduces them at its end
                ends, rounds = (
                    self.times(place[:-1] if is_looped and not fold.order else place),
                    results * (lanes + warps + (warps > 0)),
                )
                self.add(ops=cost * (elements * (times + ends * is_looped) + rounds * ends))
                self.add(shuffles=words * rounds * ends, barriers=2 * (warps > 0) * ends)
                self.sums[place] += words * elements * is_looped
            else:  # each run is scanned across the lanes, and each warp then adds up all the others
                rounds = elements / layout.run_of(fold.axis) * (lanes + 1 + (warps > 0) * layout.warps[fold.axis])
                self.add(ops=cost * times * (elements * (2 + is_looped) + rounds))
                self.add(shuffles=words * times * (rounds + is_looped * results * (lanes + 2 * warps)))
                if fold.reverse and fold.axis is self.main:  # Triton mirrors each element across the lanes, and back
                    self.add(shuffles=2 * words * times * elements * lanes)
                self.add(barriers=(warps > 0) * times * (1 + 2 * is_looped))
                self.totals["scan_steps"] = np.maximum(self.totals["scan_steps"], times * is_looped)
                self.sums[place] += words * elements

    def add_arithmetic(self) -> None:
        work = collections.defaultdict[tuple[str, frozenset[Axis], Place], float](float)
        for node in (node for node in self.nest.nodes if not isinstance(node, Fold | Load)):
            for place in self.places[node]:
                work["ops", node.axes, place] += _cost(node)
        for axes, cost in _index_work(self.nest).items():
            at = (x for each in self.streams if axes <= each.axes for x in self.places[each.accesses[0]])
            work["index_ops", axes, tuple(x for x in max(at, key=len, default=()) if x.axis in axes)] += cost
        for (name, axes, place), cost in work.items():
            layout = self.around(axes)
            each = cost * layout.share(axes) / (layout.run if name == "index_ops" and layout.along in axes else 1)
            self.add(**{name: each * self.times(place)}, temporaries=each)
        self.totals["temporaries"] **= 0.5  # ptxas interleaves more of a longer body

    def finished(self) -> Traffic:
        for place, depth in self.depths.items():
            self.add(waits=depth, loop_waits=(self.tilings.stages == 1) * depth * (self.times(place) - 1))
        self.add(steps=sum(self.times(place) for place in {*self.loaded, *self.sums} if place))
        for name, by_place in (("loaded", self.loaded), ("totals", self.sums)):
            nested = (sum(x for outer, x in by_place.items() if place[: len(outer)] == outer) for place in by_place)
            self.add(**{name: functools.reduce(np.maximum, nested, 0)})
        rounds = (collections.Counter(x.axes for x in each) for each in _kept(self.nest, self.modes))
        kept = (sum(count * self.around(axes).share(axes) for axes, count in each.items()) for each in rounds)
        self.add(kept=functools.reduce(np.maximum, kept, 0))
        self.add(programs=math.prod(self.tiles[axis] for axis, mode in self.modes.items() if mode != "loop"))
        return Traffic(**self.totals)


@memoised
def _cost(node: Node) -> float:
    is_wide = any(isinstance(each, Value) and each.dtype.itemsize == 8 for each in (node, *node.inputs))
    return instructions(node) * (WIDE if is_wide else 1)


@memoised
def _index_work(nest: Nest) -> Mapping[frozenset[Axis], float]:
    """The instructions of its divisions and masks, for each shape of block."""
    pending, seen, found = list(nest.indices), set[Binary](), collections.Counter[frozenset[Axis]]()
    for atom in (atom for index in pending for atom in atoms_of(index) if isinstance(atom, Binary)):
        if atom not in seen:
            divides = isinstance(atom, FloorDiv | Mod) and not (type(atom.right) is int and atom.right.bit_count() == 1)
            found[axes_of(atom)] += 1 if not divides else 4 if type(atom.right) is int else 20
            pending += atom.operands
        seen.add(atom)
    for guarded in (each for accesses in (nest.loads, nest.stores) for each in accesses if each.guard):
        found[frozenset(guarded.axes)] += 2
    return found


def _kept(nest: Nest, modes: Mapping[Axis, str]) -> Iterable[list[Value]]:
    """For each round of reductions, the values that live through it. Across a loop's, they are loaded again."""
    heights = {fold.height for fold in nest.folds}
    uses = [(x, node.height - isinstance(node, Fold)) for node in nest.nodes for x in node.inputs]
    uses += [(store.value, max(heights, default=0)) for store in nest.stores]
    for height in heights:
        looped = {fold.axis for fold in nest.folds if fold.height == height and modes[fold.axis] == "loop"}
        before = set(walk(x for fold in nest.folds if fold.height <= height for x in fold.operands))
        later = walk((x for x, at in uses if at >= height), before.__contains__)
        needed = {x for node in later for x in (node, *node.inputs) if x in before}
        yield [x for x in needed if isinstance(x, Value) and x.height < height and looped.isdisjoint(x.axes)]
