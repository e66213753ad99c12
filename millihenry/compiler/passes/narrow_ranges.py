"""Shrinks a reduction to the range in which a guard holds: a jagged row's own length, or the one hot element.

Outside that range the operand must not depend on the axis. Its share is then added in closed form, and only where
there is any, since `0 * -inf` is NaN.
"""

from __future__ import annotations

from millihenry.ir.atoms import Axis, Indirect, axes_of, estimate, leaves_of, varies
from millihenry.ir.folds import reduce_by, simple_op
from millihenry.ir.index import guard, linear, maximum, minimum, normal
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Transform, substitute
from millihenry.ir.values import Const, Holds, Pick, Value, apply, cast, const, holds, index_value, walk, where


def narrow_ranges(program: Program) -> Program:
    narrowing = Transform(_narrowed)
    return program.with_body([s.rebuilt(narrowing) if isinstance(s, Nest) and s.folds else s for s in program.body])


def _narrowed(value: Value) -> Value | None:
    if not isinstance(value, Pick) or value.fold.at is not None or (op := simple_op(value.fold.combine)) is None:
        return None
    axis, (operand,) = value.fold.axis, value.fold.operands
    for node in walk([operand], lambda node: axis not in node.axes):
        if (
            isinstance(node, Holds)
            and (result := _within(node, op, axis, operand, value.fold.combine.identity[0])) is not None
        ):  # type: ignore[index]
            return result
    return None


def _within(test: Holds, op: str, axis: Axis, operand: Value, identity: Const) -> Value | None:
    starts, stops, limits = [0], [axis.extent], set()
    for condition in test.guard:
        sign = linear(condition).get((axis,))
        if sign in (1, -1) and axis not in axes_of(rest := normal(condition - sign * axis)):
            (starts if sign == 1 else stops).append(-rest if sign == 1 else rest + 1)
            limits.add(condition)
    start = maximum(*starts)
    count = maximum(minimum(*stops) - start, 0)
    jagged = any(isinstance(leaf, Indirect) for limit in limits for leaf in leaves_of(limit))
    if not limits or not (jagged or count == 1 or (not varies(count) and 2 * estimate(count) <= estimate(axis.extent))):
        return None
    failed = Transform(lambda v: const(False, v.dtype) if isinstance(v, Holds) and limits <= set(v.guard) else None)
    padding = failed.value(operand)
    is_identity = isinstance(padding, Const) and padding.value == identity.value
    if axis in padding.axes or (op in ("mul", "bit_xor") and not is_identity) or count == axis.extent:
        return None
    inner = Axis("n", count)
    while any(inner.name == free.name for free in operand.axes):
        inner = Axis(inner.name + "n", count)
    result = reduce_by(op, inner, substitute(operand, {axis: start + inner}))
    if is_identity:
        return result
    skipped = normal(axis.extent - count)
    share = padding * cast(index_value(skipped), padding.dtype) if op == "add" else padding
    return apply(op, result, where(holds(guard(skipped - 1)), share, identity))
