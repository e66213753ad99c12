"""An exported model: saving it, loading it, and calling it as the original was called."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from millihenry.runtime import archive, host
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.interface import Interface
from millihenry.runtime.method import Code, Method, targets_of
from millihenry.runtime.weights import Weights


class CompiledModel:
    """What `export` and `load` return. It runs on the device of its arguments, to which it moves its weights."""

    methods: dict[str, Method] = {}  # each is also an attribute

    def __init__(
        self,
        methods: Mapping[str, Code],
        state: Mapping[str, torch.Tensor],
        keys: Mapping[str, str | None],
        device: torch.device | str | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        interfaces = [code.interface for code in methods.values()]
        written = {name for each in interfaces for name in each.written_state}
        self._weights = Weights(state, keys, written, {name for each in interfaces for name in each.on_host})
        fixed = None if device is None else torch.empty(0, device=device).device
        self.methods = {name: Method(name, code, self._weights, fixed, cuda_graphs) for name, code in methods.items()}

    def __repr__(self) -> str:
        kernels, targets = sum(len(each.kernels) for each in self._programs()), ", ".join(self.targets) or "any GPU"
        return f"<CompiledModel {', '.join(map(repr, self.methods.values()))}: {kernels} kernels for {targets}>"

    def __getattr__(self, name: str) -> Method:
        if name not in self.methods:
            raise AttributeError(f"the model has no {name!r}: it was exported with {', '.join(self.methods)}")
        return self.methods[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self.methods:
            raise TypeError(f"the model was exported without forward: call one of {', '.join(self.methods)}")
        return self.methods["forward"](*args, **kwargs)

    @property
    def targets(self) -> list[str]:
        return targets_of(*self._programs())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The weights and buffers that the model uses, as its calls have left them. Later calls see writes to them."""
        return self._weights.lend()

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True) -> None:
        """Copies in all of the values, or raises and changes nothing. Unless `strict`, keys may be left out."""
        self._weights.load(state_dict, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically. The buffers that calls write are as they were exported or last loaded."""
        first, *others = self._programs()
        whole = dataclasses.replace(first, constants=first.constants | self._weights.to_save(), parts=tuple(others))
        interfaces = {name: dataclasses.asdict(each.interface) for name, each in self.methods.items()}
        archive.write_atomically(path, archive.encode(whole, {"methods": interfaces, "keys": self._weights.keys}))

    def _programs(self) -> list[Artifact]:
        codes = [each.code for each in self.methods.values()]
        return [program for code in codes for program in (code.artifact, code.preparation) if program]


def load(
    path: str | os.PathLike[str], device: torch.device | str | None = None, *, cuda_graphs: bool = False
) -> CompiledModel:
    """Reads a file that `save` wrote. Calling the model runs the code in it, so trust it as you would a script.

    With a `device`, the weights go there at once, and arguments on any other are refused.
    With `cuda_graphs`, calls on a GPU are recorded and replayed, as under `torch.compile`.
    """
    try:
        with open(path, "rb") as file:
            whole, details = archive.decode(file)
        with archive.refusing("the artifact is malformed"):
            interfaces = {name: Interface.from_json(each) for name, each in details["methods"].items()}
            names = dict.fromkeys(name for each in interfaces.values() for name in each.state)
            state = {name: whole.constants.pop(name) for name in names}
            programs = [*reversed(whole.parts), dataclasses.replace(whole, parts=())]
            methods = {
                name: Code(programs.pop(), each, programs.pop() if each.derived else None)
                for name, each in interfaces.items()
            }
            model = CompiledModel(methods, state, keys := dict(details["keys"]), None, cuda_graphs)
            operators = [name for each in interfaces.values() for name in each.operators if name.count(".") == 2]
    except archive.ArtifactError as error:
        raise archive.ArtifactError(f"{os.fspath(path)}: {error}") from None
    for name in operators:
        host.operator(name)
    return model if device is None else CompiledModel(methods, state, keys, device, cuda_graphs)
