"""Compiles a function and runs it once, apart from all that `torch.compile` has cached, to report on it."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from millihenry.compiler.driver import compile_cache, progress
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.report.summary import Graph, Report
from millihenry.compiler.driver.reproducers import Diagnosed
from millihenry.compiler.driver.timing import time_graph
from millihenry.compiler.frontend import dynamo_private, torch_private
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.frontend.fx.origins import entry_of
from millihenry.compiler.frontend.lowered import Lowered
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.runtime.cuda_graphs import GraphRunner, Runner


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    timed: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Report:
    """Compiles `fn`, runs `fn(*args, **kwargs)` once, and then its backward if an output requires a gradient.

    `dynamic`, `fullgraph`, `mode` and `options` are as for `torch.compile`; the other keywords are `Options` too. No
    `.grad` changes, and neither does what `torch.compile` has cached. On a GPU, `timed` also measures each kernel and
    fallback, by running its graph a few more times on copies of the arguments.
    """
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dictionary of the function's keywords, not {kwargs!r:.80}")
    for name in settings:
        Options.check_name(name, f". To pass it to the function, write explain(fn, kwargs={{{name!r}: ...}})")
    recorder, kwargs = Recorder(Options.parse(options, mode, **settings), timed), dict(kwargs or {})
    with dynamo_private.private_dynamo() as graph_breaks:
        function = torch.compile(_with_own_code(fn), backend=recorder, dynamic=dynamic, fullgraph=fullgraph)
        _differentiate(function(*args, **kwargs), (args, kwargs))
    return recorder.report(graph_breaks())


class Recorder:
    """A back end that remembers the graphs that it compiled, in the order in which they first ran."""

    def __init__(self, options: Options, timed: bool = False) -> None:
        self.options, self.timed = options, timed
        self.graphs: dict[int, Compiled] = {}
        self.reported: list[Graph] = []
        self.left_to_eager: list[str] = []

    def __call__(self, gm: Any, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        options = Options.parse(self.options)  # PyTorch's flags may have changed
        with progress.shown(entry_of(gm)):
            stages = Diagnosed(gm, example_inputs, options)
            captured = capture(gm, example_inputs, stages, functools.partial(self._compile, options))
        self.left_to_eager += [captured.left_to_eager] if captured.left_to_eager else []
        return captured.run

    def _compile(self, options: Options, graph: Lowered) -> Runner:
        with progress.shown("a backward"), torch_private.real_tensors():
            compiled = compile_cache.compile_lowered(graph, options)
        served = compile_cache.with_modes(compiled, options)

        def run(args: list[Any]) -> Any:
            if id(compiled) in self.graphs:
                return served(args)
            self.graphs[id(compiled)] = compiled
            self.reported.append(reported := Graph(lambda: compiled))
            if self.timed and graph.device.type == "cuda":
                reported.timings = time_graph(compiled, args)
            if not isinstance(served, GraphRunner):
                return served(args)
            reported.capture = lambda: f"not captured: {served.obstacle}" if served.obstacle else "captured"
            return served.rehearse(args)

        return run

    def report(self, graph_breaks: Sequence[str] = ()) -> Report:
        return Report([*self.reported], [*graph_breaks, *self.left_to_eager].copy)


def _with_own_code(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it compiles on the code object, so it is given a copy."""
    if not inspect.isfunction(fn) or vars(fn):
        return _with_own_code(lambda *args, **kwargs: fn(*args, **kwargs))
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def _needing_gradients(tree: Any) -> list[torch.Tensor]:
    """Also those in the attributes of an object, such as a dataclass or a distribution."""
    leaves = pytree.tree_leaves(tree)
    leaves += pytree.tree_leaves([getattr(x, "__dict__", None) for x in leaves if not callable(x)])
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
