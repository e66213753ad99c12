"""Runs a library call after the next few statements, where that lowers the peak of memory.

    dw = aten.mm.default(g, x); dx[i, j] = g[i, j] * saved[i, j]
becomes
    dx[i, j] = g[i, j] * saved[i, j]; dw = aten.mm.default(g, x)

It pays if both the call's results and what those statements free outweigh the operands that must then live longer.
"""

from millihenry.ir.access import buffer_bytes
from millihenry.ir.dataflow import dependences
from millihenry.ir.program import Call, Program, buffers_in

FURTHEST = 3  # statements


def postpone_calls(program: Program) -> Program:
    graph, lasting = dependences(program), {*program.kept, *buffers_in(program.inputs)}
    last_use = {buffer: number for number, statement in enumerate(program.body) for buffer in statement.reads}
    body, settled = list(program.body), -1
    for number, call in enumerate(program.body):
        if number <= settled or not isinstance(call, Call) or call.role != "library" or not call.reads:
            continue
        end = last_use[max(call.reads, key=buffer_bytes)]
        if not number < end <= number + FURTHEST or any(later <= end for later in graph.successors(number)):
            continue
        passed = program.body[number + 1 : end + 1]
        if not call.pure or any(isinstance(each, Call) and not each.pure for each in passed):
            continue
        freed = {b for each in passed for b in each.reads if last_use[b] <= end} - lasting - {*call.reads}
        held = sum(buffer_bytes(buffer) for buffer in call.reads if last_use[buffer] < end)
        if held < min(sum(map(buffer_bytes, call.writes)), sum(map(buffer_bytes, freed))):
            body[number : end + 1], settled = [*passed, call], end
    return program.with_body(body)
