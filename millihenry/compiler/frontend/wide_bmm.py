"""A product of half-precision matrices whose result is not rounded, as the scores inside an attention operator are."""

from typing import Any

import torch
from torch import Tensor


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
