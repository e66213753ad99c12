"""Moves a softmax's normaliser out of the product that it feeds, so that one pass can compute both.

    reduce(add, [f32(bf16(fast_exp(s[j] - m) * (1 / total))) * f32(v[j]) for j in range(n)])
becomes
    reduce(add, [f32(bf16(fast_exp(s[j] - m))) * f32(v[j]) for j in range(n)]) * (1 / total)

The terms are rounded at another scale. That is as accurate in bfloat16, and in float16 for a term that is at most 1.
"""

import torch

from millihenry.ir.contraction import contracted, contraction
from millihenry.ir.index.atoms import Axis
from millihenry.ir.program import Nest
from millihenry.ir.repair import shift_of
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Const, Projection, Value, apply, cast, const, reapply, where


def factored(nest: Nest) -> Nest:
    return nest.rebuilt(Transform(_factored)) if any(fold.height > 2 for fold in nest.folds) else nest


def _factored(x: Value) -> Value | None:
    if not isinstance(x, Projection) or (found := contraction(x.fold)) is None or x.dtype != torch.float32:
        return None
    for factor, other in ((found.left, found.right), (found.right, found.left)):
        if (parts := _parts(factor, x.fold.axis)) is not None and parts[0] is not factor:
            rest, scale, is_zero = parts
            return where(is_zero, 0, contracted(x.fold.axis, rest, other) * scale)
    return None


def _parts(x: Value, axis: Axis) -> tuple[Value, Value, Value] | None:
    """As `where(is_zero, 0, rest * scale)`, of which only `rest` varies along the axis, and holds an exponential."""
    if shift_of(x, axis):
        return x, const(1, torch.float32), const(False, torch.bool)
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
