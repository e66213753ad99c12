"""For the option `batch_invariant`: one formula for each operator for which PyTorch picks one by sizes or strides."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend.decompositions import early_private
from millihenry.compiler.frontend.decompositions.custom import fast_exp
from millihenry.compiler.frontend.decompositions.registry import Decomposition
from millihenry.compiler.frontend.products.wide_bmm import causal, laid_out_as, wide_bmm
from millihenry.ir.ops import HALVES

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch rounds before it adds the bias unless x is contiguous, as a slice may be only in a batch of one."""
    if bias is None or x.ndim < 3 or weight.ndim != 2 or bias.dtype != x.dtype:
        return NotImplemented
    shape = *x.shape[:-1], weight.shape[0]
    added = bias if bias.ndim < 2 else bias.expand(shape).flatten(0, -2)
    return torch.addmm(added, x.flatten(0, -2), weight.T).view(shape)


def einsum(equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Tensor:
    return NotImplemented if path is None else aten.einsum(equation, operands)


def multi_dot(matrices: Sequence[Tensor]) -> Tensor:
    return NotImplemented if len(matrices) < 3 else functools.reduce(torch.matmul, matrices)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """In two passes: an online softmax would round by its blocks. A row that sees no key gives zeros."""
    if dropout_p or query.is_nested or 0 in (query.numel(), key.numel()):
        return NotImplemented
    settings = {"scale": scale, "enable_gqa": enable_gqa}
    like = early_private.untraced(ATTENTION, query, key, value, attn_mask, dropout_p, is_causal, **settings)
    batch, product = like.shape[:-2], wide_bmm if query.dtype in HALVES else torch.bmm

    def matrices(x: Tensor) -> Tensor:
        if enable_gqa:
            x = x.unsqueeze(-3).expand(*x.shape[:-2], batch[-1] // x.shape[-3], -1, -1).flatten(-4, -3)
        return x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])

    scores = product(matrices(query), matrices(key).mT).view(*like.shape[:-1], key.shape[-2])
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = causal(scores)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    peak = scores.detach().amax(-1, keepdim=True)
    weights = _Weights.apply(scores, peak)
    total = weights.sum(-1, keepdim=True).masked_fill(peak == -math.inf, 1)
    factor = weights.to(query.dtype).view(math.prod(batch), *weights.shape[-2:])
    result = (product(factor, matrices(value)).view(like.shape) * total.reciprocal()).to(query.dtype)
    return laid_out_as(like, result) if like.ndim == 4 else result


class _Weights(torch.autograd.Function):
    """`fast_exp` has no gradient of its own. The maximum needs none, since it cancels."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, peak: Tensor) -> Tensor:
        ctx.save_for_backward(result := fast_exp(scores - peak).masked_fill(peak == -math.inf, 0))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


EARLY: dict[Any, Decomposition] = {
    aten.linear.default: linear,
    aten.einsum.default: einsum,
    aten.linalg_multi_dot.default: multi_dot,
    ATTENTION: attention,
}
