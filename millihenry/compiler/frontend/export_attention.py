"""Keeps attention whole in an exported graph, so that PyTorch picks its kernel on the device that the model runs on."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from millihenry.compiler.frontend import export_private
from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.lowerings.registry import lowers
from millihenry.compiler.frontend.tensor import Meta, Tensor
from millihenry.ir.ops import HALVES

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
HEADS_INSIDE = (0, 2, 1, 3)  # how CUDA's memory-efficient kernel lays out its result; the others follow the query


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
    return _ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)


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
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # as PyTorch would at each call, but here it fuses
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return _whole(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _for_cpu(q: Any, k: Any, v: Any, dropout_p: float = 0.0, is_causal: bool = False, **named: Any) -> tuple[Any, None]:
    return _generic(q, k, v, dropout_p=dropout_p, is_causal=is_causal, enable_gqa=q.size(1) != k.size(1), **named), None


def keep_attention_whole(module: GraphModule) -> None:
    for part in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in part.graph.nodes:
            if node.target is _ATTENTION:
                node.target = _generic
            elif node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
                if any(user.users and user.args[1:] != (0,) for user in node.users):
                    raise ValueError(f"{node.target} gives its statistics only on a CPU, so it cannot be exported")
                node.target = _for_cpu
        part.recompile()


@lowers(torch.ops.millihenry.attention.default)
def attention(build: Builder, query: Tensor, *others: Any) -> Tensor:
    *positional, scale, grouped = others
    meta = build.result
    if query.ndim == len(meta.shape) == 4:
        order = query.order if query.dtype in HALVES and query.order[-1] == 3 else HEADS_INSIDE
        meta = Meta.dense(meta.shape, meta.dtype, order)
    return build.call(_ATTENTION, query, *positional, scale=scale, enable_gqa=grouped, result=meta)
