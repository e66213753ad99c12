"""The one copy of an exported model's weights and buffers, which all of its methods use."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from millihenry.runtime.layouts import conform
from millihenry.runtime.torch_private import storage_uses

PREFIX = "model."  # of a weight's name in the file


class Weights:
    """Tensors keep their addresses until they move to another device, so CUDA graphs outlive a change of values.

    `keys` maps each key of the original's `state_dict()` to a tensor's name, or to None if the model never used it.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        keys: Mapping[str, str | None],
        written: Collection[str],
        on_host: Collection[str],
    ) -> None:
        self.keys, self._on_host = keys, on_host
        self._initial = {name: tensors[name] for name in written}
        with torch.inference_mode(False):
            self.tensors = {
                n: x.clone() if n in written or x.is_inference() else x.detach() for n, x in tensors.items()
            }
        self.device: torch.device | None = None
        self.derived: dict[str, torch.Tensor] = {}  # what has been computed from the others alone
        self.bound: dict[str, Any] = {}  # for each method, whatever refers to the tensors where they now are
        self.generation = 0  # grows whenever a caller gets the chance to write
        self._lent: weakref.WeakValueDictionary[tuple[int, str], torch.Tensor] = weakref.WeakValueDictionary()

    def move(self, device: torch.device) -> None:
        if device == self.device:
            return
        with torch.inference_mode(False):
            moved = {name: placed(x, device, name in self._on_host) for name, x in self.tensors.items()}
            for (_, name), alias in list(self._lent.items()):
                alias.data = moved[name]  # or a write through it would be lost
        self.tensors, self.device, self.derived, self.bound = moved, device, {}, {}

    def to_save(self) -> dict[str, torch.Tensor]:
        return self.tensors | self._initial

    def lend(self) -> dict[str, torch.Tensor]:
        self.generation += 1
        with torch.inference_mode(False):
            aliases = {name: x.detach() for name, x in self.tensors.items()}
        self._lent.update({(self.generation, name): x for name, x in aliases.items()})
        return {name.removeprefix(PREFIX): x for name, x in aliases.items()}

    def are_lent(self, names: Iterable[str]) -> bool:
        """Whether a caller could still write to any. Version counters would miss `.data`, NumPy and raw kernels."""
        alone = torch.empty(1, device="cpu")
        return self.generation > 0 and any(_uses(self.tensors[name]) > _uses(alone) for name in names)

    def load(self, given: Mapping[str, Any], strict: bool) -> None:
        """All that can fail comes before the first write."""
        values = self._checked(given, strict)
        with torch.inference_mode(False):
            initial = {
                name: torch.empty_like(x, device="cpu").copy_(values[name])
                for name, x in self._initial.items()
                if name in values
            }
            ours = {x.untyped_storage().data_ptr() for x in self.tensors.values()}
            values = {name: x.clone() if x.untyped_storage().data_ptr() in ours else x for name, x in values.items()}
            self.generation += 1
            for name, x in values.items():
                self.tensors[name].copy_(x)
        self._initial |= initial

    def _checked(self, given: Mapping[str, Any], strict: bool) -> dict[str, torch.Tensor]:
        if not isinstance(given, Mapping):
            raise TypeError(f"load_state_dict takes a mapping from names to tensors, not a {type(given).__name__}")
        names = {name.removeprefix(PREFIX): name for name in self.tensors} | dict(self.keys)
        faults = [f"the model has no weight {key!r}" for key in given if key not in names]
        first: dict[str, str] = {}  # the key that gives each tensor
        for key, x in given.items():
            if (name := names.get(key)) is None:
                continue
            if fault := _mismatch(x, self.tensors[name]):
                faults.append(f"{key!r} {fault}")
            elif (other := first.setdefault(name, key)) != key and not _same_bits(x, given[other]):
                faults.append(f"{other!r} and {key!r} were one tensor at export, but are given different values")
        if strict:
            absent = {*self.keys.values()} - {*map(names.get, given)}
            faults += (f"{name.removeprefix(PREFIX)!r} is missing" for name in self.tensors if name in absent)
        if faults:
            more = f"; and {len(faults) - 8} more" * (len(faults) > 8)
            raise ValueError(f"no weight was changed: {'; '.join(faults[:8])}{more}")
        return {name: given[key].detach() for name, key in first.items()}


def placed(x: torch.Tensor, device: torch.device, on_host: bool) -> torch.Tensor:
    return conform(x.to("cpu" if on_host else device), x.stride())


def _uses(x: torch.Tensor) -> int:
    return storage_uses(x.untyped_storage())


def _mismatch(x: Any, wanted: torch.Tensor) -> str | None:
    is_plain = isinstance(x, torch.Tensor) and type(x.detach()) is torch.Tensor
    if not is_plain or x.layout != torch.strided or x.is_nested:
        return f"must be a plain dense tensor, not this {type(x).__name__}"
    if x.is_meta:
        return "holds no data"
    if x.dtype != wanted.dtype:
        return f"must have the dtype {wanted.dtype}, not {x.dtype}"
    return None if x.shape == wanted.shape else f"must have the shape {[*wanted.shape]}, not {[*x.shape]}"


def _same_bits(x: torch.Tensor, y: torch.Tensor) -> bool:
    def bits(each: torch.Tensor) -> torch.Tensor:
        return (
            torch.empty(each.shape, dtype=each.dtype, device=x.device).copy_(each.detach()).view(-1).view(torch.uint8)
        )

    return torch.equal(bits(x), bits(y))
