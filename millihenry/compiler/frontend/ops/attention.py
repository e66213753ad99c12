"""Attention as an export keeps it, whose kernel PyTorch picks on the device."""

from typing import Any

from millihenry.compiler.frontend.export.attention import ATTENTION, WHOLE_ATTENTION
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor
from millihenry.ir.ops import HALVES

HEADS_INSIDE = (0, 2, 1, 3)  # how CUDA's memory-efficient kernel lays out its result; the others follow the query


@lowers(WHOLE_ATTENTION)
def attention(build: Builder, query: Tensor, *others: Any) -> Tensor:
    *positional, scale, grouped = others
    meta = build.result
    if query.ndim == len(meta.shape) == 4:
        order = query.order if query.dtype in HALVES and query.order[-1] == 3 else HEADS_INSIDE
        meta = Meta.dense(meta.shape, meta.dtype, order)
    return build.call(ATTENTION, query, *positional, scale=scale, enable_gqa=grouped, result=meta)
