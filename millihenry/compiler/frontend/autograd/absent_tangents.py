"""Takes out of a backward what stems only from outputs that got no gradient.

Eager never runs that part. Running it on zeros would waste time, turn an infinity that it meets into NaN, and give
zeros to an input that should get None, which an optimiser treats differently.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from millihenry.ir.index.arithmetic import loops
from millihenry.ir.ops import DTYPES
from millihenry.ir.program import Call, Nest, Origin, Program, Statement, Store
from millihenry.ir.values import Buffer, const


def without_tangents(
    program: Program, present: Sequence[int], absent: Sequence[int], unreached: Sequence[int], device: torch.device
) -> Program:
    """Without the inputs at the positions `absent`, and with None for the outputs at the positions `unreached`.

    A backward is linear in its tangents, so what is computed from absent ones alone is zero.
    """
    live, zero = {program.inputs[n] for n in present}, {program.inputs[n] for n in absent}
    body = [_zeros(program.inputs[n], device) for n in absent]
    for statement in program.body:
        if not live.isdisjoint(statement.reads):
            live.update(statement.writes)
        elif not zero.isdisjoint(statement.reads):
            zero.update(statement.writes)
            if isinstance(statement, Nest) or (statement.role != "host" and statement.pure and not statement.bases):
                body += (_zeros(buffer, device) for buffer in statement.writes)
                continue
        body.append(statement)
    return replace(
        program,
        inputs=tuple(x for n, x in enumerate(program.inputs) if n not in absent),
        body=tuple(body),
        outputs=tuple(None if n in unreached else x for n, x in enumerate(program.outputs)),
        updates={target: final for target, final in program.updates.items() if final not in zero},
    )


def _zeros(buffer: Buffer, device: torch.device) -> Statement:
    if buffer.dtype in DTYPES.values() and not buffer.place:
        axes = loops(buffer.shape)
        return Nest((Store(buffer, axes, axes, const(0, buffer.dtype)),), (Origin("zeros"),))
    kind = ("dtype", buffer.dtype), ("device", torch.device(buffer.place or device))
    return Call("aten.zeros.default", (buffer.shape,), kind, buffer, "host", Origin("zeros"))
