"""Moves a softmax's normaliser out of the product that it feeds, so that one pass can compute both.

    reduce(add, [f32(bf16(fast_exp(s[j] - m) * (1 / total))) * f32(v[j]) for j in range(n)])
becomes
    reduce(add, [f32(bf16(fast_exp(s[j] - m))) * f32(v[j]) for j in range(n)]) * (1 / total)

The terms are rounded at another scale. That is as accurate in bfloat16, and in float16 for a term that is at most 1.
"""

import math

import torch

from millihenry.ir.contraction import as_dot, contracted, contraction
from millihenry.ir.folds import reduce_by, simple_op
from millihenry.ir.index.atoms import Axis
from millihenry.ir.program import Nest
from millihenry.ir.repair import shift_of
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Const, Projection, Value, apply, cast, const, reapply, where


def factored(nest: Nest) -> Nest:
    return nest.rebuilt(Transform(_factored)) if any(fold.height > 1 for fold in nest.folds) else nest


def _factored(x: Value) -> Value | None:
    if not isinstance(x, Projection) or x.dtype != torch.float32 or x.fold.at is not None:
        return None
    if simple_op(x.fold.combine) != "add":
        return None
    if (found := contraction(x.fold)) is None:
        term, by = _unscaled(x.fold.operands[0])
        if by != 1 and isinstance(term, Projection) and as_dot(term.fold):
            return reduce_by("add", x.fold.axis, term) * by
        parts = _past_a_floor(x.fold.operands[0], x.fold.axis)
        return parts and where(parts[2], 0, reduce_by("add", x.fold.axis, parts[0]) * parts[1])
    for factor, other in ((found.left, found.right), (found.right, found.left)):
        if isinstance(factor, Apply) and (factor.op, factor.dtype) == ("cast", torch.bfloat16) and factor.height:
            term, by = _unscaled(factor.operands[0])
            if by != 1:
                return contracted(x.fold.axis, cast(term, factor.dtype), other) * by
        if (parts := _parts(factor, x.fold.axis)) is not None and parts[0] is not factor:
            rest, scale, is_zero = parts
            return where(is_zero, 0, contracted(x.fold.axis, rest, other) * scale)
    return None


def _unscaled(x: Value) -> tuple[Value, float]:
    """As a value times a constant of modest size."""
    match x:
        case Apply("mul" | "fast_div" as op, (rest, Const() as number)) if 2**-16 < abs(number.value) < 2**16:
            rest, by = _unscaled(rest)
            return rest, by * number.value if op == "mul" else by / number.value
    return x, 1


def _parts(x: Value, axis: Axis) -> tuple[Value, Value, Value] | None:
    """As `where(is_zero, 0, rest * scale)`, of which only `rest` varies along the axis, and holds an exponential."""
    if shift_of(x, axis):
        return x, const(1, torch.float32), const(False, torch.bool)
    if parts := _past_a_floor(x, axis):
        return parts
    if not isinstance(x, Apply) or not x.height or not x.dtype.is_floating_point or x.dtype == torch.float64:
        return None
    for place, operand in enumerate(x.operands):
        others = [each for n, each in enumerate(x.operands) if n != place]
        is_linear = x.op in ("cast", "tf32", "mul") or (x.op in ("div", "fast_div") and place == 0)
        is_masked = x.op == "where" and place > 0 and isinstance(others[1], Const) and others[1].value == 0
        if not (is_linear or is_masked) or axis not in operand.axes or (parts := _parts(operand, axis)) is None:
            continue
        rest, scale, is_zero = parts
        if others and all(axis not in each.axes for each in others):
            if is_masked:
                return rest, scale, is_zero | (others[0] if place == 2 else ~others[0])
            return rest, apply("mul" if x.op == "mul" else "div", scale, others[0]), is_zero
        if x.op == "cast":
            return (cast(rest, x.dtype), scale, is_zero) if x.dtype != torch.float16 or shift_of(rest, axis) else None
        if not is_masked:  # a zero that a mask chose would turn into NaN beside a scale that is not finite
            return reapply(x, [*others[:place], rest, *others[place:]]), scale, is_zero
    return None


def _past_a_floor(x: Value, axis: Axis) -> tuple[Value, Value, Value] | None:
    """The parts of `exp(y - shift)`, where the shift is the largest of y's own maximum and some other values."""
    match x:
        case Apply("exp" | "fast_exp" as exp, (Apply("sub", (y, shift)),)) if axis not in shift.axes:
            pending = [shift]
            for each in pending:
                pending += each.operands if isinstance(each, Apply) and each.op == "maximum" else ()
                if each is not shift and shift_of(own := apply(exp, y - each), axis):
                    is_hidden = apply("eq", each, -math.inf) & (shift > -math.inf)
                    return own, apply(exp, each - shift), is_hidden
    return None
