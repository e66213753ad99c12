"""Shrinks a reduction to the range in which a guard holds: a jagged row's own length, or the one hot element.

    reduce(add, [load(v[start + t], when=t < length) for t in range(4096)])
becomes
    reduce(add, [v[start + t] for t in range(min(length, 4096))])

Outside that range the operand must not depend on the axis. The padding's contribution is then added in closed form, and
only where there is any, since `0 * -inf` is NaN.
"""

import torch

from millihenry.ir.bounds import as_index
from millihenry.ir.folds import arg_extreme, combined, simple_op
from millihenry.ir.index.arithmetic import guard, linear, maximum, minimum, normal
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, axes_of, estimate, indirects_of, varies
from millihenry.ir.loops import per_nest, reindexed, unused_names
from millihenry.ir.ops import INEQUALITIES
from millihenry.ir.program import Program
from millihenry.ir.rewrite import Transform, where_failed
from millihenry.ir.values import (
    Apply,
    Const,
    Fold,
    Predicate,
    Projection,
    Value,
    apply,
    cast,
    const,
    holds,
    index_value,
    indirect,
    walk,
    where,
)


def narrow_ranges(program: Program) -> Program:
    narrowing = Transform(_narrowed)
    return per_nest(program, lambda nest: nest.rebuilt(narrowing) if nest.folds else nest)


def _narrowed(value: Value) -> Value | None:
    if not isinstance(value, Projection) or (fold := value.fold).at is not None:
        return None
    for node in walk(fold.operands, lambda node: fold.axis not in node.axes):
        if isinstance(node, Predicate) and (results := _within(node, fold)) is not None:
            return results[value.slot]
    return None


def _within(test: Predicate, fold: Fold) -> list[Value] | None:
    axis, starts, stops, limits = fold.axis, [0], [fold.axis.extent], set()
    position, step = axis, 1
    for condition in test.guard:
        for atoms, sign in linear(condition).items():
            # The axis itself, or its leading digit where several dimensions are reduced at once.
            is_digit = len(atoms) == 1 and isinstance(atoms[0], FloorDiv) and atoms[0].left is axis
            if (is_digit or atoms == (axis,)) and sign in (1, -1):
                rest, unit = normal(condition - sign * atoms[0]), atoms[0].operands[1] if is_digit else 1
                if axis not in axes_of(rest, unit):
                    (starts if sign == 1 else stops).append(normal(unit * (-rest if sign == 1 else rest + 1)))
                    limits.add(condition)
                    position, step = atoms[0], unit
    start = maximum(*starts)
    count = maximum(minimum(*stops) - start, 0)
    jagged = bool(indirects_of(*limits))
    if not limits or not (jagged or count == 1 or (not varies(count) and 2 * estimate(count) <= estimate(axis.extent))):
        return None
    padding = where_failed(limits, fold.operands[0])
    if jagged and start == 0 and axis in padding.axes and not varies(axis.extent):
        padding, ends = _past_masks(padding, axis, position)
        count = minimum(maximum(count, *(end * step for end in ends)), axis.extent)
    skipped = normal(axis.extent - count)
    outside = _padding_total(fold, padding, skipped, count if start == 0 else None)
    if outside is None or skipped == 0:
        return None
    inner = Axis(next(unused_names(axis, *fold.axes)), count)
    results = reindexed(fold, inner, start + inner)
    if not outside:
        return results
    any_skipped, identity = holds(guard(skipped - 1)), fold.combine.identity or ()
    return combined(fold.combine, results, [where(any_skipped, *pair) for pair in zip(outside, identity, strict=True)])


def _past_masks(value: Value, axis: Axis, position: Index) -> tuple[Value, list[Index]]:
    """The value once `position` is past every other row and every mask such as `arange < lengths`, and their ends."""
    ends: list[Index] = []
    outer = value.axes - {axis}

    def settled(node: Value) -> Value | None:
        for condition in node.guard if isinstance(node, Predicate) else ():
            if varies(last := normal(condition + position)) and axes_of(last) <= outer:
                ends.append(last + 1)
                return const(False, torch.bool)
        if not isinstance(node, Apply) or node.op not in INEQUALITIES:
            return None
        for (moving, limit), eventually in ((node.operands, ("gt", "ge")), (node.operands[::-1], ("lt", "le"))):
            if as_index(moving) is position and limit.axes <= outer:
                result = node.op in eventually
                end = apply("minimum", cast(limit, torch.int64), index_value(axis.extent))
                end += int(result != (node.op in ("le", "ge")))  # the answer may still change after the limit itself
                ends.append(indirect(apply("maximum", end, 0), axis.extent + 2))
                return const(result, torch.bool)
        return None

    past = Transform(settled)
    past.done |= {node: node for node in walk([value]) if axis not in node.axes}
    return past.value(value), ends


def _padding_total(fold: Fold, padding: Value, skipped: Index, first: Index | None) -> list[Value] | None:
    """The fold of `skipped` elements of padding, of which the first is at `first`. Empty if it changes nothing."""
    op, times = simple_op(fold.combine), cast(index_value(skipped), padding.dtype)
    if fold.axis in padding.axes:
        return None
    if op is None:
        finds_position = fold.operands[1:] == (index_value(fold.axis),) and first is not None
        is_extreme = finds_position and any(fold.combine is arg_extreme(padding.dtype, way) for way in (True, False))
        return [padding, index_value(first)] if is_extreme else None
    if isinstance(padding, Const) and padding.value == fold.combine.identity[0].value:  # type: ignore[index]
        return []
    if op == "mul":
        return [apply("pow", padding, times)] if padding.dtype.is_floating_point else None
    return None if op == "bit_xor" else [padding * times if op == "add" else padding]
