"""The range of an integer value, with indices for its ends."""

import math

import torch

from millihenry.ir.folds import selects, simple_op
from millihenry.ir.index.arithmetic import extreme, floordiv, maximum, minimum, normal
from millihenry.ir.index.atoms import Index, Indirect, atoms_of, terms
from millihenry.ir.index.ranges import at_most, interval, nonnegative, within
from millihenry.ir.interning import memoised
from millihenry.ir.ops import kind
from millihenry.ir.values import Apply, Const, IndexValue, Projection, Sort, Value

Bounds = tuple[Index, Index]  # both included
DEPTH = 12  # operations looked through
_NEVER_WRAP = ("where", "minimum", "maximum", "mod")


def fits(index: Index, dtype: torch.dtype) -> bool:
    """Whether arithmetic in `dtype` gives the index without wrapping. Modest multiples of sizes fit in 64 bits."""
    low, high = interval(index)
    if dtype == torch.int64 and math.inf in (-low, high):
        return all(abs(coefficient) < 2**31 for coefficient in terms(index).values())
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


@memoised
def bounds(value: Value, depth: int = DEPTH) -> Bounds:
    if value.dtype == torch.bool:
        return 0, 1
    found = _derived(value, depth - 1) if depth else None
    if found is not None:
        low, high = map(normal, found)
        op = value.op if isinstance(value, Apply) else None
        if op in _NEVER_WRAP or (fits(low, value.dtype) and fits(high, value.dtype)):
            return low, high
        if op == "cast" and value.dtype.is_signed and type(high) is not int and (low == high or nonnegative(low)):
            magnitude = maximum(-low, high)  # of a size in a narrow type: wrapping never adds to it
            return normal(-magnitude), magnitude
    return torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max


def _derived(value: Value, depth: int) -> Bounds | None:
    match value:
        case Const():
            return value.value, value.value
        case IndexValue(index):
            return index, index
        case Projection(fold, slot):
            if simple_op(fold.combine) == "add" and (count := interval(fold.axis.extent)[1]) < math.inf:
                low, high = bounds(fold.operands[0], depth)
                least, most = min(interval(low)[0], 0), max(interval(high)[1], 0)
                return (int(least) * int(count), int(most) * int(count)) if most - least < math.inf else None
            if (isinstance(fold, Sort) or selects(fold.combine, slot)) and at_most(1, fold.axis.extent):
                low, high = bounds(fold.operands[slot], depth)
                ends = extreme(low, False), extreme(high, True)
                return None if None in ends else ends
        case Apply("cast", (operand,)) if kind(operand.dtype) != "f":
            return bounds(operand, depth)
        case Apply(op, (*_, left, right)):
            return _binary(op, bounds(left, depth), bounds(right, depth))
    return None


def _binary(op: str, left: Bounds, right: Bounds) -> Bounds | None:
    (a, b), (c, d) = left, right
    match op:
        case "where":
            return minimum(a, c), maximum(b, d)
        case "minimum":
            return minimum(a, c), minimum(b, d)
        case "maximum":
            return maximum(a, c), maximum(b, d)
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul" if c == d and nonnegative(c):
            return a * c, b * c
        case "floordiv" if c == d and at_most(1, c):
            return floordiv(a, c), floordiv(b, c)
        case "mod" if at_most(1, c):
            return 0, d - 1
        case "mod" if c == normal(-d) and at_most(1, d):
            return c + 1, d - 1
        case "shift_right" if c == d and type(c) is int and 0 <= c < 64:
            return floordiv(a, 2**c), floordiv(b, 2**c)
        case "bit_and" if nonnegative(c):
            return 0, d
    return None


def never_negative(value: Value) -> bool:
    return nonnegative(bounds(value)[0])


def in_range(value: Value, below: Index, wrap: Index = 0) -> bool:
    """Whether the value, plus `wrap` if it is negative, is always in `range(below)`."""
    low, high = bounds(value)
    wraps_in = nonnegative(low) or (nonnegative(low + wrap) and at_most(wrap, below))
    return wraps_in and at_most(high + 1, below)


def as_index(value: Value) -> Index | None:
    match value:
        case IndexValue(index):
            return index
        case Const() if kind(value.dtype) == "i" and abs(value.value) < 2**62:
            return value.value
        case Apply("cast", (IndexValue(index),)) if kind(value.dtype) == "i" and fits(index, value.dtype):
            return index
    return None


def as_shifted(index: Index, below: Index) -> tuple[Indirect, int] | None:
    """`(symbol, c)` if the index is an indirect symbol plus a constant `c` that is itself safe to fall back on."""
    match atoms_of(index):
        case [Indirect() as symbol] if type(shift := normal(index - symbol)) is int:
            return (symbol, shift) if shift == 0 or within(shift, below) else None
    return None
