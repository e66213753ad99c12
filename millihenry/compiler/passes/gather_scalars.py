"""Gathers the checks of scalar arguments at the start, and their updates at the end, as of each layer's cache position.

    check(at, below=64); cache[at, i] = x[i]; next = at + 1; ...; check(at2, below=64); ...
becomes
    check(at, below=64); check(at2, below=64); cache[at, i] = x[i]; ...; next = at + 1; next2 = at2 + 1

Each would be a launch of its own, or keep a scatter from sharing one. Last of all, an update can be done in place.
"""

from millihenry.compiler.passes.batch_alike import LEAST_MEMBERS
from millihenry.compiler.passes.fusion.fuse import MOST_BUFFERS
from millihenry.ir.inlining import joined
from millihenry.ir.loops import moved
from millihenry.ir.program import Call, Check, Effect, Nest, Program, Statement, buffers_in


def gather_scalars(program: Program) -> Program:
    if any(isinstance(each, Call) and not each.pure for each in program.body):
        return program
    given, read = {*buffers_in(program.inputs)}, {buffer for each in program.body for buffer in each.reads}
    last = {*program.updates.values()} - read

    def is_scalar(effect: Effect) -> bool:
        alone = Nest((effect,))
        is_free = given.issuperset(alone.reads) and last.issuperset(alone.writes) and not alone.bases
        return all(axis.extent == 1 for axis in effect.axes) and is_free and not alone.folds and not alone.sizes

    body: list[Statement] = []
    scalars: list[Nest] = []
    for each in program.body:
        if isinstance(each, Nest) and (each.bases or all(axis.extent == 1 for axis in each.axes)):
            taken = [effect for effect in each.effects if is_scalar(effect)]
            scalars += (Nest((effect,), each.origins) for effect in taken)
            each = Nest(tuple(effect for effect in each.effects if effect not in taken), each.origins)
        body += [each] * bool(isinstance(each, Call) or each.effects)
    if len(scalars) < LEAST_MEMBERS:
        return program
    checks = [nest for nest in scalars if isinstance(nest.effects[0], Check)]
    return program.with_body([*_together(checks), *body, *_together([nest for nest in scalars if nest.stores])])


def _together(nests: list[Nest]) -> list[Nest]:
    bare = [moved(nest, dict.fromkeys(nest.axes, 0), dict.fromkeys(nest.axes, ())) for nest in nests]
    groups = (bare[first : first + MOST_BUFFERS] for first in range(0, len(bare), MOST_BUFFERS))
    return [
        Nest(tuple(dict.fromkeys(nest.effects[0] for nest in group)), joined(*(nest.origins for nest in group)))
        for group in groups
    ]
