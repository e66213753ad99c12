"""Recasts a nest as a kernel sees it: flat buffers named by position, and a few dimensions in place of many axes.

Sweeps of equal extent become one dimension, so a row that several of them read is one interned load.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from millihenry.codegen.traffic import Access, access_bytes, by_stride, points, row_axes, step
from millihenry.ir.atoms import Axis, Index, axes_of, estimate, indirects_of, varies
from millihenry.ir.index import Guard, dot, floordiv, guard, linear, mod, normal, prod, unflatten
from millihenry.ir.program import Effect, Nest, Program, Store
from millihenry.ir.ranges import factor
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.target import Target
from millihenry.ir.values import Buffer, Fold, IRError, Load, Node, Value, walk

VECTOR_BYTES = 16
SHORT_RUN = 8  # contiguous elements that are too few for a side of a tile


@dataclass(frozen=True)
class Dim:
    """The indices of an outline use only its dimensions' axes. Its folds bind those too."""

    axis: Axis
    spread: bool  # over programs; otherwise each program sweeps all of it
    contiguous: bool  # a large access steps through it one element at a time
    start: Index = 0  # lanes before this one belong to a neighbouring row: they only align the accesses


@dataclass(frozen=True)
class Outline:
    nest: Nest
    dims: tuple[Dim, ...]  # in the order of a block's shape
    vector: int  # elements in a 16-byte access to the narrowest large buffer

    def scans(self, dim: Dim) -> list[Fold]:
        return [fold for fold in self.nest.folds if fold.at is dim.axis]

    def later_stores(self, dim: Dim) -> list[Store]:
        """The stores along the dimension that must wait for a reduction along it."""
        reductions = {fold for fold in self.nest.folds if fold.axis is dim.axis and fold.at is None}
        along = (store for store in self.nest.stores if dim.axis in store.axes)
        return [store for store in along if not reductions.isdisjoint(walk([store.value]))]


class _Addressing(Rewriter):
    def __init__(self, program: Program, flat: dict[Buffer, Buffer]) -> None:
        super().__init__()
        self.program, self.flat = program, flat

    def locate(self, buffer: Buffer, index: Sequence[Index], conditions: Guard) -> tuple[Buffer, tuple[Index], Guard]:
        # An access that is hoisted out of an empty loop, or whose bad index became 0, must not touch an empty buffer.
        sizes = [size for i, size in zip(index, buffer.shape, strict=True) if getattr(i, "extent", None) != size]
        sizes += [symbol.below for symbol in indirects_of(*index)]
        address = dot(index, self.program.strides_of(buffer))
        return self.flat[buffer], (address,), guard(*conditions, *(size - 1 for size in sizes))

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return Load(*self.locate(buffer, index, conditions))

    def effect(self, effect: Effect) -> Effect:
        effect = effect.rebuilt(self)
        if not isinstance(effect, Store):
            return effect
        buffer, index, conditions = self.locate(effect.buffer, effect.index, effect.guard)
        return replace(effect, buffer=buffer, index=index, guard=conditions, base=None)


def span(shape: Sequence[Index], strides: Sequence[Index]) -> Index:
    """Elements from the first of a non-empty tensor to just past its last."""
    return normal(1 + dot([size - 1 for size in shape], strides))


def addressed(nest: Nest, program: Program) -> tuple[tuple[Effect, ...], dict[Buffer, Buffer]]:
    """The effects over flat buffers, and the flat buffer for each real one. Equal layers give equal effects."""
    flat = {}
    for prefix, buffers in (("in", [load.buffer for load in nest.loads]), ("out", nest.writes)):
        for number, buffer in enumerate(dict.fromkeys(buffers)):
            length = span(buffer.shape, program.strides_of(buffer))
            flat[buffer] = Buffer(f"{prefix}{number}", buffer.dtype, (length,), buffer.place and "python")
    return tuple(map(_Addressing(program, flat).effect, nest.effects)), flat


def large_accesses(nest: Nest) -> list[Access]:
    """Those that decide the kernel's speed, the largest first; among equals, stores lead."""
    accesses: list[Access] = [*nest.stores, *nest.loads]
    accesses.sort(key=access_bytes, reverse=True)
    return [access for access in accesses if 8 * access_bytes(access) >= access_bytes(accesses[0])]


def vector_length(nest: Nest) -> int:
    return VECTOR_BYTES // max(2, min((access.buffer.dtype.itemsize for access in large_accesses(nest)), default=4))


