"""Builds and times tilings. A time is the GPU's alone: that of a launch in a CUDA graph of several."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from millihenry.codegen.build import fits, inspect
from millihenry.codegen.host import generate
from millihenry.compiler.driver.calibration.records import kernel
from millihenry.compiler.passes.fusion.library import library_call
from millihenry.ir.access import buffer_bytes
from millihenry.ir.index.atoms import estimate, indirects_of
from millihenry.ir.program import Program
from millihenry.ir.values import Buffer
from millihenry.runtime.artifact import Artifact, Build
from millihenry.runtime.cuda_graphs import Runner
from millihenry.runtime.graph_capture import Pool
from millihenry.schedule.flatten import span
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling

HOT_BYTES = 2**20  # a tensor this small is likely to be in L2 when its kernel starts
MOST_LAUNCHES = 16


def built(text: str, tiling: Tiling, target: Target) -> Artifact | None:
    """None if the tiling does not fit after all."""
    artifact = generate(kernel(text, target)[0], True, lambda *_: tiling).artifact
    wanted = Build(artifact.kernels[0], target.capability, True)
    artifact.binaries[wanted] = binary = inspect(wanted).binary
    return artifact if fits(binary, target) else None


def by_library(text: str, target: Target) -> Artifact | None:
    program = kernel(text, target)[0]
    call = library_call(program.nests[0], program)
    return None if call is None else generate(program.with_body([call]), True).artifact


def arguments(program: Program, target: Target) -> list[list[torch.Tensor]]:
    """Random ones, in enough copies that L2 has lost the first when it comes round again."""
    (nest,) = program.nests
    below = min((estimate(each.below) for each in indirects_of(*nest.indices)), default=99)

    def filled(buffer: Buffer) -> torch.Tensor:
        shape, strides = buffer.shape, program.strides_of(buffer)
        length, is_float = estimate(span(shape, strides)), buffer.dtype.is_floating_point
        values = torch.randn(length, device="cuda") if is_float else torch.randint(below, (length,), device="cuda")
        values = values.abs() if length * 64 < largest else values  # a small one may be a variance
        return values.to(buffer.dtype).as_strided(shape, strides)

    largest = max(estimate(each.numel) for each in nest.reads)
    hot = {buffer: filled(buffer) for buffer in nest.reads if buffer_bytes(buffer) < HOT_BYTES}
    count = min(math.ceil(3 * target.l2_bytes / sum(map(buffer_bytes, nest.reads))), MOST_LAUNCHES)
    return [[hot[x] if x in hot else filled(x) for x in program.inputs if isinstance(x, Buffer)] for _ in range(count)]


def microseconds(run: Runner, copies: Sequence[list[torch.Tensor]], pool: Pool) -> float:
    def several(_: list[Any]) -> None:
        for number in range(count):
            run(list(copies[number % len(copies)]))

    count = max(len(copies), 3)
    run(list(copies[0]))
    graph = pool.capture(several, [])[0]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return round(1e3 / count * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)), 2)
