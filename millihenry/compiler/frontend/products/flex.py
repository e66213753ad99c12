"""Writes `flex_attention` out in plain operators, which are differentiated and fused as a user's own would be.

As in eager, what a `BlockMask` hides is what its `mask_mod` says.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from millihenry.compiler.frontend.fx.storage import modules_in
from millihenry.compiler.frontend.products.wide_bmm import by_head, laid_out_as, wide_bmm
from millihenry.ir.ops import HALVES

aten = torch.ops.aten


def write_out_flex(module: GraphModule) -> None:
    for each in modules_in(module):
        for node in (calls := each.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention)):
            node.target = flex_attention
        if calls:
            each.recompile()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: Any,
    score_inputs: Sequence[Any] = (),
    mask_inputs: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum in base 2."""
    device, (batch, heads) = query.device, query.shape[:2]
    if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device.type)) for x in (query, key, value))
    with torch.autocast(device.type, enabled=False):
        key, value = by_head(key, query), by_head(value, query)
        product = wide_bmm if query.dtype in HALVES else torch.bmm
        scores = product(query.flatten(0, 1), key.mT).unflatten(0, (batch, heads)) * scale
        positions = [torch.arange(size, device=device) for size in scores.shape]
        visible = _at_each(block_mask[-1], [], positions, mask_inputs)
        # Hidden on the way in too, so that no gradient comes back from a score that `score_mod` is not defined for.
        scores = _at_each(score_mod, [_HiddenGradient.apply(scores, visible)], positions, score_inputs)
        scores = torch.where(visible, scores.to(torch.promote_types(query.dtype, torch.float32)), -math.inf)
        weights = aten._safe_softmax(scores, -1).to(query.dtype)
        result = laid_out_as(query, weights.flatten(0, 1).bmm(value).unflatten(0, (batch, heads)))
        return result, scores.logsumexp(-1) / math.log(2), scores.detach().amax(-1) / math.log(2)


class _HiddenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, visible: Tensor) -> Tensor:
        ctx.save_for_backward(visible)
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0], grad, 0), None


def _at_each(function: GraphModule, scores: list[Tensor], positions: list[Tensor], inputs: Sequence[Any]) -> Tensor:
    """The function is of one score, if any, and of its batch, head, query and key."""

    def mapped(*args: Tensor) -> Tensor:
        return _Indexing(function).run(*args, *inputs)

    for dim in reversed(range(len(positions))):
        mapped = torch.vmap(mapped, (*[0] * len(scores), *(0 if n == dim else None for n in range(len(positions)))))
    return mapped(*scores, *positions)


class _Indexing(Interpreter):
    """`x[i]` would take a scalar tensor for a Python number, which `vmap` cannot follow."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parts = () if target is not operator.getitem else args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any(isinstance(each, Tensor) for each in parts):
            return super().call_function(target, args, kwargs)
        x = args[0][tuple(each if isinstance(each, slice) else slice(None) for each in parts)]
        indices = (None if isinstance(each, slice) else torch.as_tensor(each, device=x.device) for each in parts)
        return aten.index.Tensor(x, list(indices))
