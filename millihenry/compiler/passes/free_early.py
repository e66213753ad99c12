"""Runs a nest as early as it can, if it is the last to read a buffer that is far larger than its own results.

    dw = aten.mm.default(g, x); for i in loops(n): small[i] = reduce(add, [saved[i, r] for r in range(4096)])
becomes
    for i in loops(n): small[i] = reduce(add, [saved[i, r] for r in range(4096)]); dw = aten.mm.default(g, x)

The fills that it needs go with it: a small scatter's zeros may be all that holds it back.
"""

from millihenry.ir.access import buffer_bytes
from millihenry.ir.dataflow import dependences
from millihenry.ir.program import Nest, Program, buffers_in

LEAST_GAIN = 8  # from the bytes that then live longer to those that are freed


def free_early(program: Program) -> Program:
    body, graph = program.body, dependences(program)
    lasting = {*program.kept, *program.constants, *buffers_in(program.inputs)} - (program.donated - program.kept)
    readers = {buffer: list[int]() for statement in body for buffer in statement.reads}
    for number, statement in enumerate(body):
        for buffer in statement.reads:
            readers[buffer].append(number)
    places: dict[int, float] = dict(enumerate(range(len(body))))
    for number, nest in enumerate(body):
        freed = [buffer for buffer in nest.reads if readers[buffer][-1] == number and buffer not in lasting]
        if not isinstance(nest, Nest) or not nest.stores or not freed:
            continue
        largest = max(freed, key=buffer_bytes)
        fills = [n for n in graph.predecessors(number) if isinstance(body[n], Nest) and not body[n].reads]
        moving = {number, *fills}
        if LEAST_GAIN * sum(buffer_bytes(each) for n in moving for each in body[n].writes) <= buffer_bytes(largest):
            before = {*readers[largest], *(source for n in moving for source in graph.predecessors(n))} - moving
            earliest = max((places[n] for n in before), default=-1)
            places |= {n: min(places[n], earliest) for n in moving}
    return program.with_body([body[n] for n in sorted(places, key=lambda n: (places[n], n))])
