"""Rewriting and lowering as the driver runs them: if either fails, the graph is saved as a script that repeats it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler import dumps, faults
from millihenry.compiler.frontend import graph, torch_private
from millihenry.compiler.frontend.calls import FallbackError
from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.origins import origin_of
from millihenry.compiler.options import Options
from millihenry.ir.program import Program

_SCRIPT = """\
from math import inf, nan
from pkgutil import resolve_name

import torch
from torch import device

import millihenry


def tensor(shape, strides, dtype, where, requires_grad):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
    where = where if torch.cuda.is_available() else "cpu"
    return torch.zeros(span, dtype=dtype, device=where, requires_grad=requires_grad).clone().as_strided(shape, strides)


{classes}

inputs = [{inputs}]
with {modes}:
    print(millihenry.explain(Graph(), *inputs, dynamic={dynamic}))
"""


@contextlib.contextmanager
def _blaming(stage: str, module: GraphModule, script: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (FallbackError, UntraceableError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        nodes = [each for each in faults.suspects(error) if isinstance(each, Node) and each.op.startswith("call")]
        nodes = nodes[:1] or [node for node in module.graph.nodes if node.op.startswith("call")]
        raise faults.fault(stage, error, list(map(origin_of, nodes)), script, ".py", "python FILE") from error


class Rewriting:
    """Rewrites a graph, and those that are traced from it."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.original = torch_private.copy_of(module)  # rewrites change the module itself
        self.script = functools.partial(as_script, self.original, inputs)

    def stage(self, name: str, module: GraphModule) -> contextlib.AbstractContextManager[None]:
        return _blaming(name, module, self.script)

    def __call__(self, module: GraphModule, rewrites: Sequence[Callable[[GraphModule], None]]) -> GraphModule:
        for rewrite in rewrites:
            with self.stage(f"the rewrite {rewrite.__name__}", module):
                rewrite(module)
        return module


def lower(module: GraphModule, options: Options, inference: bool) -> tuple[Program, torch.device]:
    def script() -> str:
        return as_script(module, [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")], True)

    with _blaming("lowering", module, script):
        program, device = graph.lower(module, options, inference)
    dumps.dumper(options, program)("fx_graph.py", script)
    return program, device


def as_script(module: GraphModule, inputs: Sequence[Any], verbose: bool = False) -> str:
    """Python that compiles the graph again, with zeros for its inputs and constants."""
    dynamic = any(isinstance(size, torch.SymInt) for x in inputs for size in getattr(x, "shape", [x]))
    modes = [f"torch.set_grad_enabled({torch.is_grad_enabled()})"]
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.append(f"torch.autocast({kind!r}, {torch.get_autocast_dtype(kind)})")
    examples = ", ".join(map(_example, inputs))
    return _SCRIPT.format(classes=_class(module, verbose), inputs=examples, modes=", ".join(modes), dynamic=dynamic)


def _class(module: GraphModule, verbose: bool) -> str:
    setup = ["super().__init__()"]
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr")):
        if isinstance(value := getattr(module, name), GraphModule):
            setup += [_class(value, verbose), f"self.{name} = Graph()"]
        else:
            setup.append(f"self.{name} = {_example(value)}")
    guards = module.graph.find_nodes(op="call_module")  # an export checks its inputs in one
    setup += (f"self.{node.target} = lambda *args: None" for node in guards)
    code = module.graph.python_code("self", verbose=verbose)
    functions = "".join(
        f'{name} = resolve_name("{x.__module__}:{x.__name__}")\n'
        for name, x in code.globals.items()
        if inspect.isroutine(x)
    )
    methods = "def __init__(self):\n" + textwrap.indent("\n".join(setup), "    ") + "\n\n" + code.src.strip()
    return f"{functions}class Graph(torch.nn.Module):\n" + textwrap.indent(methods, "    ")


def _example(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        shape, strides = (list(map(torch_private.hint, sizes)) for sizes in (value.shape, value.stride()))
        return f"tensor({shape}, {strides}, {value.dtype}, {value.device.type!r}, {value.requires_grad})"
    return str(torch_private.hint(value)) if isinstance(value, int | torch.SymInt) else "None"
