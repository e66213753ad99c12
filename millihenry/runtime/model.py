"""An exported model: saving it, loading it, and calling it as the original was called."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from millihenry.runtime import archive, host, trees, versions
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.runtime.executable import Executable
from millihenry.runtime.interface import Interface
from millihenry.runtime.layouts import conform, span

# The older targets whose binaries a GPU also runs. CUDA promises that only on desktops, and sm_87 is a Jetson.
ALSO_RUNS = {86: (80,), 89: (80, 86)}


class _Placed(NamedTuple):
    device: torch.device
    run: Executable
    state: list[torch.Tensor]


class CompiledModel:
    """What `export` and `load` return. It runs on the device of its arguments, to which it moves its weights."""

    def __init__(self, artifact: Artifact, interface: Interface, device: torch.device | str | None = None) -> None:
        self.artifact, self.interface = artifact, interface
        self._strides = functools.lru_cache(maxsize=1024)(interface.strides)
        self._build_result = trees.builder(interface.result)
        count = len(interface.inputs)
        self._written = {position for position in interface.mutated if position < count}
        self._buffers = {interface.state[position - count] for position in interface.mutated if position >= count}
        self._on_device = [n for n, x in enumerate(interface.inputs) if x.dtype and x.name not in interface.on_host]
        self._placed: _Placed | None = None
        self._fixed = None if device is None else torch.empty(0, device=device).device
        if self._fixed is not None:
            self._place(self._fixed)

    def __repr__(self) -> str:
        arguments, targets = ", ".join(self.interface.arguments), ", ".join(self.targets) or "any GPU"
        return f"<CompiledModel({arguments}): {len(self.artifact.kernels)} kernels for {targets}>"

    @property
    def targets(self) -> list[str]:
        return [f"sm_{each}" for each in sorted({build.capability for build in self.artifact.binaries})]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The weights and buffers that the model uses, as its calls have left them."""
        names = self.interface.state
        tensors = self._placed.state if self._placed else [self.artifact.constants[name] for name in names]
        return {name.partition(".")[2]: x for name, x in zip(names, tensors, strict=True)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically. It holds the buffers as they were at export."""
        archive.write_atomically(path, archive.encode(self.artifact, dataclasses.asdict(self.interface)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._build_result(iter(self.call_flat(self.interface.flatten(args, kwargs))))

    def call_flat(self, given: Sequence[Any]) -> Sequence[Any]:
        """From the leaves of the arguments to those of the result."""
        inputs = self.interface.inputs
        needed = self._strides(tuple(map(_observed, given, inputs)))
        placed = self._place(self._device_of(given))
        if self._written:
            self._refuse_overlaps(given)
        ready = [
            conform(x.detach().resolve_conj().resolve_neg(), strides) if wanted.dtype else x
            for x, wanted, strides in zip(given, inputs, needed, strict=True)
        ]
        results = placed.run(ready + placed.state)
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

    def _refuse_overlaps(self, given: Sequence[Any]) -> None:
        inputs = self.interface.inputs
        tensors = [(n, x) for n, x in enumerate(given) if inputs[n].dtype and x.numel()]
        unfinished: list[tuple[int, int]] = []  # the end and position of each that reaches past this one's start
        for position, x in sorted(tensors, key=lambda pair: pair[1].data_ptr()):
            unfinished = [(end, other) for end, other in unfinished if end > x.data_ptr()]
            for _, other in unfinished:
                first, second = (position, other) if position in self._written else (other, position)
                if first in self._written:
                    shared = f"{inputs[first].name}, which shares memory with {inputs[second].name}"
                    raise ValueError(f"the model writes to {shared}: clone one")
            unfinished.append((x.data_ptr() + span(x) * x.itemsize, position))

    def _place(self, device: torch.device) -> _Placed:
        before = self._placed
        if before is not None and before.device == device:
            return before
        binaries = self._binaries(device) if device.type == "cuda" else {}
        constants = self.artifact.constants | (
            dict(zip(self.interface.state, before.state, strict=True)) if before else {}
        )
        with torch.inference_mode(False):
            moved = {
                name: conform(
                    x.to("cpu" if name in self.interface.on_host else device, copy=name in self._buffers), x.stride()
                )
                for name, x in constants.items()
            }
        state = [moved.pop(name) for name in self.interface.state]
        run = Executable(dataclasses.replace(self.artifact, constants=moved, binaries=binaries), device)
        self._placed = placed = _Placed(device, run, state)
        return placed

    def _binaries(self, device: torch.device) -> dict[Build, Binary]:
        actual, binaries = versions.capability(device), self.artifact.binaries
        usable = {actual, *ALSO_RUNS.get(actual, ())}
        best = max(usable & {build.capability for build in binaries}, default=None)
        if best is None and self.artifact.kernels:
            held = f"the artifact has no binary for this GPU, which is sm_{actual}, only for {', '.join(self.targets)}"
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


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> CompiledModel:
    """Reads a file that `save` wrote. Calling the model runs the code in it, so trust it as you would a script.

    With a `device`, the weights go there at once, and arguments on any other are refused.
    """
    try:
        with open(path, "rb") as file:
            artifact, details = archive.decode(file)
        with archive.refusing("the artifact is malformed"):
            interface = Interface.from_json(details)
            model = CompiledModel(artifact, interface)
            model.state_dict()
            operators = [name for name in interface.operators if name.count(".") == 2]
    except archive.ArtifactError as error:
        raise archive.ArtifactError(f"{os.fspath(path)}: {error}") from None
    for name in operators:
        host.operator(name)
    return model if device is None else CompiledModel(artifact, interface, device)
