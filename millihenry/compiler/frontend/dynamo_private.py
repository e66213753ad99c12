"""The private PyTorch names for Dynamo's guards, its state, and the flags that steer tracing."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, pgo, utils
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.variables.builder import TrackedFake
from torch.fx import Node
from torch.utils._device import DeviceContext

from millihenry.compiler.frontend.torch_private import active_transforms, is_dual_level_open
from millihenry.runtime.torch_private import has_saved_tensor_hooks


def guard_offset(placeholder: Node) -> None:
    """Has Dynamo compile again for another storage offset of this input, unless it is symbolic."""
    source = getattr(placeholder, "_dynamo_source", None)
    if source is not None and isinstance(placeholder.meta["example_value"].storage_offset(), int):
        install_guard(TensorPropertySource(source, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH))


def track_base_sizes() -> None:
    """Lets Dynamo check conditions on the sizes of inputs' bases, which AOTAutograd makes symbolic behind its back."""
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    if not shape_env or shape_env.tracked_fakes is None:
        return
    guarded = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols}
    for symbol, (source, *_) in shape_env.var_to_sources.items():
        if symbol in guarded and getattr(getattr(source, "base", None), "member", None) == "_base":
            size: Any = shape_env.create_symintnode(symbol, hint=None)
            shape_env.tracked_fakes.append(TrackedFake(size, source, None))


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


def stream_of(node: Node) -> Any:
    """The stream whose `with` block a node of Dynamo's graph is in, if any. Ask while the graph runs."""
    number = node.meta.get("custom", {}).get("stream")
    return None if number is None else get_external_object_by_index(number)


def as_stream_method(target: Any, args: Sequence[Any]) -> tuple[str, tuple[Any, Any]] | None:
    """Dynamo's operators for `Event.wait` and `Event.record` number their arguments. Ask while the graph runs."""
    namespace, _, name = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "").partition("::")
    if namespace != "streams" or name not in ("wait_event", "record_event"):
        return None
    event, stream = map(get_external_object_by_index, args)
    return name, (stream, event)


@contextlib.contextmanager
def graph_breaks() -> Iterator[Callable[[], list[str]]]:
    """Gives a function that says where and why Dynamo has broken graphs inside the block."""
    earlier = {id(each): each for each in utils.graph_break_reasons}  # a reset empties the list
    refusals, final = collections.Counter(utils.counters["unimplemented"]), list[list[str]]()

    def so_far() -> list[str]:
        reasons: dict[str, str] = {}
        for each in (each for each in utils.graph_break_reasons if id(each) not in earlier):
            where = f"{each.user_stack[-1].filename}:{each.user_stack[-1].lineno}: " if each.user_stack else ""
            why = "Data-dependent branching" if "generic_jump" in each.reason else each.reason.partition("\n")[0]
            reasons[where + why] = why
        # A frame that Dynamo gives up on, as for a break inside a loop, leaves only a count.
        others = (message.partition("\n")[0] for message in utils.counters["unimplemented"] - refusals)
        return list(dict.fromkeys([*reasons, *(why for why in others if why not in reasons.values())]))

    try:
        yield lambda: [*final[0]] if final else so_far()
    finally:
        final.append(so_far())


@contextlib.contextmanager
def private_dynamo() -> Iterator[Callable[[], list[str]]]:
    """Dynamo without its history, and leaving none. It gives what `graph_breaks` does."""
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
        with torch._dynamo.config.patch(settings), convert_frame.register_bytecode_hook(note), graph_breaks() as breaks:
            yield breaks
    finally:
        pgo._CODE_STATE = history
        for code in new_codes:
            eval_frame.reset_code(code)
        del utils.graph_break_reasons[earlier:]
        utils.counters["unimplemented"] = refusals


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
