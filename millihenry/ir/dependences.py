"""Which statements must run before which."""

from __future__ import annotations

import networkx as nx

from millihenry.ir.program import Call, Opaque, Program, operands_in, sizes_in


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
