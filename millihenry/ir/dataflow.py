"""Which statements must precede which, when each buffer dies, and so how much memory a program needs."""

import collections

import networkx as nx

from millihenry.ir.access import buffer_bytes
from millihenry.ir.program import Call, Opaque, Program, buffers_in, operands_in, sizes_in
from millihenry.ir.values import Buffer


def dependences(program: Program) -> nx.DiGraph:
    """Over positions in the body. Nothing moves above an impure call, or below a barrier."""
    graph = nx.DiGraph()
    makers: dict[object, int] = {}
    given, impure, barrier, data_dependent = set(sizes_in(program.inputs)), None, 0, False
    for number, statement in enumerate(program.body):
        used: list[object] = [*statement.reads, *(statement.sizes if data_dependent else ())]
        after = [impure]
        made: list[object] = [*statement.writes]
        if isinstance(statement, Call):
            used += (
                o for o in operands_in((statement.target, statement.args, statement.kwargs)) if isinstance(o, Opaque)
            )
            made += (o for o in operands_in(statement.results) if isinstance(o, Opaque))
            new_sizes = [size for size in sizes_in(statement.results) if size not in given and size not in makers]
            made, data_dependent = made + new_sizes, data_dependent or bool(new_sizes)
            if statement.is_barrier:
                after, barrier = [*range(barrier, number)], number
            impure = impure if statement.pure else number
        graph.add_node(number)
        graph.add_edges_from((source, number) for source in (*after, *map(makers.get, used)) if source is not None)
        makers.update(dict.fromkeys(made, number))
    return graph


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
        is_view = isinstance(statement, Call) and statement.aliases and isinstance(statement.target, str)
        for buffer in () if is_view else statement.writes:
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
