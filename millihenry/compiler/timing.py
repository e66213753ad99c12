"""Times each kernel where it runs in its program, beside a plain copy that moves as many bytes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from millihenry.codegen.build import build
from millihenry.compiler.pipeline import Compiled
from millihenry.compiler.verification import private_copy
from millihenry.runtime.artifact import Kernel
from millihenry.runtime.executable import Executable

REPEATS = 5
FILLER_BYTES = 2**28  # writing these empties the L2 cache, and keeps the GPU busy until the launch is queued


class Timing(NamedTuple):
    microseconds: float
    floor: float


def time_kernels(compiled: Compiled, args: Sequence[Any], device: torch.device) -> dict[Kernel, Timing]:
    """Neither `args` nor the random state changes."""
    artifact, events = compiled.artifact, collections.defaultdict(list)
    filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=device)

    def timed(key: Hashable, launch: Callable[..., Any], *arguments: Any) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.zero_()
        start.record()
        launch(*arguments)
        end.record()
        events[key].append((start, end))

    def median(key: Hashable) -> float:
        return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[key])

    host = artifact.host + "".join(f"k{n} = __timed({n}, k{n})\n" for n in range(len(artifact.kernels)))
    constants = artifact.constants | {
        "__timed": lambda n, launch: functools.partial(timed, artifact.kernels[n], launch)
    }
    run = Executable(dataclasses.replace(artifact, host=host, constants=constants), device, build)
    moved = {launch.kernel: launch.bytes_moved for launch in compiled.launches}
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        for _ in range(REPEATS):
            run(list(map(private_copy, args)))
            for count in set(moved.values()):
                source = filler.new_empty(count // 2)
                timed(count, torch.empty_like(source).copy_, source)
        torch.cuda.synchronize()
    return {kernel: Timing(median(kernel), median(count)) for kernel, count in moved.items() if kernel in events}
