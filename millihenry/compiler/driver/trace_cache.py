"""Keeps what tracing gave for one of Dynamo's graphs, so that a later process need not trace it.

Its key is made before tracing, and so cannot know what tracing reads. It is sound only because of what it turns away:
all but static graphs of PyTorch's own, unaltered functions, called with nothing of the user's in between.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.codegen import cache
from millihenry.compiler.frontend import dynamo_private
from millihenry.compiler.frontend.autograd.saved_tensors import Aliases, Tangents
from millihenry.compiler.frontend.autograd.wrapper import AutogradWrapper
from millihenry.compiler.frontend.capture import Plain, takes_plain_tensors
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.compiler.frontend.lowered import Lowered
from millihenry.ir.program import Program
from millihenry.ir.text.parser import parse
from millihenry.ir.text.syntax import MAX_CHARACTERS
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.torch_private import is_marked_static

_LITERALS = {
    *map(type, (None, ..., True, 0, 0.0, 0j, "")),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}
_NAMESPACES = (torch, torch.Tensor, torch.functional, torch.nn.functional, torch.linalg, torch.special, torch.fft)
_NATIVE = {"_operator", "torch", "torch._C", *(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))}
_SOURCES = ("functional.py", "_tensor.py", "nn/functional.py", "_jit_internal.py", "amp/autocast_mode.py")
_TORCH = os.path.dirname(torch.__file__) + os.sep


class _NotAllowedError(Exception):
    pass


def describe(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """A text that determines what tracing gives, if the graph is one for which a text can."""
    if not (takes_plain_tensors(module, inputs) and dynamo_private.has_plain_dispatch() and _is_unaltered()):
        return None
    try:
        leaves = [x.is_leaf for x in inputs]  # of a view that the graph has since written, it can be an error to ask
        lines = [repr(dynamo_private.tracing_settings()), _text((inputs, leaves)), *map(_line, module.graph.nodes)]
    except _NotAllowedError:
        return None
    return "\n".join(lines)


def store(key: str, plain: Plain) -> None:
    graphs = [graph for graph in (plain.forward, plain.backward) if graph]
    constants = {f"{number} {n}": x for number, graph in enumerate(graphs) for n, x in enumerate(graph.constants)}
    if all(type(x) is torch.Tensor for x in constants.values()) and all(
        len(g.text()) <= MAX_CHARACTERS for g in graphs
    ):
        cache.store({key: (Artifact("", (), constants), details_of(plain))})


def details_of(plain: Plain) -> dict[str, Any]:
    """All but the values of the constants, as JSON data."""

    def described(part: Any) -> Any:
        if isinstance(part, Lowered):
            return part.text(), [str(getattr(x, "device", "")) for x in part.constants], str(part.device), part.saved
        return part and dataclasses.asdict(part)

    return {name: described(part) for name, part in vars(plain).items()}


def load(key: str) -> Plain | None:
    if (entry := cache.load(key)) is None:
        return None
    tensors, details = entry[0].constants, entry[1]

    def graph(number: int, text: str, places: list[str], device: str, saved: int) -> Lowered:
        constants = [tensors[f"{number} {n}"].to(place) for n, place in enumerate(places)]
        return Lowered(
            functools.partial(_parsed, text, constants), lambda: text, constants, torch.device(device), saved
        )

    backward = (
        (graph(1, *details["backward"]), Tangents(**details["tangents"])) if details["backward"] else (None, None)
    )
    return Plain(
        AutogradWrapper(**details["wrapper"]), graph(0, *details["forward"]), Aliases(**details["aliases"]), *backward
    )


def _parsed(text: str, constants: Sequence[torch.Tensor]) -> Program:
    program = parse(text)
    return dataclasses.replace(program, constants=dict(zip(program.constants, constants, strict=True)))


def _is_unaltered() -> bool:
    """Whether nobody has replaced one of our lowerings, or a function that PyTorch's own may call."""
    functions = (x for each in _NAMESPACES for x in vars(each).values() if inspect.isfunction(x))
    lowerings = (function for operator, function in LOWERINGS.items() if str(operator).startswith(("aten.", "prims.")))
    homes = (str(getattr(getattr(function, "func", function), "__module__", "")) for function in lowerings)
    is_torchs = all(x.__code__.co_filename.startswith((_TORCH, "<")) or _is_standard(x) for x in functions)
    return is_torchs and all(home.startswith("millihenry.compiler.") for home in homes)


def _is_standard(function: Any) -> bool:
    """Whether it is from Python's library, as a name that PyTorch imports is, or the wrapper of a decorator."""
    return function.__globals__.get("__name__", "").partition(".")[0] in {*sys.stdlib_module_names, "typing_extensions"}


def _line(node: Node) -> str:
    if node.op in ("get_attr", "call_module") or (
        node.op == "call_method" and not hasattr(torch.Tensor, str(node.target))
    ):
        raise _NotAllowedError
    target = _function(node.target) if node.op == "call_function" else node.target
    value = node.meta.get("example_value")  # a dynamic size or float shows here, and is turned away
    return _text((node.name, node.op, target, node.args, node.kwargs, value, node.meta.get("custom"), node.stack_trace))


def _function(target: Any) -> str:
    """Its name, if its code is PyTorch's or Python's. A wrapper can copy a function's name, but not its code."""
    if inspect.isbuiltin(target) and target.__module__ in _NATIVE:
        return f"{target.__module__}.{target.__qualname__}"
    if not (inspect.isfunction(target) and target.__code__.co_filename.removeprefix(_TORCH) in _SOURCES):
        raise _NotAllowedError
    name = f"{target.__module__}.{target.__name__}"
    if getattr(sys.modules.get(target.__module__), target.__name__, None) is not target:
        raise _NotAllowedError
    return name


def _text(x: Any) -> str:
    match x:
        case _ if type(x) in _LITERALS:
            return repr(x)
        case Node():
            return f"%{x.name}"
        case list() | tuple():
            return f"{'list' * isinstance(x, list)}({','.join(map(_text, x))})"
        case slice():
            return "slice" + _text((x.start, x.stop, x.step))
        case dict():
            return "{" + _text(list(x.items())) + "}"
        case torch.Tensor() if x.layout == torch.strided and not (x.is_nested or x.is_quantized):
            layout = x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()
            flags = x.requires_grad, x.is_neg(), x.is_conj(), x.is_inference(), is_marked_static(x)
            return _text((type(x).__name__, x.dtype, x.device, layout, flags))
    raise _NotAllowedError
