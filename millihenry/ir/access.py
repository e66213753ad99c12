"""What a load or a store touches: its bytes, the strides of its address, and the inverse of its index."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from millihenry.ir.index.arithmetic import (
    between,
    ceildiv,
    equal,
    floordiv,
    guard,
    linear,
    linearise,
    mod,
    normal,
    prod,
    unflatten,
)
from millihenry.ir.index.atoms import Axis, Index, Mod, axes_of, estimate, varies
from millihenry.ir.index.ranges import at_most
from millihenry.ir.interning import memoised
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Buffer, Load

Access = Load | Store


def points(axes: Iterable[Axis]) -> int:
    """About how many points a domain has."""
    return math.prod(estimate(axis.extent) for axis in axes)


def address_of(access: Access, program: Program) -> Index:
    return linearise(access.index, program.strides_of(access.buffer))


def buffer_bytes(buffer: Buffer) -> int:
    return estimate(buffer.numel) * buffer.dtype.itemsize


@memoised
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


@memoised
def windowed(nest: Nest) -> frozenset[Buffer]:
    """The buffers that it reads through overlapping windows: at three shifts or more, of which two are a step apart."""
    shifts: dict[tuple[Buffer, tuple[Index, ...]], list[list[int]]] = {}
    for each in (each for each in nest.loads if len(nest.loads) > 2 and not each.inputs):
        fixed = [linear(index).get((), 0) for index in each.index]
        moving = tuple(normal(index - shift) for index, shift in zip(each.index, fixed, strict=True))
        shifts.setdefault((each.buffer, moving), []).append([*map(estimate, fixed)])
    return frozenset(
        buffer
        for (buffer, moving), found in shifts.items()
        if len(found) > 2 and any(map(_overlaps, moving, zip(*found, strict=True)))
    )


def _overlaps(index: Index, shifts: Iterable[int]) -> bool:
    """Whether the index, at two of these shifts, takes mostly the same values."""
    gaps = {abs(one - other) for one, other in itertools.combinations({*shifts}, 2)}
    for (atom, *others), weight in linear(index).items():
        length, step = estimate(atom.right) if isinstance(atom, Mod) else estimate(atom, 1) + 1, abs(estimate(weight))
        if not others and any(gap % (step or 1) == 0 and 2 * gap < step * length for gap in gaps):
            return True
    return False


@memoised
def stride_along(address: Index, axis: Axis) -> Index | None:
    """How far the address moves from one value of the axis to the next, or None if that is irregular."""
    moves = [(atoms, weight) for atoms, weight in linear(address).items() if axis in axes_of(*atoms)]
    for atoms, weight in moves:
        if atoms == (axis,) and len(moves) == 1:
            return weight
        if len(atoms) == 1 and isinstance(atoms[0], Mod) and stride_along(atoms[0].left, axis) == 1:
            return weight  # the lowest digit: regular for a run of steps
    return None if moves else 0


def by_stride(axes: Iterable[Axis], addresses: Sequence[Index]) -> list[Axis]:
    """Outermost first, as the first address that moves with each axis lays them out."""

    def distance(axis: Axis) -> float:
        found = next((move for address in addresses if (move := stride_along(address, axis)) != 0), None)
        return math.inf if found is None else abs(estimate(found))

    return sorted(axes, key=distance, reverse=True)


@memoised
def affine(index: Index) -> tuple[Mapping[Axis, Index], Index]:
    """The stride of each axis that is a plain term of the index, and the rest of it."""
    plain = (atoms[0] for atoms in linear(index) if len(atoms) == 1)
    strides = {axis: linear(index)[axis,] for axis in plain if isinstance(axis, Axis)}
    return strides, without(index, strides)


def without(index: Index, strides: Mapping[Axis, Index]) -> Index:
    """Less each axis times its stride."""
    return linearise([index, *strides], [1, *(-stride for stride in strides.values())])


def as_view(address: Index, axes: Sequence[Axis]) -> tuple[tuple[Index, ...], Index] | None:
    """The strides and offset of a view that has `address` over `axes`, if there is one."""
    found, offset = affine(normal(address))
    strides = tuple(found.get(axis, 0) for axis in axes)
    is_view = found.keys() <= {*axes} and not varies(offset) and all(estimate(stride) >= 0 for stride in strides)
    return (strides, offset) if is_view else None


@memoised
def _digits(index: Index, size: Index) -> tuple[tuple[Axis, bool], ...] | None:
    """If the index counts through `range(size)` as a number whose digits are axes: each, and whether it counts down."""
    strides, rest = affine(index)
    digits: list[tuple[Axis, bool]] = []
    unit: Index = 1
    for axis, stride in sorted(strides.items(), key=lambda item: abs(estimate(item[1]))):
        if varies(axis.extent) or unit not in (stride, normal(-stride)):
            return None
        digits.insert(0, (axis, stride != unit))
        rest -= 0 if stride == unit else unit * (axis.extent - 1)
        unit = prod([unit, axis.extent])
    return tuple(digits) if unit == size and normal(rest) == 0 else None


def inverse(store: Store, index: Sequence[Index]) -> dict[Axis, Index] | None:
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


@dataclass
class Preimage:
    """Where any store writes an element: at `point`, for each point of `searched` at which the conditions hold."""

    point: dict[Axis, Index] = field(default_factory=dict)
    conditions: list[Index] = field(default_factory=list)
    searched: list[Axis] = field(default_factory=list)

    def search(self, count: Index) -> Axis:
        self.searched.append(Axis(f"w{len(self.searched)}", count))
        return self.searched[-1]

    def require(self, written: Index, wanted: Index) -> bool:
        """Solve `written == wanted` for the axes that it is affine in, from the largest stride down."""
        unknown = {axis: stride for axis, stride in affine(written)[0].items() if axis not in self.point}
        known = without(written, unknown)
        if not axes_of(known) <= self.point.keys() or not all(at_most(1, weight) for weight in unknown.values()):
            return False
        rest = normal(wanted - Substitution(self.point, guard(*self.conditions)).index(known))
        for axis in sorted(unknown, key=lambda axis: (estimate(unknown[axis]), estimate(axis.extent)), reverse=True):
            stride = unknown.pop(axis)
            reach = normal(sum(weight * (other.extent - 1) for other, weight in unknown.items()))
            back = 0 if at_most(reach + 1, stride) else self.search(ceildiv(reach + 1, stride))
            self.point[axis], rest = normal(floordiv(rest, stride) - back), normal(mod(rest, stride) + back * stride)
            self.conditions += between(0, self.point[axis], axis.extent)
        self.conditions += equal(rest, 0)
        return True
