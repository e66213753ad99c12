"""`_grouped_mm`: a matrix product for each group of rows, of columns or of terms."""

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Tensor, scalar
from millihenry.compiler.frontend.ops.scans import running
from millihenry.ir.index.arithmetic import guard, loops
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import apply

aten = torch.ops.aten


@lowers(aten._grouped_mm.default)
def grouped_mm(
    build: Builder, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if ends is None or ends.ndim != 1 or ends.dtype != torch.int32:
        return NotImplemented
    total = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
    return build.call(aten._grouped_mm.default, a, b, _checked(build, ends, total), bias, dtype)


def _checked(build: Builder, ends: Tensor, total: Index) -> Tensor:
    """The library trusts the ends of the groups. A failed check may stop nothing, so it gets ends that are safe."""
    (group,) = groups = loops(ends.shape)
    build.check(groups, ends[groups], total + 1, message="the offset {index} is not below {size}")
    length = ends[groups] - ends.guarded([group - 1], guard(group - 1), 0)
    build.check(
        groups, apply("minimum", length, 0), 1, message="offsets must not decrease, but a group's size is {index}"
    )
    inside = ends.map(lambda end: apply("minimum", apply("maximum", end, 0), scalar(total, end.dtype)))
    return build.store(running("maximum", inside, 0))
