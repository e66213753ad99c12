"""Keeps a large product out of what the backward is given.

Computing an element again costs twice the length of its sum in FLOPs, which for a short sum is less than its bytes do.
"""

import functools
import itertools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from millihenry.compiler.frontend.fx.editing import is_backward, only_moves, recompute, traced, transposed
from millihenry.compiler.frontend.fx.storage import is_alias, owner
from millihenry.compiler.frontend.products.large import PRODUCTS, count, large_values, spread_values
from millihenry.compiler.frontend.products.padded_rows import without_padding
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

_EXTREMA = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim)


def recompute_large_products(joint: GraphModule) -> None:
    """With them go what is as large and cheap to have from them, the masks, and repeated factors."""
    nodes = [node for node in joint.graph.nodes if not is_backward(node)]
    if not (large := large_values(nodes)):
        return
    for node in filter(is_backward, joint.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)):
        _exchange_sums(node, large)
    products = (user for node in large for user in (node, *node.users) if user.target in PRODUCTS)
    for factor in (owner(factor) for product in products for factor in product.all_input_nodes):
        if factor.target is aten.clone.default and factor.all_input_nodes[0].target is aten.expand.default:
            views = [factor]
            for view in views:  # to save a view would keep all of the copy
                views += filter(is_alias, view.users)
                recompute(view)
    pending, masks = list(large), spread_values(nodes)
    for node in pending:
        pending += (source for source in node.all_input_nodes if source in masks and source not in pending)
        recompute(node)
    for comparison in joint.graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for operand in comparison.all_input_nodes:
            _recompute_extremum(operand)


def _recompute_extremum(node: Any) -> None:
    """The backward finds a maximum by equality. A product that another kernel adds up may equal no saved one."""
    if node.target in _EXTREMA:
        recompute(node)
    elif only_moves(node) or node.target is operator.getitem:
        _recompute_extremum(node.args[0])


def _elements(node: Any) -> Any:
    """The earliest node that has the same elements in the same row-major order, but for their dtype."""
    base = node
    while is_alias(base) and base.target is not aten.view.dtype:
        base = base.args[0]
        if not isinstance(base.meta["val"], torch.Tensor):
            return node
    if not statically_known_true(sym_eq(*(_runs(each.meta["val"]) for each in (node, base)))):
        return node
    is_close = base.meta["val"].dtype in (*HALVES, torch.float32, torch.float64)  # fp8 is the user's quantisation
    is_copy = base.target in (aten.clone.default, aten._to_copy.default) and is_close
    return _elements(base.args[0]) if is_copy else base


def _runs(x: torch.Tensor) -> list[Any]:
    """Its offset, and then the sizes and strides of as few dimensions as go through its memory in the same order."""
    runs: list[Any] = []
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if runs and statically_known_true(runs[-1] == size * stride):
            runs[-2:] = runs[-2] * size, stride
        elif not statically_known_true(size == 1):
            runs += size, stride
    return [x.storage_offset(), *runs]


def _exchange_sums(total: Any, large: dict[Node, int]) -> None:
    """`sum(p * (g @ v.mT), -1)` is `sum(g * (p @ v), -1)`, which needs no pass over p if the forward has `p @ v`."""
    terms, dims, *_ = total.args
    if terms.target is not aten.mul.Tensor or len(terms.all_input_nodes) != 2 or len(dims or ()) != 1:
        return
    first, second = (each.meta["val"].shape for each in terms.args)
    if dims[0] not in (-1, len(first) - 1) or not statically_known_true(sym_eq(first, second)):
        return
    for weights, product in itertools.starmap(_after_dropout, itertools.permutations(map(_elements, terms.args))):
        if weights in large and product.target in PRODUCTS and (values := transposed(product.args[1])):
            for result in (each for each in values.users if each.target in PRODUCTS and each < total):
                own, theirs = (list(each.meta["val"].shape) for each in (product, result.args[0]))
                has_same_rows = statically_known_true(sym_eq([own, own[-1]], [theirs, first[-1]]))
                if result.args[1] is values and _elements(result.args[0]) is weights and has_same_rows:
                    rows = functools.partial(_row_products, total.meta["val"])
                    result = without_padding(result, product.args[0], large)
                    return _replace_before_large(total, traced(total, rows, product.args[0], result, terms))


def _replace_before_large(total: Any, exchanged: Node) -> None:
    """It has the forward's roundings. A small gradient, such as a sink's, would show them, so it keeps the sum."""
    copies, length = {total: exchanged}, count(total.args[0])
    for node in [node for node in total.graph.nodes if node.op == "call_function" and node > total]:
        sources = [source for source in node.all_input_nodes if source in copies]
        if sources and all(source in copies or count(source) < length for source in node.all_input_nodes):
            with node.graph.inserting_before(node):
                copies[node] = node.graph.node_copy(node, lambda source: copies.get(source, source))
        else:
            for source in sources:
                node.replace_input_with(source, copies[source])


def _after_dropout(weights: Any, grad: Any) -> tuple[Any, Any]:
    """The same terms, with a dropout's mask moved from the gradient to the weights."""
    if grad.target is aten.native_dropout_backward.default and _elements(grad.args[1]).target is operator.getitem:
        dropout = _elements(grad.args[1]).args[0]
        if dropout.target is aten.native_dropout.default and _elements(dropout.args[0]) is weights:
            dropped = next((user for user in dropout.users if user.args[1] == 0), None)
            return dropped, _elements(grad.args[0])
    return weights, grad


def _row_products(like: torch.Tensor, a: torch.Tensor, b: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    return (a.float() * b.float()).sum(-1).view((*terms.shape[:-1], 1)[: like.ndim]).to(like.dtype)
