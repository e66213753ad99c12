"""The private PyTorch names that tracing needs, and the differences between its versions."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import sympy
import torch
import torch._dynamo
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._decomp import get_decompositions
from torch._dynamo import convert_frame, eval_frame, pgo, utils
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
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
from torch.fx.experimental.symbolic_shapes import CallMethodKey, has_free_symbols
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.value_ranges import bound_sympy

from millihenry.runtime.torch_private import has_saved_tensor_hooks

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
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


def aot_compile(
    module: GraphModule, example_inputs: Sequence[Any], replays_views: bool = True, **settings: Any
) -> Callable[..., Any]:
    """Has AOTAutograd trace the module, and call its compilers before it returns.

    It makes a returned view of an input by replaying the view's operators, or else from its strides.
    """
    config: Any = torch._functorch.config
    changes: dict[str, Any] = {"force_non_lazy_backward_lowering": True}
    if config.backward_pass_autocast == "same_as_forward":  # eager's backward runs outside the forward's autocast
        changes["backward_pass_autocast"] = "off"
    if not replays_views:
        changes["view_replay_for_aliased_outputs"] = False
    with config.patch(changes):
        return aot_autograd(**settings)(module, example_inputs)


def copy_of(module: GraphModule) -> GraphModule:
    """With graphs of its own, nested ones too. Their Python is written only if they are called."""
    twin = _LazyGraphModule(module, copy.deepcopy(module.graph))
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


def guard_offset(placeholder: Node) -> None:
    """Has Dynamo compile again for another storage offset of this input, unless it is symbolic."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is not None and isinstance(placeholder.meta["example_value"].storage_offset(), int):
        install_guard(TensorPropertySource(source, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH))


def guard_by(placeholders: Sequence[Node], test: Callable[..., bool], name: str) -> None:
    """Has Dynamo compile again unless `test(*those inputs)` holds. Its log of recompiles shows `name`."""

    def build(builder: Any, guard: Any) -> None:
        code = f"___test({', '.join(builder.arg_ref(source.name) for source in sources)})"
        builder.add_python_lambda_leaf_guard_to_root([code], [name], {**_get_closure_vars(), "___test": test})

    sources: list[Any] = [node._dynamo_source for node in placeholders]  # type: ignore[attr-defined]
    install_guard(sources[0].make_guard(build))


def can_be_guarded(placeholder: Node) -> bool:
    """Whether it is a tensor that Dynamo's guards can fetch, and not one that stands for a Python number."""
    argument = placeholder.meta.get("grapharg")
    is_tensor = isinstance(placeholder.meta.get("example_value"), torch.Tensor)
    return is_tensor and hasattr(placeholder, "_dynamo_source") and not (argument and argument.pass_arg_as_tensor)


