"""Sorts. The IR orders only tuples of integers, so any other value goes by an integer key that can be decoded again."""

import math
from collections.abc import Sequence

import torch

from millihenry.ir.folds import Values, combiner
from millihenry.ir.index.arithmetic import normal
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.index.ranges import interval
from millihenry.ir.interning import memoised
from millihenry.ir.ops import SIGNED, kind
from millihenry.ir.program import Nest
from millihenry.ir.rewrite import Substitution, bind
from millihenry.ir.values import (
    Combiner,
    IRError,
    Projection,
    Sort,
    Value,
    apply,
    bitcast,
    cast,
    const,
    index_value,
    where,
)


@memoised
def lexicographic(dtypes: tuple[torch.dtype, ...]) -> Combiner:
    """The lesser of two tuples of integers."""
    if not dtypes or any(kind(dtype) != "i" for dtype in dtypes):
        raise IRError(f"a sort takes integers, not {list(dtypes)}")

    def lesser(a: Values, b: Values) -> Values:
        is_less = a[-1] < b[-1]
        for x, y in zip(a[-2::-1], b[-2::-1], strict=True):
            is_less = (x < y) | apply("eq", x, y) & is_less
        return [where(is_less, x, y) for x, y in zip(a, b, strict=True)]

    return combiner(lesser, dtypes)


def sort(axis: Axis, operands: Values, at: Index) -> list[Value]:
    """The tuple at position `at`, once those for every value of `axis` are in ascending order."""
    order = lexicographic(tuple(operand.dtype for operand in operands))
    if axis.extent == 1:
        return list(map(Substitution({axis: 0}).value, operands))
    fold = bind(order, axis, tuple(operands), normal(at), False, Sort)
    return [Projection(fold, slot) for slot in range(len(operands))]


def sorts_in(nest: Nest) -> list[Sort]:
    return [fold for fold in nest.folds if isinstance(fold, Sort)]


def wanted(fold: Sort) -> float:
    """How many of the first positions may be read."""
    return interval(fold.at)[1] + 1


def encoded(x: Value, descending: bool, position: Index | None = None) -> list[Value]:
    """A tuple that sorts as `x` does, with NaN as the largest. A position comes second, and makes the sort stable."""
    rest = [] if position is None else [index_value(position)]
    if x.dtype.is_floating_point:
        bits, infinity = _widened(bitcast(x, SIGNED[x.dtype.itemsize])), _infinity(x.dtype)
        sign = torch.iinfo(SIGNED[x.dtype.itemsize]).min
        magnitude, is_negative = apply("minimum", bits & ~sign, infinity + 1), bits <= sign + infinity
        key = where(is_negative, (0 if rest else -1) - magnitude, magnitude)
        rest += [cast(is_negative, torch.int32)] * len(rest)  # the two zeros tie, so their key cannot tell them apart
    else:
        key = _widened(x)
    return [-1 - key if descending else key, *rest]


def decoded(members: Sequence[Value], dtype: torch.dtype, descending: bool) -> Value:
    """The inverse of `encoded`, except that all NaNs become one."""
    key = -1 - members[0] if descending else members[0]
    if not dtype.is_floating_point:
        return cast(key, dtype)
    is_stable, bits = len(members) > 1, SIGNED[dtype.itemsize]
    magnitude = where(key < 0, (0 if is_stable else -1) - key, key)
    signed = where(cast(members[2], torch.bool) if is_stable else key < 0, magnitude | torch.iinfo(bits).min, magnitude)
    return where(key > _infinity(dtype), const(math.nan, dtype), bitcast(cast(signed, bits), dtype))


def _widened(x: Value) -> Value:
    return x if x.dtype == torch.int64 else cast(x, torch.int32)


@memoised
def _infinity(dtype: torch.dtype) -> int:
    """Its bits."""
    digits = -round(math.log2(torch.finfo(dtype).eps))
    return torch.iinfo(SIGNED[dtype.itemsize]).max >> digits << digits
