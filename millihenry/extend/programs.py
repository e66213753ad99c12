"""Reading a program's text, with values for its constants, and interpreting a program."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from millihenry.compiler.driver.constants import constants_of, require_constants, with_constants
from millihenry.ir import interpreter
from millihenry.ir.program import Program
from millihenry.ir.text import parser
from millihenry.ir.values import Buffer, IRError
from millihenry.runtime import host


def parse(text: str, constants: Program | Mapping[str, Any] | None = None) -> Program:
    """The program, verified. Text holds no constant's value: give them by name, or the program that has them."""
    if not isinstance(constants, Program | Mapping | None):
        raise TypeError(f"constants must be a dictionary by name, or a Program, not {constants!r:.80}")
    program = parser.parse(text)
    if isinstance(constants, Program):
        return with_constants(program, constants_of(constants))
    if unknown := sorted({*(constants or ())} - {*(known := constants_of(program))}):
        raise IRError(f"the text has no constant {unknown[0]!r}: it has {', '.join(known) or 'none'}")
    return with_constants(program, constants or {})


def interpret(program: Program, args: Sequence[Any]) -> list[Any]:
    """The program's outputs, from the reference interpreter."""
    if not isinstance(program, Program) or isinstance(args, torch.Tensor):
        raise TypeError("interpret takes a Program, as parse gives, and a list of its arguments")
    require_constants(program)
    for wanted, given in zip(program.inputs, args, strict=False):
        is_tensor = isinstance(wanted, Buffer) and wanted.place != "python"
        if is_tensor and not (isinstance(given, torch.Tensor) and given.ndim == len(wanted.shape)):
            raise IRError(f"{wanted.name} must be a tensor of {len(wanted.shape)} dimensions, not {given!r:.80}")
    return interpreter.interpret(program, args, host.operator)
