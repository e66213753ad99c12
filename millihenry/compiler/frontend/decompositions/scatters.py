"""The operators that copy a tensor's whole storage and write into the copy, where PyTorch traces them wrongly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.extents import overlaps_itself

aten = torch.ops.aten


@torch.library.custom_op("millihenry::as_strided_scatter", mutates_args=())
def _scatter(x: Tensor, new: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """PyTorch's rule for tracing checks the view against the size of `x`, where eager takes that of its storage."""
    return aten.as_strided_scatter(x, new, size, stride, offset)


_scatter.register_fake(lambda x, *others: torch_private.clone_storage(x))
scatter_strided = torch.ops.millihenry.as_strided_scatter.default


def _into_distinct_elements(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager first copies a broadcast tensor out. Traced with its strides, a write to one element would reach all."""
    is_broadcast = any(torch_private.hint(stride) == 0 for stride in x.stride()) and overlaps_itself(x)
    return operator(x.clone(), *args, **kwargs) if is_broadcast else NotImplemented


def table() -> dict[Any, Callable[..., Any]]:
    names = "slice_scatter select_scatter diagonal_scatter copy"
    operators = [getattr(aten, name).default for name in names.split()]
    entries: dict[Any, Any] = {each: functools.partial(_into_distinct_elements, each) for each in operators}
    return entries | {aten.as_strided_scatter.default: scatter_strided}
