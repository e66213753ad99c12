"""Gives eager's strides to the operators that PyTorch traces with others when an argument is not contiguous.

Each gets a decomposition that ends in a copy to the right layout, and that copy fuses with what it copies.
Pointwise operators and indexing are in `pointwise_strides.py`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions.registry import decomposes
from millihenry.compiler.frontend.fx.extents import in_order, memory_order
from millihenry.compiler.frontend.torch_private import pytree

aten = torch.ops.aten
Order = Sequence[int]  # the dimensions, outermost in memory first
Rule = Callable[..., Order | None]  # from an operator's positional arguments; None where tracing is right


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]


def _hints(sizes: Sequence[Any]) -> list[int]:
    return [torch_private.hint(size) for size in sizes]


def _contiguous(*args: Any) -> Order:
    return range(max(x.ndim for x in _tensors(args)))


def _memory_format(x: Tensor, *args: Any) -> Order:
    """Channels-last if `x` is, and otherwise contiguous."""
    return range(x.ndim) if torch_private.suggested_format(x) is torch.contiguous_format else [0, *range(2, x.ndim), 1]


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any) -> Order | None:
    if x.is_cpu and x.ndim > 3 and torch_private.is_known_contiguous(x.movedim(1, -1)):
        return [0, *range(2, x.ndim), 1]  # whatever the strides of its dimensions of size 1 suggest
    has_wide_parameters = all(each is not None and each.dtype.itemsize > 2 for each in (weight, bias))
    suits_cudnn = has_wide_parameters and x.ndim > 2 and x.dtype != torch.bfloat16
    return _memory_format(x) if x.is_cpu or suits_cudnn else None


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Order | None:
    """It is a `cat`, which keeps a memory format only if both pieces have it."""
    if not dims:
        return None
    return _memory_format(x) if all(map(torch_private.hint, shifts)) else _contiguous(x)


def _like_first(x: Tensor, *args: Any) -> Order:
    """As `empty_like` gives, also where `x` has gaps or repeats."""
    return memory_order(torch.empty_like(x))


@decomposes(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, *args: Any) -> Any:
    """On CPU eager takes float64 a group at a time, and a batch of pixels of one channel never looks channels-last."""
    if not x.is_cpu or x.dtype != torch.float64:
        return NotImplemented
    is_pixel = all(statically_known_true(size == 1) for size in x.shape[2:]) and _hints(x.stride())[-1] != 1
    is_batched_depthwise = statically_known_true(args[-1] == x.shape[1]) and not statically_known_true(x.shape[0] == 1)
    weight_shows_format = not any(statically_known_true(n == 1) for n in (weight.shape[1], math.prod(weight.shape[2:])))
    if is_pixel and is_batched_depthwise and not weight_shows_format:
        return aten.convolution.default(x.clone(memory_format=torch.contiguous_format), weight, *args)
    return NotImplemented


def _on_cpu(rule: Rule) -> Rule:
    return lambda x, *args: rule(x, *args) if x.is_cpu else None


_RULES: dict[Rule, str] = {
    _memory_format: "quantize_per_tensor.default dequantize.self",
    _like_first: "index_fill.int_Scalar index_fill.int_Tensor",
    _contiguous: "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor",
    _batch_norm: """native_batch_norm.default _native_batch_norm_legit.no_stats _batch_norm_no_update.default
        _native_batch_norm_legit_functional.default _native_batch_norm_legit_no_training.default
        _batch_norm_with_update_functional.default""",
    _on_cpu(_contiguous): "log_sigmoid_forward.default",
    _on_cpu(_memory_format): """channel_shuffle.default max_unpool2d.default reflection_pad2d.default
        reflection_pad3d.default replication_pad2d.default replication_pad3d.default""",
    _on_cpu(_roll): "roll.default",
}


def with_eager_strides(decompositions: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    rules = {attrgetter(name)(aten): rule for rule, names in _RULES.items() for name in names.split()}
    return decompositions | {
        operator: functools.partial(_restrided, operator, decompositions.get(operator), rule)
        for operator, rule in rules.items()
    }


def _restrided(operator: Any, decomposition: Callable[..., Any] | None, rule: Rule, *args: Any, **kwargs: Any) -> Any:
    order = None
    if not all(map(torch_private.is_known_contiguous, _tensors(args))):
        with contextlib.suppress(GuardOnDataDependentSymNode):
            order = rule(*args)
    if order is None:
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    result = decomposition(*args, **kwargs) if decomposition else NotImplemented
    if result is NotImplemented:  # with these arguments the operator is traced as it is
        result = operator(*pytree.tree_map_only(Tensor, Tensor.contiguous, args), **kwargs)
    return _laid_out(result, order) if isinstance(result, Tensor) else (_laid_out(result[0], order), *result[1:])


def _laid_out(x: Tensor, order: Order) -> Tensor:
    return x if list(order) == memory_order(x) else in_order(x, order)
