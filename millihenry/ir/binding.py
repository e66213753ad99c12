"""Where each size gets its value: from a number, a dimension or a stride, of an input or of a call's result."""

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import sympy

from millihenry.ir.index.atoms import Index, Size, from_terms, leaves_of, terms
from millihenry.ir.index.ranges import at_most
from millihenry.ir.program import Operand
from millihenry.ir.values import Buffer

Source = Literal["value", "shape", "stride"]


class Binding(NamedTuple):
    """What is observed is `scale * size + offset`. Those two use only sizes bound before, and `scale` is never 0."""

    size: Size
    position: int  # among the operands
    source: Source
    dim: int  # 0 for a value
    scale: Index
    offset: Index


def bindings(
    operands: Sequence[Operand], strides: Mapping[Buffer, tuple[Index, ...]], known: Container[Size]
) -> Iterator[Binding]:
    """Each size that is not `known` and that the operands determine. Flatten nested results with `operands_in`."""
    observed: list[tuple[Index, int, Source, int]] = []
    for position, operand in enumerate(operands):
        if isinstance(operand, Buffer):
            observed += ((index, position, "shape", dim) for dim, index in enumerate(operand.shape))
            observed += ((index, position, "stride", dim) for dim, index in enumerate(strides.get(operand, ())))
        elif isinstance(operand, sympy.Expr):
            observed.append((operand, position, "value", 0))
    # Strides come last: that of a dimension of length 1, or of an empty tensor, can be anything.
    observed.sort(key=lambda item: (item[2] == "stride", not isinstance(item[0], Size), item[2] != "value"))
    bound: set[Size] = set()
    ready, waiting = list(range(len(observed))), dict[Index, set[int]]()
    while ready:
        index, position, source, dim = observed[number := heapq.heappop(ready)]
        new = [leaf for leaf in leaves_of(index) if leaf not in known and leaf not in bound]
        if len(new) > 1:
            for leaf in new[:2]:  # it is of no use until one of these is bound
                waiting.setdefault(leaf, set()).add(number)
        elif new and isinstance(new[0], Size) and (line := _line(index, new[0])):
            bound.add(new[0])
            yield Binding(new[0], position, source, dim, *line)
            for other in waiting.pop(new[0], ()):
                heapq.heappush(ready, other)


def _line(index: Index, size: Size) -> tuple[Index, Index] | None:
    """`(scale, offset)` such that `index == scale * size + offset`, if that can be solved for the size."""
    polynomial = terms(index).items()
    scale = from_terms({tuple(a for a in m if a is not size): c for m, c in polynomial if m.count(size) == 1})
    offset = from_terms({m: c for m, c in polynomial if m.count(size) != 1})
    linear = size not in leaves_of(scale) + leaves_of(offset)
    return (scale, offset) if linear and (at_most(1, scale) or at_most(scale, -1)) else None
