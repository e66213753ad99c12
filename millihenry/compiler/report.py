"""What the compiler made of a function."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import json
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from millihenry.codegen.host import Launch
from millihenry.compiler import pipeline, serving
from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.capture import Runner, capture
from millihenry.compiler.options import Options
from millihenry.compiler.pipeline import Compiled
from millihenry.compiler.timing import Timing, time_kernels
from millihenry.ir.printer import to_text
from millihenry.ir.program import Call, Check, Nest, Program, Statement, operands_in
from millihenry.runtime.archive import write_atomically
from millihenry.runtime.artifact import Kernel
from millihenry.runtime.replay import Replayer


@dataclass(frozen=True, repr=False)
class Report:
    """It covers every graph that ran, backward ones included. Printed, it is a table.

    kernels: the generated kernels in launch order, each with `name`, `source` and `bytes_moved`.
    externs: the calls that are left to a library, or to the user's own operators and kernels, by design.
    fallbacks: the operators that ran through ATen for want of a lowering.
    graph_breaks: where and why Dynamo left code to eager.
    checks, checks_proved: how many bounds checks remain, and how many were removed by proof.
    temp_bytes: the peak size of the buffers that are neither inputs nor outputs.
    ir: the final IR, as text.
    cuda_graphs: with that option, whether each graph was captured, or why not.
    """

    kernels: list[Launch]
    externs: list[str]
    fallbacks: list[str]
    graph_breaks: list[str]
    checks: int
    checks_proved: int
    temp_bytes: int
    ir: str
    cuda_graphs: list[str] = field(default_factory=list)
    graphs: Sequence[Compiled] = ()
    timings: Mapping[Kernel, Timing] = field(default_factory=dict)

    @staticmethod
    def of(graphs: Sequence[Compiled], **others: Any) -> Report:
        calls = [s for graph in graphs for s in statements(graph.optimised) if isinstance(s, Call)]
        checks = sum(count_checks(graph.optimised) for graph in graphs)
        report = Report(
            kernels=[launch for graph in graphs for launch in graph.launches],
            externs=[callee(call) for call in calls if call.role == "library"],
            fallbacks=[callee(call) for call in calls if call.role == "fallback"],
            graph_breaks=[],
            checks=checks,
            checks_proved=max(sum(count_checks(graph.lowered) for graph in graphs) - checks, 0),
            temp_bytes=max((graph.temp_bytes for graph in graphs), default=0),
            ir="\n".join(to_text(graph.optimised) for graph in graphs),
            graphs=graphs,
        )
        return dataclasses.replace(report, **others)

    def summary(self) -> dict[str, str]:
        rows = {
            "externs": _tally(self.externs),
            "fallbacks": _tally(self.fallbacks),
            "graph breaks": "\n".join(self.graph_breaks) or "none",
            "bounds checks": f"{self.checks} left, {self.checks_proved} proved",
            "temporaries": f"{self.temp_bytes:,} bytes",
        }
        return rows | ({"CUDA graphs": "\n".join(self.cuda_graphs)} if self.cuda_graphs else {})

    def to_json(self) -> str:
        kernels = [{"name": k.name, "source": k.source, "bytes_moved": k.bytes_moved} for k in self.kernels]
        fields = {key: value for key, value in vars(self).items() if key not in ("graphs", "timings")}
        return json.dumps(fields | {"kernels": kernels}, indent=2)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page. Each kernel is assembled, to count its registers."""
        from millihenry.compiler.page import page

        write_atomically(path, page(self).encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        rows = [("kernel", "bytes moved"), *((kernel.name, f"{kernel.bytes_moved:,}") for kernel in self.kernels)]
        rows.append((f"total of {len(self.kernels)}", f"{sum(kernel.bytes_moved for kernel in self.kernels):,}"))
        left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = [f"{name:<{left}}  {moved:>{right}}" for name, moved in rows]
        notes = (f"{name:<15}" + text.replace("\n", "\n" + " " * 15) for name, text in self.summary().items())
        return "\n".join([*table, "", *notes])


def _tally(names: Sequence[str]) -> str:
    counts = collections.Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts) or "none"


