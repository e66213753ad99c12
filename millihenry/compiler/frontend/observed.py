"""Lowering as the driver runs it: the FX graph is dumped if asked, and saved as a script if lowering fails."""

from __future__ import annotations

import textwrap
from typing import Any

import torch
from torch.fx import GraphModule

from millihenry.compiler import dumps, faults
from millihenry.compiler.frontend import graph, torch_private
from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.calls import FallbackError
from millihenry.compiler.options import Options
from millihenry.ir.program import Program

_SCRIPT = """\
import operator
from math import inf, nan

import torch
from torch import device

import millihenry


def tensor(shape, strides, dtype, where):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
    where = where if torch.cuda.is_available() else "cpu"
    return torch.zeros(span, dtype=dtype, device=where).as_strided(shape, strides)


{classes}

print(millihenry.explain(Graph(), {inputs}dynamic={dynamic}))
"""


def lower(module: GraphModule, options: Options, inference: bool) -> tuple[Program, torch.device]:
    try:
        program, device = graph.lower(module, options, inference)
    except (FallbackError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        origins = [each.origin for each in faults.suspects(error) if isinstance(each, Builder)][:1]
        raise faults.fault("lowering", error, origins, lambda: as_script(module), ".py", "python FILE") from error
    dumps.dumper(options, program)("fx_graph.py", lambda: as_script(module))
    return program, device


def as_script(module: GraphModule) -> str:
    """Python that compiles the graph again, with zeros for its inputs and constants."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    dynamic = any(isinstance(size, torch.SymInt) for x in inputs for size in getattr(x, "shape", [x]))
    return _SCRIPT.format(classes=_class(module), inputs="".join(f"{_example(x)}, " for x in inputs), dynamic=dynamic)


def _class(module: GraphModule) -> str:
    setup = ["super().__init__()"]
    for name in dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr")):
        is_nested = isinstance(value := getattr(module, name), GraphModule)
        setup += [_class(value), f"self.{name} = Graph()"] if is_nested else [f"self.{name} = {_example(value)}"]
    forward = module.graph.python_code("self", verbose=True).src.strip()
    methods = "def __init__(self):\n" + textwrap.indent("\n".join(setup), "    ") + "\n\n" + forward
    return "class Graph(torch.nn.Module):\n" + textwrap.indent(methods, "    ")


def _example(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        shape, strides = (list(map(torch_private.hint, sizes)) for sizes in (value.shape, value.stride()))
        return f"tensor({shape}, {strides}, {value.dtype}, {value.device.type!r})"
    return str(torch_private.hint(value)) if isinstance(value, int | torch.SymInt) else "None"
