"""Keeps the checks of an operator whose result nothing uses, such as a lookup with a bad index.

AOTAutograd would drop the operator. An assertion that says nothing holds it in the graph until it is lowered. Then the
passes drop its stores, and its checks remain.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import tensors_in


def keep_unused_checks(module: GraphModule) -> None:
    live = {module.graph.output_node()}
    kept = _bases(module.graph.find_nodes(op="placeholder"))  # the tensors in which a write would be seen
    for node in reversed(list(module.graph.nodes)):
        if not live.isdisjoint(node.users):
            live.add(node)
        elif _may_fail(node) and (result := _lost_result(node, kept)) is not None:
            with module.graph.inserting_after(node):
                module.graph.call_function(torch.ops.aten._assert_tensor_metadata.default, (result,))
            live.add(node)
        if node in live:
            kept |= _bases(node.all_input_nodes)
    module.recompile()


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _bases(nodes: Iterable[Node]) -> set[int]:
    """The identities of their tensors, or of those that they are views of."""
    return {id(x if x._base is None else x._base) for node in nodes for x in tensors_in(_value(node))}


def _may_fail(node: Node) -> bool:
    """Indices, labels and divisors that can fail are all integers. A size that depends on data may be the wrong one."""
    given = (x for source in node.all_input_nodes for x in tensors_in(_value(source)))
    return "unbacked_bindings" in node.meta or any(x.dtype in (torch.int32, torch.int64) for x in given)


def _lost_result(node: Node, kept: set[int]) -> Node | None:
    """The node itself, or the tensor that it writes in place unless something else keeps that."""
    first = node.all_input_nodes[0]
    result = first if node.target is operator.setitem or _value(node) is _value(first) else node
    value = _value(result)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or torch_private.is_wrapper_subclass(value):
        return None
    return None if result is first and _bases([result]) <= kept else result
