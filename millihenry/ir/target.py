"""The machine that a program is optimised for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The defaults describe an H100. Any values give right results: small ones send small tensors down the schedules
    that are meant for large ones.
    """

    processors: int = 132  # streaming multiprocessors
    block: int = 1024  # the least elements that are worth a program, or a step of its loop
    row: int = 32768  # the most float32 values that one program keeps in registers
