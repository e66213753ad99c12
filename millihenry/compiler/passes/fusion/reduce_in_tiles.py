"""Has a product's kernel reduce each of its tiles, so that a reduction of the product need not read it back.

    c[i, j] = reduce(add, [a[i, k] * b[j, k] ...]); m[i] = reduce(maximum, [c[i, r] for r in range(4096)])
becomes
    for i, t in loops(64, 16):
        for u in loops(256): v[u] = reduce(add, [a[i, k] * b[256 * t + u, k] ...]); c[i, 256 * t + u] = v[u]
        partial[t, i] = reduce(maximum, [v[r] for r in range(256)])
    m[i] = reduce(maximum, [partial[t, i] for t in range(16)])

What is left after the last whole tile is computed by a kernel of its own, and reduced from memory.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from millihenry.compiler.passes.fusion.picks import with_picks_recomputed
from millihenry.compiler.passes.fusion.plans import Planner, margin
from millihenry.compiler.passes.merge_reductions import with_online_softmax
from millihenry.ir.access import inverse
from millihenry.ir.contraction import dots_in
from millihenry.ir.folds import combined, online_softmax, reduce, reduce_by
from millihenry.ir.index.arithmetic import dense_strides
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.inlining import joined
from millihenry.ir.loops import fresh_names, moved, per_nest, reindexed, stored, unused_names, with_results
from millihenry.ir.program import Nest, Origin, Program, Store, sizes_in
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.values import Buffer, Combiner, Fold, Load, Value, apply, load, walk, where
from millihenry.schedule.dots import LARGEST_BOX, LEAST_BLOCK
from millihenry.schedule.target import target_of

BAND = 4  # tiles come in multiples of this if they are many, so that programs can take them in bands


@dataclass(frozen=True)
class _Rows:
    """A reader's reductions along one axis of a product."""

    column: Axis  # the product's
    length: int  # of the reductions, which may leave out the last columns
    terms: dict[Fold, list[Value]]  # over the product's axes
    point: dict[Axis, Index]  # of those axes, in the reader's terms


Changes = dict[Nest, list[Nest]]


def reduce_in_tiles(program: Program, planner: Planner) -> Program:
    names = fresh_names(program, "tile")
    for product in [nest for nest in program.nests if _can_be_tiled(nest, program)]:
        ways = [way for way in _ways(product, program, planner, names) if _is_faster(way, product, planner)]
        if ways:
            best = min(ways, key=lambda way: math.prod(_times(chain(*way.values()), planner)))
            program = per_nest(program, {nest: best.get(nest, [nest]) for nest in program.nests}.__getitem__)
    return program


