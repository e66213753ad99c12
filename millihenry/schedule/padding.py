"""Gives rows and columns to the products that must be dots, and have only one of either.

    y[j] = reduce(add_mma, [x[k] * w[k, j] ...])
becomes
    for p in loops(2): if p <= 0: y[j] = reduce(add_mma, [load(x[k], when=p <= 0) * w[k, j] ...])
"""

import itertools
from dataclasses import replace

from millihenry.ir.contraction import as_dot, needs_dot
from millihenry.ir.folds import reduce
from millihenry.ir.index.arithmetic import guard
from millihenry.ir.index.atoms import Axis
from millihenry.ir.program import Effect, Nest, Store, roots_of
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Load, Projection, Value, apply, cast, holds, where


def with_padded_sides(nest: Nest) -> Nest:
    added: dict[Axis, None] = {}

    def padded(x: Value) -> Value | None:
        if not isinstance(x, Projection) or not needs_dot(x.fold) or (found := as_dot(x.fold)) is None:
            return None
        spare = (axis for n in itertools.count() if (axis := Axis(f"padding{n}", 2)) not in x.axes)
        left, right = (
            cast(factor if own else _in_first_row(factor, added, next(spare)), x.dtype)
            for factor, own in ((found.left, found.m), (found.right, found.n))
        )
        return reduce(x.fold.combine, x.fold.axis, [left * right])[0]

    def of_first_row(effect: Effect) -> Effect:
        axes = [axis for axis in added if any(axis in root.axes for root in roots_of(effect))]
        if not isinstance(effect, Store):
            return effect
        return replace(effect, axes=(*effect.axes, *axes), guard=guard(*effect.guard, *(-axis for axis in axes)))

    rebuilt = nest.rebuilt(Transform(padded)) if any(map(needs_dot, nest.folds)) else nest
    return Nest(tuple(map(of_first_row, rebuilt.effects)), nest.origins) if added else nest


def _in_first_row(factor: Value, added: dict[Axis, None], axis: Axis) -> Value:
    added[axis] = None
    match factor:
        case Apply("tf32", (inner,)):
            return apply("tf32", _in_first_row(inner, added, axis))
        case Load(buffer, index, conditions):
            return Load(buffer, index, guard(*conditions, -axis))
    return where(holds(guard(-axis)), factor, 0)
