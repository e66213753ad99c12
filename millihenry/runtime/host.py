"""The names that a host program may use. Stored artifacts rely on them, so a change needs a migration."""

import builtins
import math
import operator as python_operator
from collections.abc import Callable
from typing import Any

import torch

from millihenry.runtime import control, torch_private
from millihenry.runtime.layouts import conform

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module, names in [
        ("operator", python_operator, "add sub mul truediv floordiv mod pow neg pos abs lshift rshift"),
        ("operator", python_operator, "eq ne lt le gt ge and_ or_ xor not_ invert getitem"),
        ("builtins", builtins, "abs bool divmod float int max min pow round"),
        ("torch", torch, "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum"),
        ("math", math, " ".join(name for name, value in vars(math).items() if callable(value) and name[0] != "_")),
    ]
    for name in names.split()
}


def operator(name: str) -> Callable[..., Any]:
    """The function that a name such as "aten.mm.default" or "math.sqrt" stands for."""
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    if name in control.FUNCTIONS:
        return control.FUNCTIONS[name]
    parts = name.split(".")
    if len(parts) != 3 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"{name!r} is neither an operator (namespace.name.overload) nor an arithmetic function")
    found = torch_private.find_operator(*parts)
    if found is None:
        raise LookupError(f"the operator {name} is not registered: first import the library that defines it")
    return found


class CheckError(IndexError, RuntimeError):
    """A kernel met a bad index or value. Eager raises either of these, depending on the operator."""


def raise_faults(faults: torch.Tensor, sites: tuple[tuple[str, str], ...]) -> None:
    """Raises for the first failed check. Each has three slots of `faults`: whether it failed, the index, the size."""
    slots = faults.reshape(-1).tolist()
    for check, (template, where) in enumerate(sites):
        failed, index, size = slots[3 * check : 3 * check + 3]
        if failed:
            raise CheckError(template.replace("{index}", str(index)).replace("{size}", str(size)) + "\n  " + where)


def host_names(device: torch.device) -> dict[str, Any]:
    return {
        "torch": torch,
        "device": device,
        "empty": torch_private.ALLOCATORS[device.type],  # (shape, strides, dtype), the first two as tuples
        "zeros": lambda count, dtype: torch.zeros(count, dtype=dtype, device=device),
        "view": torch_private.reinterpret,  # (tensor, shape, strides, offset from the tensor's own)
        "conform": conform,
        "operator": operator,
        "raise_faults": raise_faults,
    }
