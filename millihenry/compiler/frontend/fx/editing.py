"""Adds operators to an ATen graph, with the values that eager would give them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend import decompositions, torch_private
from millihenry.compiler.frontend.fx.storage import is_alias, tensors_in


def added(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """One operator. It comes just before `like`, whose line of source and whose tags it takes."""
    with like.graph.inserting_before(like):
        new = like.graph.call_function(target, args, kwargs)
    new.meta = dict(like.meta)
    new.meta["val"] = evaluated(new)
    return new


def evaluated(node: Any) -> Any:
    with torch_private.computing_with(next(tensors_in(node.meta["val"]))):
        return _called(node)


def _called(node: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return node.target(*args, **kwargs)


def traced(like: Node, function: Callable[..., Any], *args: Node) -> Any:
    """As `added`, for all the operators of a function of tensors. Gives the nodes of its results."""
    return inlined(like, trace(like, function, *args), *args)


def trace(like: Node, function: Callable[..., Any], *args: Node) -> Graph:
    with torch_private.computing_with(next(tensors_in(like.meta["val"]))):
        graph = make_fx(function, decompositions.table())(*(node.meta["val"].detach() for node in args)).graph
    graph.eliminate_dead_code()
    return graph


def revalue(like: Node, graph: Graph, *args: Node) -> None:
    """Gives a trace new values, for other arguments of the same layouts: their storages tell what is an alias."""
    with torch_private.computing_with(next(tensors_in(like.meta["val"]))):
        for placeholder, node in zip(graph.find_nodes(op="placeholder"), args, strict=True):
            placeholder.meta["val"] = node.meta["val"].detach()
        for node in (node for node in graph.nodes if node.op == "call_function"):
            node.meta["val"] = _called(node)


def inlined(like: Node, graph: Graph, *args: Node) -> Any:
    copies = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
    later = like.next if like in args else like
    for node in (node for node in graph.nodes if node.op == "call_function"):
        with like.graph.inserting_before(later):
            copies[node] = like.graph.node_copy(node, copies.__getitem__)
        copies[node].meta = like.meta | {"val": node.meta["val"]}
    return map_arg(graph.output_node().args[0], copies.__getitem__)


def recompute(node: Node) -> None:
    """Has the backward compute it again, unless a checkpoint has decided that."""
    if "recompute" not in node.meta:
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": node.meta.get("ac_graph_id", 0)}


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def joined_dim(cat: Any) -> int:
    """Counted from the front."""
    return torch_private.arguments_of(cat)["dim"] % cat.meta["val"].ndim


def only_moves(node: Node) -> bool:
    """Whether it has just the elements of its first argument, or some of them."""
    return node.target is torch.ops.aten.clone.default or (
        is_alias(node) and node.target is not torch.ops.aten.view.dtype
    )


def transposed(node: Any) -> Any:
    """The node whose last two dimensions it swaps, if that is all that it does."""
    rank, name = node.meta["val"].ndim, str(node.target)
    if name == "aten.permute.default":
        swaps = [dim % rank for dim in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2]
    else:
        swaps = name == "aten.transpose.int" and {dim % max(rank, 1) for dim in node.args[1:]} == {rank - 2, rank - 1}
    return node.args[0] if swaps or name == "aten.t.default" else None
