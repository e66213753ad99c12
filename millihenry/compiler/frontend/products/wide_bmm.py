"""What PyTorch's attention operators are written out with. Inside them, products are not rounded to half precision."""

import math
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend.fx.extents import in_order, memory_order


@torch.library.custom_op("millihenry::wide_bmm", mutates_args=())
def _wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a.float(), b.float())


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.saved_tensors
    narrow = grad.to(a.dtype)
    return narrow.bmm(b.mT), a.mT.bmm(narrow)


_wide_bmm.register_fake(lambda a, b: a.new_empty((*a.shape[:2], b.shape[2]), dtype=torch.float32))
_wide_bmm.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
wide_bmm = torch.ops.millihenry.wide_bmm.default


def by_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, with a matrix for each of the query's heads, in one batch."""
    batch, heads = query.shape[:2]
    return x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(0, 2)


def causal(scores: Tensor) -> Tensor:
    """With each key hidden from the queries before it."""
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return scores.masked_fill(columns > rows[:, None], -math.inf)


def laid_out_as(like: Tensor, x: Tensor) -> Tensor:
    """With the first three of its four dimensions in the other's order."""
    return in_order(x, [*(dim for dim in memory_order(like) if dim != 3), 3])
