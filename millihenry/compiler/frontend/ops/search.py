"""Binary search, unrolled into a chain of loads."""

import math
from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Scalar, Tensor
from millihenry.compiler.frontend.ops.dtypes import promoted
from millihenry.ir.index.arithmetic import guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import interval
from millihenry.ir.values import Value, apply, cast, const, index_value, indirect, where

aten = torch.ops.aten
LONGEST = 2**31 - 1  # a sequence of dynamic length; each doubling is another step for every element


@lowers(aten.searchsorted)
def searchsorted(
    build: Builder,
    sequence: Tensor,
    needles: Tensor | Scalar,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    length, dtype = sequence.shape[-1], torch.promote_types(promoted(sequence, needles), torch.uint8)
    wanted = needles.to(dtype) if isinstance(needles, Tensor) else Tensor.full((), needles, dtype)
    longest = interval(length)[1]
    if type(length) is not int and longest > LONGEST:
        longest = LONGEST
        message = "a sorted sequence of dynamic length {index} must be shorter than {size}: use dynamic=False"
        build.check((), index_value(length), LONGEST + 1, message=message)
    if sorter is not None:
        build.checked(sorter, length, message="the sorter's index {index} is out of bounds for length {size}")
    counter = torch.int32 if longest <= LONGEST else torch.int64

    def element(at: Sequence[Index]) -> Value:
        # Eager's own bisection, so that NaNs, which are not ordered, give the same answer.
        row = at[: sequence.ndim - 1]
        low: Value = const(0, counter)
        high = cast(index_value(length), counter)
        for step in range(math.floor(longest).bit_length()):
            middle, needed = low + apply("shift_right", high - low, 1), guard(length - 2**step)
            position = indirect(middle, length)
            if sorter is not None:
                position = indirect(sorter.guarded([*row, position], needed), length)
            probe = cast(sequence.guarded([*row, position], needed), dtype)
            past = probe > wanted[at] if right or side == "right" else probe >= wanted[at]
            low, high = where(past | (low >= high), low, middle + 1), where(past, middle, high)
        return low

    return Tensor(wanted.shape, counter, element)


@lowers(aten.bucketize)
def bucketize(
    build: Builder, needles: Tensor | Scalar, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(build, boundaries, needles, right=right) if boundaries.ndim == 1 else NotImplemented
