"""From a model to one program for a GPU, through `torch.export`, on a machine that need not have one."""

import copy
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from millihenry.compiler.frontend import aot_private, decompositions, torch_private
from millihenry.compiler.frontend.export import export_private, probes
from millihenry.compiler.frontend.export.assignments import keeping_assignments
from millihenry.compiler.frontend.export.attention import NotingBackends, keep_attention_whole, with_masks_as_given
from millihenry.compiler.frontend.fx.extents import memory_order
from millihenry.compiler.frontend.fx.storage import READ_STORAGE, fills_storage, is_alias, nodes_in
from millihenry.compiler.frontend.mutation.writes import Writes
from millihenry.compiler.frontend.stages import JOINT_REWRITES, REWRITES, Stages
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.compiler.passes import everywhere
from millihenry.ir.index.atoms import leaves_of
from millihenry.ir.program import Call, Opaque, Operand, Program
from millihenry.runtime import archive, trees
from millihenry.runtime.layouts import refuse_shared, span

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
DEVICE = Opaque("running_device")
_CONSTANTS = (type(None), bool, int, float, str)

StagesFor = Callable[[GraphModule, Sequence[Any]], Stages]  # of a module and its inputs


@dataclass(frozen=True)
class Exported:
    """The program takes the leaves of the arguments, and then the state."""

    program: Program
    positional: list[str]
    arguments: dict[str, trees.Tree]
    result: trees.Tree
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)  # Python, with the name of each size in braces
    examples: list[Any] | None = None  # of the leaves
    device: torch.device = torch.device("cpu")  # that it was traced on
    defaults: dict[str, Any] = field(default_factory=dict)
    addressed: Sequence[int] = ()  # the leaves whose strides decide the result, so that no copy can stand for them
    originals: dict[str, torch.Tensor] = field(default_factory=dict)  # of which the state is a copy
    keys: dict[str, str | None] = field(default_factory=dict)  # of the model's `state_dict()`, and their state
    derived: Sequence[str] = ()  # what the program takes after the state


