"""Sends scans in Dynamo's graph through our gradient, before AOTAutograd would use PyTorch's.

PyTorch's gradient of `associative_scan` takes quadratic memory and drops the terms that couple leaves. That of
`cumprod`, when traced, is unrolled along the dimension and takes quadratic time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.scans.pointwise import scan_leaves
from millihenry.compiler.frontend.scans.tree import Step

_CUMPRODS = ("cumprod", torch.cumprod, Tensor.cumprod, torch.ops.aten.cumprod, torch.ops.aten.cumprod.default)


def reroute_scans(root: GraphModule) -> None:
    for module in [each for each in root.modules() if isinstance(each, GraphModule)]:
        changed = False
        for node in module.graph.nodes:
            if node.target is torch_private.associative_scan:
                node.target, changed = associative_scan, True
            elif node.op.startswith("call_") and node.target in _CUMPRODS and "out" not in node.kwargs:
                node.op, node.target, changed = "call_function", cumprod, True
        if changed:
            module.recompile()


def associative_scan(step: Step, xs: Sequence[Tensor], additional_inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple(scan_leaves(step, xs, additional_inputs))


def cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not (input.requires_grad and input.ndim) or torch_private.is_wrapper_subclass(input):
        return torch.cumprod(input, dim, dtype=dtype)
    dtype = dtype or input.dtype
    factors = input.to(dtype).to(torch.promote_types(dtype, torch.float32)).movedim(dim, 0)
    (products,) = scan_leaves(lambda earlier, later: [earlier * later], [factors], ())
    return products.movedim(0, dim).to(dtype).contiguous()
