"""Gets a combine function through Dynamo as a graph, with everything that it closes over turned into arguments.

Dynamo traces one call of the function, on sample slices, as the body of a higher-order operator. When that operator
runs, it scans with the body in place of calling it. Any back end can compile the result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.scans.pointwise import scan_leaves
from millihenry.compiler.frontend.scans.tree import Step


def traced_scan(step: Step, xs: Sequence[Tensor], mode: str) -> list[Tensor]:
    samples = [x.sum(0, dtype=x.dtype) for x in (*xs, *xs)]  # never computed; there is one at length 0 too
    return torch_private.bypass_dynamo(functools.partial(_scanning, mode), lambda: _marker(xs, samples, step(*samples)))


@torch.compiler.allow_in_graph
def _marker(xs: Sequence[Tensor], samples: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Shows which of the body's nodes are which, and tells Dynamo what the scan's results look like."""
    return [torch.add(x, result) for x, result in zip(xs, results, strict=True)]


def _scanning(mode: str, body: GraphModule) -> Callable[..., tuple[Tensor, ...]]:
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
