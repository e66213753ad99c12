"""Finds the large products of a graph, and the values that a kernel could have from them without storing any."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd.recomputation import is_fusible
from millihenry.compiler.frontend.fx.storage import tensors_in
from millihenry.compiler.frontend.products.wide_bmm import wide_bmm
from millihenry.ir.contraction import LEAST_GROWTH
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

LONGEST_SUM = 256  # that the backward's kernels hold whole beside their other work, and so do not store it after all
PRODUCTS = (aten.mm.default, aten.bmm.default, wide_bmm)


def large_values(nodes: Iterable[Node]) -> dict[Node, int]:
    """The large products, and what is as large and cheap to have from them. With their numbers of elements."""
    nodes = list(nodes)
    return _derived(nodes, _is_large_product, spread_values(nodes)) if any(map(_is_large_product, nodes)) else {}


def spread_values(nodes: list[Node]) -> dict[Node, int]:
    """Those that are cheaply made from nothing or from little, as a mask is from positions."""
    return _derived(nodes, _is_spread, {})


def _derived(nodes: list[Node], is_root: Callable[[Node], bool], free: Collection[Node]) -> dict[Node, int]:
    """It ends at another result as large, such as a residual stream, which would have to be saved instead."""
    found: dict[Node, int] = {}
    for node in filter(count, nodes):
        sources = [source for source in _sources(node) if source not in free or source in found]
        is_as_large = any(count(node) >= found[source] for source in sources if source in found)
        others = (x for x in sources if x not in found and x.op != "placeholder" and _first(x).itemsize > 1)
        if (is_as_large and is_fusible(node) and all(count(x) < count(node) for x in others)) or is_root(node):
            found[node] = count(node)
    return found


def _sources(node: Node) -> list[Node]:
    return list(filter(count, node.all_input_nodes))


def _is_spread(node: Node) -> bool:
    is_made = str(getattr(node.target, "overloadpacket", "")).startswith("aten.new_")
    return is_fusible(node) and (is_made or count(node) >= LEAST_GROWTH * sum(map(count, _sources(node))))


def _first(node: Node) -> torch.Tensor:
    return next(tensors_in(node.meta["val"]))


def count(node: Node) -> int:
    return next((torch_private.hint(x.numel()) for x in tensors_in(node.meta.get("val"))), 0)


def _is_large_product(node: Node) -> bool:
    if node.target not in PRODUCTS:
        return False
    a, b = (each for each in node.args if isinstance(each, Node))
    is_short = _first(a).dtype in HALVES and statically_known_true(_first(a).shape[-1] <= LONGEST_SUM)
    return is_short and count(node) >= LEAST_GROWTH * (count(a) + count(b))