class Recorder:
    """A back end that remembers the graphs that it compiled, in the order in which they first ran."""

    def __init__(self, options: Options, timed: bool = False) -> None:
        self.options, self.timed = options, timed
        self.graphs: dict[int, Compiled] = {}
        self.replayers: dict[int, Replayer] = {}
        self.timings: dict[Kernel, Timing] = {}

    def __call__(self, gm: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return capture(gm, example_inputs, self.options, self._compile)

    def _compile(self, program: Program, device: torch.device) -> Runner:
        compiled = pipeline.compile_program(program, device, self.options)
        served = serving.with_modes(compiled, self.options)

        def run(args: list[Any]) -> Any:
            is_first = id(compiled) not in self.graphs
            self.graphs[id(compiled)] = compiled
            if is_first and self.timed and device.type == "cuda":
                self.timings |= time_kernels(compiled, args, device)
            if is_first and isinstance(served, Replayer):
                self.replayers[id(compiled)] = served
                return served.rehearse(args)
            return served(args)

        return run

    def report(self, graph_breaks: Sequence[str] = ()) -> Report:
        captures = [f"not captured: {s.obstacle}" if s.obstacle else "captured" for s in self.replayers.values()]
        graphs = list(self.graphs.values())
        return Report.of(graphs, graph_breaks=list(graph_breaks), cuda_graphs=captures, timings=self.timings)


def statements(program: Program) -> Iterator[Statement]:
    for statement in program.body:
        yield statement
        if isinstance(statement, Call):
            for operand in operands_in((statement.args, statement.kwargs)):
                if isinstance(operand, Program):
                    yield from statements(operand)


def count_checks(program: Program) -> int:
    return sum(isinstance(effect, Check) for s in statements(program) if isinstance(s, Nest) for effect in s.effects)


def callee(call: Call) -> str:
    return call.target if isinstance(call.target, str) else call.origin.op


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    timed: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Report:
    """Compiles `fn` and runs it once on `args`, and then its backward if an output requires a gradient.

    `dynamic`, `fullgraph`, `mode` and `options` are as for `torch.compile`; the other keywords are `Options` too. No
    `.grad` changes, and neither does what `torch.compile` has cached. On a GPU, `timed` also measures each kernel for
    the HTML report, by running its graph a few more times on copies of the arguments.
    """
    recorder = Recorder(Options.parse(options, mode, **settings), timed)
    with torch_private.private_dynamo() as graph_breaks:
        result = torch.compile(_with_own_code(fn), backend=recorder, dynamic=dynamic, fullgraph=fullgraph)(*args)
        _differentiate(result, args)
    return recorder.report(graph_breaks)


def _with_own_code(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it compiles on the code object, so it is given a copy."""
    if not inspect.isfunction(fn) or vars(fn):
        return _with_own_code(lambda *args: fn(*args))
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def _needing_gradients(tree: Any) -> list[torch.Tensor]:
    """Also those in the attributes of an object, such as a dataclass or a distribution."""
    leaves = torch_private.flatten(tree)[0]
    leaves += torch_private.flatten([getattr(x, "__dict__", None) for x in leaves if not callable(x)])[0]
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]


def _differentiate(result: Any, args: Any) -> None:
    """Runs the backward from the result to the arguments and parameters, and throws the gradients away."""
    outputs, ends = _needing_gradients(result), _needing_gradients(args)
    seen, pending = {None, *(x.grad_fn for x in ends)}, [x.grad_fn for x in outputs]
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += (earlier for earlier, _ in step.next_functions)  # type: ignore[union-attr]
            ends += [step.variable] if hasattr(step, "variable") else []  # type: ignore[union-attr]
    if outputs:
        torch.autograd.grad(outputs, ends, list(map(torch.ones_like, outputs)), retain_graph=True, allow_unused=True)
