"""One entry point of an exported model: checking its arguments, and running it on their device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from millihenry.runtime import graph_capture, trees, versions
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.runtime.cuda_graphs import GraphRunner, Runner, Usage
from millihenry.runtime.executable import Executable
from millihenry.runtime.interface import Interface
from millihenry.runtime.layouts import conform, refuse_shared
from millihenry.runtime.weights import Weights, placed

# The older targets whose binaries a GPU also runs. CUDA promises that only on desktops, and sm_87 is a Jetson.
ALSO_RUNS = {86: (80,), 89: (80, 86)}


@dataclasses.dataclass(frozen=True)
class Code:
    """`preparation` computes the interface's `derived` tensors from its `sources`."""

    artifact: Artifact
    interface: Interface
    preparation: Artifact | None = None


@dataclasses.dataclass
class _Bound:
    run: Runner
    prepare: Runner | None
    state: list[torch.Tensor]
    generation: int = -1  # of the weights, when the derived tensors were last known to follow from them


class Method:
    def __init__(self, name: str, code: Code, weights: Weights, device: torch.device | None, cuda_graphs: bool) -> None:
        self.name, self.code, self.interface, self._weights = name, code, code.interface, weights
        self._fixed, self._cuda_graphs = device, cuda_graphs
        interface = code.interface
        self._usage = Usage(**interface.usage)
        self._strides = functools.lru_cache(maxsize=1024)(interface.strides)
        self._build_result = trees.builder(interface.result)
        self._written = {position for position in interface.mutated if position < len(interface.inputs)}
        self._on_device = [n for n, x in enumerate(interface.inputs) if x.dtype and x.name not in interface.on_host]
        if device is not None:
            self._bind(device)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.interface.arguments)})"

    @property
    def obstacle(self) -> str | None:
        """What keeps it from being recorded as a CUDA graph."""
        bound = self._weights.bound.get(self.name)
        return bound.run.obstacle if bound and isinstance(bound.run, GraphRunner) else self._usage.obstacle

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._build_result(iter(self.call_flat(self.interface.flatten(args, kwargs))))

    def call_flat(self, given: Sequence[Any]) -> Sequence[Any]:
        """From the leaves of the arguments to those of the result."""
        inputs = self.interface.inputs
        needed = self._strides(tuple(map(_observed, given, inputs)))
        bound = self._bind(device := self._device_of(given))
        if self._written:
            refuse_shared([(inputs[n].name, x, n in self._written) for n, x in enumerate(given) if inputs[n].dtype])
        ready = [
            conform(x.detach().resolve_conj().resolve_neg(), strides) if wanted.dtype else x
            for x, wanted, strides in zip(given, inputs, needed, strict=True)
        ]
        if bound.prepare:
            # A caller's own graph will replay without us, so it must hold the preparation too.
            is_capturing = device.type == "cuda" and graph_capture.is_capturing()
            if is_capturing or bound.generation != self._weights.generation:
                self._prepare(bound, bound.prepare, device, is_capturing)
        results = bound.run(ready + bound.state)
        for position in self._written:
            if ready[position].data_ptr() != given[position].data_ptr():
                given[position].detach().copy_(ready[position])
            torch.autograd.graph.increment_version(given[position])
        return results

    def _device_of(self, given: Sequence[Any]) -> torch.device:
        device = self._fixed or (given[self._on_device[0]].device if self._on_device else torch.get_default_device())
        for position, (x, wanted) in enumerate(zip(given, self.interface.inputs, strict=True)):
            if wanted.dtype and x.device != device and position in self._on_device:
                raise ValueError(f"{wanted.name} is on the device {x.device}, but the model is running on {device}")
            if wanted.name in self.interface.on_host and not x.is_cpu:
                raise ValueError(f"{wanted.name} is on the device {x.device}, but was exported to stay on the CPU")
        if device.type not in ("cuda", "cpu"):
            raise ValueError(f"the arguments are on the device {device}, but millihenry runs on CUDA and CPU tensors")
        return device

    def _bind(self, device: torch.device) -> _Bound:
        weights, code = self._weights, self.code
        if weights.device == device and self.name in weights.bound:
            return weights.bound[self.name]
        run: Runner = self._executable(code.artifact, device)
        if self._cuda_graphs and _can_record(device):
            run = GraphRunner(run, device, self._usage)
        prepare = self._executable(code.preparation, device) if code.preparation else None
        weights.move(device)
        state = [weights.tensors[name] for name in self.interface.state]
        return weights.bound.setdefault(self.name, _Bound(run, prepare, state))

    def _executable(self, artifact: Artifact, device: torch.device) -> Executable:
        binaries = binaries_for(artifact, device) if device.type == "cuda" else {}
        with torch.inference_mode(False):
            moved = {name: placed(x, device, name in self.interface.on_host) for name, x in artifact.constants.items()}
        return Executable(dataclasses.replace(artifact, constants=moved, binaries=binaries), device)

    def _prepare(self, bound: _Bound, prepare: Runner, device: torch.device, is_capturing: bool) -> None:
        """The derived tensors keep their addresses, which graphs and other methods may hold."""
        weights, interface = self._weights, self.interface
        generation, is_lasting = weights.generation, not is_capturing and not weights.are_lent(interface.sources)
        with torch.inference_mode(False):
            results = prepare([weights.tensors[name] for name in interface.sources])
            derived = [weights.derived.setdefault(name, x) for name, x in zip(interface.derived, results, strict=True)]
            for held, x in zip(derived, results, strict=True):
                held.copy_(x)
        bound.state[len(interface.state) :] = derived
        if is_lasting:
            if device.type == "cuda":  # the next call may be on another stream
                torch.cuda.current_stream(device).synchronize()
            bound.generation = generation


def _can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def targets_of(*artifacts: Artifact) -> list[str]:
    return [f"sm_{each}" for each in sorted({build.capability for each in artifacts for build in each.binaries})]


def binaries_for(artifact: Artifact, device: torch.device) -> dict[Build, Binary]:
    actual, binaries = versions.capability(device), artifact.binaries
    usable = {actual, *ALSO_RUNS.get(actual, ())}
    best = max(usable & {build.capability for build in binaries}, default=None)
    if best is None and artifact.kernels:
        targets = ", ".join(targets_of(artifact))
        held = f"the artifact has no binary for this GPU, which is sm_{actual}, only for {targets}"
        if actual not in versions.TARGETS.values():
            raise RuntimeError(f"{held}, and export has no such target: use torch.compile on this GPU")
        raise RuntimeError(f"{held}: export it again with the target sm_{actual}")
    return {Build(b.kernel, actual, b.aligned): binary for b, binary in binaries.items() if b.capability == best}


def _observed(x: Any, wanted: Any) -> tuple[str | None, Sequence[int], Sequence[int]]:
    if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested:
        return str(x.dtype), x.shape, x.stride()
    if type(x) is int:
        return None, (x,), ()
    raise TypeError(f"{wanted.name} must be {'a dense tensor' if wanted.dtype else 'an integer'}, not {x!r:.80}")
