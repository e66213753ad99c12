"""Runs the reader of a product whose rows are stored at loaded positions, as ragged tiles are, over the same tiles.

    for t, u, j in loops(5, 16, 64): y[row[t, u], j] = reduce(add, [...])
    for i, j in loops(48, 32): z[i, j] = y[i, j] * y[i, j + 32]
becomes
    for t, u, j in loops(5, 16, 32): z[row[t, u], j] = reduce(add, [...]) * reduce(add, [...])

No index leads back from a row to its tile, so the reader moves and the product stays. A store with no base writes each
row once at most, and what is computed from a row that it leaves out is undefined too.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from millihenry.ir.access import inverse
from millihenry.ir.index.arithmetic import Guard, guard, normal
from millihenry.ir.index.atoms import Axis, Index, Indirect, axes_of, estimate, indirects_of
from millihenry.ir.loops import moved, unused_names
from millihenry.ir.program import Nest, Store
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Buffer, Load, apply, cast, const, holds, index_value, indirect, where

Point = dict[Axis, Index]


def scattered_row(first: Nest, second: Nest) -> Indirect | None:
    """The loaded index at which the first nest stores all that the second reads of it, if those stores have no base."""
    stores = [store for store in first.stores if store.buffer in second.reads]
    rows = {index for store in stores for index in store.index if indirects_of(index)}
    if len(rows) != 1 or not isinstance(row := rows.pop(), Indirect) or row.wrap != 0 or first.bases:
        return None
    are_alike = all((s.axes, s.guard, s.index.count(row)) == (stores[0].axes, stores[0].guard, 1) for s in stores)
    return row if are_alike and axes_of(*stores[0].guard) <= row.axes <= {*stores[0].axes} else None


def over_scattered_rows(first: Nest, second: Nest, row: Indirect, dead: Collection[Buffer]) -> Nest | None:
    """One nest for both, if the second reads just one row of the first for each of its results."""
    stores = {store.buffer: store for store in first.stores if store.buffer in second.reads}
    model, *_ = stores.values()
    pick, *others = {x.index[stores[x.buffer].index.index(row)] for x in second.loads if x.buffer in stores}
    reader = None if others else second if pick is row else _moved_to(row, model, second, pick, first)
    if reader is None or not all(_is_within(store, row, model.guard) for store in reader.stores):
        return None
    points = {x: _columns(stores[x.buffer], row, x) for x in reader.loads if x.buffer in stores}
    found = {x: point for x, point in points.items() if point is not None}
    live = Nest(tuple(store for store in first.stores if store.buffer not in dead and store.axes == model.axes))
    kept = _in_pieces(live, [*found.values()], reader) if live.stores else ()
    if len(found) < len(points) or kept is None:
        return None
    values = {x: where(holds(x.guard), substitute(stores[x.buffer].value, at, x.guard), 0) for x, at in found.items()}
    beside = (store for store in first.stores if store.axes != model.axes)
    return Nest((*beside, *kept, *reader.rebuilt(Rewriter(values)).stores))


def _solved(index: Sequence[Index], shape: Sequence[Index], wanted: Sequence[Index]) -> Point | None:
    """The values of its axes at which the index is `wanted`, if it goes through all of the shape once."""
    whole = Buffer("", torch.bool, tuple(shape), "")
    return inverse(Store(whole, tuple(axes_of(*index)), tuple(index), const(False, torch.bool)), wanted)


def _moved_to(row: Indirect, model: Store, reader: Nest, pick: Index, product: Nest) -> Nest | None:
    """The reader with the product's row in place of `pick`, and its other axes under new names."""
    point = _solved([pick], [model.buffer.shape[model.index.index(row)]], [row])
    if not point or not all(point.keys() <= {*store.axes} for store in reader.stores):
        return None
    names, tiles = unused_names(product, reader), tuple(axis for axis in model.axes if axis in row.axes)
    others = {axis: Axis(next(names), axis.extent) for axis in reader.axes if axis not in point}
    stores = moved(reader, point | others, dict.fromkeys(point, tiles)).stores
    # A store through a bad index writes nowhere. One that only loads through it must be told.
    told = (() if row in indirects_of(*store.index) else _is_valid(row) for store in stores)
    return Nest(tuple(replace(s, guard=guard(*s.guard, *model.guard, *x)) for s, x in zip(stores, told, strict=True)))


def _is_valid(row: Indirect) -> Guard:
    is_kept = apply("eq", cast(row.source, torch.int64), index_value(row))
    return guard(indirect(cast(is_kept, torch.int32), 2) - 1)


def _is_within(store: Store, row: Indirect, conditions: Guard) -> bool:
    """Whether it writes only where the product does."""
    needed = {*conditions, *(() if row in indirects_of(*store.index) else _is_valid(row))}
    return needed <= {*store.guard} and row.axes <= {*store.axes}


def _columns(store: Store, row: Indirect, read: Load) -> Point | None:
    """Where along its other axes the store writes what a load reads."""
    dims = [dim for dim, index in enumerate(store.index) if index is not row]
    point = _solved(*([each[dim] for dim in dims] for each in (store.index, store.buffer.shape, read.index)))
    is_whole = point is not None and point.keys() == {*store.axes} - row.axes
    return point if is_whole and read.index[store.index.index(row)] is row else None


def _in_pieces(product: Nest, points: list[Point], reader: Nest) -> tuple[Store, ...] | None:
    """Its stores at the points that are read, which then share their dots. None unless those make up all columns."""
    columns = [*points[0]] if points else []
    pieces = sorted({tuple(point[axis] for axis in columns) for point in points}, key=lambda at: [*map(estimate, at)])
    if not columns or not (used := axes_of(*pieces[0])) <= {*reader.axes} - {*product.axes}:
        return None
    number, steps = Axis("piece", len(pieces)), [b - a for a, b in zip(pieces[0], pieces[:2][-1], strict=True)]

    def piece(n: Index) -> tuple[Index, ...]:
        return tuple(normal(start + n * step) for start, step in zip(pieces[0], steps, strict=True))

    extents = [axis.extent for axis in columns]
    if pieces != [*map(piece, range(len(pieces)))] or _solved(piece(number), extents, columns) is None:
        return None
    domains = dict.fromkeys(columns, tuple(axis for axis in reader.axes if axis in used))
    return tuple(s for at in pieces for s in moved(product, dict(zip(columns, at, strict=True)), domains).stores)