class _Function(torch.nn.Module):
    """It holds the modules that the function uses. Tracing would otherwise write to their real buffers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        inner = inspect.unwrap(getattr(function, "func", function))
        used = {"self": getattr(function, "__self__", getattr(inner, "__self__", None))}
        if inspect.isfunction(inner):
            scope = inspect.getclosurevars(inner)
            used |= {**scope.globals, **scope.nonlocals}
        for name, x in used.items():
            if isinstance(x, torch.nn.Module) and not hasattr(self, name):
                self.add_module(name, x)
        is_native = inspect.isbuiltin(function)  # as torch.sin is, which has no signature
        self.forward = (lambda *args, **kwargs: function(*args, **kwargs)) if is_native else function


def trace(model: Any, args: Any, kwargs: dict[str, Any] | None, dynamic_shapes: Any, stages_for: StagesFor) -> Exported:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError("an ExportedProgram has its dynamic shapes already: give them to torch.export.export")
        return _trace(model, stages_for, strict=False, retrace=None)
    if isinstance(model, Graph):
        model = GraphModule(model.owning_module or torch.nn.Module(), copy.deepcopy(model))
    if not callable(model):
        raise TypeError(f"export takes a module, a function, an FX graph or an ExportedProgram, not {model!r:.80}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"the example arguments must be a tuple, such as (x,), not a {type(args).__name__}")
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    args, kwargs = pytree.tree_map_only(torch.Tensor, _dense_copy, (tuple(args), kwargs or {}))
    exported = _export(module, args, kwargs, dynamic_shapes)
    strict = any(getattr(dim, "min", None) == export_private.LEAST_TRACED for dim in pytree.tree_leaves(dynamic_shapes))
    traced = _trace(exported, stages_for, strict, functools.partial(_export, module))
    if probes.depends_on_order(exported, functools.partial(_export, module)):
        traced = replace(traced, arguments={name: trees.ordered(tree) for name, tree in traced.arguments.items()})
    parameters = [*inspect.signature(module.forward).parameters.values()]
    later = [each.name for each in parameters[len(args) :] if each.kind is each.POSITIONAL_OR_KEYWORD]
    defaults = {each.name: each.default for each in parameters if type(each.default) in _CONSTANTS}
    return replace(traced, positional=traced.positional + later, defaults=defaults)


def _export(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    with torch.no_grad(), export_private.with_prefixed_arguments(), NotingBackends(), keeping_assignments(module):
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)


def _order(x: torch.Tensor) -> list[int]:
    """The dimensions, outermost first. A tensor that repeats elements counts as row-major."""
    return list(range(x.ndim)) if 0 in map(torch_private.hint, x.stride()) or x.is_contiguous() else memory_order(x)


def _dense_copy(x: torch.Tensor) -> torch.Tensor:
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise TypeError("an artifact takes only dense tensors, not sparse, nested or quantized ones: convert it first")
    return torch.empty_permuted(x.shape, _order(x), dtype=x.dtype, device=x.device).copy_(x.detach())


def _trace(exported: ExportedProgram, stages_for: StagesFor, strict: bool, retrace: probes.Retrace | None) -> Exported:
    signature, sizes = exported.module_call_graph[0].signature, export_private.Sizes(exported.range_constraints)
    assert signature is not None
    unlifted, real_names = export_private.plain_module(exported)
    values = [node.meta.get("val") for node in unlifted.graph.find_nodes(op="placeholder")]
    varies = [isinstance(x, torch.Tensor | torch.SymInt) for x in values]
    module, weights = _lifted(unlifted, real_names)
    state = {name: _dense_copy(x) for name, x in weights.items()}

    def fake(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return sizes.like(x)
        shape, order = list(map(sizes.like, x.shape)), _order(x)
        with sizes.mode:
            return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)

    leaves = [fake(x) if varying else x for x, varying in zip(values, varies, strict=True)]
    sizes.assume_guards(exported, leaves)
    fakes = list(itertools.compress(leaves, varies))
    inputs = fakes + list(map(fake, state.values()))
    small: dict[Any, range] = {}
    addressed = _addressed(module)
    program, device = _lowered(module, inputs, stages_for, lambda: small.update(sizes.widen(strict)))
    program = with_masks_as_given(program, len(fakes))
    _check_copies(weights, program, [position - len(fakes) for position in addressed])
    names = {}
    for x, operand in zip(fakes, program.inputs, strict=False):
        for size, index in zip(getattr(x, "shape", [x]), getattr(operand, "shape", [operand]), strict=True):
            if len(symbols := export_private.expression(size).free_symbols) == len(atoms := leaves_of(index)) == 1:
                names[symbols.pop()] = f"{{{atoms[0].name}}}"
    given = (trees.LEAF if varying else {"constant": x} for x, varying in zip(values, varies, strict=True))
    by_position, by_name = trees.from_spec(signature.in_spec, given)["children"]
    count = len(by_position["children"])
    positional = (signature.forward_arg_names or [f"arg_{n}" for n in range(count)])[:count]
    arguments = zip(positional + by_name["keys"], by_position["children"] + by_name["children"], strict=True)
    result = trees.from_spec(signature.out_spec, itertools.repeat(trees.LEAF))
    examples = None
    if exported.example_inputs is not None:
        flat = pytree.tree_leaves(pytree.tree_map_only(torch.Tensor, _dense_copy, exported.example_inputs))
        examples = [x for x, varying in zip(flat, varies, strict=True) if varying]
    conditions = list(dict.fromkeys(sizes.assumptions(names)))
    named = {symbol: names.get(export_private.expression(sizes.made[symbol])) for symbol in small}
    for each in probes.unfaithful_sizes(exported, retrace, {k: small[k] for k in small if named[k]}):
        conditions.append(" or ".join(f"{named[symbol]} != {value}" for symbol, value in each.items()))
    traced = Exported(program, positional, dict(arguments), result, state, conditions, examples, device)
    stored = {identity(x): name for name, x in weights.items()}
    keys = {key: stored.get(identity(x)) for key, x in exported.state_dict.items()}
    return replace(traced, addressed=[n for n in addressed if n < len(fakes)], originals=weights, keys=keys)


def identity(x: torch.Tensor) -> Hashable:
    """Equal for tied weights."""
    if x.layout != torch.strided or x.is_nested:
        return id(x)
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _check_copies(weights: dict[str, torch.Tensor], program: Program, addressed: Sequence[int]) -> None:
    """The artifact holds a dense copy of each weight, apart from the others."""
    operands = program.inputs[len(program.inputs) - len(weights) :]
    for position, (name, x) in enumerate(weights.items()):
        if position in addressed and not (fills_storage(x) and span(x) == x.numel()):
            raise ValueError(f"as_strided reads {name}, which is only a view of its storage: make it a clone")
    refuse_shared([(name, x, operands[n] in program.updates) for n, (name, x) in enumerate(weights.items())])


def _lifted(unlifted: GraphModule, real_names: dict[str, str]) -> tuple[GraphModule, dict[str, torch.Tensor]]:
    """A copy that takes the inputs that vary, then the weights that it uses; and those weights by name."""
    graph, state = Graph(), {}
    copies: dict[Node, Any] = {}
    shared: dict[Any, Node] = {}  # tied weights are stored once
    for node in unlifted.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        copies[node] = graph.placeholder(node.name) if isinstance(value, torch.Tensor | torch.SymInt) else value
    for node in unlifted.graph.find_nodes(op="get_attr"):
        if isinstance(x := operator.attrgetter(str(node.target))(unlifted), torch.Tensor):
            name = real_names.get(str(node.target), node.target)
            if node.users and (x.is_meta or export_private.is_fake(x)):
                raise ValueError(f"{name} holds no data, so it cannot be exported: load the weights first")
            copies[node] = None
            if node.users:
                archive.check_storable(f"model.{name}", x)
                if identity(x) not in shared:
                    shared[identity(x)] = graph.placeholder(node.name)
                    state[f"model.{name}"] = x
                copies[node] = shared[identity(x)]
    outputs = graph.graph_copy(unlifted.graph, copies)
    graph.output(tuple(outputs))  # type: ignore[arg-type]
    module = GraphModule(unlifted, graph)
    for node in nodes_in(module):
        node.meta = {key: value for key, value in node.meta.items() if key == "stack_trace"}
        node.target = _lstm if node.target is aten.lstm.input else node.target
    return module, state


def _lstm(x: torch.Tensor, states: Sequence[torch.Tensor], *others: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch's decomposition gives the final states an extra dimension."""
    output, hidden, cell = aten.lstm.input(x, states, *others)
    return output, hidden.view_as(states[0]), cell.view_as(states[1])


