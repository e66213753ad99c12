"""Turns a scatter of rows into a gather, where its indices are the positions that a sort gave, or those divided by k.

    y.index_add(0, order // k, rows)    becomes    y + rows[inverse(order)].view(len(y), k, -1).sum(1)

That is how a mixture of experts combines its results, and the gradient of how it hands out its tokens. A gather needs
no fill and no atomics, and it fuses. This runs before the graph is split, while it has the sort and the gradient.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from millihenry.compiler.frontend.fx.editing import traced
from millihenry.compiler.frontend.torch_private import arguments_of

aten = torch.ops.aten


def gather_permuted_rows(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if (scatter := _row_scatter(node)) is None:
            continue
        base, index, rows, adds = scatter
        order, repeats = _as_quotient(index)
        if (
            (keys := _sorted_keys(order)) is None
            or not _fills(base, order, rows, repeats)
            or (repeats > 1 and not adds)
        ):
            continue
        is_inverse = _sorted_keys(keys) is not None and not arguments_of(order.all_input_nodes[0])["descending"]
        gather = functools.partial(_gathered, repeats if adds else None)
        result = traced(node, gather, base, keys if is_inverse else traced(node, _inverted, order), rows)
        node.replace_all_uses_with(result)
        module.graph.erase_node(node)


def _row_scatter(node: Any) -> tuple[Node, Node, Node, bool] | None:
    """The base, the index, the rows, and whether they are added."""
    match node.args:
        case (base, [Node() as index], rows, *adds) if node.target is aten.index_put.default and not node.kwargs:
            return base, index, rows, any(adds)
        case (base, 0, index, rows) if (
            node.target in (aten.index_add.default, aten.index_copy.default) and not node.kwargs
        ):
            return base, index, rows, node.target is aten.index_add.default
    return None


def _as_quotient(index: Any) -> tuple[Node, int]:
    is_floored = index.target is aten.floor_divide.default or index.kwargs.get("rounding_mode") in ("floor", "trunc")
    return index.args if is_floored and type(index.args[1]) is int and index.args[1] > 0 else (index, 1)


def _sorted_keys(order: Any) -> Any:
    """What was sorted, if this is the positions of a sorted vector."""
    is_second = isinstance(order, Node) and order.target is operator.getitem and order.args[1] == 1
    sort: Any = order.args[0] if is_second else None
    is_sort = is_second and sort.target in (aten.sort.default, aten.sort.stable)
    return sort.args[0] if is_sort and order.meta["val"].ndim == 1 else None


def _fills(base: Node, order: Node, rows: Node, repeats: int) -> bool:
    """Whether each row of the base gets `repeats` whole rows."""
    old, (count,), new = base.meta["val"], order.meta["val"].shape, rows.meta["val"]
    if (old.dtype, old.device, old.ndim) != (new.dtype, new.device, new.ndim) or order.meta["val"].device != old.device:
        return False
    if not old.ndim or not old.is_floating_point() or old.itemsize < 2 or not old.is_contiguous():
        return False
    pairs = zip((count, *new.shape), (old.shape[0] * repeats, count, *old.shape[1:]), strict=True)
    return all(statically_known_true(a == b) for a, b in pairs)


def _inverted(order: Tensor) -> Tensor:
    """By addition, since a plain scatter's indices might repeat, for all that deterministic mode knows."""
    return torch.zeros_like(order).scatter_add(0, order, torch.arange(order.shape[0], device=order.device))


def _gathered(repeats: int | None, base: Tensor, inverse: Tensor, rows: Tensor) -> Tensor:
    found = rows.index_select(0, inverse)
    if repeats is None:
        return found
    wide = torch.promote_types(base.dtype, torch.float32)
    return (base + found.unflatten(0, (base.shape[0], repeats)).sum(1, dtype=wide)).to(base.dtype)
