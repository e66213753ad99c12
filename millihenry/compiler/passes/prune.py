"""Dead code elimination: drops the stores and pure calls whose results nothing uses. Checks stay.

    a[i] = x[i] * 2; b[i] = x[i] + 1; return b
becomes
    b[i] = x[i] + 1; return b
"""

from millihenry.ir.program import Call, Check, Nest, Opaque, Program, Statement, operands_in, sizes_in


def prune(program: Program) -> Program:
    defined = set(sizes_in(program.inputs))
    binders = set()  # a call is what gives a new size its value, so it stays
    for call in program.body:
        if isinstance(call, Call) and (new := set(sizes_in(call.results)) - defined):
            defined |= new
            binders.add(call)
    used: set[object] = {*program.kept, *(each for each in operands_in(program.outputs) if isinstance(each, Opaque))}
    body: list[Statement] = []
    for statement in reversed(program.body):
        if isinstance(statement, Nest):
            effects = tuple(e for e in statement.effects if isinstance(e, Check) or e.buffer in used)
            if not effects:
                continue
            statement = statement if len(effects) == len(statement.effects) else Nest(effects, statement.origins)
        elif (
            statement.pure
            and statement not in binders
            and used.isdisjoint((*statement.writes, *operands_in(statement.results)))
        ):
            continue
        if isinstance(statement, Call):
            arguments = operands_in((statement.target, statement.args, statement.kwargs))
            used.update(each for each in arguments if isinstance(each, Opaque))
        used.update(statement.reads)
        body.append(statement)
    return program.with_body(body[::-1])
