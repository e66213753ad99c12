"""Times launches on a GPU, for the autotuner and for the report."""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from millihenry.codegen.build import build
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.verification import private_copy
from millihenry.runtime.artifact import Kernel
from millihenry.runtime.executable import Executable

REPEATS = 5
FILLER_BYTES = 2**28  # writing these empties the L2 cache, and keeps the GPU busy until the launch is queued


class Stopwatch:
    """Launches that are timed under one key are repeats of each other."""

    def __init__(self, device: torch.device | str) -> None:
        self.filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=device)
        self.events: dict[Hashable, list[tuple[Any, Any]]] = collections.defaultdict(list)

    def time(self, key: Hashable, launch: Callable[..., Any], *arguments: Any) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.filler.zero_()
        start.record()
        launch(*arguments)
        end.record()
        self.events[key].append((start, end))

    def microseconds(self) -> dict[Hashable, float]:
        """The median for each key."""
        torch.cuda.synchronize()
        return {key: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for key, pairs in self.events.items()}


class Timing(NamedTuple):
    microseconds: float
    floor: float  # the time of a plain copy that moves as many bytes


def time_kernels(compiled: Compiled, args: Sequence[Any]) -> dict[Kernel, Timing]:
    """Each kernel where it runs in its program. Neither `args` nor the random state changes."""
    artifact, device, stopwatch = compiled.artifact, compiled.device, Stopwatch(compiled.device)
    host = artifact.host + "".join(f"k{n} = __timed({n}, k{n})\n" for n in range(len(artifact.kernels)))
    constants = artifact.constants | {
        "__timed": lambda n, launch: functools.partial(stopwatch.time, artifact.kernels[n], launch)
    }
    run = Executable(dataclasses.replace(artifact, host=host, constants=constants), device, build)
    moved = {launch.kernel: launch.bytes_moved for launch in compiled.launches}
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        for _ in range(REPEATS):
            run(list(map(private_copy, args)))
            for count in set(moved.values()):
                source = torch.empty(count // 2, dtype=torch.uint8, device=device)
                stopwatch.time(count, torch.empty_like(source).copy_, source)
        times = stopwatch.microseconds()
    return {kernel: Timing(times[kernel], times[count]) for kernel, count in moved.items() if kernel in times}
