"""Gets a combine function through Dynamo as a graph, with everything that it closes over turned into arguments.

Dynamo traces one call of the function, on sample slices, as the body of a higher-order operator. When that operator
runs, it scans with the body in place of calling it. Any back end can compile the result.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.scans.pointwise import refuse_unless_pointwise, scan_leaves
from millihenry.compiler.frontend.scans.tree import Step, tree_scan


def eager_scan(step: Step, xs: Sequence[Tensor], mode: str) -> list[Tensor]:
    if mode == "pointwise":
        refuse_unless_pointwise(step, xs, ())
    return tree_scan(step, xs)


def traced_scan(step: Step, xs: Sequence[Tensor], mode: str) -> list[Tensor]:
    samples = [x.sum(0, dtype=x.dtype) for x in (*xs, *xs)]  # never computed; there is one at length 0 too

    def body() -> list[Tensor]:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo met something in `step` that breaks the graph
            return eager_scan(step, xs, mode)
        return _marker(xs, samples, step(*samples))

    return torch_private.bypass_dynamo(functools.partial(_scanning, mode), body)


@torch.compiler.allow_in_graph
def _marker(xs: Sequence[Tensor], samples: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Shows which of the body's nodes are which, and tells Dynamo what the scan's results look like."""
    return [torch.add(x, result) for x, result in zip(xs, results, strict=True)]


def _scanning(mode: str, body: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    if not isinstance(body, GraphModule):
        return body
    (marker,) = body.graph.find_nodes(op="call_function", target=_marker)
    xs, samples, results = marker.args
    inputs = list(body.graph.find_nodes(op="placeholder"))
    extras = [node for node in inputs if node not in samples and {*node.users} - {marker}]
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in (*samples, *extras)}
    for node in itertools.takewhile(lambda node: node is not marker, body.graph.nodes):
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    step = GraphModule(body, graph)

    def run(*args: Any) -> tuple[Tensor, ...]:
        given = dict(zip(inputs, args, strict=True))
        return tuple(scan_leaves(step, [given[node] for node in xs], [given[node] for node in extras], mode))

    return run


def split_invariants(step: GraphModule, count: int) -> tuple[GraphModule, GraphModule]:
    """The part that needs none of the first `count` arguments, and the rest, which takes those and then its results."""
    nodes = list(step.graph.nodes)
    varying = {*nodes[:count], nodes[-1]}
    for node in nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    shared = [node for node in nodes if node not in varying and not varying.isdisjoint(node.users)]
    before, rest = Graph(), Graph()
    copies: dict[Node, Node] = {}
    for node in (node for node in nodes if node not in varying):
        copies[node] = before.node_copy(node, copies.__getitem__)
    before.output([copies[node] for node in shared])
    for node in (*nodes[:count], *shared):
        copies[node] = rest.placeholder(node.name)
        copies[node].meta = node.meta
    for node in (node for node in nodes[count:] if node in varying):
        copies[node] = rest.node_copy(node, copies.__getitem__)
    return GraphModule(step, before), GraphModule(step, rest)
