"""Makes a nest's outline, by flattening its buffers, and then its many axes into a few dimensions.

Serial axes of equal extent become one dimension, so a row that several reductions read is one interned load.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from millihenry.ir.access import by_stride, points, stride_along, windowed
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.float8 import emulated
from millihenry.ir.index.arithmetic import Guard, guard, linear, linearise, normal, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate, indirects_of, varies
from millihenry.ir.index.ranges import factor
from millihenry.ir.loops import moved
from millihenry.ir.program import Effect, Nest, Program, Store
from millihenry.ir.rewrite import Rewriter, Substitution, Transform
from millihenry.ir.values import Buffer, Fold, IRError, Load, Node, Sort, Value
from millihenry.schedule.hoisting import safe_to_hoist
from millihenry.schedule.masks import as_guard
from millihenry.schedule.padding import with_padded_sides
from millihenry.schedule.peel import peeled
from millihenry.schedule.space import SHORT_RUN, Dim, Outline, large_accesses, parallel_axes, vector_length
from millihenry.schedule.target import Target

FIRST_WITH_FP8 = 89


def outline(nest: Nest, target: Target) -> Outline:
    """`nest` holds addressed effects."""
    if target.capability < FIRST_WITH_FP8:
        nest = nest.rebuilt(Transform(emulated))
    if dots_in(nest):
        nest = nest.rebuilt(Transform(as_guard))
    for axis in nest.axes:
        if axis.extent == 1:
            nest = moved(nest, {axis: 0}, {axis: ()})
    nest = with_padded_sides(nest)
    vector, rows = vector_length(nest), parallel_axes(nest)
    addresses = [access.index[0] for access in large_accesses(nest)]
    flatten = _Flatten()
    groups = _by_role(nest, rows, addresses) if dots_in(nest) else _parallel_groups(nest, rows, addresses, target)
    parallel = [flatten.add(group, f"x{n}") for n, group in enumerate(groups)]
    for group in _serial_groups(nest, rows, addresses):
        beside = {axis for effect in nest.effects if group[0] in effect.axes for axis in effect.axes}
        flatten.add(group, None, {flatten.dims[axis] for axis in beside if axis in flatten.dims})
    nest = _flattened(nest, flatten, rows)
    addresses = [access.index[0] for access in large_accesses(nest)]
    dims = [
        Dim(axis, axis in parallel, any(stride_along(address, axis) in (1, -1) for address in addresses))
        for axis in (*parallel, *flatten.serial)
    ]
    plain = safe_to_hoist(Outline(nest, tuple(sorted(dims, key=lambda dim: dim.contiguous)), vector))
    return plain if dots_in(nest) else peeled(plain, target)


def _flattened(nest: Nest, flatten: _Flatten, parallel: Sequence[Axis]) -> Nest:
    """A store that lacks some of the parallel axes behind a dimension runs where those are 0."""

    def guarded(effect: Effect) -> Effect:
        own = {flatten.dims[axis] for axis in effect.axes}
        absent = (-axis for axis in parallel if axis not in effect.axes and flatten.dims[axis] in own)
        return replace(effect, guard=(*effect.guard, *absent)) if isinstance(effect, Store) else effect

    return moved(Nest(tuple(map(guarded, nest.effects))), flatten, {old: (new,) for old, new in flatten.dims.items()})


def _factors(nest: Nest) -> list[Value]:
    return [factor for found in filter(None, map(as_dot, nest.folds)) for factor in (found.left, found.right)]


def _by_role(nest: Nest, rows: Sequence[Axis], addresses: list[Index]) -> list[list[Axis]]:
    """A dot's batch, its rows and its columns are a dimension each."""
    groups: dict[object, list[Axis]] = {}
    for axis in by_stride(rows, addresses):
        groups.setdefault(tuple(axis in factor.axes for factor in _factors(nest)), []).append(axis)
    return list(groups.values())


def _parallel_groups(nest: Nest, rows: Sequence[Axis], addresses: list[Index], target: Target) -> list[list[Axis]]:
    """Each group is flattened into one dimension. A run of contiguous axes gets its own where that tiles better."""
    ordered = by_stride(rows, addresses)
    runs = [ordered[:1]] if ordered else []
    for outer, inner in itertools.pairwise(ordered):
        if all(_adjoin(index, outer, inner) for index in nest.indices):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    is_short = len(runs) > 1 and not nest.folds and points(runs[-1]) < SHORT_RUN
    has_narrow_side = is_short and addresses and stride_along(addresses[0], runs[-1][-1]) == 1
    if has_narrow_side:
        runs[-2:] = [runs[-2] + runs[-1]]  # as a side of a tile, so short a run would scatter the stores
    own = [run for run in runs if any(stride_along(address, run[-1]) in (1, -1) for address in addresses)][-2:]
    if len(own) == 1 and not any(varies(axis.extent) for axis in (*nest.axes, *(fold.axis for fold in nest.folds))):
        width = prod(axis.extent for axis in own[0])
        short = target.block // 6 if windowed(nest) else 2 * target.block  # windows share loads with the next rows
        if (has_narrow_side or factor(width) % 32) and estimate(width) < short:
            own = []  # short rows of an awkward length would leave much of each block masked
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


