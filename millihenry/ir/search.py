"""Binary search, unrolled into a chain of loads."""

import math
from collections.abc import Callable

import torch

from millihenry.ir.index.arithmetic import Guard, guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, const, index_value, indirect, where


def bisect(length: Index, longest: float, is_past: Callable[[Index, Guard], Value]) -> Value:
    """The first position that is past the goal, or the length. A probe matters only where its guard holds.

    This is eager's own bisection, so that NaNs, which are not ordered, give the same answer.
    """
    counter = torch.int32 if longest < 2**31 else torch.int64
    low: Value = const(0, counter)
    high = cast(index_value(length), counter)
    for step in range(math.floor(longest).bit_length()):
        middle = low + apply("shift_right", high - low, 1)
        past = is_past(indirect(middle, length), guard(length - 2**step))
        low, high = where(past | (low >= high), low, middle + 1), where(past, middle, high)
    return low
