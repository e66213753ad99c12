"""How a nest touches memory and how it can be spread over programs. Passes and codegen share these estimates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from millihenry.ir.atoms import Axis, Index, Mod, axes_of, estimate, varies
from millihenry.ir.index import linear
from millihenry.ir.interning import memoised
from millihenry.ir.program import Nest, Store
from millihenry.ir.ranges import at_most
from millihenry.ir.values import Buffer, Load

Access = Load | Store


def points(axes: Iterable[Axis]) -> int:
    """About how many points a domain has."""
    return math.prod(estimate(axis.extent) for axis in axes)


def buffer_bytes(buffer: Buffer) -> int:
    return estimate(buffer.numel) * buffer.dtype.itemsize


def access_bytes(access: Access) -> int:
    """About how many distinct bytes one load or store touches."""
    return min(points(axes_of(*access.index)) * access.buffer.dtype.itemsize, buffer_bytes(access.buffer))


def footprints(accesses: Iterable[Access]) -> dict[Buffer, int]:
    """Bytes touched in each buffer, taking it that the cache serves repeats."""
    touched: dict[Buffer, int] = {}
    for access in accesses:
        touched[access.buffer] = min(touched.get(access.buffer, 0) + access_bytes(access), buffer_bytes(access.buffer))
    return touched


def bytes_moved(nest: Nest) -> int:
    return sum(footprints(nest.loads).values()) + sum(footprints(nest.stores).values())


def row_axes(nest: Nest) -> tuple[Axis, ...]:
    """The axes that can be spread over programs with no fold computed twice and no effect lost. The rest are swept."""

    def spreads(axis: Axis) -> bool:
        return (
            not varies(axis.extent)
            and all(axis in fold.axes and axis not in axes_of(fold.at or 0) for fold in nest.folds)
            and (at_most(1, axis.extent) or all(axis in effect.axes for effect in nest.effects))
        )

    return tuple(filter(spreads, nest.axes))


def moving_rows(nest: Nest) -> set[Axis]:
    """The row axes that take more than one value."""
    return {axis for axis in row_axes(nest) if axis.extent != 1}


@memoised
def step(address: Index, axis: Axis) -> Index | None:
    """How far the address moves from one value of the axis to the next, or None if that is irregular."""
    moves = [(atoms, weight) for atoms, weight in linear(address).items() if axis in axes_of(*atoms)]
    for atoms, weight in moves:
        if atoms == (axis,) and len(moves) == 1:
            return weight
        if len(atoms) == 1 and isinstance(atoms[0], Mod) and step(atoms[0].left, axis) == 1:
            return weight  # the lowest digit: regular for a run of steps
    return None if moves else 0


def by_stride(axes: Iterable[Axis], addresses: Sequence[Index]) -> list[Axis]:
    """Outermost first, as the first address that moves with each axis lays them out."""

    def distance(axis: Axis) -> float:
        found = next((move for address in addresses if (move := step(address, axis)) != 0), None)
        return math.inf if found is None else abs(estimate(found))

    return sorted(axes, key=distance, reverse=True)
