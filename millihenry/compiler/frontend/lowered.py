"""What the frontend hands to the rest of the compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from millihenry.ir.program import Program, constants_in
from millihenry.ir.text.printer import to_text
from millihenry.runtime.cuda_graphs import Runner


@dataclass(frozen=True)
class Lowered:
    """A program, and a text that determines it but for the values of its constants.

    Each is made only if it is asked for: the cache needs just the text, and compiling just the program.
    """

    program: Callable[[], Program]
    text: Callable[[], str]
    constants: Sequence[Any]
    device: torch.device
    saved: int = 0  # how many of the last outputs are there only for the backward

    @staticmethod
    def of(program: Program, device: torch.device, saved: int = 0) -> Lowered:
        text = functools.cache(functools.partial(to_text, program))
        return Lowered(lambda: program, text, [value for _, value in constants_in(program)], device, saved)

    def changed(self, change: Callable[..., Program], *arguments: Any) -> Lowered:
        """After `change(program, *arguments)`, which must depend on nothing else."""
        return replace(
            self,
            program=lambda: change(self.program(), *arguments),
            text=lambda: f"{self.text()}# {change.__name__}{arguments}\n",
        )


Compile = Callable[[Lowered], Runner]
