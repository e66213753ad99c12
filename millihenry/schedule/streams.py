"""The accesses of a kernel without dots, in groups that walk through memory together."""

import collections
import itertools
import math
from typing import NamedTuple

from millihenry.ir.access import Access, access_bytes, stride_along
from millihenry.ir.index.arithmetic import linear, normal, replace
from millihenry.ir.index.atoms import Atom, Axis, Index, Indirect, Mod, atoms_of, axes_of, estimate
from millihenry.ir.index.ranges import factor
from millihenry.ir.interning import memoised
from millihenry.ir.values import Load
from millihenry.schedule.space import VECTOR_BYTES, Outline, large_accesses

L1_BYTES = 64 * 1024  # of a tensor that all programs read, and that then stays in each SM's cache


class Stream(NamedTuple):
    """Loads or stores whose addresses differ only by a constant."""

    accesses: list[Access]
    axes: frozenset[Axis]
    itemsize: int
    strides: dict[Axis, float]  # in bytes, the least first
    gaps: list[int]  # in bytes, between the constants
    along: Axis | None  # where it is contiguous
    period: float  # how many elements along that lie together
    is_aligned: bool  # so that it moves vectors along that
    is_large: bool
    is_load: bool
    is_cached: bool
    depth: int  # 2 if its address is loaded


@memoised
def streams(outline: Outline) -> list[Stream]:
    accesses: list[Access] = [*outline.nest.loads, *outline.nest.stores]
    alike, large = collections.defaultdict[object, list[Access]](list), {*large_accesses(outline.nest)}
    for each in accesses:
        alike[type(each), each.buffer, each.axes, normal(each.index[0] - _shift(each))].append(each)
    return [_stream(outline, group, group[0] in large) for group in alike.values()]


def _shift(access: Access) -> int:
    return estimate(linear(access.index[0]).get((), 0))


def _stream(outline: Outline, alike: list[Access], is_large: bool) -> Stream:
    first, size = alike[0], alike[0].buffer.dtype.itemsize
    (address,), width, is_load = first.index, min(VECTOR_BYTES // size, outline.vector), isinstance(first, Load)
    strides = {dim.axis: _stride(address, dim.axis) * size for dim in outline.dims if dim.axis in axes_of(address)}
    along = next((axis for axis in reversed(strides) if stride_along(address, axis) == 1), None)
    starts = (replace(each.index[0], lambda atom: width * atom if atom is along else atom) for each in alike)
    is_shared = any(dim.spread and dim.axis not in strides for dim in outline.dims)
    return Stream(
        alike,
        frozenset(first.axes),
        size,
        dict(sorted(strides.items(), key=lambda item: item[1])),
        [size * (later - earlier) for earlier, later in itertools.pairwise(sorted(map(_shift, alike)))],
        along,
        min(
            (x.right for x in atoms_of(address) if isinstance(x, Mod) and x.left is along and type(x.right) is int),
            default=math.inf,
        ),
        along is not None and all(factor(start) % width == 0 for start in starts),
        is_large,
        is_load,
        is_load and is_shared and access_bytes(first) <= L1_BYTES,
        1 + (isinstance(first, Load) and bool(first.inputs)),
    )


def _stride(address: Index, axis: Axis) -> float:
    """On average, where it is irregular. A loaded index is taken to go evenly through its range."""
    if (stride := stride_along(address, axis)) is not None:
        return abs(estimate(stride))
    length = max(estimate(axis.extent), 2)

    def at(position: int) -> int:
        def typical(atom: Atom) -> Index:
            if isinstance(atom, Indirect):
                return estimate(atom.below) * position // length if axis in atom.axes else 0
            return position * (atom is axis) if isinstance(atom, Axis) else estimate(atom)

        return estimate(replace(address, typical))

    steps = min(length - 1, 16)
    return abs(at(steps) - at(0)) / steps
