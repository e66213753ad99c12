"""Lowers loads, stores and checks, with masks that keep accesses 16 bytes wide wherever the addresses are aligned."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import ZERO, all_of, full, is_valid, mask, operand, value
from millihenry.codegen.scope import Scope
from millihenry.ir.access import Access
from millihenry.ir.index.arithmetic import ceildiv, floordiv, linear, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, indirects_of
from millihenry.ir.index.ranges import factor
from millihenry.ir.program import Check, Store
from millihenry.ir.values import Buffer, Load, Value, cast, const, index_value
from millihenry.schedule.candidates import frames
from millihenry.schedule.dots import descriptor, is_streamed
from millihenry.schedule.space import VECTOR_BYTES
from millihenry.schedule.tiling import WARP

FAULTS = K.Var("faults", torch.int64)


class _Vectors(NamedTuple):
    """The conditions of an access, rounded to whole vectors."""

    axis: Axis
    conditions: list[Index]
    is_partial: K.Expr | None  # a scalar that says whether this block has a partial vector, if there is such a test


def variable(buffer: Buffer) -> K.Var:
    return K.Var(buffer.name, buffer.dtype)


def _contiguous_axis(access: Access, scope: Scope) -> Axis | None:
    """The axis along which the block touches consecutive elements."""
    (address,) = access.index
    along = (axis for axis in scope.frame if linear(address).get((axis,)) == 1)
    return next((axis for axis in along if axis not in axes_of(address - axis)), None)


def _whole_vectors(access: Access, conditions: list[Index], scope: Scope, outward: bool) -> _Vectors | None:
    """None if rounding changes nothing, or would not help."""
    address, width, grid = access.index[0], VECTOR_BYTES // access.buffer.dtype.itemsize, scope.context.grid
    axis = _contiguous_axis(access, scope)
    if axis is None or grid.dots or factor(address - axis) % width or grid.blocks[axis] < 8 * width:
        return None
    rounded, partial, is_scalar = [], [], grid.modes[axis] != "held"
    for condition in conditions:
        sign = linear(condition).get((axis,), 0)
        edge = normal(axis - condition if sign == 1 else condition + axis + 1)  # axis >= edge, or axis < edge
        if axis in axes_of(edge if sign in (1, -1) else condition):
            return None
        if sign in (1, -1) and factor(edge) % width:
            edge = width * (floordiv if (sign == 1) == outward else ceildiv)(edge, width)
            condition = normal(axis - edge if sign == 1 else edge - 1 - axis)
            first, limit = scope.first(axis), operand(normal(edge), scope)
            partial.append(first < limit if sign == 1 else first + grid.blocks[axis] > limit)
            is_scalar &= not scope.shape(axes_of(edge))
        rounded.append(condition)
    return _Vectors(axis, rounded, functools.reduce(operator.or_, partial) if is_scalar else None) if partial else None


def _pointers(access: Access, axes: frozenset[Axis], scope: Scope) -> K.Expr:
    base, offset, grid = variable(access.buffer), operand(access.index[0], scope), scope.context.grid
    pointers = base if offset == ZERO else base + offset
    if grid.dots and isinstance(access, Load):  # which need be no wider than its address and its mask
        wanted = mask([*grid.inside(axes), *access.guard], scope)
        return K.broadcast(pointers, K.merged([pointers, wanted]))
    pointers = K.broadcast(pointers, scope.shape(axes))
    if access.buffer.dtype.itemsize == 1 and (axis := _contiguous_axis(access, scope)) is not None:
        # A thread takes as many bytes of a mask as elements of the data, or they must meet in shared memory.
        others: list[Access] = [*grid.nest.loads, *grid.nest.stores]
        wider = {each.buffer.dtype.itemsize for each in others if _contiguous_axis(each, scope) is axis} - {1}
        if wider and (run := VECTOR_BYTES // min(*wider, 4)) < grid.blocks[axis]:
            return K.op("contiguous", pointers, *(run if each is axis else 1 for each in scope.frame))
    return pointers


def _sometimes(test: K.Expr | None, statement: K.Statement) -> K.Statement:
    return statement if test is None else K.If(test, (statement,))


def _narrow_frame(node: Load, scope: Scope) -> tuple[Axis, ...]:
    """The axes of a row or a column that is loaded in its own rank before it meets a whole block.

    With an element for each thread it gets its own layout, which Triton may spread to any block of the same rank.
    """
    grid, own = scope.context.grid, tuple(axis for axis in scope.frame if axis in node.axes)
    if grid.dots or node.inputs or math.prod(grid.blocks[axis] for axis in own) < WARP * grid.tiling.warps:
        return ()
    return own if any({*own} < frame.intersection(scope.frame) for frame in frames(grid.outline)) else ()


def load(node: Load, scope: Scope) -> K.Expr:
    grid, is_float = scope.context.grid, node.dtype.is_floating_point
    is_tile = grid.dots and is_streamed(node, grid.modes) and {*grid.frame(node.axes)} == {*scope.frame}
    if is_tile and (tile := load_tile(node, scope)):
        return tile
    if own := _narrow_frame(node, scope):
        return scope.assign(K.Op("expand", (value(node, scope.framed(own)),), node.dtype, scope.shape(own)))
    conditions = [*grid.inside(node.axes), *node.guard]
    wanted = mask(conditions, scope)

    def guarded(block: K.Expr) -> K.Expr:
        if wanted is None or not node.guard:
            return block
        return scope.assign(K.op("where", wanted, block, value(const(0, node.dtype), scope)))

    if node.buffer.place:  # passed by value, in a dtype that Python has
        return guarded(scope.assign(variable(node.buffer).to(node.dtype)))
    pointers, policy = _pointers(node, node.axes, scope), scope.evictions.get(node)
    other = ZERO if node.guard or not is_float else K.literal(1) if grid.divides else None
    # Reading a few neighbours is harmless, as long as they are no indices.
    vectors = _whole_vectors(node, conditions, scope, outward=is_float)
    if wanted is None or vectors is None:
        return scope.assign(K.Load(pointers, wanted, wanted and other, policy))
    (axis, rounded, is_partial), (address,), (size,) = vectors, node.index, node.buffer.shape
    width = VECTOR_BYTES // node.dtype.itemsize
    if is_float and factor(size) % width:  # the buffer may end within its last vector
        end, reach = normal(width * floordiv(size, width)), normal(address - axis + axis.extent)
        rounded.append(normal(end - 1 - address))
        furthest = operand(reach, scope)
        furthest = K.Reduce("maximum", (furthest,)) if furthest.shape else furthest
        is_partial = scope.let(furthest > operand(end, scope), axes_of(reach), "m")
    whole = mask(rounded, scope)
    assert whole is not None
    block = scope.assign(K.Load(pointers, whole, other, policy))
    if not is_float or factor(size) % width:
        scope.add(_sometimes(is_partial, K.Assign((block,), (K.Load(pointers, wanted & ~whole, block),))))
    return guarded(block) if is_float else block


def _tile(access: Access, scope: Scope) -> tuple[K.Var, tuple[K.Expr, ...], K.Shape] | None:
    """The descriptor for an access, and where its block starts, if TMA is to make it."""
    context, grid = scope.context, scope.context.grid
    found = descriptor(access, grid.blocks) if grid.tiling.descriptors and context.index_dtype == torch.int32 else None
    if found is None:
        return None
    shape = tuple(K.Side(axis, grid.blocks.get(axis, 1)) for axis in found.axes)
    known = {view: variable for variable, view in context.descriptors.items()}
    variable = known.get((access.buffer, found), K.Var(f"tiles{len(known)}", access.buffer.dtype, shape))
    context.descriptors[variable] = access.buffer, found
    matrix = [] if found.matrix is None else [operand(found.matrix, scope)]
    return variable, (*matrix, *map(scope.first, found.axes[-2:])), shape


def load_tile(node: Load, scope: Scope) -> K.Expr | None:
    if (found := _tile(node, scope)) is None:
        return None
    tile = scope.let(K.TileLoad(found[0], found[1], node.dtype, found[2]), node.axes)
    return scope.let(K.aligned(tile, scope.shape(node.axes)), node.axes)


def store(effect: Store, scope: Scope) -> None:
    grid, axes = scope.context.grid, frozenset(effect.axes)
    is_own = all(axis in axes for axis, dim in grid.dims.items() if dim.spread)
    if grid.dots and is_own and (found := _tile(effect, scope)):
        block = K.aligned(K.broadcast(value(effect.value, scope), scope.shape(axes)), found[2])
        return scope.add(K.TileStore(found[0], found[1], block))
    conditions = [*grid.inside(axes), *effect.guard]
    # Of the programs that share a store, the first does it. A bad index writes nowhere.
    extra = [K.op("eq", scope.first(axis), 0) for axis, dim in grid.dims.items() if dim.spread and axis not in axes]
    for symbol in indirects_of(*effect.index):
        if (valid := is_valid(symbol.source, symbol.below, symbol.wrap)).inputs:
            extra.append(value(valid, scope))
    pointers, block = _pointers(effect, axes, scope), value(effect.value, scope)
    wanted = all_of([mask(conditions, scope), *extra])
    if effect.combine == "mul":  # its loop carries the mask, which must then be a whole block
        wanted = all_of([full(const(True, torch.bool), scope.shape(axes) or (K.Side(grid.program, 1),)), wanted])
    if effect.combine is not None:
        scope.add(K.Atomic(effect.combine, variable(effect.buffer), pointers, block, wanted))
    elif wanted and (vectors := _whole_vectors(effect, conditions, scope, outward=False)):
        whole = mask(vectors.conditions, scope)
        assert whole is not None
        scope.add(K.Store(pointers, block, all_of([whole, *extra])))
        scope.add(_sometimes(vectors.is_partial, K.Store(pointers, block, wanted & ~whole)))
    else:
        scope.add(K.Store(pointers, block, wanted, "evict_first" if grid.gathers_again else None))


def assert_all(checks: Iterable[Check], scope: Scope) -> None:
    """Each assert costs a barrier, so checks with one message share one."""
    alike: dict[tuple[str, frozenset[Axis]], list[Value]] = {}
    for check in checks:
        size = str(check.below) if type(check.below) is int else "?"
        message = f"{check.message.replace('{index}', '?').replace('{size}', size)}, {check.where()}"
        valid = is_valid(check.value, check.below, check.wrap)
        alike.setdefault((message, frozenset(check.axes)), []).append(valid)
    for (message, axes), valids in alike.items():
        framed = scope.framed(scope.context.grid.frame(axes))
        passes = value(functools.reduce(Value.__and__, valids), framed)
        inside = mask(scope.context.grid.inside(axes), framed)
        scope.add(K.Assert(passes | ~inside if inside else passes, message))


def report(check: Check, scope: Scope) -> None:
    """Writes a failure, the index and the size to the check's three slots."""
    axes, checks = frozenset(check.axes), scope.context.checks
    fails = ~value(is_valid(check.value, check.below, check.wrap), scope)
    inside = mask(scope.context.grid.inside(axes), scope)
    bad = scope.assign(fails & inside if inside else fails, "m")
    words = const(1, torch.int64), cast(check.value, torch.int64), index_value(check.below)
    for slot, word in enumerate(words, 3 * len(checks)):
        scope.add(K.Store(K.broadcast(FAULTS + slot, scope.shape(axes)), value(word, scope), bad))
    checks.append(check)