def _serial_groups(nest: Nest, rows: Sequence[Axis], addresses: list[Index]) -> list[list[Axis]]:
    """Serial axes are flattened together if every effect and fold treats them alike."""
    alone = {fold.at for fold in nest.folds} | axes_of(*(axis.extent for axis in nest.axes))
    groups: dict[object, list[Axis]] = {}
    for axis in nest.axes:
        if axis not in rows:
            users = [axis in user.axes for user in (*nest.effects, *nest.folds, *_factors(nest))]  # type: ignore[attr-defined]
            groups.setdefault(axis if axis in alone or varies(axis.extent) else tuple(users), []).append(axis)
    return [by_stride(group, addresses) for group in groups.values()]


class _Flatten(Substitution):
    """Rewrites onto dimensions. Each fold binds a serial one of its extent that is not in use around it."""

    def __init__(self) -> None:
        super().__init__({})
        self.dims: dict[Axis, Axis] = {}
        self.serial: list[Axis] = []

    def add(self, group: list[Axis], name: str | None, taken: set[Axis] | None = None) -> Axis:
        extents = self.all(axis.extent for axis in group)
        dim = Axis(name, prod(extents)) if name else self.serial_dim(prod(extents), taken or set())
        self.axes.update(zip(group, unflatten(dim, extents), strict=True))
        self.dims.update(dict.fromkeys(group, dim))
        return dim

    def serial_dim(self, extent: Index, taken: frozenset[Axis] | set[Axis]) -> Axis:
        for axis in self.serial:
            if axis.extent == extent and axis not in taken:
                return axis
        self.serial.append(Axis(f"y{len(self.serial)}", extent))
        return self.serial[-1]

    def leaves_alone(self, node: Node) -> bool:
        return not node.height and super().leaves_alone(node)

    def binder(self, node: Fold, extent: Index, at: Index | None) -> Axis:
        if at is None:
            return self.serial_dim(extent, axes_of(*self.all(node.axes)))
        operands_use = axes_of(*self.all(frozenset().union(*(value.axes for value in node.operands)) - {node.axis}))
        if isinstance(node, Sort):
            return self.serial_dim(extent, operands_use)
        if at not in self.serial or at.extent != extent or at in operands_use:
            raise IRError("a kernel reads a scan only along an axis of its own length: store the scan first")
        return at


class _Addressing(Rewriter):
    def __init__(self, program: Program, flat: dict[Buffer, Buffer]) -> None:
        super().__init__()
        self.program, self.flat = program, flat

    def locate(self, buffer: Buffer, index: Sequence[Index], conditions: Guard) -> tuple[Buffer, tuple[Index], Guard]:
        # An access that is hoisted out of an empty loop, or whose bad index became 0, must not touch an empty buffer.
        sizes = [size for i, size in zip(index, buffer.shape, strict=True) if getattr(i, "extent", None) != size]
        sizes += [symbol.below for symbol in indirects_of(*index)]
        address = linearise(index, self.program.strides_of(buffer))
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
    return normal(1 + linearise([size - 1 for size in shape], strides))


def flat_buffers(nest: Nest, program: Program) -> dict[Buffer, Buffer]:
    """For each real one."""
    flat = {}
    for prefix, buffers in (("in", [load.buffer for load in nest.loads]), ("out", nest.writes)):
        for number, buffer in enumerate(dict.fromkeys(buffers)):
            length = span(buffer.shape, program.strides_of(buffer))
            flat[buffer] = Buffer(f"{prefix}{number}", buffer.dtype, (length,), buffer.place and "python")
    return flat


def addressed(nest: Nest, program: Program) -> tuple[tuple[Effect, ...], dict[Buffer, Buffer]]:
    """The effects over flat buffers, and those. Equal layers give equal effects."""
    flat = flat_buffers(nest, program)
    return tuple(map(_Addressing(program, flat).effect, nest.effects)), flat
