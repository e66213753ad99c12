"""The private PyTorch names that tracing needs, and the differences between its versions."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd import descriptors
from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import _maybe_compile_and_run_fn
from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._prims_common import clone_preserve_strides, is_contiguous_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import CallMethodKey
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.value_ranges import bound_sympy

pytree = _pytree
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # whether this backward has retain_graph
TorchDispatchMode = _python_dispatch.TorchDispatchMode
clone_storage = clone_preserve_strides
is_known_contiguous = is_contiguous_or_false
suggested_format = suggest_memory_format  # channels-last if the strides are in that order, else contiguous
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass

associative_scan, scan, cond, map_slices = associative_scan_op, scan_op, cond_op, map_impl
while_loop, while_loop_stack_output = while_loop_op, while_loop_stack_output_op
bypass_dynamo = dynamo_bypassing_wrapper  # (wrapper, function): runs wrapper(function's graph)(*all that it uses)
call_through_dynamo = _maybe_compile_and_run_fn  # (function, *args): also in an export, unlike torch.compile
triton_kernel_mutation = triton_kernel_wrap.triton_kernel_wrapper_mutation
triton_kernel_call = triton_kernel_wrap.triton_kernel_wrapper_functional

SizePath = tuple[tuple[int, ...], int | None]  # the way into nested results, then a dimension or None for a number


def stock_decompositions(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(operators))


def copy_of(module: GraphModule) -> GraphModule:
    """With graphs of its own, nested ones too. Their Python is written only if they are called."""
    twin = _LazyGraphModule(module, copy.deepcopy(module.graph))
    twin.meta.update(module.meta)  # a higher-order operator may keep a function there
    for name, child in twin.named_children():
        if isinstance(child, GraphModule):
            setattr(twin, name, copy_of(child))
    return twin


def written_outside(graph: Graph) -> dict[Node, Node]:
    """From each output that AOTAutograd will itself copy into an input, for the sake of its gradient, to that input."""
    output: Any = graph.output_node()
    if "desc" not in output.meta:  # a nested region, which has no wrapper to do that
        return {}
    inputs = {node.meta["desc"]: node for node in graph.find_nodes(op="placeholder")}
    return {
        node: inputs[role.mutated_input]
        for node, role in zip(output.args[0], output.meta["desc"], strict=True)
        if isinstance(role, descriptors.InputMutationAOTOutput) and role.mutated_input in inputs
    }


def is_users_output(graph: Graph, position: int) -> bool:
    """Whether the traced function itself returned it, alone or inside a tensor subclass."""
    roles = graph.output_node().meta.get("desc")
    role = roles and roles[position]
    while isinstance(role, descriptors.SubclassGetAttrAOTOutput):
        role = role.base
    return isinstance(role, descriptors.PlainAOTOutput)


def inner_tensors(x: Any) -> list[torch.Tensor]:
    """The strided tensors that hold a tensor's data: itself, or those that a subclass wraps."""
    if is_wrapper_subclass(x):
        inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        return [leaf for each in inner for leaf in inner_tensors(each)]
    return [x] if isinstance(x, torch.Tensor) and x.layout == torch.strided else []


def is_dual_level_open() -> bool:
    """Whether forward-mode tangents may be about."""
    return forward_ad._current_level >= 0


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments in the order of its schema, with the defaults of those that it leaves out."""
    parameters = operator._schema.arguments
    given = {each.name: x for each, x in zip(parameters, args, strict=False)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def arguments_of(node: Node) -> dict[str, Any]:
    return by_name(node.target, node.args, node.kwargs)


def triton_kernel(kernel_number: int, constants_number: int) -> tuple[Any, dict[str, Any]]:
    """A user's kernel, and those of its arguments that a graph cannot hold."""
    table = triton_kernel_wrap.kernel_side_table
    return table.get_kernel(kernel_number), table.get_constant_args(constants_number)