def outline(nest: Nest, target: Target) -> Outline:
    """`nest` holds addressed effects."""
    for axis in nest.axes:
        if axis.extent == 1:
            nest = _moved(nest, Substitution({axis: 0}), {axis: None})
    vector, rows = vector_length(nest), row_axes(nest)
    addresses = [access.index[0] for access in large_accesses(nest)]
    flatten = _Flatten()
    spread = [flatten.add(group, f"x{n}") for n, group in enumerate(_row_groups(nest, rows, addresses, target))]
    for group in _sweep_groups(nest, rows, addresses):
        beside = {axis for effect in nest.effects if group[0] in effect.axes for axis in effect.axes}
        flatten.add(group, None, {flatten.dims[axis] for axis in beside if axis in flatten.dims})
    nest = _moved(nest, flatten, flatten.dims, rows)
    addresses = [access.index[0] for access in large_accesses(nest)]
    dims = [
        Dim(axis, axis in spread, any(step(address, axis) in (1, -1) for address in addresses))
        for axis in (*spread, *flatten.sweeps)
    ]
    return _windowed(Outline(nest, tuple(sorted(dims, key=lambda dim: dim.contiguous)), vector), target)


def _moved(nest: Nest, move: Substitution, dims: dict[Axis, Axis | None], rows: Sequence[Axis] = ()) -> Nest:
    """The nest over other axes. A store that lacks some of the rows behind a new axis runs where those are 0."""
    effects = []
    for effect in nest.effects:
        moved = [dims[axis] if axis in dims else move.index(axis) for axis in effect.axes]
        axes = tuple(dict.fromkeys(axis for axis in moved if axis is not None))
        absent = [axis for axis in rows if axis not in effect.axes and dims[axis] in axes]
        if isinstance(effect, Store):
            effect = replace(effect, guard=effect.guard + tuple(-axis for axis in absent))
        effects.append(effect.rebuilt(move, axes))
    return Nest(tuple(effects))


def _row_groups(nest: Nest, rows: Sequence[Axis], addresses: list[Index], target: Target) -> list[list[Axis]]:
    """Each group is flattened into one dimension. A run of contiguous axes gets its own where that tiles better."""
    ordered = by_stride(rows, addresses)
    runs = [ordered[:1]] if ordered else []
    for outer, inner in itertools.pairwise(ordered):
        if all(_adjoin(index, outer, inner) for index in nest.indices):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    is_short = len(runs) > 1 and not nest.folds and points(runs[-1]) < SHORT_RUN
    has_sliver = is_short and addresses and step(addresses[0], runs[-1][-1]) == 1
    if has_sliver:
        runs[-2:] = [runs[-2] + runs[-1]]  # as a side of a tile, such a sliver would scatter the stores
    own = [run for run in runs if any(step(address, run[-1]) in (1, -1) for address in addresses)][-2:]
    if len(own) == 1 and not any(varies(axis.extent) for axis in (*nest.axes, *(fold.axis for fold in nest.folds))):
        width = prod(axis.extent for axis in own[0])
        if (has_sliver or factor(width) % 32) and estimate(width) < 2 * target.block:
            own = []  # short rows of an awkward length would leave many lanes idle
    rest = [axis for run in runs if run not in own for axis in run]
    return [group for group in (rest, *own) if group]


def _adjoin(index: Index, outer: Axis, inner: Axis) -> bool:
    """Whether the index sees the two axes only as `outer * inner.extent + inner`."""
    if isinstance(index, Axis) and index not in (outer, inner):
        return _adjoin(index.extent, outer, inner)
    weights = linear(index)
    tangled = any(axes_of(*atoms) & {outer, inner} for atoms in weights if atoms not in ((outer,), (inner,)))
    return isinstance(index, Axis) or (
        not tangled and weights.get((outer,), 0) == prod([weights.get((inner,), 0), inner.extent])
    )


def _sweep_groups(nest: Nest, rows: Sequence[Axis], addresses: list[Index]) -> list[list[Axis]]:
    """Swept axes are flattened together if every effect and fold treats them alike."""
    alone = {fold.at for fold in nest.folds} | axes_of(*(axis.extent for axis in nest.axes))
    groups: dict[object, list[Axis]] = {}
    for axis in nest.axes:
        if axis not in rows:
            users = [axis in user.axes for user in (*nest.effects, *nest.folds)]  # type: ignore[attr-defined]
            groups.setdefault(axis if axis in alone or varies(axis.extent) else tuple(users), []).append(axis)
    return [by_stride(group, addresses) for group in groups.values()]


