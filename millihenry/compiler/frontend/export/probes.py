"""Finds the calls for which a traced program is not the model, by tracing the model again on other arguments.

PyTorch traces a dynamic size as if it were at least 2, and a dictionary in its example's order, and records neither.
So `if x.size(0) == 1`, `x.squeeze()`, `x[:2]` and `torch.cat([*d.values()])` are decided for good. Nothing is run here:
a call is admitted if both traces apply the same operators to the same shapes.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from millihenry.compiler.frontend.export import export_private
from millihenry.compiler.frontend.fx.extents import memory_order
from millihenry.compiler.frontend.fx.storage import nodes_in, tensors_in
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.runtime import trees

aten = torch.ops.aten
Sizes = Mapping[sympy.Symbol, int]
Retrace = Callable[[Sequence[Any], dict[str, Any]], ExportedProgram]

# Python's bindings leave these out where they would change nothing, which depends on sizes and strides.
_OPTIONAL = (aten.alias, aten.contiguous, aten.expand, aten.slice, aten.to)


def unfaithful_sizes(
    exported: ExportedProgram, retrace: Retrace | None, small: Mapping[sympy.Symbol, range]
) -> list[Sizes]:
    """Tries each of the `small` values alone, and then all the ones together."""
    probes = [{symbol: value} for symbol, values in small.items() for value in values]
    found: list[Sizes] = [sizes for sizes in probes if not _is_faithful(exported, retrace, sizes)]
    ones = {symbol: 1 for symbol, values in small.items() if 1 in values and {symbol: 1} not in found}
    return [*found, ones] if len(ones) > 1 and not _is_faithful(exported, retrace, ones) else found


def depends_on_order(exported: ExportedProgram, retrace: Retrace) -> bool:
    """Of the keys of the dictionaries among the arguments."""

    def rotated(tree: Any) -> Any:
        def rotate(x: Any) -> Any:
            items = [(key, rotated(member)) for key, member in x.items()]
            return type(x)(items[1:] + items[:1])

        return pytree.tree_map_only(_is_dictionary, rotate, tree, is_leaf=_is_dictionary)

    args, kwargs = _arguments(exported, {})
    other = rotated(args), {name: rotated(x) for name, x in kwargs.items()}
    return _paths(other) != _paths((args, kwargs)) and not _is_faithful(exported, retrace, {}, other)


def _is_dictionary(x: Any) -> bool:
    return type(x).__name__ in ("dict", "OrderedDict")


def _paths(tree: Any) -> list[str]:
    return [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree)]


def _at(x: Any, sizes: Sizes) -> Any:
    """A symbolic number's value, with the other sizes as in the example. One that depends on data has none."""
    if not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x
    return export_private.value_at(x, sizes)


