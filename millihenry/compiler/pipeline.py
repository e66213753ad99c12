"""From a lowered program to running code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from millihenry.ir.program import Origin, Program

if TYPE_CHECKING:
    from millihenry.compiler.options import Options


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    bytes_moved: int
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Compiled:
    run: Callable[[list[Any]], Any]
    lowered: Program
    optimised: Program
    launches: tuple[Launch, ...]
    temp_bytes: int


def compile_program(program: Program, device: torch.device, options: Options) -> Compiled:
    from millihenry.ir.interpreter import interpret
    from millihenry.runtime.host import operator

    return Compiled(lambda args: interpret(program, args, operator), program, program, (), 0)