def typical(number: Any) -> int:
    """Like `hint`, but each data-dependent size in it counts as a large one, so that strides keep their order."""
    if isinstance(number, int):
        return number
    known = sympy.sympify(number.node.expr.xreplace(number.node.shape_env.backed_var_to_val))
    return int(known.xreplace(dict.fromkeys(known.free_symbols, sympy.Integer(2**20))))


def hint(number: int | torch.SymInt) -> int:
    return number if isinstance(number, int) else range_and_hint(number.node.expr, number.node.shape_env)[2]


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Switches off fake tensors and every other dispatch mode."""
    with unset_fake_temporarily(), _disable_current_modes():
        yield


@contextlib.contextmanager
def computing_with(fake: Any) -> Iterator[None]:
    """In which operators take this fake tensor and its fellows, whatever sizes they have."""
    with fake.fake_mode, enable_python_dispatcher():
        yield


def range_and_hint(expression: sympy.Expr, shape_env: Any) -> tuple[int | None, int | None, int]:
    """The least and the greatest value, where there are any, and a typical one."""
    if expression.is_Symbol:
        span = shape_env.var_to_range[expression]
    else:
        span = bound_sympy(expression, shape_env.var_to_range)
    low, high = (
        int(end) if isinstance(end, sympy.Integer) and abs(end) < 2**62 else None for end in (span.lower, span.upper)
    )
    hint = sympy.sympify(expression.xreplace(shape_env.backed_var_to_val))
    return low, high, int(hint) if hint.is_Integer else 1024


def unbacked_symbols(node: Node) -> list[tuple[sympy.Symbol, SizePath, Any]]:
    """The data-dependent sizes and integers that a node defines, each with its place and its shape environment."""
    found = []
    for symbol, keys in (node.meta.get("unbacked_bindings") or {}).items():
        dim = None
        if len(keys) >= 2 and keys[-2] == CallMethodKey("size") and isinstance(keys[-1], _pytree.SequenceKey):
            keys, dim = keys[:-2], keys[-1].idx
        if all(isinstance(key, _pytree.SequenceKey) for key in keys):
            value = _pytree.key_get(node.meta["val"], keys)
            if isinstance(value, torch.SymInt) or dim is not None:
                shape_env = value.node.shape_env if dim is None else value.fake_mode.shape_env
                # The keys still have the names from an earlier trace.
                symbol = shape_env.unbacked_renamings.get(symbol, symbol)
                found.append((symbol, (tuple(key.idx for key in keys), dim), shape_env))
    return found


def value_of_rng_wrapper(node: Node) -> Any:
    """Eager's value for the operators that replay random draws, which the partitioner inserts without one."""
    picked: dict[Any, Any] = {
        user.args[1]: user.meta.get("val") for user in node.users if user.name.startswith("getitem")
    }
    if node.target is torch.ops.higher_order.run_and_save_rng_state:
        return "state", picked.get(1)
    if picked:
        return tuple(picked.get(slot) for slot in range(1 + max(picked)))
    given: Any = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    operator, *args = given[0][node.target is torch.ops.higher_order.run_with_rng_state :]  # which takes a state first
    with torch._guards.detect_fake_mode([each.meta.get("val") for each in node.graph.nodes]):  # type: ignore[union-attr]
        node.meta["val"] = operator(*args, **{name: x for name, x in given[1].items() if name != "rng_state"})
    return node.meta["val"]


def scan_without_gradient(step: Callable[..., Any], xs: Sequence[Any], extras: Sequence[Any]) -> tuple[Any, ...]:
    """PyTorch's `associative_scan` operator, below its own autograd rule and checkpointing, which has none for it."""
    is_checkpoint = type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    bypass = _python_dispatch._pop_mode_temporarily() if is_checkpoint else contextlib.nullcontext()
    with torch._C._AutoDispatchBelowAutograd(), bypass:
        return tuple(associative_scan_op(step, list(xs), tuple(extras)))


def active_transforms() -> set[str]:
    """The `torch.func` transforms that are running: any of "Vmap", "Grad", "Jvp" and "Functionalize"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}
