"""Times launches on a GPU, for the autotuner and for the report."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from millihenry.codegen.build import build
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.verification import private_copy
from millihenry.ir.access import buffer_bytes
from millihenry.ir.index.arithmetic import prod
from millihenry.ir.index.atoms import estimate
from millihenry.ir.program import Call, Program, View, calls_in, operands_in
from millihenry.ir.values import Buffer
from millihenry.runtime.executable import Executable
from millihenry.runtime.host import operator

REPEATS = 5
FILLER_BYTES = 2**28  # writing these empties the L2 cache, and keeps the GPU busy until the launch is queued


class Stopwatch:
    """Launches that are timed under one key are repeats of each other."""

    def __init__(self, device: torch.device | str) -> None:
        self.filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=device)
        self.events: dict[Hashable, list[tuple[Any, Any]]] = collections.defaultdict(list)

    def time(self, key: Hashable, launch: Callable[..., Any], *arguments: Any) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.filler.zero_()
        start.record()
        results = launch(*arguments)
        end.record()
        self.events[key].append((start, end))
        return results

    def microseconds(self) -> dict[Hashable, float]:
        """The median for each key."""
        torch.cuda.synchronize()
        return {key: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for key, pairs in self.events.items()}


class Timing(NamedTuple):
    microseconds: float
    floor: float  # the time of a plain copy that moves as many bytes
    workspace: int = 0  # the bytes that a call allocates, and frees before it returns


def fallback_calls(program: Program) -> list[Call]:
    return [call for call in calls_in(program) if call.role == "fallback"]


def call_bytes(call: Call) -> int:
    """Of its arguments and results. One of ATen's views moves nothing."""
    if call.aliases and isinstance(call.target, str):
        return 0
    operands = dict.fromkeys(operands_in((call.args, call.kwargs, call.results)))
    seen = [
        (x.buffer, x.shape) if isinstance(x, View) else (x, x.shape) for x in operands if isinstance(x, View | Buffer)
    ]
    return sum(min(estimate(prod(shape)) * buffer.dtype.itemsize, buffer_bytes(buffer)) for buffer, shape in seen)


def time_graph(compiled: Compiled, args: Sequence[Any]) -> dict[Hashable, Timing]:
    """Each kernel and fallback where it runs in its program. Neither `args` nor the random state changes."""
    artifact, device, stopwatch = compiled.artifact, compiled.device, Stopwatch(compiled.device)
    turns, workspaces = _turns(compiled.optimised), dict[Hashable, int]()

    def timed_call(key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before, which = _freed_bytes(device), next(turns[key])
            results = stopwatch.time(which, functools.partial(function, *args, **kwargs))
            workspaces[which] = _freed_bytes(device) - before
            return results

        return call if key in turns else function

    constants = {name: timed_call(id(x), x) for name, x in artifact.constants.items()} | {
        "__operator": lambda name: timed_call(name, operator(name)),
        "__timed": lambda n, launch: functools.partial(stopwatch.time, artifact.kernels[n], launch),
    }
    launchers = "".join(f"k{n} = __timed({n}, k{n})\n" for n in range(len(artifact.kernels)))
    host = f"operator = __operator\n{artifact.host}{launchers}"
    run = Executable(dataclasses.replace(artifact, host=host, constants=constants), device, build)
    moved: dict[Hashable, int] = {launch.kernel: launch.bytes_moved for launch in compiled.launches}
    moved |= {call: call_bytes(call) for call in fallback_calls(compiled.optimised)}
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        for _ in range(REPEATS):
            run(list(map(private_copy, args)))
            for count in set(moved.values()):
                source = torch.empty(count // 2, dtype=torch.uint8, device=device)
                stopwatch.time(count, torch.empty_like(source).copy_, source)
        times = stopwatch.microseconds()
    return {key: Timing(times[key], times[n], workspaces.get(key, 0)) for key, n in moved.items() if key in times}


def _turns(program: Program) -> dict[Hashable, Iterator[Call]]:
    """For each callee that falls back, its calls in the order of running. A nested program's have no fixed order."""
    calls: dict[Hashable, list[Call]] = {}
    for call in calls_in(program):
        key = call.target if isinstance(call.target, str) else id(program.constants.get(call.target, call))
        calls.setdefault(key, []).append(call)
    outermost, fallbacks = set(program.body), set(fallback_calls(program))
    return {key: itertools.cycle(each) for key, each in calls.items() if outermost >= {*each} and fallbacks & {*each}}


def _freed_bytes(device: torch.device) -> int:
    """So far. The allocator's peak would be more exact, but resetting that would spoil the user's own figure."""
    return torch.cuda.memory_stats(device)["allocated_bytes.all.freed"]
