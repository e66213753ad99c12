"""Shows what `torch.compile` compiles in a real run: to the log, and to whoever is inside `observe`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from millihenry.compiler.driver import progress
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.report.summary import Graph, Report, fallbacks_of, tally
from millihenry.compiler.driver.timing import time_graph
from millihenry.compiler.frontend import dynamo_private
from millihenry.compiler.frontend.fx.origins import entry_of
from millihenry.compiler.frontend.lowered import Lowered
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.cuda_graphs import GraphRunner, Runner

log, code_log = logging.getLogger("millihenry"), logging.getLogger("millihenry.code")

_NUMBERS = itertools.count(1)


@dataclass(frozen=True)
class Served:
    """A program that is ready to run."""

    run: Runner
    artifact: Artifact
    contents: str  # in a few words, which the cache keeps
    compiled: Callable[[], Compiled]  # the cache keeps no IR, so for a hit this runs the passes
    is_hit: bool = False


@dataclass(frozen=True, eq=False)
class _Observer:
    graphs: list[Graph]
    left_to_eager: list[str]
    timed: bool


_OBSERVERS: list[_Observer] = []  # of the whole process, since autograd compiles a backward on a thread of its own


@contextlib.contextmanager
def observe(*, timed: bool = False) -> Iterator[Report]:
    """Gives the `Report` of all that millihenry compiles inside the block, on any thread, or takes from its cache.

    On a GPU, `timed` also measures each graph at its first call, by running it a few more times on copies.
    """
    observer = _Observer([], [], timed)
    with dynamo_private.graph_breaks() as breaks:
        _OBSERVERS.append(observer)
        try:
            yield Report(observer.graphs, lambda: [*breaks(), *observer.left_to_eager])
        finally:
            _OBSERVERS.remove(observer)


def contents_of(compiled: Compiled) -> str:
    return f"kernels: {len(compiled.launches)}; fallbacks: {tally(fallbacks_of(compiled))}"


class Watch:
    """Follows one of Dynamo's graphs. Its forward is compiled at once, and its backward when that is first needed."""

    def __init__(self, module: GraphModule) -> None:
        self.title = f"graph {next(_NUMBERS)} ({entry_of(module)})"
        self.traced_since = [time.perf_counter()]  # until the forward takes it

    def serve(self, serve: Callable[[Lowered], Served], graph: Lowered) -> Runner:
        title = self.title if self.traced_since else f"the backward of {self.title}"
        start = self.traced_since.pop() if self.traced_since else time.perf_counter()
        with progress.shown(title):
            served = serve(graph)
        how = "came from the cache" if served.is_hit else "compiled"
        log.info("%s %s in %.2f s; %s", title, how, time.perf_counter() - start, served.contents)
        if code_log.isEnabledFor(logging.DEBUG):
            sources = (kernel.source for kernel in served.artifact.kernels)
            code_log.debug("the code of %s:\n\n%s", title, "\n\n".join([*sources, served.artifact.host]))
        return _observed(served, graph.device.type == "cuda")

    def leave_to_eager(self, reason: str) -> None:
        log.warning("millihenry leaves a graph to eager PyTorch: %s", reason)
        for observer in list(_OBSERVERS):
            observer.left_to_eager.append(reason)


def _observed(served: Served, can_time: bool) -> Runner:
    run, observers = served.run, list(_OBSERVERS)
    graph = Graph(served.compiled, (lambda: _capture_of(run)) if isinstance(run, GraphRunner) else None)
    for observer in observers:
        observer.graphs.append(graph)
    untimed = [graph] * (can_time and any(observer.timed for observer in observers))

    def timing_first(args: list[Any]) -> Any:
        if untimed:
            first = untimed.pop()
            first.timings = time_graph(first.compiled, args)
        return run(args)

    return timing_first if untimed else run


def _capture_of(runner: GraphRunner) -> str:
    return "captured" if runner.recordings else f"not captured: {runner.obstacle or 'no call has repeated its sizes'}"
