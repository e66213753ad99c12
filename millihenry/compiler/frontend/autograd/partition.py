"""Splits a joint graph into a forward and a backward, and decides what the one saves for the other."""

import collections
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd import partition_private
from millihenry.compiler.frontend.autograd.channels_last import save_channels_last
from millihenry.compiler.frontend.autograd.min_cut import choose_saved
from millihenry.compiler.frontend.autograd.recomputation import is_built_in, is_cheap, is_random
from millihenry.compiler.frontend.fx.storage import DONATED, READ_STORAGE, escaping, is_alias, owner, written_inputs
from millihenry.compiler.frontend.lower.unrounded import UNROUNDED
from millihenry.runtime.torch_private import has_saved_tensor_hooks

aten = torch.ops.aten


def split(joint: GraphModule, visible: int, parameters: Collection[int]) -> tuple[GraphModule, GraphModule]:
    """The first `visible` outputs are the forward's. `parameters` are the positions of the inputs that stay put."""
    graph = joint.graph
    graph.eliminate_dead_code()
    _merge_equal_nodes(graph)
    partition_private.settle_tags(joint)
    inputs, written = graph.find_nodes(op="placeholder"), {node.name for node in written_inputs(graph).values()}
    chosen = choose_saved(graph, visible, {inputs[position] for position in parameters})
    saved = list(dict.fromkeys(each for node in chosen for each in _saved_in_place_of(node)))
    forward, backward = partition_private.extract(joint, saved, visible)
    _save_before_writes(forward.graph, backward.graph, visible, written)
    if not has_saved_tensor_hooks():  # AOTAutograd may yet put those between the two
        spare = _used_once(forward.graph, visible)
        for node in backward.graph.find_nodes(op="placeholder"):
            node.meta = node.meta | ({DONATED: True} if node.name in spare else {})
        save_channels_last(forward, backward, spare)
    return forward, backward


def _merge_equal_nodes(graph: Graph) -> None:
    """A backward often repeats its forward's work. An output keeps its own storage, as in eager."""
    first, outputs = dict[str, Node](), escaping(graph)
    outputs |= {node.all_input_nodes[0] for node in outputs if node.target is operator.getitem}
    for node in list(graph.nodes):
        target: Any = node.target
        if isinstance(target, torch_private.OpOverload) and target._schema.is_mutable:
            first.clear()  # what follows may see the write
        elif node.users and node not in outputs and _is_repeatable(node):
            same = first.setdefault(f"{target}{node.args}{node.kwargs}{UNROUNDED in node.meta}", node)
            if same is not node:
                node.replace_all_uses_with(same)
                graph.erase_node(node)


def _is_repeatable(node: Node) -> bool:
    is_unique = is_random(node) or node.meta.get("unbacked_bindings") or node.target is aten.empty.memory_format
    return (is_built_in(node) or is_cheap(node)) and not is_unique


def _saved_in_place_of(node: Node) -> list[Node]:
    """For a view of an input, the input and the view's sizes, which spares each call an alias."""
    base, sizes = node, []
    while is_alias(base) and base.target not in READ_STORAGE and not base.meta.get("unbacked_bindings"):
        base, *more = base.all_input_nodes
        sizes += more
    return [base, *sizes] if base.op == "placeholder" else [node]


def _save_before_writes(forward: Graph, backward: Graph, visible: int, written: set[str]) -> None:
    """Saves copies of the `written` inputs, from whose old values the partitioner may recompute others.

    One that the backward writes must itself be saved.
    """
    updates = backward.find_nodes(op="call_function", target=aten.copy_.default)
    written = written - {update.all_input_nodes[0].name for update in updates}
    output: Any = forward.output_node()
    results = list(output.args[0])
    for n, node in enumerate(results[visible:], visible):
        if owner(node).name in written:
            with forward.inserting_after(node):
                results[n] = forward.call_function(aten.clone.default, (node,))
            results[n].meta["val"] = node.meta["val"]
    output.args = (tuple(results),)


def _used_once(forward: Graph, visible: int) -> set[str]:
    """The names of the outputs after the `visible` ones whose storage nothing else holds."""
    outputs: Any = forward.output_node().args[0]
    holders = collections.Counter(owner(node) for node in outputs if isinstance(node, Node))
    return {node.name for node in outputs[visible:] if holders[owner(node)] == 1 and _is_fresh(owner(node))}


def _is_fresh(node: Node) -> bool:
    maker: Any = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_built_in(maker) and not maker.target._schema.is_mutable and isinstance(node.meta.get("val"), torch.Tensor)
