"""Puts two nests on common axes, by how they walk the buffers that they share.

Axes are only split, mirrored and renamed, so any outcome is correct; a good one lets the nests share loads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from millihenry.ir.access import Access, access_bytes, address_of, affine
from millihenry.ir.index.arithmetic import exact_quotient, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate, varies
from millihenry.ir.loops import moved, split, unused_names
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Load


class _Digit(NamedTuple):
    axis: Axis
    stride: Index  # positive
    backward: bool


def _digits(access: Access, nest: Nest, program: Program) -> Iterator[_Digit]:
    for axis, stride in affine(address_of(access, program))[0].items():
        if axis in nest.axes and not varies(axis.extent):
            backward = estimate(stride) < 0
            yield _Digit(axis, normal(-stride) if backward else stride, backward)


def _most_telling_last(nest: Nest) -> list[Load]:
    return sorted(nest.loads, key=lambda each: (access_bytes(each), len(each.axes.intersection(nest.axes))))


def _facing(first: Nest, second: Nest, program: Program) -> Iterator[tuple[_Digit, _Digit]]:
    """The axes of the two that have equal strides in a shared buffer. What the second reads from the first leads."""
    accesses: list[Access] = [*_most_telling_last(first), *first.stores]
    own = {access.buffer: access for access in accesses}
    shared = {each.buffer: each for each in _most_telling_last(second) if each.buffer in own}
    for each in sorted(
        shared.values(), key=lambda each: (each.buffer in first.writes, access_bytes(each)), reverse=True
    ):
        theirs = list(_digits(each, second, program))
        for digit in _digits(own[each.buffer], first, program):
            yield from ((digit, other) for other in theirs if other.stride == digit.stride)


def _same_dimensions(first: Nest, second: Nest) -> list[Axis]:
    """The axes that both have, and that the same load uses or that no shared buffer depends on."""
    both, shared = set(first.loads) & set(second.loads), {*first.reads, *first.writes} & {*second.reads}
    accesses: list[Access] = [*first.loads, *first.stores, *second.loads]
    used = axes_of(*(index for each in accesses if each.buffer in shared for index in each.index))
    common = (axis for axis in first.axes if axis in second.axes and not varies(axis.extent))
    return [axis for axis in common if axis not in used or any(axis in each.index for each in both)]


def aligned(first: Nest, second: Nest, program: Program) -> tuple[Nest, Nest]:
    pairs: dict[Axis, tuple[Axis, bool]] = {}
    for mine, theirs in _facing(first, second, program):
        if mine.axis in pairs or any(theirs.axis is taken for taken, _ in pairs.values()):
            continue
        if mine.axis.extent == theirs.axis.extent:
            pairs[mine.axis] = theirs.axis, mine.backward != theirs.backward
        elif exact_quotient(mine.axis.extent, theirs.axis.extent) is not None:
            if (finer := split(first, mine.axis, theirs.axis.extent)) is not None:
                return aligned(finer, second, program)
        elif (finer := split(second, theirs.axis, mine.axis.extent)) is not None:
            return aligned(first, finer, program)
    matched = {other for other, _ in pairs.values()}
    if pairs:  # a broadcast dimension has no stride to go by
        pairs |= {axis: (axis, False) for axis in _same_dimensions(first, second) if axis not in (*pairs, *matched)}
    indices: dict[Axis, Index] = {}
    domains: dict[Axis, tuple[Axis, ...]] = {}
    names = unused_names(first, second)
    taken = {axis.name for axis in second.axes}
    for axis in first.axes:
        if axis in pairs:
            other, mirrored = pairs[axis]
            indices[axis], domains[axis] = other.extent - 1 - other if mirrored else other, (other,)
        elif axis.extent == 1:
            indices[axis], domains[axis] = 0, ()
        elif axis.name in taken:
            indices[axis] = Axis(next(names), Substitution(indices).index(axis.extent))
    if all(index is axis for axis, index in indices.items()):
        return first, second
    return moved(first, indices, domains), second
