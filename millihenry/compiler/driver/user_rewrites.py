"""Runs a user's rewrite of the FX graph, and repairs what the compiler needs of the graph afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from millihenry.compiler.frontend.fx.storage import modules_in, tensors_in

EXAMPLE = "example_value"  # where Dynamo keeps a node's fake result


def run_rewrite(rewrite: Callable[[GraphModule], Any], root: GraphModule) -> None:
    """On the graph and on those nested in it, the innermost first."""
    for module in reversed(modules_in(root)):
        known = {node: (node.op, node.target, node.args, node.kwargs) for node in module.graph.nodes}
        inputs = module.graph.find_nodes(op="placeholder")
        if isinstance(result := rewrite(module), GraphModule) and result is not module:
            raise TypeError("a rewrite changes the module that it is given, and does not return another")
        if module.graph.find_nodes(op="placeholder") != inputs:
            raise ValueError("a rewrite must keep the graph's placeholders, which are Dynamo's inputs")
        for node in [node for node in module.graph.find_nodes(op="get_attr") if node not in known]:
            _as_constant(module, node)
        module.graph.lint()
        module.recompile()
        changed = {n for n in module.graph.nodes if known.get(n) != (n.op, n.target, n.args, n.kwargs)}
        _describe(module, changed)


def _as_constant(module: GraphModule, node: Node) -> None:
    """Tracing takes a real tensor only as it does the data of `torch.tensor`: as no buffer, and through a copy."""
    path, _, name = str(node.target).rpartition(".")
    if isinstance(x := getattr(owner := module.get_submodule(path), name), torch.Tensor):
        if x.requires_grad:
            raise ValueError(f"{node.target} requires a gradient, but a tensor that a rewrite adds is a constant")
        delattr(owner, name)
        setattr(owner, name, x.detach())
        with module.graph.inserting_after(node):
            copy = module.graph.call_function(torch.ops.aten.lift_fresh_copy.default, (node,))
        node.replace_all_uses_with(copy, lambda user: user is not copy)


def _describe(module: GraphModule, changed: set[Node]) -> None:
    """Gives each new or changed node its fake result. An exported graph has none, and needs none."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    interpreter.env = {node: node.meta[EXAMPLE] for node in module.graph.nodes if EXAMPLE in node.meta}
    modes = (getattr(x, "fake_mode", None) for value in interpreter.env.values() for x in tensors_in(value))
    if (mode := next(filter(None, modes), None)) is None:
        return
    for node in (node for node in module.graph.nodes if node in changed and node.op != "output"):
        if all(source in interpreter.env for source in node.all_input_nodes):
            with mode:
                interpreter.env[node] = interpreter.run_node(node)
            if node.op != "get_attr":
                node.meta[EXAMPLE] = interpreter.env[node]
