"""To save memory, computes a large product and all that reads it a chunk at a time, in a loop on the host.

    c[i, j] = reduce(add, [x[i, k] * w[j, k] ...]); y[i] = reduce(add, [c[i, r] for r in range(1000)])
becomes
    c[i, j] = reduce(add, [x[i, k] * w[900 + j, k] ...]); y[i] = reduce(add, [c[i, r] for r in range(100)])
    for n in range(3):
        c[i, j] = reduce(add, [x[i, k] * w[300 * n + j, k] ...]); y[i] += reduce(add, [c[i, r] for r in range(300)])

A result that has the axis which is cut is put together from its pieces, and a reduction along it is accumulated. A
reader of a few elements computes those again. The last chunk, which may be short, comes first and starts each result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import networkx as nx

from millihenry.compiler.passes.fusion.fuse_contractions import fused
from millihenry.compiler.passes.fusion.picks import met_by_their_picks, with_picks_recomputed
from millihenry.compiler.passes.fusion.plans import Mode, Planner, without_checks
from millihenry.compiler.passes.memory import plan_memory
from millihenry.compiler.passes.merge_reductions import with_online_softmax
from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import buffer_bytes, footprints, inverse
from millihenry.ir.contraction import contraction, dots_in
from millihenry.ir.dataflow import dependences, peak_bytes
from millihenry.ir.folds import combined
from millihenry.ir.index.arithmetic import Guard, dense_strides, loops, normal, size
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate, varies
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import fresh_names, moved, reindexed, stored, with_results
from millihenry.ir.program import Call, Nest, Origin, Program, Statement, Store
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Buffer, Fold, Load, Node, Projection, Value, load, walk
from millihenry.schedule.dots import LARGEST_BOX, LEAST_BLOCK
from millihenry.schedule.target import target_of

# A chunk's bytes, in L2 caches. Its kernels need many waves to keep the GPU full: a loss took 8% longer at 4 than at 7.
LEAST_CACHES, MOST_CACHES = 4, 7


def chunk_products(program: Program, wanted: bool = False, mode: Mode = "auto", split_k: bool = True) -> Program:
    """Only products that fusion would leave in memory, and that make up most of the peak."""
    cache, names = target_of(program).l2_bytes, fresh_names(program, "chunk")
    roots = [
        nest for nest in program.nests if wanted and dots_in(nest) and _bytes(nest.writes) > 2 * LEAST_CACHES * cache
    ]
    if not roots:
        return program
    plan = plan_memory(fused(Planner(program, mode, split_k)))
    left, peak = {buffer for nest in plan.nests for buffer in nest.writes}, peak_bytes(plan)
    whole = met_by_their_picks(program)
    for root in (root for root in roots if {*root.writes}.isdisjoint(whole)):
        axes = [axis for axis in root.axes if _can_cut(root, axis, {})] if root in program.body else []
        groups = [
            group
            for group in (_Group(program, root, axis, names) for axis in axes)
            if 2 * _bytes(group.spared & left) >= max(peak, 1)
            if split_k or not any(map(contraction, group.sums.values()))
        ]
        chunk_bytes = min(max(_bytes(root.writes) // 4, LEAST_CACHES * cache), MOST_CACHES * cache)
        for group in sorted(groups, key=_Group.repeated_bytes):
            if chunked := group.in_chunks(max(chunk_bytes, _bytes(group.totals))):
                program = chunked
                break
    return program


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(map(buffer_bytes, buffers))


def _is_fixed(axes: Iterable[Axis]) -> bool:
    return not any(varies(axis.extent) for axis in axes)


def _loads_in(roots: Iterable[Node], dims: Mapping[Buffer, int]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load) and node.buffer in dims]


def _can_cut(nest: Nest, axis: Axis, dims: Mapping[Buffer, int]) -> bool:
    """Whether a part of the axis gives that part of each result, from that part of each buffer that is cut."""
    return (
        type(axis.extent) is int
        and len(nest.writes) == len(nest.effects)
        and all(axis in store.index and inverse(store, store.index) is not None for store in nest.stores)
        and all(fold.axis is not axis and axis not in axes_of(fold.at or 0) for fold in nest.folds)
        and all(each.index[dims[each.buffer]] is axis for each in nest.loads if each.buffer in dims)
    )


def _runs_along(fold: Fold, dims: Mapping[Buffer, int]) -> bool:
    """Whether it reduces along the cut, and needs no other reduction along it."""
    loads, inner = _loads_in(fold.operands, dims), (node for node in walk(fold.operands) if isinstance(node, Fold))
    is_plain = fold.at is None and not fold.order and type(fold.axis.extent) is int and _is_fixed(fold.axes)
    is_along = bool(loads) and all(each.index[dims[each.buffer]] is fold.axis for each in loads)
    return is_plain and is_along and all(each.axis is not fold.axis and each.at is None for each in inner)


class _Group:
    """A product, and the statements that take it chunk by chunk. Reductions along the cut get nests of their own."""

    def __init__(self, program: Program, root: Nest, axis: Axis, names: Iterator[str]) -> None:
        self.names, self.root = names, root
        self.dims: dict[Buffer, int] = {}  # along which each buffer is cut
        self.members: dict[Nest, Axis] = {}
        self.sums: dict[Nest, Fold] = {}
        self.inlined: dict[Buffer, Store] = {}  # in terms of what is not cut
        self.program = program.with_body([new for each in program.body for new in self._joined(each, axis)])
        outside = (each for each in self.program.body if each not in self.members)
        self.assembled = self.dims.keys() & {*program.kept, *(buffer for each in outside for buffer in each.reads)}
        self.spared = self.dims.keys() - self.assembled
        self.totals = [buffer for nest in self.sums for buffer in nest.writes]

    def _joined(self, statement: Statement, first: Axis) -> list[Statement]:
        if statement is self.root:
            return [self._cut(self.root, first)]
        large = (b for b in statement.reads if b in self.dims and 4 * buffer_bytes(b) >= _bytes(self.root.writes))
        if isinstance(statement, Call) or not any(large):
            return [statement]
        checks, nest = without_checks(statement)
        for axis in nest.axes:
            if _can_cut(nest, axis, self.dims):
                return [*checks, self._cut(nest, axis)]
        nest = with_online_softmax(nest)
        sums = {fold: self._summed(fold, nest.origins) for fold in nest.folds if _runs_along(fold, self.dims)}
        nest = with_results(nest, {fold: [load(s.buffer, s.axes) for s in each.stores] for fold, each in sums.items()})
        rest = with_picks_recomputed(nest, self.inlined, self.names) if nest.effects else []
        return [*checks, *sums.values(), *rest]

    def _cut(self, nest: Nest, axis: Axis) -> Nest:
        self.members[nest] = axis
        self.dims |= {store.buffer: store.index.index(axis) for store in nest.stores}
        self.inlined |= {store.buffer: store for store in nest.rebuilt(Inliner(self.inlined)).stores}
        return nest

    def _summed(self, fold: Fold, origins: tuple[Origin, ...]) -> Nest:
        axes = sorted(fold.axes, key=lambda axis: axis.name)
        results = (Projection(fold, slot) for slot in range(len(fold.operands)))
        nest = Nest(tuple(stored(next(self.names), axes, x) for x in results), origins)
        self.members[nest], self.sums[nest] = fold.axis, fold
        return nest

    def repeated_bytes(self) -> int:
        """What each chunk moves, however short it is."""
        shared = (each for nest, axis in self.members.items() for each in nest.loads if axis not in each.axes)
        return sum(footprints(shared).values()) + 2 * _bytes(self.totals)

    def in_chunks(self, chunk_bytes: int) -> Program | None:
        """None if that would save little, or if a member must wait for all of another."""
        program, extent = self.program, int(min(axis.extent for axis in self.members.values()))
        unit = max(min(target_of(program).block // 4, LARGEST_BOX), LEAST_BLOCK)  # so that chunks are whole tiles
        whole = max(map(buffer_bytes, self.spared))
        pieces = -(-whole // max(chunk_bytes, 1))
        length = -(-extent // (pieces * unit)) * unit
        graph, inside = dependences(program), {n for n, each in enumerate(program.body) if each in self.members}
        exits = {
            after
            for n in inside
            for after in graph.successors(n)
            if after not in inside or program.body[n] in self.sums
        }
        late = exits.union(*(nx.descendants(graph, number) for number in exits))
        if (count := (extent - 1) // length) < 2 or late & inside or chunk_bytes + 2 * _bytes(self.totals) >= whole:
            return None
        strides = dict(program.strides)
        before = [each for n, each in enumerate(program.body[: max(inside)]) if n not in inside and n not in late]
        after = [each for n, each in enumerate(program.body) if n > max(inside) or n in late]
        return prune(replace(program, body=(*before, *self._loop(length, count, strides), *after), strides=strides))

    def _loop(self, length: int, count: int, strides: dict[Buffer, tuple[Index, ...]]) -> list[Statement]:
        """The last chunk, and a call for the others. Pins in `strides` what the call sees."""
        results = [*(buffer for buffer in self.dims if buffer in self.assembled), *self.totals]
        first, old, new = ({buffer: self._like(buffer, strides) for buffer in results} for _ in range(3))
        number = size(next(self.names), 0, count - 1, hint=1)  # nothing is then assumed to divide it
        last = list(self._chunk(count * length, None, {}, first, strides))
        step = list(self._chunk(number * length, length, old, new, strides))
        made = {buffer for nest in step for buffer in nest.writes}
        read = [*dict.fromkeys(b for nest in step for b in nest.reads if b not in made and b not in old.values())]
        strides |= {buffer: self.program.strides_of(buffer) for buffer in (*read, *results)}
        own = {buffer: strides[buffer] for buffer in (*read, *old.values(), *made) if buffer in strides}
        updates = {old[buffer]: new[buffer] for buffer in results}
        body = Program((number, *read, *updates), tuple(step), (), own, updates, target=self.program.target)
        origin, bases = (Origin("chunks"), *self.root.origins)[-1], tuple(first.items())
        return [*last, Call("millihenry.for_loop", (body, count, *read, *results), (), None, "host", origin, bases)]

    def _like(self, buffer: Buffer, strides: dict[Buffer, tuple[Index, ...]], extent: Index | None = None) -> Buffer:
        """Another buffer with its layout, or with its order for a chunk of that extent."""
        shape, steps = buffer.shape, self.program.strides_of(buffer)
        if extent is not None:
            shape = tuple(extent if dim == self.dims[buffer] else n for dim, n in enumerate(shape))
            steps = dense_strides(shape, sorted(range(len(shape)), key=lambda dim: -estimate(steps[dim])))
        new = Buffer(next(self.names), buffer.dtype, shape, "")
        strides[new] = steps
        return new

    def _chunk(
        self,
        start: Index,
        length: int | None,
        old: Mapping[Buffer, Buffer],
        new: Mapping[Buffer, Buffer],
        strides: dict[Buffer, tuple[Index, ...]],
    ) -> Iterator[Nest]:
        """From `start`, for `length` or to the end. It takes the results from `old`, if there are any, to `new`."""
        local = _Local(self.dims, start)
        for nest, axis in self.members.items():
            inner = Axis(axis.name, length or normal(axis.extent - start))
            if fold := self.sums.get(nest):
                parts = [local.value(x) for x in reindexed(fold, inner, start + inner)]
                yield from self._accumulated(nest, fold, parts, old, new)
                continue
            local.buffers |= {buffer: self._like(buffer, strides, inner.extent) for buffer in nest.writes}
            stores = moved(nest, {axis: start + inner}, {axis: (inner,)}).rebuilt(local).stores
            yield Nest(tuple(map(local.store, stores)), nest.origins)
            for whole in (buffer for buffer in nest.writes if buffer in self.assembled):
                axes = loops((piece := local.buffers[whole]).shape)
                index = _shifted(axes, self.dims[whole], start)
                yield Nest((Store(new[whole], axes, index, load(piece, axes), base=old.get(whole)),), (Origin("copy"),))

    def _accumulated(
        self, nest: Nest, fold: Fold, parts: list[Value], old: Mapping[Buffer, Buffer], new: Mapping[Buffer, Buffer]
    ) -> Iterator[Nest]:
        axes = nest.axes
        if old:  # stored first, which leaves a product bare for fusion to decide on
            stores = tuple(stored(next(self.names), axes, part) for part in parts)
            yield Nest(stores, nest.origins)
            so_far = [load(old[buffer], axes) for buffer in nest.writes]
            parts = combined(fold.combine, so_far, [load(store.buffer, axes) for store in stores])
        totals = (Store(new[buffer], axes, axes, x) for buffer, x in zip(nest.writes, parts, strict=True))
        yield Nest(tuple(totals), nest.origins)


class _Local(Rewriter):
    """Puts a chunk's own buffers in place of those that are cut."""

    def __init__(self, dims: Mapping[Buffer, int], start: Index) -> None:
        super().__init__()
        self.dims, self.start, self.buffers = dims, start, dict[Buffer, Buffer]()

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        if buffer not in self.dims:
            return load(buffer, index, conditions)
        return load(self.buffers[buffer], _shifted(index, self.dims[buffer], -self.start), conditions)

    def store(self, store: Store) -> Store:
        index = _shifted(store.index, self.dims[store.buffer], -self.start)
        return replace(store, buffer=self.buffers[store.buffer], index=index)


def _shifted(index: tuple[Index, ...], dim: int, by: Index) -> tuple[Index, ...]:
    return tuple(normal(each + by) if n == dim else each for n, each in enumerate(index))