def may_overlap(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether AOTAutograd cannot tell these fake tensors of one storage apart."""
    return has_free_symbols(tensors) or bool(compute_overlapping_tensors(list(tensors), symbolic=False))


def inner_tensors(x: Any) -> list[torch.Tensor]:
    """The strided tensors that hold a tensor's data: itself, or those that a subclass wraps."""
    if is_wrapper_subclass(x):
        inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        return [leaf for each in inner for leaf in inner_tensors(each)]
    return [x] if isinstance(x, torch.Tensor) and x.layout == torch.strided else []


def is_dual_level_open() -> bool:
    """Whether forward-mode tangents may be about."""
    return forward_ad._current_level >= 0


def stream_of(node: Node) -> Any:
    """The stream whose `with` block a node of Dynamo's graph is in, if any. Ask while the graph runs."""
    number = node.meta.get("custom", {}).get("stream")
    return None if number is None else get_external_object_by_index(number)


def pass_absent_tangents(metadata: Any) -> None:
    """Has AOTAutograd's function for this graph give its backward None for an output that has no gradient."""

    def inner_metadata(function: Any) -> Any:
        subclasses = getattr(function, "maybe_subclass_metadata", None)
        return subclasses.fw_metadata if subclasses else getattr(function, "metadata", None)

    functions: list[Any] = torch.autograd.Function.__subclasses__()
    (function,) = (each for each in functions if inner_metadata(each) is metadata)
    usual, tangents = function.forward, function.metadata.subclass_tangent_meta
    if torch._dynamo.config.compiled_autograd or any(hasattr(x, "attrs") for x in tangents):
        return  # it can neither trace nor flatten None

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        return usual(ctx, *args)

    function.forward = staticmethod(forward)


def traced_metadata() -> Any:
    """What AOTAutograd knows of the graph that it is handing to a compiler."""
    return torch._guards.TracingContext.get().fw_metadata


def parameter_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def allow_retained_graphs() -> None:
    """Stops AOTAutograd from refusing to run a backward twice, for fear that it wrote over what was saved for it."""
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs = []


def keep_output_versions() -> None:
    """Stops AOTAutograd from disguising returned views, which would hide later writes to them from autograd."""
    traced_metadata().unsafe_view_out_indices = []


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


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marked as taking its arguments in one list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Switches off fake tensors and every other dispatch mode."""
    with unset_fake_temporarily(), _disable_current_modes():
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


@contextlib.contextmanager
def private_dynamo() -> Iterator[list[str]]:
    """Dynamo without its history, and leaving none. On exit the list holds where and why it broke the graph."""
    breaks: list[str] = []
    new_codes: list[CodeType] = []

    def note(code: CodeType, new_code: CodeType) -> None:
        if not eval_frame._debug_get_cache_entry_list(code):
            new_codes.append(code)

    settings = {
        "capture_scalar_outputs": True,
        "capture_dynamic_output_shape_ops": True,
        "recompile_limit": torch._dynamo.config.accumulated_recompile_limit,
    }
    history, earlier = pgo._CODE_STATE, len(utils.graph_break_reasons)
    refusals = collections.Counter(utils.counters["unimplemented"])
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with torch._dynamo.config.patch(settings), convert_frame.register_bytecode_hook(note):
            yield breaks
    finally:
        pgo._CODE_STATE = history
        for code in new_codes:
            eval_frame.reset_code(code)
        reasons: dict[str, None] = {}
        for each in utils.graph_break_reasons[earlier:]:
            where = f"{each.user_stack[-1].filename}:{each.user_stack[-1].lineno}: " if each.user_stack else ""
            reasons[where + each.reason.partition("\n")[0]] = None
        # A frame that Dynamo gives up on, as for a break inside a loop, leaves only a count.
        for message in utils.counters["unimplemented"] - refusals:
            reasons[message.partition("\n")[0]] = None
        del utils.graph_break_reasons[earlier:]
        breaks += reasons


def scan_without_gradient(step: Callable[..., Any], xs: Sequence[Any], extras: Sequence[Any]) -> tuple[Any, ...]:
    """PyTorch's `associative_scan` operator, below its own autograd rule and checkpointing, which has none for it."""
    is_checkpoint = type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    bypass = _python_dispatch._pop_mode_temporarily() if is_checkpoint else contextlib.nullcontext()
    with torch._C._AutoDispatchBelowAutograd(), bypass:
        return tuple(associative_scan_op(step, list(xs), tuple(extras)))


def active_transforms() -> set[str]:
    """The `torch.func` transforms that are running: any of "Vmap", "Grad", "Jvp" and "Functionalize"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


def plain_outputs(metadata: Any) -> list[bool] | None:
    """Whether each output has a gradient, if AOTAutograd has no mutation, alias or effect to see to for this graph."""
    if metadata.tokens or metadata.grad_enabled_mutation is not None or metadata.dynamic_outputs:
        return None
    mutates = any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in metadata.input_info)
    aliases = any(x.output_type.name not in ("non_alias", "unsafe_view_alias") for x in metadata.output_info)
    if mutates or aliases or not all(issubclass(x.raw_type, torch.Tensor) for x in metadata.output_info):
        return None
    return [x.requires_grad for x in metadata.output_info]


def has_plain_dispatch() -> bool:
    """Whether no mode, transform or hook of the user's stands between a call and its operator."""
    modes = [mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is not DeviceContext]
    is_intercepted = modes or torch._C._len_torch_dispatch_stack() or active_transforms()
    return not (is_intercepted or has_saved_tensor_hooks() or is_dual_level_open() or torch.is_anomaly_enabled())


def tracing_settings() -> list[Any]:
    """The flags that PyTorch's own operators, and tracing itself, may read."""
    flags = """cudnn_enabled mkldnn_enabled onednn_allow_tf32 flash_sdp_enabled mem_efficient_sdp_enabled
        math_sdp_enabled cudnn_sdp_enabled math_sdp_allow_fp16_bf16_reduction sdp_priority_order cudnn_deterministic
        deterministic_fill_uninitialized_memory blas_preferred_backend linalg_preferred_backend qengine
        cublas_allow_fp16_accumulation"""
    precisions = [("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]
    einsum = torch.backends.opt_einsum
    return [
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),  # grad mode, autocast, determinism and more
        [getattr(torch._C, f"_get_{name}")() for name in flags.split()],
        [torch._C._get_fp32_precision_getter(*pair) for pair in precisions],
        [einsum.enabled, einsum.strategy, einsum.is_available(), torch.is_inference_mode_enabled()],
        [torch.get_default_device(), torch.cuda.is_initialized() and torch.cuda.current_device()],
        torch.cuda.is_initialized() and torch.backends.cudnn.version(),
        [each.save_config_portable() for each in (torch._functorch.config, torch.fx.experimental._config)],
        sorted(item for item in os.environ.items() if item[0].startswith(("TORCH_", "PYTORCH_"))),
    ]
