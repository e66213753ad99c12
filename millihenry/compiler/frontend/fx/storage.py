"""Where the nodes of an FX graph are stored in eager, and which of them share a storage."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from millihenry.compiler.frontend import torch_private

aten = torch.ops.aten

# Marks a view that stands in for a tensor with a storage of its own, whose strides its `meta["val"]` has.
STANDS_ALONE = "millihenry_stands_alone"
DONATED = "millihenry_donated"  # marks a saved tensor that the backward may write over

READ_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
# These clone their first argument's whole storage, and keep its strides and offset.
_CLONE_STORAGE = (
    aten.as_strided_scatter.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.copy.default,
)
# What functionalization undoes a mutated view with, given the same arguments.
_INVERSES: dict[Any, Any] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.transpose.int: aten.transpose.int,
    aten.t.default: aten.t.default,
}


def tensors_in(eager: Any) -> Iterator[torch.Tensor]:
    if isinstance(eager, torch.Tensor):
        yield eager
    elif isinstance(eager, list | tuple):
        for member in eager:
            yield from tensors_in(member)


def modules_in(root: GraphModule) -> list[GraphModule]:
    """Itself, and the bodies of its higher-order operators."""
    return [each for each in root.modules() if isinstance(each, GraphModule)]


def nodes_in(root: GraphModule) -> Iterator[Node]:
    """Those of nested graphs too."""
    return (node for module in modules_in(root) for node in module.graph.nodes)


def is_used(node: Node, slot: int) -> bool:
    """Whether anything reads that member of its results."""
    return any(user.target is not operator.getitem or (user.args[1] == slot and user.users) for user in node.users)


def device_of(graph: Graph) -> torch.device:
    devices = (x.device for node in graph.nodes for x in tensors_in(node.meta.get("val")))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def is_alias(node: Node) -> bool:
    """Whether the node shares the storage of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0].target)
    return is_view(node.target) and STANDS_ALONE not in node.meta


def escaping(graph: Graph) -> set[Node]:
    """The nodes whose storage an output holds."""
    found = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in found and is_alias(node):
            found.add(node.all_input_nodes[0])
    for node in graph.nodes:
        if is_alias(node) and node.all_input_nodes[0] in found:
            found.add(node)
    return found


def owner(node: Node) -> Node:
    """The node that made the storage."""
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def written_inputs(graph: Graph) -> dict[Node, Node]:
    """From each input's new value to the input."""
    updates: Any = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {update.args[1]: update.args[0] for update in updates} | torch_private.written_outside(graph)


def return_views_of_inputs(module: GraphModule) -> None:
    """Makes a returned view of an input's new value a view of the input itself.

    AOTAutograd applies the view's strides and offset to the input, whose layout the new value need not have. This also
    lets that value be stored just once.
    """
    graph, moved = module.graph, written_inputs(module.graph)
    if not moved:
        return
    output: Any = graph.output_node()
    returned = escaping(graph)
    with graph.inserting_before(output):
        for node in [node for node in graph.nodes if node in returned and is_alias(node)]:
            if node not in moved and node.all_input_nodes[0] in moved:
                moved[node] = view = graph.node_copy(node, lambda source: moved.get(source, source))
                if not statically_known_true(sym_eq(*map(_strides_of_base, (node, view)))):
                    args, kwargs = map_arg((view.args, view.kwargs), lambda source: source.meta["val"])
                    view.meta["val"] = view.target(*args, **kwargs)  # type: ignore[operator]
    results = enumerate(output.args[0])
    output.args = (tuple(moved.get(x, x) if torch_private.is_users_output(graph, n) else x for n, x in results),)


def _strides_of_base(view: Node) -> list[Any]:
    return [x.stride() for x in tensors_in(view.all_input_nodes[0].meta["val"])]


def storage_keepers(graph: Graph) -> set[Node]:
    """The nodes that must keep a whole storage, since `as_strided` may read what their results do not show."""
    observed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in READ_STORAGE or (node in observed and (is_alias(node) or node.target in _CLONE_STORAGE)):
            observed.add(node.all_input_nodes[0])
    partial: set[Node] = set()  # may show only a part of their storage
    for node in (node for node in graph.nodes if node in observed):
        inherits = (is_alias(node) or node.target in _CLONE_STORAGE) and node.all_input_nodes[0] in partial
        has_gaps = node.target in _CLONE_STORAGE and not fills_storage(node.meta["val"])
        if inherits or has_gaps or node.op != "call_function":
            partial.add(node)
    reinterpreting = {node for node in observed if node.target is aten.view.dtype}
    # An index map places a view by its elements, so it cannot say where an empty one starts.
    empty = {node for node in observed if is_alias(node) and any(map(_is_empty, tensors_in(node.meta["val"])))}
    return {node for node in partial if node.target in _CLONE_STORAGE} | reinterpreting | empty


def _is_empty(eager: torch.Tensor) -> bool:
    return statically_known_true(eager.numel() == 0)


def written_back(view: Node, changed: Node) -> Node | None:
    """Given the node for a mutated view's new value, the one for its base's, if the graph plainly shows it."""
    while is_alias(view):
        if len(changed.users) != 1:
            return None
        base, (undo,) = view.all_input_nodes[0], changed.users
        if view.target is undo.target is aten.view.default:
            undoes = statically_known_true(sym_eq(undo.meta["val"].shape, base.meta["val"].shape))
        else:
            tensors = (changed,) if view.target is undo.target else (base, changed)
            undoes = _INVERSES.get(view.target) is undo.target and undo.args == (*tensors, *view.args[1:])
        if not undoes:
            return None
        view, changed = base, undo
    return changed


def fills_storage(eager: torch.Tensor) -> bool:
    return statically_known_true(eager.untyped_storage().nbytes() == eager.numel() * eager.element_size())


def is_view(operator: Any) -> bool:
    """Whether the results share the first argument's storage."""
    if not isinstance(operator, torch_private.OpOverload):
        return False
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default
