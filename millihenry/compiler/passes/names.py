"""Names for what a pass adds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from millihenry.ir.program import Nest, Program, buffers_in


def fresh_names(program: Program, stem: str) -> Iterator[str]:
    buffers = (*buffers_in(program.inputs), *program.constants, *(b for each in program.body for b in each.writes))
    taken = {buffer.name for buffer in buffers}
    return (name for n in itertools.count() if (name := f"{stem}{n}") not in taken)


def unused_names(*nests: Nest) -> Iterator[str]:
    taken = {axis.name for nest in nests for axis in nest.axes}
    return (name for n in itertools.count() if (name := f"i{n}") not in taken)