def _lowered(
    module: GraphModule, inputs: Sequence[Any], stages_for: StagesFor, once_traced: Callable[[], None]
) -> tuple[Program, torch.device]:
    """Through the same decompositions and rewrites as under `torch.compile`."""
    graphs: list[GraphModule] = []

    def keep(graph: GraphModule, _: Sequence[Any]) -> Any:
        graphs.append(graph)
        return aot_private.boxed(lambda args: None)

    stages = stages_for(module, inputs)
    if not stages.settings.batch_invariant:
        keep_attention_whole(module)
    Writes().watch(stages.rewritten(module, REWRITES))
    with torch.no_grad(), export_private.without_cpu_libraries(), export_private.keeping_triton_operators():
        settings: dict[str, Any] = {"decompositions": decompositions.table(), "keep_inference_input_mutations": True}
        with stages.before_autograd():
            aot_private.aot_compile(module, inputs, fw_compiler=keep, **settings)
    (graph,) = graphs
    _drop_tokens(graph.graph, len(inputs))
    if len(graph.graph.output_node().args[0]) != len(module.graph.output_node().args[0]):  # type: ignore[arg-type]
        raise ValueError("a model that changes the shape or strides of an input in place cannot be exported")
    fakes = [
        x for node in nodes_in(graph) for x in pytree.tree_leaves(node.meta.get("val")) if export_private.is_fake(x)
    ]
    device = next((x.device for x in fakes if x.is_cuda), torch.device("cpu"))
    constants = _move_to_gpu(graph, fakes) if device.type == "cpu" else {}
    stages.rewritten(graph, JOINT_REWRITES)
    once_traced()
    program, _ = stages.lowered(graph, inference=True)
    return everywhere(lambda each: portable(each, device, constants), program), device


def _addressed(module: GraphModule) -> list[int]:
    """The inputs that `as_strided` reads, or whose strides pass to what it reads."""
    graph, found = module.graph, set[Node]()

    def is_strided_body(node: Node) -> bool:
        body = getattr(module, str(node.target), None) if node.op == "get_attr" else None
        return isinstance(body, GraphModule) and bool(_addressed(body))

    for node in reversed(graph.nodes):
        tags = getattr(node.target, "tags", ())
        if node.target in READ_STORAGE or (
            node in found and is_alias(node) and node.target is not aten.contiguous.default
        ):
            found.add(node.all_input_nodes[0])
        elif (node in found and torch.Tag.pointwise in tags) or any(map(is_strided_body, node.all_input_nodes)):
            found.update(node.all_input_nodes)
    return [position for position, node in enumerate(graph.find_nodes(op="placeholder")) if node in found]


def _drop_tokens(graph: Graph, inputs: int) -> None:
    """Tracing orders effects with tokens, which come first among the inputs and outputs. A program needs none."""
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    tokens = placeholders[: len(placeholders) - inputs]
    output.update_arg(0, output.args[0][len(tokens) :])  # type: ignore[index, arg-type]
    for token in tokens:
        token.replace_all_uses_with(None)
        graph.erase_node(token)


def _move_to_gpu(graph: GraphModule, fakes: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Relabels a graph that was traced on the CPU. Returns the real constants, by the id of what stands for each."""
    constants, stand_ins = {}, []
    for node in (node for node in nodes_in(graph) if node.op == "get_attr"):
        owner, name = node.graph.owning_module, str(node.target)
        if isinstance(x := getattr(owner, name), torch.Tensor) and not export_private.is_fake(x):
            stand_ins.append(export_private.fake_like(x, fakes[0]))
            constants[id(stand_ins[-1])] = x
            setattr(owner, name, stand_ins[-1])
    for x in (*fakes, *stand_ins):
        export_private.move_fake(x, GPU)
    return constants


def portable(program: Program, traced_on: torch.device, real: dict[int, torch.Tensor]) -> Program:
    """With the real constants, and with the constant DEVICE in place of each mention of the device."""
    constants = {key: real.get(id(x), x) for key, x in program.constants.items()}

    def operand(given: Operand) -> Operand:
        if isinstance(given, torch.device) and given.type in (traced_on.type, GPU.type):
            constants[DEVICE] = traced_on
            return DEVICE
        return tuple(map(operand, given)) if isinstance(given, tuple) else given

    body = [
        replace(s, args=operand(s.args), kwargs=operand(s.kwargs)) if isinstance(s, Call) else s for s in program.body
    ]
    return replace(program, body=tuple(body), constants=constants)
