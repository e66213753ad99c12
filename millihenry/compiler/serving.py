"""Puts the disk cache, the autotuner and CUDA graphs around a compilation."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from millihenry.codegen import cache
from millihenry.codegen.build import build
from millihenry.codegen.host import Generated, generate
from millihenry.compiler.autotune import Tuner, Tuning
from millihenry.compiler.frontend.traced import Fingerprint, Traced, takes_plain_tensors, untraced_fingerprint
from millihenry.compiler.frontend.wiring import Wiring
from millihenry.compiler.options import Options
from millihenry.compiler.pipeline import Compiled, add_binaries
from millihenry.compiler.replayability import usage_of
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.executable import Executable
from millihenry.runtime.replay import Replayer, Runner, Usage


class Server:
    """Serves one of Dynamo's graphs, from the earliest stage at which the cache has it.

    Each traced graph (an inference graph, or a forward and its backward) has an entry. Once all are known, an entry for
    Dynamo's graph itself names them, so that a later process skips the tracing too.
    """

    def __init__(self, module: Any, inputs: Sequence[Any], options: Options) -> None:
        self.options, self.inputs = options, len(inputs)
        # Nothing can tell whether a user's function is the one that it was.
        self.caching = bool(cache.limit()) and not options.experimental
        text = untraced_fingerprint(module, inputs) if self.caching else None
        self.key = text and self._key(text)
        self.is_plain = takes_plain_tensors(module, inputs)
        self.parts: list[tuple[Traced, Runner]] = []
        self.entries: list[tuple[str, int, list[torch.Tensor]]] = []  # for each part: its key, `saved` and constants
        self.direct: Callable[..., Any] | None = None
        self.differentiable: list[bool] | None = None

    def _key(self, text: str) -> str:
        return cache.key(f"{dataclasses.replace(self.options, cuda_graphs=False)} {text}")

    def without_tracing(self) -> Callable[..., Any] | None:
        if not self.key or (entry := cache.load(self.key)) is None:
            return None
        stored, details = entry
        runners: list[Any] = []
        for key, saved, constants in details["parts"]:
            runners.append(self._load(key, [stored.constants[name].to(device) for name, device in constants], saved))
        return Wiring(**details["wiring"]).join(*runners) if all(runners) else None

    def shortened(self, traced: Callable[..., Any]) -> Callable[..., Any]:
        """`traced` until every part is compiled, and then the parts alone, which cost less host time."""
        return lambda *args: (self.direct or traced)(*args)

    def serve(self, graph: Traced, compile: Callable[[], Compiled]) -> Runner:
        """What runs `graph`. It calls `compile` unless the cache has the result."""
        with patient_collector():
            found = graph.fingerprint() if self.caching else None
            if found is None:
                self.key, run = None, with_modes(compile(), self.options, graph.saved)
            else:
                key = self._key(f"{list(map(_machine, found.devices))} {found.text}")
                keep = functools.partial(_keep, key, found)
                run = self._load(key, found.constants, graph.saved) or with_modes(
                    compile(), self.options, graph.saved, keep
                )
                self.entries.append((key, graph.saved, found.constants))
        if self.is_plain:
            self._note(graph, run)
        return run

    def _load(self, key: str, constants: Sequence[torch.Tensor], saved: int) -> Runner | None:
        if (entry := cache.load(key)) is None:
            return None
        artifact, details = entry
        device = torch.device(details["device"])
        if details["machine"] != _machine(device):
            return None
        artifact.constants = {name: constants[number] for name, number in details["constants"].items()}
        run = Executable(artifact, device, build)
        return Replayer(run, device, Usage(**details["usage"]), saved) if self.options.cuda_graphs else run

    def _note(self, graph: Traced, run: Runner) -> None:
        self.differentiable = self.differentiable if self.parts else graph.differentiable
        self.parts.append((graph, run))
        if self.differentiable is None or not (graph.inference or len(self.parts) == 2):
            return
        wiring = Wiring.of(self.differentiable, self.inputs, self.parts[0][0], None if graph.inference else graph)
        self.direct = wiring.join(*(run for _, run in self.parts)) if wiring else None
        if wiring and self.key:
            tensors = {str(id(x)): x for _, _, constants in self.entries for x in constants}
            parts = [(key, saved, [(str(id(x)), str(x.device)) for x in xs]) for key, saved, xs in self.entries]
            cache.store({self.key: (Artifact("", (), tensors), {"wiring": dataclasses.asdict(wiring), "parts": parts})})
        self.is_plain, self.parts = False, []


@contextlib.contextmanager
def patient_collector() -> Iterator[None]:
    """Compiling makes many lasting objects, and Python's collector would spend a sixth of the time revisiting them."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 200_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def with_modes(
    compiled: Compiled,
    options: Options,
    saved: int = 0,
    keep: Callable[[Artifact, torch.device, Usage], None] = lambda *_: None,
) -> Runner:
    """`compiled.run`, tuned and replayed as the options ask. `keep` is given the final artifact."""
    run, program, device = compiled.run, compiled.optimised, compiled.device
    usage = usage_of(program, device, raises=options.bounds == "raise")

    def keep_tuned(tuned: Generated) -> None:
        add_binaries(tuned.artifact, device)
        keep(tuned.artifact, device, usage)

    if options.autotune and _can_measure(device):
        write = functools.partial(generate, program, device.type == "cuda" and options.bounds == "assert")
        run = Tuning(device, Tuner(program.target, options.tiling), write, keep_tuned)
    else:
        keep(compiled.artifact, device, usage)
    return Replayer(run, device, usage, saved) if options.cuda_graphs else run


def _can_measure(device: torch.device) -> bool:
    return device.type == "cuda"


def _machine(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} {gpu.major}.{gpu.minor} {gpu.multi_processor_count}"


def _keep(key: str, graph: Fingerprint, artifact: Artifact, device: torch.device, usage: Usage) -> None:
    """Constants are kept as their places in the graph. An artifact that has others, such as closures, is not kept."""
    places = {id(x): number for number, x in enumerate(graph.constants)}
    constants = {name: places.get(id(x)) for name, x in artifact.constants.items()}
    if None not in constants.values():
        details = {"constants": constants, "device": str(device), "machine": _machine(device)}
        details["usage"] = dataclasses.asdict(usage)
        cache.store({key: (dataclasses.replace(artifact, constants={}), details)})
