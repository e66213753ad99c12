"""Leaves to eager PyTorch the graphs, and the calls, that tracing would get wrong."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from millihenry.compiler.frontend import dynamo_private, torch_private
from millihenry.compiler.frontend.fx.origins import origin_of
from millihenry.compiler.frontend.fx.storage import nodes_in

_SYNCHRONISING = (torch.cuda.synchronize, torch.accelerator.synchronize)


class UntraceableError(RuntimeError):
    """No functional graph would do what eager does."""

    def __init__(self, what: str, advice: str, node: Node | None = None) -> None:
        line = origin_of(node).line if node else ""
        self.reason = f"{line}: {what}" if line else what
        super().__init__(
            f'the function {what}, which cannot be compiled. {advice}, or set the option fallback to "allow" to have '
            f"PyTorch run this graph" + f"\n  at {line}" * bool(line)
        )


class _OnStreams(Interpreter):
    """Dynamo leaves no `with torch.cuda.stream(...)` in a graph, only a note on each node inside one."""

    def run_node(self, node: Node) -> Any:
        stream = dynamo_private.stream_of(node)
        with contextlib.nullcontext() if stream is None else stream:
            return super().run_node(node)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method := dynamo_private.as_stream_method(target, args):
            return self.call_method(*method, {})
        return super().call_function(target, args, kwargs)

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo gives the current stream as a plain `torch.Stream`, which silently ignores a `torch.cuda.Event`."""
        own, *others = args
        if type(own) is torch.Stream and any(isinstance(x, torch.cuda.Event) for x in (*others, *kwargs.values())):
            own = torch.cuda.Stream(stream_id=own.stream_id, device_index=own.device_index, device_type=own.device_type)
        return super().call_method(target, (own, *others), kwargs)


def eagerly(module: GraphModule) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        interpreter = _OnStreams(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args)

    return run


def keeping_tangents(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """Kernels know nothing of forward-mode tangents, and Dynamo does not compile again when a dual level opens."""
    eager = eagerly(module)
    return lambda *args: (eager if torch_private.is_dual_level_open() else compiled)(*args)


def refuse_streams(module: GraphModule) -> None:
    """Tracing drops or moves what orders streams: it has no data in common with the work that it orders."""
    for node in (node for node in nodes_in(module) if node.op.startswith("call")):
        given = (source.meta.get("example_value") for source in node.all_input_nodes)
        if (
            "stream" in node.meta.get("custom", {})
            or getattr(node.target, "namespace", None) == "streams"
            or getattr(node.target, "_qualified_op_name", "").startswith("streams::")
            or node.target in _SYNCHRONISING
            or any(isinstance(x, torch.Stream | torch.Event) for x in given)
        ):
            advice = "Compile the work between such calls, and make them outside it"
            raise UntraceableError("uses a stream or an event", advice, node)
