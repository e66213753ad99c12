"""`_grouped_mm`: a matrix product for each group of rows, of columns or of terms."""

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor, scalar
from millihenry.compiler.frontend.ops.scans import running
from millihenry.ir.contraction import contracted
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import guard, loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.index.ranges import at_most
from millihenry.ir.values import Value, apply, cast, indirect

aten = torch.ops.aten


@lowers(aten._grouped_mm.default)
def grouped_mm(
    build: Builder, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if ends is None or ends.ndim != 1 or ends.dtype != torch.int32:
        return NotImplemented
    total = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
    if (key := ((_checked, ends[loops(ends.shape)]), (total,))) not in build.copies:
        build.copies[key] = build.buffer(_checked(build, ends, total))
    ends, is_plain = Tensor.of(build.copies[key]), bias is None and dtype in (None, a.dtype)
    if is_plain and build.settings.generates_products and (a.ndim, b.ndim) == (2, 3) and at_most(2 * total, b.shape[0]):
        return _row_by_row(build, a, b, ends)
    return build.call(aten._grouped_mm.default, a, b, ends, bias, dtype)


def _row_by_row(build: Builder, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """With far fewer rows than groups, as in decoding, few share a matrix. So each is a matrix-vector product."""
    each, k = Axis("r", ends.shape[0]), Axis("k", a.shape[1])

    def group_of(at: At) -> Value:
        return reduce_by("add", each, cast(ends[[each]] <= at[0], torch.int32))

    groups = build.store(Tensor(a.shape[:1], torch.int32, group_of))

    def element(at: At) -> Value:
        return contracted(k, a[at[0], k], b[indirect(groups[at[:1]], b.shape[0]), k, at[1]])

    return Tensor(build.result.shape, torch.float32, element)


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
