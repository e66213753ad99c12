"""Keeps a product that is far larger than its factors, as attention's scores are, out of what the backward is given.

Computing an element again costs twice the length of its sum in FLOPs, which for a short sum is less than its bytes do.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd.recomputation import is_cheap
from millihenry.compiler.frontend.fx.storage import is_alias
from millihenry.compiler.frontend.wide_bmm import wide_bmm
from millihenry.ir.contraction import LEAST_GROWTH
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

LONGEST_SUM = 128  # that the backward's kernels hold whole beside their other work, and so do not store it after all
_PRODUCTS = (aten.mm.default, aten.bmm.default)


def recompute_large_products(joint: GraphModule) -> None:
    """With them go the results that are as large and cheap to have from them, and the masks that those use."""
    nodes = [node for node in joint.graph.nodes if node.meta.get("partitioner_tag") != "is_backward"]
    if not any(map(_is_large_product, nodes)):
        return
    masks = _derived(nodes, _is_spread, {})
    large = _derived(nodes, _is_large_product, masks)
    for node in [node for node in joint.graph.nodes if node.target is aten.sum.dim_IntList]:
        _exchange_sums(node, large)
    pending = list(large)
    for node in pending:
        pending += (source for source in node.all_input_nodes if source in masks and source not in pending)
        if "recompute" not in node.meta:
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def _derived(nodes: list[Node], is_root: Callable[[Node], bool], free: Collection[Node]) -> dict[Node, int]:
    """The roots, and what is as large as one and cheap to have from it. With their numbers of elements.

    That ends at another result as large, such as a residual stream, which would have to be saved instead.
    """
    found: dict[Node, int] = {}
    for node in (node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)):
        sources = [source for source in _sources(node) if source not in free or source in found]
        is_as_large = any(_count(node) >= found[source] for source in sources if source in found)
        others = (x for x in sources if x not in found and x.op != "placeholder" and x.meta["val"].itemsize > 1)
        if (is_as_large and is_cheap(node) and all(_count(x) < _count(node) for x in others)) or is_root(node):
            found[node] = _count(node)
    return found


def _sources(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]


def _is_spread(node: Node) -> bool:
    """Whether it is cheaply made from nothing or from little, as a mask is from positions."""
    is_made = str(getattr(node.target, "overloadpacket", "")).startswith("aten.new_")
    return is_cheap(node) and (is_made or _count(node) >= LEAST_GROWTH * sum(map(_count, _sources(node))))


def _count(node: Node) -> int:
    return torch_private.hint(node.meta["val"].numel())


def _is_large_product(node: Node) -> bool:
    if node.target is not wide_bmm and (node.target not in _PRODUCTS or node.meta["val"].dtype not in HALVES):
        return False
    a, b = (each for each in node.args if isinstance(each, Node))
    is_short = statically_known_true(a.meta["val"].shape[-1] <= LONGEST_SUM)
    return is_short and _count(node) >= LEAST_GROWTH * (_count(a) + _count(b))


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


def _transposed(node: Any) -> Any:
    """What it is the transpose of, if anything."""
    rank = node.meta["val"].ndim
    swaps = node.target is aten.transpose.int and {dim % rank for dim in node.args[1:]} == {rank - 2, rank - 1}
    return node.args[0] if swaps or node.target is aten.t.default else None


def _exchange_sums(total: Any, large: dict[Node, int]) -> None:
    """`sum(p * (g @ v.mT), -1)` is `sum(g * (p @ v), -1)`, which needs no pass over p if the forward has `p @ v`."""
    terms, dims, *_ = total.args
    if terms.target is not aten.mul.Tensor or len(terms.all_input_nodes) != 2 or len(dims or ()) != 1:
        return
    first, second = (each.meta["val"].shape for each in terms.args)
    if dims[0] not in (-1, len(first) - 1) or not statically_known_true(sym_eq(first, second)):
        return
    for weights, product in itertools.permutations(map(_elements, terms.args)):
        if weights in large and product.target in _PRODUCTS and (values := _transposed(product.args[1])):
            for result in (each for each in values.users if each.target is product.target and each < total):
                own, theirs = (list(each.meta["val"].shape) for each in (product, result.args[0]))
                has_same_rows = statically_known_true(sym_eq([own, own[-1]], [theirs, first[-1]]))
                if result.args[1] is values and _elements(result.args[0]) is weights and has_same_rows:
                    return total.replace_all_uses_with(_row_products(product.args[0], result, total))


def _row_products(a: Node, b: Node, like: Node) -> Node:
    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        new = like.graph.call_function(target, args, kwargs)
        with like.meta["val"].fake_mode:
            new.meta = like.meta | {"val": target(*map_arg(args, lambda node: node.meta["val"]), **kwargs)}
        return new

    terms, wanted = like.all_input_nodes[0], like.meta["val"]
    with like.graph.inserting_before(like):
        wide = (add(aten._to_copy.default, x, dtype=torch.float32) for x in (a, b))
        rows = add(aten.sum.dim_IntList, add(aten.mul.Tensor, *wide), [-1])
        shape = [n if type(n) is int else add(aten.sym_size.int, terms, dim) for dim, n in enumerate(wanted.shape)]
        return add(aten._to_copy.default, add(aten.view.default, rows, shape), dtype=wanted.dtype)
