"""Names for what a pass adds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from millihenry.ir.index.atoms import Axis
from millihenry.ir.program import Nest, Program, buffers_in


def fresh_names(program: Program, stem: str) -> Iterator[str]:
    buffers = (*buffers_in(program.inputs), *program.constants, *(b for each in program.body for b in each.writes))
    taken = {buffer.name for buffer in buffers}
    return (name for n in itertools.count() if (name := f"{stem}{n}") not in taken)


def unused_names(*beside: Nest | Axis) -> Iterator[str]:
    """For new axes, which must not be mistaken for any of these."""
    taken = {axis.name for each in beside for axis in (each.axes if isinstance(each, Nest) else [each])}
    return (name for n in itertools.count() if (name := f"i{n}") not in taken)