def _ways(product: Nest, program: Program, planner: Planner, names: Iterator[str]) -> Iterator[Changes]:
    """For each reader and width of a tile: with the product stored, and without if only a few elements are read."""
    later = program.body[program.body.index(product) :] if product in program.body else ()
    users = [each for each in later if not {*each.reads}.isdisjoint(product.writes)]
    near = list(takewhile(lambda each: isinstance(each, Nest) or not each.is_barrier, later))
    readers = [each for each in users if isinstance(each, Nest) and each in near and not dots_in(each)]
    needed = {*program.kept, *(buffer for each in users if each not in readers for buffer in each.reads)}
    widest, stores = min(target_of(program).block // 4, LARGEST_BOX), {each.buffer: each for each in product.stores}
    widths = dict.fromkeys(max(width, LEAST_BLOCK) for width in (widest, widest // 2))
    for reader in (each for each in readers if each.folds):
        online, late = with_online_softmax(reader), {b for each in near[: near.index(reader)] for b in each.writes}
        for rows, width in ((rows, n) for rows in _rows_of(product, online, late, program) for n in widths):
            if rows.length < 2 * width:
                continue
            tiles = _Tiles(product, rows, width, names)
            rest = {each: with_results(online, tiles.results) if each is reader else each for each in readers}
            if _times([rest[reader]], planner) >= _times([reader], planner):
                continue  # it reads the product anyway
            again = {old: with_picks_recomputed(new, stores, names) for old, new in rest.items()}
            for way in ({old: [new] for old, new in rest.items()}, again):
                read = {buffer for nest in chain(*way.values()) for buffer in nest.reads}
                if way is not again or stores.keys().isdisjoint(needed | read):
                    yield way | {product: tiles.nests(needed | read, joined(product.origins, reader.origins))}


def _times(nests: Iterable[Nest], planner: Planner) -> list[float]:
    return [sum(times) for times in zip(*(planner.best(nest).times for nest in nests), strict=True)]


def _is_faster(way: Changes, product: Nest, planner: Planner) -> bool:
    """Our plain kernel's estimate errs as that of the tiles does, so it stands in for a library's that is near it.

    The readers must then gain more than the library's estimate may be off.
    """
    best, readers = planner.best(product), {old: new for old, new in way.items() if old is not product}
    before, after, tiles = (_times(nests, planner) for nests in (readers, chain(*readers.values()), way[product]))
    return all(
        old - new > max(tiled - min(own, margin(best) * least), (margin(best) - 1) * least)
        for old, new, tiled, own, least in zip(
            before, after, tiles, planner.generated(product).times, best.times, strict=True
        )
    )


def _can_be_tiled(nest: Nest, program: Program) -> bool:
    """Whether it is a product with an elementwise epilogue, whose results are row-major."""
    dots = dots_in(nest)
    if not dots or len(dots) < len(nest.folds) or any(varies(axis.extent) for axis in nest.axes):
        return False
    return len(nest.writes) == len(nest.effects) and all(
        store.axes == nest.axes
        and inverse(store, store.index) is not None
        and program.strides_of(store.buffer) == dense_strides(store.buffer.shape)
        for store in nest.stores
    )


def _rows_of(product: Nest, reader: Nest, late: Collection[Buffer], program: Program) -> Iterator[_Rows]:
    """For each load of the product, the reductions along it that need nothing else of what is written `late`."""
    folds: dict[tuple[Load, Axis], list[Fold]] = {}
    for fold in (fold for fold in reader.folds if fold.at is None and fold.height == 1 and not fold.order):
        match [node for node in walk(fold.operands) if isinstance(node, Load) and node.buffer in late]:
            case [each] if each.buffer in product.writes and not each.guard and not each.inputs:
                folds.setdefault((each, fold.axis), []).append(fold)
    known = {*product.sizes, *sizes_in(program.inputs)}
    for (each, along), found in folds.items() if {*reader.sizes} <= known else ():
        (store,) = (store for store in product.stores if store.buffer is each.buffer)
        dims = [dim for dim, index in enumerate(each.index) if along in axes_of(index)]
        if len(dims) != 1 or each.index[dims[0]] is not along or (column := store.index[dims[0]]) not in store.axes:
            continue
        terms = {fold: terms for fold in found if (terms := _over_product(fold, each, store, column))}
        if terms and type(along.extent) is type(column.extent) is int:
            yield _Rows(column, along.extent, terms, inverse(store, each.index) or {})


def _over_product(fold: Fold, each: Load, store: Store, column: Axis) -> list[Value] | None:
    """The fold's operands, with the stored expression in place of the load."""
    hole = load(Buffer("", each.dtype, (), ""), ())  # the reader's axes and the product's may have the same names
    terms, point = [*map(Rewriter({each: hole}).value, fold.operands)], dict[Axis, Index]()
    if any(term.axes - {fold.axis} for term in terms):
        whole = Axis(fold.axis.name, column.extent)
        index = tuple(whole if index is fold.axis else index for index in each.index)
        if (found := inverse(Store(each.buffer, (*fold.axes, whole), index, each), store.index)) is None:
            return None
        point = found
    move, fill = Substitution(point | {fold.axis: column}), Rewriter({hole: store.value})
    return [fill.value(move.value(term)) for term in terms]


class _Tiles:
    """A product in whole tiles of one width, with their partial results and what the reductions then come to."""

    def __init__(self, product: Nest, rows: _Rows, width: int, names: Iterator[str]) -> None:
        self.product, self.column, self.names = product, rows.column, names
        unused = unused_names(product, *(axis for fold in rows.terms for axis in fold.axes))
        count = rows.length // width
        count -= count % BAND if count >= 16 * BAND else 0
        tile, inner = self.axes = Axis(next(unused), count), Axis(next(unused), width)
        self.end, self.move = count * width, Substitution({rows.column: tile * width + inner})
        self.partials, self.results = list[Store](), dict[Fold, list[Value]]()
        across = [axis for axis in product.axes if axis is not rows.column]
        for fold, terms in rows.terms.items():
            values = _of_tile(fold.combine, inner, map(self.move.value, terms))
            parts = [stored(next(names), [tile, *across], x) for x in values]
            at = [tile, *(rows.point[axis] for axis in across)]
            totals = reduce(fold.combine, tile, [load(part.buffer, at) for part in parts])
            if self.end < rows.length:
                rest = Axis(fold.axis.name, rows.length - self.end)
                totals = combined(fold.combine, totals, reindexed(fold, rest, self.end + rest))
            self.partials, self.results[fold] = self.partials + parts, totals

    def nests(self, needed: Collection[Buffer], origins: tuple[Origin, ...]) -> list[Nest]:
        """The tiles, and any columns after them."""
        column, live = self.column, Nest(tuple(store for store in self.product.stores if store.buffer in needed))
        heads = moved(live, self.move, {column: self.axes}).stores
        if self.end == column.extent or not heads:
            return [Nest((*heads, *self.partials), origins)]
        rest = Axis(column.name, column.extent - self.end)
        heads = tuple(replace(s, buffer=Buffer(next(self.names), s.buffer.dtype, s.buffer.shape, "")) for s in heads)
        tails = moved(live, {column: self.end + rest}, {column: (rest,)}).stores
        last = tuple(replace(tail, base=head.buffer) for head, tail in zip(heads, tails, strict=True))
        return [Nest((*heads, *self.partials), origins), Nest(last, self.product.origins)]


def _of_tile(combine: Combiner, axis: Axis, terms: Iterable[Value]) -> list[Value]:
    """A tile is in registers, so its maximum can come first, which spares the sum its repairs."""
    x, *others = terms
    if not x.dtype.is_floating_point or combine is not online_softmax(x.dtype):
        return reduce(combine, axis, [x, *others])
    peak = reduce_by("maximum", axis, x)
    shift = where(apply("eq", peak, -math.inf), 0, peak)  # so that a masked tile adds zeros, and not NaN
    return [peak, reduce_by("add", axis, apply("fast_exp", x - shift) * others[0])]
