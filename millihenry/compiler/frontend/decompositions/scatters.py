"""The operators that write a source into a copy of a tensor, where PyTorch traces them wrongly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.extents import overlaps_itself

aten = torch.ops.aten
Shapes = tuple[Sequence[Any], Sequence[Any]]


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


def _replacing(shape: Sequence[Any], dim: int, *sizes: Any) -> list[Any]:
    return [*shape[: dim % len(shape)], *sizes, *shape[dim % len(shape) + 1 :]] if shape else []


def _slice(x: Tensor, source: Tensor, dim: int = 0, *bounds: Any, **named: Any) -> Shapes:
    if has_free_unbacked_symbols([x, *(each for each in (*bounds, *named.values()) if each is not None)]):
        return source.shape, _replacing(x.shape, dim, source.shape[dim])  # its length would be a new unknown
    return source.shape, aten.slice(x, dim, *bounds, **named).shape


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Shapes:
    return source.shape or [1], _replacing(x.shape or [1], dim, index.numel())


_SOURCES: dict[Any, Callable[..., Shapes]] = {  # the shape of each one's source, and the shape that eager demands
    aten.slice_scatter.default: _slice,
    aten.select_scatter.default: lambda x, source, dim, index: (source.shape, _replacing(x.shape, dim)),
    aten.diagonal_scatter.default: lambda x, source, *args: (source.shape, aten.diagonal(x, *args).shape),
    aten.put.default: lambda x, index, source, *args: ([source.numel()], [index.numel()]),
    **dict.fromkeys([aten.index_add.default, aten.index_reduce.default], _slices),
}


def _checked(shapes: Callable[..., Shapes], rest: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Tracing does not look at the source's shape, and a kernel would write or read past the end."""
    given, wanted = shapes(*args, **kwargs)
    message = "the source has another shape than the part of the tensor that it is written to"
    torch._check(len(given) == len(wanted), lambda: message)
    for size, other in zip(given, wanted, strict=True):
        if has_free_unbacked_symbols([size, other]) and not statically_known_true(size == other):
            aten._assert_scalar(size == other, message)  # Dynamo has already placed the checks that it knew of
        else:
            torch._check(size == other, lambda: message)
    return rest(*args, **kwargs) if rest else NotImplemented


def table() -> dict[Any, Callable[..., Any]]:
    names = "slice_scatter select_scatter diagonal_scatter copy"
    operators = [getattr(aten, name).default for name in names.split()]
    entries: dict[Any, Any] = {each: functools.partial(_into_distinct_elements, each) for each in operators}
    entries |= {each: functools.partial(_checked, shapes, entries.get(each)) for each, shapes in _SOURCES.items()}
    return entries | {aten.as_strided_scatter.default: scatter_strided}
