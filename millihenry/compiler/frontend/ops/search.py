"""`searchsorted` and `bucketize`."""

from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Scalar, Tensor
from millihenry.compiler.frontend.ops.dtypes import promoted
from millihenry.ir.index.arithmetic import Guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import interval
from millihenry.ir.search import bisect
from millihenry.ir.values import Value, cast, index_value, indirect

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

    def element(at: Sequence[Index]) -> Value:
        row = at[: sequence.ndim - 1]

        def is_past(position: Index, needed: Guard) -> Value:
            if sorter is not None:
                position = indirect(sorter.guarded([*row, position], needed), length)
            probe = cast(sequence.guarded([*row, position], needed), dtype)
            return probe > wanted[at] if right or side == "right" else probe >= wanted[at]

        return bisect(length, longest, is_past)

    return Tensor(wanted.shape, torch.int32 if longest <= LONGEST else torch.int64, element)


@lowers(aten.bucketize)
def bucketize(
    build: Builder, needles: Tensor | Scalar, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(build, boundaries, needles, right=right) if boundaries.ndim == 1 else NotImplemented
