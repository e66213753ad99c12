"""Reading a stored element back as the expression that computes it. Inlining and fusion both rest on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from millihenry.ir.atoms import Axis, Index, estimate, varies
from millihenry.ir.index import Guard, linear, normal, prod, unflatten
from millihenry.ir.interning import memoised
from millihenry.ir.program import Origin, Store
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Buffer, Value, holds, load, where

MOST_ORIGINS = 64  # of one nest; they only name it and point at the user's lines


@memoised
def _digits(index: Index, size: Index) -> tuple[tuple[Axis, bool], ...] | None:
    """If the index counts through `range(size)` as a number whose digits are axes: each, and whether it counts down."""
    weights = {atoms: weight for atoms, weight in linear(index).items() if atoms}
    digits: list[tuple[Axis, bool]] = []
    unit: Index = 1
    start: Index = 0
    for atoms, weight in sorted(weights.items(), key=lambda item: abs(estimate(item[1]))):
        axis = atoms[0]
        if len(atoms) > 1 or not isinstance(axis, Axis) or varies(axis.extent) or unit not in (weight, normal(-weight)):
            return None
        digits.insert(0, (axis, weight != unit))
        start += 0 if weight == unit else unit * (axis.extent - 1)
        unit = prod([unit, axis.extent])
    return tuple(digits) if unit == size and normal(start) == linear(index).get((), 0) else None


def solve(store: Store, index: Sequence[Index]) -> dict[Axis, Index] | None:
    """The point of its axes at which a store writes `index`, if it fills its buffer in a way that can be inverted."""
    if store.base is not None or store.guard:
        return None
    point: dict[Axis, Index] = {}
    for written, wanted, size in zip(store.index, index, store.buffer.shape, strict=True):
        digits = _digits(written, size) if size != 1 else ()
        if digits is None:
            return None
        for (axis, down), digit in zip(digits, unflatten(wanted, [axis.extent for axis, _ in digits]), strict=True):
            if axis in point:
                return None
            point[axis] = normal(axis.extent - 1 - digit) if down else digit
    point |= {axis: 0 for axis in store.axes if axis.extent == 1}
    return point if len(point) == len(store.axes) else None


class Inliner(Rewriter):
    """Replaces loads of the buffers of `stores` with the stored expressions."""

    def __init__(self, stores: Mapping[Buffer, Store]) -> None:
        super().__init__()
        self.stores = stores

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        if buffer not in self.stores:
            return load(buffer, index, conditions)
        store = self.stores[buffer]
        point = {} if index == store.index else solve(store, index)
        assert point is not None
        return where(holds(conditions), substitute(store.value, point, conditions), 0)


def joined(*origins: Sequence[Origin]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for group in origins for origin in group))[-MOST_ORIGINS:]
