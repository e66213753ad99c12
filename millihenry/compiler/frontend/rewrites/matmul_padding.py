"""Pads the misaligned dimensions of large half-precision matrix products with zeros.

cuBLAS has fast kernels only for rows that start at multiples of 16 bytes. Zeros add nothing to a sum, and the extra
rows and columns of the result are sliced off. This runs before the graph is split, so that the forward and backward
share their padded operands, and what is saved for the backward is the padded result rather than a copy.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.editing import added, recompute, transposed
from millihenry.compiler.frontend.fx.storage import STANDS_ALONE, owner
from millihenry.compiler.frontend.lower.unrounded import UNROUNDED
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

ALIGNMENT = 8  # elements
CACHE_LINE = 64  # elements: better still, where it adds less than one part in a hundred
LEAST_WORK = 2**30  # multiplications
LEAST_SIZE = 128  # of any dimension: a thinner product is bound by memory, so that copying an operand doubles its time


def is_worth_padding(a: torch.Tensor, b: torch.Tensor) -> bool:
    sizes = [torch_private.hint(size) for size in (*a.shape, b.shape[1])]
    return a.is_cuda and a.dtype in HALVES and min(sizes) >= LEAST_SIZE and math.prod(sizes) >= LEAST_WORK


def pad_matmuls(module: GraphModule) -> None:
    graph = module.graph

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        new = added(product, target, *args, **kwargs)
        new.meta["original_aten"] = target
        return new

    @functools.cache
    def padded(node: Node, extra: tuple[int, ...]) -> Node:
        if not any(extra):
            return node
        if len(extra) == 2 and (source := transposed(node)):
            return add(aten.t.default, padded(source, extra[::-1]))
        copy = add(aten.constant_pad_nd.default, node, [side for more in reversed(extra) for side in (0, more)])
        if node.op == "placeholder":  # the backward pads a weight again, rather than have a second one kept
            copy.meta.pop("recompute", None)
            recompute(copy)
        return copy

    for product in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, left, right = operands = list(map_arg(product.args, lambda node: node))  # type: ignore[arg-type]
        a, b = (node.meta["val"] for node in operands[-2:])
        # A size matters only where it is the length of an operand's rows, as they lie in memory.
        m = _shortfall(a.shape[0], [a.stride(0)])
        k = _shortfall(a.shape[1], [a.stride(1), b.stride(0)])
        n = _shortfall(b.shape[1], [1])
        is_unstored = any(UNROUNDED in owner(node).meta for node in (product, left, right))  # as far as is planned
        if not (m or k or n) or not is_worth_padding(a, b) or is_unstored:
            continue
        bias = [padded(node, _broadcast_padding(node.meta["val"].shape, (m, n))) for node in bias]
        result = add(product.target, *bias, padded(left, (m, k)), padded(right, (k, n)), **product.kwargs)
        for dim, extra in enumerate((m, n)):
            if extra:
                result = add(aten.slice.Tensor, result, dim, 0, product.meta["val"].shape[dim])
        result.meta |= {"val": product.meta["val"], STANDS_ALONE: True}
        product.replace_all_uses_with(result)
        graph.erase_node(product)


def _shortfall(size: int | torch.SymInt, strides: Sequence[int | torch.SymInt]) -> int:
    if not isinstance(size, int) or size % ALIGNMENT == 0 or 1 not in map(torch_private.hint, strides):
        return 0
    return -size % (CACHE_LINE if size >= 100 * CACHE_LINE else ALIGNMENT)


def _broadcast_padding(shape: Sequence[int], extra: tuple[int, int]) -> tuple[int, ...]:
    return tuple(more if more and size != 1 else 0 for size, more in zip(shape, extra[2 - len(shape) :], strict=True))
