"""When each buffer dies, and how much memory a program needs."""

from __future__ import annotations

import collections

from millihenry.ir.access import buffer_bytes
from millihenry.ir.program import Call, Nest, Program, buffers_in, operands_in
from millihenry.ir.values import Buffer


def dead_after(program: Program) -> list[list[Buffer]]:
    """For each statement, the buffers that it is the last to use."""
    last_use: dict[Buffer, int] = {}
    for number, statement in enumerate(program.body):
        homes = (program.homes[buffer] for buffer in statement.writes if buffer in program.homes)
        last_use.update(dict.fromkeys((*statement.reads, *statement.writes, *homes), number))
    dead, lasting = [list[Buffer]() for _ in program.body], {*program.kept, *program.updates, *program.constants}
    for buffer, number in last_use.items():
        dead[number] += [buffer] * (buffer not in lasting)
    return dead


def peak_bytes(program: Program) -> int:
    """Of the storages that are neither inputs nor outputs, by the size hints."""
    external = {*map(program.storage_of, buffers_in((program.inputs, program.outputs, tuple(program.constants))))}
    holders, live, peak = collections.defaultdict[Buffer, set[Buffer]](set), 0, 0
    for statement, dead in zip(program.body, dead_after(program), strict=True):
        for buffer in statement.writes if isinstance(statement, Nest) or not statement.aliases else ():
            if (storage := program.storage_of(buffer)) not in external and not buffer.place:
                live += buffer_bytes(storage) * (not holders[storage])
                holders[storage].add(buffer)
        operands = operands_in(statement.args) if isinstance(statement, Call) else ()
        peak = max(peak, live + max((peak_bytes(x) for x in operands if isinstance(x, Program)), default=0))
        for buffer in dead:
            if buffer in (sharing := holders[storage := program.storage_of(buffer)]):
                sharing.remove(buffer)
                live -= buffer_bytes(storage) * (not sharing)
    return peak
