"""Puts the disk cache, the autotuner and CUDA graphs around a compilation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from millihenry.codegen import cache
from millihenry.codegen.build import build, build_all
from millihenry.codegen.host import Generated, generate
from millihenry.compiler.autotune import Tuner, Tuning
from millihenry.compiler.frontend.traced import Fingerprint, Traced
from millihenry.compiler.options import Options
from millihenry.compiler.pipeline import Compiled
from millihenry.compiler.recording import usage_of
from millihenry.runtime.artifact import Artifact, Build
from millihenry.runtime.executable import Executable
from millihenry.runtime.replay import Replayer, Runner, Usage


def serve(options: Options, graph: Traced, compile: Callable[[], Compiled]) -> Runner:
    """What runs `graph`. It calls `compile` unless the cache has the result."""
    # Nothing can tell whether a user's function is the one that it was.
    found = graph.fingerprint() if cache.limit() and not options.experimental else None
    if found is None:
        return with_modes(compile(), options, graph.saved)
    machines = [_machine(device) for device in found.devices if device.type == "cuda"]
    key = cache.key(f"{dataclasses.replace(options, cuda_graphs=False)} {machines} {found.text}")
    if (entry := cache.load(key)) is None:
        return with_modes(compile(), options, graph.saved, functools.partial(_keep, key, found))
    artifact, details = entry
    artifact.constants = {name: found.constants[number] for name, number in details["constants"].items()}
    run = Executable(artifact, torch.device(details["device"]), build)
    return Replayer(run, run.device, Usage(**details["usage"]), graph.saved) if options.cuda_graphs else run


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
        usual = [kernel for kernel in tuned.artifact.kernels if not kernel.rare]
        capabilities = {each.capability for each in compiled.artifact.binaries}
        tuned.artifact.binaries |= build_all(Build(kernel, each, True) for kernel in usual for each in capabilities)
        keep(tuned.artifact, device, usage)

    if options.autotune and _can_measure(device):
        write = functools.partial(generate, program, device.type == "cuda" and options.bounds == "assert")
        run = Tuning(device, Tuner(program.target, options.tiling), write, keep_tuned)
    else:
        keep(compiled.artifact, device, usage)
    return Replayer(run, device, usage, saved) if options.cuda_graphs else run


def _can_measure(device: torch.device) -> bool:
    return device.type == "cuda"


def _machine(device: torch.device) -> tuple[Any, ...]:
    gpu = torch.cuda.get_device_properties(device)
    return gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count


def _keep(key: str, graph: Fingerprint, artifact: Artifact, device: torch.device, usage: Usage) -> None:
    """Constants are kept as their places in the graph. An artifact that has others, such as closures, is not kept."""
    places = {id(x): number for number, x in enumerate(graph.constants)}
    constants = {name: places.get(id(x)) for name, x in artifact.constants.items()}
    if None not in constants.values():
        details = {"constants": constants, "device": str(device), "usage": dataclasses.asdict(usage)}
        cache.store({key: (dataclasses.replace(artifact, constants={}), details)})
