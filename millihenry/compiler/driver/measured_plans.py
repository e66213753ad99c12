"""Times the ways to compute a matrix product, so that measurements choose among them and not estimates.

The choice shapes the program, so it is made before there are real arguments. A plan runs alone, on made-up ones.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.timing import REPEATS, Stopwatch
from millihenry.compiler.passes import default_passes
from millihenry.compiler.passes.fusion.fuse_contractions import fuse_contractions
from millihenry.ir.index.atoms import varies
from millihenry.ir.program import Nest, Program, Statement
from millihenry.runtime.layouts import span
from millihenry.runtime.torch_private import reinterpret
from millihenry.schedule.flatten import addressed


class Measurer:
    def __init__(self, device: torch.device, options: Options) -> None:
        passes = default_passes()
        rest = passes[passes.index(fuse_contractions) + 1 :]
        self.device, self.options = device, Options(passes=rest, target=options.target, split_k=options.split_k)
        self.known: dict[Hashable, float | None] = {}

    def __call__(self, nest: Nest, plan: Sequence[Statement], program: Program) -> float | None:
        """In seconds. None if the time depends on what no made-up argument can stand for."""
        if nest.sizes or nest.bases or any(varies(axis.extent) for axis in (*nest.axes, *(f.axis for f in nest.folds))):
            return None
        key = addressed(nest, program)[0], tuple(map(type, plan))  # a model's layers share it
        if key not in self.known:
            try:
                self.known[key] = self._seconds(_alone(plan, program))
            except torch.OutOfMemoryError:
                self.known[key] = None
        return self.known[key]

    def _seconds(self, program: Program) -> float:
        run = pipeline.compile_program(program, self.device, self.options).run
        args = [_made_up(buffer, program, self.device) for buffer in program.inputs]
        return seconds_of(lambda: run(list(args)), self.device)


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        stopwatch = Stopwatch(device)
        run()
        for _ in range(REPEATS):
            stopwatch.time(None, run)
        return stopwatch.microseconds()[None] * 1e-6


def _alone(plan: Sequence[Statement], program: Program) -> Program:
    """Without its checks, which a made-up index could fail."""
    body = [Nest(each.stores, each.origins) if isinstance(each, Nest) else each for each in plan if each.writes]
    written = {buffer for each in body for buffer in each.writes}
    inputs = tuple(dict.fromkeys(buffer for each in body for buffer in each.reads if buffer not in written))
    outputs = tuple(body[-1].writes) if body else ()
    return Program(inputs, tuple(body), outputs, {buffer: program.strides_of(buffer) for buffer in (*inputs, *outputs)})


def _made_up(buffer: Any, program: Program, device: torch.device) -> torch.Tensor:
    """Zeros would flatter tensor cores, which slow down with the power that they draw."""
    strides: Any = program.strides[buffer]
    x = torch.empty_strided(buffer.shape, strides, dtype=buffer.dtype, device=device)
    whole = reinterpret(x, (span(x),), (1,), 0)
    if x.is_floating_point() and x.itemsize > 1:
        whole.normal_(generator=torch.Generator(device))
    else:
        whole.zero_()
    return x