def _arguments(exported: ExportedProgram, sizes: Sizes) -> Any:
    def blank(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return _at(x, sizes)
        return torch.empty_permuted(_shapes(x, sizes)[0], memory_order(x), dtype=x.dtype, device=x.device)

    return pytree.tree_unflatten(map(blank, export_private.user_inputs(exported)), exported.call_spec.in_spec)


def _is_faithful(exported: ExportedProgram, retrace: Retrace | None, sizes: Sizes, arguments: Any = None) -> bool:
    """With no model to trace again, the program stands for it."""
    if not all(_holds_at(node, sizes) for node in nodes_in(exported.graph_module)):
        return False
    if retrace is None:
        return True
    example, numbers = _arguments(exported, sizes), dict[str, int]()
    with export_private.quietly():
        try:
            other = retrace(*(arguments or example))
        except Exception:  # the model itself refuses them
            return False
    return _meaning(exported, example, sizes, numbers) == _meaning(other, arguments or example, {}, numbers)


def _holds_at(node: Any, sizes: Sizes) -> bool:
    """Whether an operator that looks at sizes itself still does what was traced."""

    def blank(source: Node) -> Any:
        x = source.meta["val"]
        return torch.empty(_shapes(x, sizes)[0], dtype=x.dtype, device="meta") if torch.is_tensor(x) else _at(x, sizes)

    packet, shapes = getattr(node.target, "overloadpacket", None), _shapes(node.meta.get("val"), sizes)
    if "upsample" in str(packet):  # its scale divides by the size less one
        return all(isinstance(size, int) or _at(size, sizes) not in (0, 1) for size in node.meta["val"].shape[2:])
    if not getattr(node.target, "is_view", False) or packet in (aten.to, aten.as_strided):
        return True
    if any(free_unbacked_symbols(x.meta["val"]) for x in (node, *node.all_input_nodes)):
        return True
    args, kwargs = map_arg((node.args, node.kwargs), blank)
    try:
        return _shapes(node.target(*args, **kwargs), sizes) == shapes
    except (IndexError, RuntimeError):
        return False


def _meaning(exported: ExportedProgram, arguments: Any, sizes: Sizes, numbers: dict[str, int]) -> Any:
    """The results and the effects, as numbers that two programs share wherever they compute the same."""

    def number(*description: Any) -> str:
        return f"#{numbers.setdefault(repr(description), len(numbers))}"

    def describe(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        found: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in module.graph.nodes:
            if isinstance(known := _at(node.meta.get("val"), sizes), int | float):
                found[node] = known
            elif node.op == "get_attr":
                found[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                found[node] = call(node, *map_arg((node.args, node.kwargs), found.__getitem__))
        return pytree.tree_leaves(map_arg(module.graph.output_node().args, found.__getitem__))

    def call(node: Node, args: Any, kwargs: Any) -> Any:
        if bodies := [position for position, x in enumerate(args) if isinstance(x, GraphModule)]:
            operands = pytree.tree_leaves(args[bodies[-1] + 1 :])  # with dynamic sizes there are more
            if node.target is torch.ops.higher_order.cond and isinstance(args[0], int):
                return describe(args[1 if args[0] else 2], operands)
            args = [describe(x, operands) if isinstance(x, GraphModule) else x for x in args[: bodies[-1] + 1]]
        elif node.target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        elif _changes_nothing(node, sizes):
            return args[0]
        result = number(str(node.target), _essential(node, args, kwargs, sizes), _kinds(node, sizes))
        effects.extend([result] * (node.is_impure(impure_random=False) and "assert" not in str(node.target)))
        return result

    effects: list[str] = []
    paths, names = iter(_paths(arguments)), list[Any]()
    for each in exported.graph_signature.input_specs:
        if "lifted_tensor" in (each.target or ""):  # a literal, whose name is only a count
            names.append(exported.constants[each.target].tolist())  # type: ignore[index, union-attr]
        else:
            names.append(next(paths) if each.kind is InputKind.USER_INPUT else each.target)
    outputs = describe(exported.graph_module, list(map(number, names)))
    result = trees.from_spec(exported.call_spec.out_spec, itertools.repeat(trees.LEAF))
    return dict(zip(trees.paths(result, ""), outputs, strict=False)), effects


def _shapes(value: Any, sizes: Sizes) -> list[list[Any]]:
    return [[_at(size, sizes) for size in x.shape] for x in tensors_in(value)]


def _kinds(node: Any, sizes: Sizes) -> list[Any]:
    return [(x.dtype, x.device, _shapes(x, sizes)) for x in tensors_in(node.meta.get("val"))]


def _changes_nothing(node: Any, sizes: Sizes) -> bool:
    is_optional = getattr(node.target, "overloadpacket", None) in _OPTIONAL
    return is_optional and _kinds(node, sizes) == _kinds(node.args[0], sizes)


def _essential(node: Any, args: Any, kwargs: Any, sizes: Sizes) -> Any:
    """Models turn `is_causal` off for a single token, to which it makes no difference."""
    is_attention = node.target is aten.scaled_dot_product_attention.default
    if is_attention and _shapes(node.args[1].meta["val"], sizes)[0][-2] == 1:
        return (*args, *(None, 0.0)[len(args) - 3 :])[:5], {k: x for k, x in kwargs.items() if k != "is_causal"}
    return args, kwargs
