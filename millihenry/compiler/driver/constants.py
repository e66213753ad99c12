"""Gives a parsed program the values of its constants, which its text does not hold."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from millihenry.compiler.passes import everywhere
from millihenry.ir.program import Opaque, Program, constants_in
from millihenry.ir.values import Buffer, IRError
from millihenry.runtime.layouts import conform


def constants_of(program: Program) -> dict[str, Any]:
    """By name, with those of nested programs. None stands for a missing value."""
    return {key.name: value for key, value in constants_in(program)}


def with_constants(program: Program, values: Mapping[str, Any]) -> Program:
    """Only those that lack a value take one."""

    def filled(each: Program) -> Program:
        found = (key for key, value in each.constants.items() if value is None and values.get(key.name) is not None)
        new = {key: _fitted(key, values[key.name], each) for key in found}
        return dataclasses.replace(each, constants={**each.constants, **new}) if new else each

    return everywhere(filled, program) if any(value is None for value in constants_of(program).values()) else program


def require_constants(program: Program, device: torch.device | None = None) -> None:
    """Raises unless each has a value, and on the device if one is given."""
    for key, value in constants_in(program):
        if value is None:
            raise IRError(
                f"the constant {key.name} has no value, since text holds none: use parse(text, constants=original) "
                f"with the program that was printed, as in report.programs, or constants={{{key.name!r}: value}}"
            )
        if device and isinstance(key, Buffer) and not key.place and value.device.type != device.type:
            raise IRError(f"the constant {key.name} is on {value.device}, but the program runs on {device}")


def _fitted(key: Buffer | Opaque, value: Any, program: Program) -> Any:
    """A kernel trusts a constant's declaration."""
    if isinstance(key, Opaque) or key.place == "python":
        return value
    if not isinstance(value, torch.Tensor) or (value.dtype, tuple(value.shape)) != (key.dtype, key.shape):
        given = f"{value.dtype}{[*value.shape]}" if isinstance(value, torch.Tensor) else f"{value!r:.80}"
        raise IRError(f"the constant {key.name} is declared as {key.dtype}{[*key.shape]}, but its value is {given}")
    return conform(value, program.strides_of(key))
