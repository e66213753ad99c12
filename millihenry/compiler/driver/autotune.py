"""Measures the tilings that are estimated to be best, and then the neighbours of the winner, in turn.

Kernels are measured during the first call, on their real arguments: made-up ones would fail bounds checks, and would
have other row lengths. What a kernel writes is put back afterwards, and nothing else runs twice.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from millihenry.codegen.build import build, inspect, on_threads
from millihenry.codegen.host import Generated, Site
from millihenry.codegen.variants import Chooser, Variant
from millihenry.compiler.driver.timing import Stopwatch
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.arithmetic import replace
from millihenry.ir.index.atoms import Index
from millihenry.ir.program import View
from millihenry.ir.values import Buffer
from millihenry.runtime.artifact import Build, Kernel
from millihenry.runtime.executable import Executable
from millihenry.runtime.torch_private import reinterpret
from millihenry.schedule.choice import tilings
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling, neighbours

ROUNDS = 4
REPEATS = 7
RANKED_TRIALS = 24
LEAST_GAIN = 0.01, 0.3  # a fraction, and microseconds: anything smaller is noise

Trial = Callable[[], Callable[[], None]]  # prepares the arguments, and returns the launch that is to be timed

log = logging.getLogger("millihenry.autotune")


class Bench:
    """Builds and times kernels on the current CUDA device."""

    def __init__(self) -> None:
        from millihenry.runtime import cuda

        self.gpu = cuda.gpu(torch.cuda.current_device())
        self.launcher = functools.partial(cuda.launcher, gpu=self.gpu, binary=lambda wanted: inspect(wanted).binary)

    def spill_bytes(self, kernel: Kernel) -> int:
        """Builds the kernel. Several threads call this at once."""
        return inspect(Build(kernel, self.gpu.capability, True)).spill_bytes

    @staticmethod
    def microseconds(trials: Sequence[Trial]) -> list[float]:
        stopwatch = Stopwatch("cuda")
        for trial in [*trials] * REPEATS:
            stopwatch.time(trial, trial())
        times = stopwatch.microseconds()
        return [times[trial] for trial in trials]


class Tuning:
    """Tunes during its first call, and afterwards runs the tuned kernels, which it also hands to `keep`.

    `generate(chooser=, probe=)` writes the program's artifact. If the call fails, the next one goes on from there.
    """

    def __init__(
        self, device: torch.device, tuner: Tuner, generate: Callable[..., Generated], keep: Callable[[Generated], None]
    ) -> None:
        self.device, self.tuner, self.generate, self.keep = device, tuner, generate, keep
        self.tuned: Executable | None = None
        self.lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        if self.tuned is None:
            with self.lock:
                if self.tuned is None:
                    return self._tune(args)
        return self.tuned(args)

    def _tune(self, args: list[Any]) -> Any:
        probing = self.generate(chooser=self.tuner.start, probe=self.tuner.probe)
        results = Executable(probing.artifact, self.device, build)(args)
        best = self.generate(chooser=self.tuner.choose)
        self.tuned = Executable(best.artifact, self.device, build)
        self.keep(best)
        return results


class Tuner:
    """`probe` finds the best tilings while a host program runs, and `choose` then gives them to the code generator."""

    def __init__(self, target: Target, start: Chooser | None = None) -> None:
        self.target, self.start = target, start or (lambda outline, default: default)
        self.winners: dict[Hashable, Tiling] = {}

    def choose(self, outline: Outline, default: Tiling) -> Tiling:
        return self.winners.get(_identity(outline)) or self.start(outline, default)

    def probe(self, site: Site, stream: int, *values: Any) -> None:
        asked: list[tuple[Outline, Tiling]] = []

        def note(outline: Outline, default: Tiling) -> Tiling:
            asked.append((outline, self.start(outline, default)))
            return asked[-1][1]

        usual = site.variants(note)[0]
        (outline, default), arguments = asked[0], _Arguments(site, stream, values)
        if _identity(outline) in self.winners or not arguments.suit(usual):
            return
        try:
            with arguments.preserved():
                best, times = self._climb(site, outline, default, arguments)
        except torch.OutOfMemoryError:
            return log.warning("no memory is left to tune %s in", usual.kernel.name)
        self.winners[_identity(outline)] = best
        change = f"{times[default]:.1f} -> {times[best]:.1f} us, of {len(times)} tilings"
        print(f"millihenry: tuned kernel {len(self.winners)}, {usual.kernel.name}: {change}", file=sys.stderr)

    def _climb(
        self, site: Site, outline: Outline, default: Tiling, arguments: _Arguments
    ) -> tuple[Tiling, dict[Tiling, float]]:
        bench, best = Bench(), default
        seen, times = {default}, dict[Tiling, float]()

        def variant(tiling: Tiling) -> Variant:
            return site.variants(lambda *_: tiling)[0]

        def candidate(tiling: Tiling) -> Trial | None:
            try:
                found = variant(tiling)
                if arguments.suit(found) and bench.spill_bytes(found.kernel) <= most_spill:
                    return functools.partial(arguments.prepare, found, bench.launcher(found.kernel))
            except Exception as error:  # Triton refuses some blocks, in many ways
                log.debug("skipping %s: %s", tiling, error)
            return None

        def launches(trial: Trial) -> bool:
            try:
                trial()()
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:  # too many registers, programs or bytes of shared memory
                log.debug("skipping a tiling: %s", error)
                return False
            return True

        usual = variant(default)
        most_spill = bench.spill_bytes(usual.kernel)
        trials = {default: functools.partial(arguments.prepare, usual, bench.launcher(usual.kernel))}
        ranked = tilings(outline, self.target)[:RANKED_TRIALS]
        for _ in range(ROUNDS):
            near = [*ranked, *(() if dots_in(outline.nest) else neighbours(outline, best, self.target))]
            fresh = [tiling for tiling in dict.fromkeys(near) if tiling not in seen]
            seen.update(fresh)
            built = on_threads(candidate, fresh)
            racing: dict[Tiling, Any] = {default: trials[default], best: trials[best]}
            racing |= {tiling: trial for tiling, trial in built.items() if trial and launches(trial)}
            trials |= racing
            times.update(zip(racing, bench.microseconds(list(racing.values())), strict=True))
            leader = min(racing, key=times.__getitem__)
            if not _beats(times[leader], times[best]):
                break
            best = leader
        return best, times


class _Arguments:
    """What one launch was about to be given, with a copy of all that it writes."""

    def __init__(self, site: Site, stream: int, values: Sequence[Any]) -> None:
        self.stream, self.written = stream, site.written
        self.values: dict[Any, Any] = dict(zip(site.operands, values, strict=True))
        tensors = [(buffer, x) for buffer, x in self.values.items() if isinstance(x, torch.Tensor)]
        read = {x.untyped_storage().data_ptr() for buffer, x in tensors if buffer not in self.written}
        self.in_place = any(self.values[buffer].untyped_storage().data_ptr() in read for buffer in self.written)
        self.device = tensors[0][1].device if tensors else None

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        lengths = {buffer: self.number(buffer.shape[0]) for buffer in self.written if self.values[buffer].numel()}
        spans = [reinterpret(self.values[buffer], (length,), (1,), 0) for buffer, length in lengths.items()]
        self.saved = [(span, span.clone()) for span in spans]
        try:
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        for span, copy in self.saved:
            span.copy_(copy)

    def number(self, index: Index) -> int:
        return int(replace(index, lambda atom: self.values.get(atom, atom)))

    def suit(self, variant: Variant) -> bool:
        holds = all(self.number(condition) >= 0 for condition in variant.guards)
        holds &= all(self.values[buffer].data_ptr() % 16 == 0 for buffer in variant.aligned)
        return holds and self.device is not None and self.number(variant.programs) > 0

    def prepare(self, variant: Variant, launch: Callable[..., None]) -> Callable[[], None]:
        def value(argument: Any) -> Any:
            if isinstance(argument, str):
                count = self.number(variant.scratch) if argument == "scratch" else 3 * len(variant.checks)
                return torch.zeros(count, dtype=torch.int64, device=self.device)
            if isinstance(argument, View):
                shape, strides = (tuple(map(self.number, each)) for each in (argument.shape, argument.strides))
                return self.values[argument.buffer], shape, strides, self.number(argument.offset)
            return self.values[argument] if isinstance(argument, Buffer) else self.number(argument)

        if self.in_place:
            self.restore()
        return functools.partial(launch, self.stream, *map(value, (variant.programs, *variant.arguments)))


def _identity(outline: Outline) -> Hashable:
    return outline.nest.effects, outline.dims


def _beats(microseconds: float, other: float) -> bool:
    return other - microseconds > max(LEAST_GAIN[0] * other, LEAST_GAIN[1])
