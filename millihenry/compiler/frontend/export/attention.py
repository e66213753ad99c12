"""Keeps attention whole in an exported graph, so that PyTorch picks its kernel on the device that the model runs on.

A boolean mask reaches it untouched, since the kernels disagree about a row that sees no key. Most give zeros, but for
cuDNN some versions of PyTorch stand -65504 for False, and the row then sees every key.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from millihenry.compiler.frontend.export import export_private
from millihenry.compiler.frontend.fx.storage import modules_in
from millihenry.ir.index.arithmetic import size
from millihenry.ir.index.atoms import estimate
from millihenry.ir.program import Call, Program, View, operands_in
from millihenry.ir.values import Buffer

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> torch.Tensor:
    return ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


_whole = torch.library.custom_op("millihenry::attention", _attention, mutates_args=())


@_whole.register_fake
def _result(q: torch.Tensor, *others: Any) -> torch.Tensor:
    with export_private.without_assumptions(q):  # they would be about the choice of a kernel
        return _attention(q, *others)


def _generic(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
        attn_mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.to(query.dtype)
    return _whole(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _for_cpu(q: Any, k: Any, v: Any, dropout_p: float = 0.0, is_causal: bool = False, **named: Any) -> tuple[Any, None]:
    return _generic(q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=q.size(1) != k.size(1), **named), None


class NotingBackends(TorchFunctionMode):
    """Tracing does not record `sdpa_kernel`. Where the model turns cuDNN off, this adds the other kernels' zeros."""

    def __init__(self) -> None:
        self.allowed_outside = torch.backends.cuda.cudnn_sdp_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (
            function is F.scaled_dot_product_attention
            and self.allowed_outside > torch.backends.cuda.cudnn_sdp_enabled()
        ):
            mask = args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")
            if mask is not None and mask.dtype == torch.bool:
                return result.masked_fill_(~mask.any(-1, keepdim=True), 0)
        return result


def with_masks_as_given(program: Program, arguments: int) -> Program:
    """Lets an argument that is a boolean mask have any strides. They choose the kernel, so a copy would not do."""
    strides = dict(program.strides)
    for x in program.inputs[:arguments]:
        if isinstance(x, Buffer) and x.dtype == torch.bool and x not in program.updates:
            calls = [s for s in program.body if isinstance(s, Call) and x in s.reads]
            views = {each.buffer for each in operands_in(tuple(s.args for s in calls)) if isinstance(each, View)}
            if {s.target for s in calls} == {str(ATTENTION)} and x not in views | {*program.kept}:
                strides[x] = tuple(size(f"{x.name}_stride{dim}", hint=estimate(n)) for dim, n in enumerate(strides[x]))
    return replace(program, strides=strides)


def keep_attention_whole(module: GraphModule) -> None:
    for part in modules_in(module):
        for node in part.graph.nodes:
            if node.target is ATTENTION:
                node.target = _generic
            elif node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
                if any(user.users and user.args[1:] != (0,) for user in node.users):
                    raise ValueError(f"{node.target} gives its statistics only on a CPU, so it cannot be exported")
                node.target = _for_cpu
        part.recompile()


WHOLE_ATTENTION = torch.ops.millihenry.attention.default