class _Flatten(Substitution):
    """Rewrites onto dimensions, and makes each fold bind a sweep of its extent that is not in use around it."""

    def __init__(self) -> None:
        super().__init__({})
        self.dims: dict[Axis, Axis | None] = {}
        self.sweeps: list[Axis] = []

    def add(self, group: list[Axis], name: str | None, taken: set[Axis | None] | None = None) -> Axis:
        extents = self.all(axis.extent for axis in group)
        dim = Axis(name, prod(extents)) if name else self.sweep(prod(extents), taken or set())
        self.axes.update(zip(group, unflatten(dim, extents), strict=True))
        self.dims.update(dict.fromkeys(group, dim))
        return dim

    def sweep(self, extent: Index, taken: frozenset[Axis] | set[Axis | None]) -> Axis:
        for axis in self.sweeps:
            if axis.extent == extent and axis not in taken:
                return axis
        self.sweeps.append(Axis(f"y{len(self.sweeps)}", extent))
        return self.sweeps[-1]

    def leaves_alone(self, node: Node) -> bool:
        return not node.height and super().leaves_alone(node)

    def binder(self, node: Fold, extent: Index, at: Index | None) -> Axis:
        if at is None:
            return self.sweep(extent, axes_of(*self.all(node.axes)))
        operands_use = axes_of(*self.all(frozenset().union(*(value.axes for value in node.operands)) - {node.axis}))
        if at not in self.sweeps or at.extent != extent or at in operands_use:
            raise IRError("a kernel reads a scan only along an axis of its own length: store the scan first")
        return at


class _Shift(Substitution):
    def __init__(self, old: Axis, new: Axis, start: Index) -> None:
        super().__init__({old: new - start})
        self.old, self.new = old, new

    def leaves_alone(self, node: Node) -> bool:
        return not node.height and super().leaves_alone(node)

    def fold(self, node: Fold) -> Fold:
        axis = self.new if node.axis is self.old else node.axis
        operands = tuple(map(self.value, node.operands))
        return Fold(node.combine, axis, operands, None if node.at is None else axis, node.reverse)


def _is_better_plain(plain: Outline, dim: Dim, base: Index, target: Target) -> bool:
    """With 8 elements to a vector, a window slows the accesses that it does not align, such as a norm's weights, and
    the edges of a long held row cost too many registers.
    """
    along = (each.index[0] for each in plain.nest.loads if step(each.index[0], dim.axis) == 1)
    is_long = target.row // 4 < estimate(dim.axis.extent) <= target.row // 2
    return bool(plain.later_stores(dim)) and (is_long or any(factor(a - dim.axis - base) % plain.vector for a in along))


def _windowed(plain: Outline, target: Target) -> Outline:
    """Widen a long row that starts off a 16-byte boundary to the aligned window around it, to keep vector accesses."""
    if not plain.dims or not plain.dims[-1].contiguous:
        return plain
    *others, dim = plain.dims
    length, first = estimate(dim.axis.extent), large_accesses(plain.nest)[0].index[0]
    base = normal(first - dim.axis)
    if (
        4 * length < target.block
        or factor(base) % plain.vector == 0
        or not axes_of(base, dim.axis.extent) <= {other.axis for other in others if other.spread}
        or indirects_of(base)
        or any(dim.axis in effect.axes and not axes_of(base) <= set(effect.axes) for effect in plain.nest.effects)
        or any(dim.axis in other.axis.axes or other.contiguous for other in others)
        or any(scan.combine.identity is None for scan in plain.scans(dim))
        or (plain.vector > 4 and _is_better_plain(plain, dim, base, target))
        or (length <= target.row and (length - 1).bit_length() < (length + plain.vector - 2).bit_length())
    ):
        return plain
    start = normal(base - plain.vector * floordiv(base, plain.vector))  # in this form it cancels in addresses
    window = Axis(dim.axis.name, normal(dim.axis.extent + mod(base, plain.vector)))
    nest = _moved(plain.nest, _Shift(dim.axis, window, start), {dim.axis: window})
    return Outline(nest, (*others, replace(dim, axis=window, start=start)), plain.vector)
