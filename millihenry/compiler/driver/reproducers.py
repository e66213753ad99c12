"""If a rewrite or a lowering fails, saves the graph as a script that repeats the failure."""

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.driver import diagnostics, dumps, progress
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.pipeline import name_of
from millihenry.compiler.driver.user_rewrites import run_rewrite
from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.fx.origins import origin_of
from millihenry.compiler.frontend.lower.calls import FallbackError
from millihenry.compiler.frontend.stages import Stages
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
def _diagnosing(stage: str, module: GraphModule, script: Callable[[], str]) -> Iterator[None]:
    progress.note(stage)
    try:
        yield
    except (FallbackError, UntraceableError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        nodes = [each for each in diagnostics.suspects(error) if isinstance(each, Node) and each.op.startswith("call")]
        nodes = nodes[:1] or [node for node in module.graph.nodes if node.op.startswith("call")]
        raise diagnostics.fault(stage, error, list(map(origin_of, nodes)), script, ".py", "python FILE") from error
    progress.note("tracing")


class Diagnosed(Stages):
    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        for rewrite in options.rewrites or ():  # first, so that what is left to eager has them too
            script = functools.partial(as_script, torch_private.copy_of(module), inputs)
            with _diagnosing(f"the rewrite {name_of(rewrite)}", module, script):
                run_rewrite(rewrite, module)
        super().__init__(module, options)
        self.options, self.script = options, functools.partial(as_script, self.original, inputs)

    def stage(self, name: str, module: GraphModule) -> contextlib.AbstractContextManager[None]:
        return _diagnosing(name, module, self.script)

    def lowered(self, module: GraphModule, inference: bool, backward: bool = False) -> tuple[Program, torch.device]:
        def script() -> str:
            return as_script(module, [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")], True)

        with _diagnosing("lowering", module, script):
            program, device = super().lowered(module, inference, backward)
        dumps.dumper(self.options, program)("fx_graph.py", script)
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
