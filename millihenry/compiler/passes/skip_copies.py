"""Copy elision: hands a library the original, where it would get a copy with every element at the same address.

    c[i, j] = a[4 * i + j]; y = aten.mm.default(c, w)
becomes
    y = aten.mm.default(view(a, (8, 4), (4, 1), 0), w)

This is sound because buffers are written once, and these calls neither keep nor change their arguments.
"""

from dataclasses import replace

from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import address_of, inverse
from millihenry.ir.index.arithmetic import linearise, normal
from millihenry.ir.index.ranges import interval
from millihenry.ir.program import Call, Nest, Operand, Program, Statement, Store, View
from millihenry.ir.values import Buffer, Load


def skip_copies(program: Program) -> Program:
    fresh: set[Buffer] = set()  # each starts a storage, so it is as well aligned as its copy
    originals: dict[Buffer, Buffer] = {}

    def operand(given: Operand) -> Operand:
        match given:
            case tuple():
                return tuple(map(operand, given))
            case View(buffer) if buffer in originals:
                return replace(given, buffer=originals[buffer])
            case Buffer() if given in originals:
                return View(originals[given], given.shape, program.strides[given], 0)
        return given

    body: list[Statement] = []
    for statement in program.body:
        if isinstance(statement, Nest):
            for store in statement.stores:
                if (
                    isinstance(store.value, Load)
                    and store.value.buffer in fresh
                    and _copies(store, store.value, program)
                ):
                    originals[store.buffer] = store.value.buffer
        elif _is_plain(statement):
            if not originals.keys().isdisjoint(statement.reads):
                statement = replace(statement, args=operand(statement.args), kwargs=operand(statement.kwargs))
            fresh.update(statement.writes)
        body.append(statement)
    return prune(program.with_body(body)) if originals else program


def _is_plain(call: Call) -> bool:
    return str(call.target).startswith("aten.") and call.role == "library" and not (call.aliases or call.bases)


def _copies(store: Store, source: Load, program: Program) -> bool:
    strides = program.strides
    if store.base is not None or store.guard or source.guard or source.buffer.place or store.buffer not in strides:
        return False
    gap = normal(linearise(store.index, strides[store.buffer]) - address_of(source, program))
    return interval(gap) == (0, 0) and inverse(store, store.index) is not None
