"""Traces several methods of one module, so that a tensor has the same name and the same copy in all of them."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from millihenry.compiler.frontend.export.trace import Exported, StagesFor, identity, trace
from millihenry.runtime.layouts import refuse_shared
from millihenry.runtime.model import CompiledModel
from millihenry.runtime.weights import PREFIX

_EXAMPLE = {"args": (), "kwargs": None, "dynamic_shapes": None}


def trace_methods(module: Any, methods: Mapping[str, Mapping[str, Any]], stages_for: StagesFor) -> dict[str, Exported]:
    _check(module, methods)
    names: dict[Hashable, str] = {}
    originals: dict[str, torch.Tensor] = {}
    copies: dict[str, torch.Tensor] = {}
    traced = {}
    for method, example in methods.items():
        # Any other method is traced in a wrapper, which holds the module as `self`.
        function, holder = (module, "") if method == "forward" else (getattr(module, method), "self.")
        each, renamed = trace(function, stages_for=stages_for, **(_EXAMPLE | dict(example))), {}  # type: ignore[arg-type]
        for old, x in each.originals.items():
            if identity(x) not in names:
                name = PREFIX + old.removeprefix(PREFIX + holder) if old.startswith(PREFIX + holder) else old
                while name in copies:  # tracing numbers each method's literal tensors from 0
                    name += "'"
                names[identity(x)], originals[name], copies[name] = name, x, each.state[old]
            renamed[old] = names[identity(x)]
        keys = {key.removeprefix(holder): name and renamed[name] for key, name in each.keys.items()}
        traced[method] = replace(each, state={name: copies[name] for name in renamed.values()}, keys=keys)
    written = {name for each in traced.values() for name in written_state(each)}
    refuse_shared([(name, x, name in written) for name, x in originals.items()])
    return traced


def written_state(exported: Exported) -> list[str]:
    program = exported.program
    operands = program.inputs[len(program.inputs) - len(exported.state) :]
    return [name for name, x in zip(exported.state, operands, strict=True) if x in program.updates]


def _check(module: Any, methods: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"methods are those of a torch.nn.Module, and the model is a {type(module).__name__}")
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError('methods must map each name to its example, as in {"decode": {"args": (token,)}}')
    for name, example in methods.items():
        if not isinstance(name, str) or not inspect.ismethod(getattr(module, name, None)):
            raise ValueError(f"{type(module).__name__} has no method {name!r}")
        if name.startswith("_") or hasattr(CompiledModel, name):
            raise ValueError(f"a compiled model keeps the name {name!r} for itself: rename the method")
        if not isinstance(example, Mapping) or not example.keys() <= _EXAMPLE.keys():
            raise TypeError(f"the example for {name} must be a dictionary with any of the keys {', '.join(_EXAMPLE)}")
