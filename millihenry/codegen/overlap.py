"""Programmatic dependent launch: a kernel starts beside the earlier ones, loads what they leave alone, and then waits.

Every program waits, whatever else it does. So no kernel ends before those that it follows, and one wait covers all.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from millihenry.codegen import kernel as K
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import const
from millihenry.schedule import estimates
from millihenry.schedule.target import target_of

FIRST_WITH_OVERLAP = 90
MOST_LAUNCHES = 16  # that a kernel may take as long as

_LET_NEXT_START, _WAIT = (K.Op(name, (), torch.int32, ()) for name in ("launch_dependents", "wait_for_earlier"))
_NOT_EARLY = K.Reduce, K.Scan, K.Dot, K.Atomic, K.TileLoad


def gains_from_overlap(parts: Sequence[Nest], program: Program) -> bool:
    """It saves less than a launch. A long kernel gains little, and keeps the code that it was tiled for."""
    return (
        sum(estimates.generated(each, program)[0] for each in parts) < MOST_LAUNCHES * target_of(program).launch_seconds
    )


def overlapped(body: K.Body, settled: Collection[K.Var]) -> K.Body:
    """`settled` are the parameters that no running kernel writes. A program's number stays its first statement."""
    statements = list(_peeled(body))
    early = _early(statements, settled)
    if len(statements) > len(body) and not any(n >= _first_loop(body) for n in early):
        statements = list(body)
        early = _early(statements, settled)
    first = [0] * isinstance(body[0], K.Assign)
    before, after = sorted(early - {*first}), sorted({*range(len(statements))} - early - {*first})
    trigger, wait = (K.Assign((K.Var(f"_{each.name}", each.dtype),), (each,)) for each in (_LET_NEXT_START, _WAIT))
    pick = statements.__getitem__
    return (*map(pick, first), trigger, *map(pick, before), wait, *map(pick, after))


def _first_loop(body: K.Body) -> int:
    return next((n for n, each in enumerate(body) if isinstance(each, K.For)), len(body))


def _peeled(body: K.Body) -> Iterator[K.Statement]:
    """With the first step of the first loop before it, unless a pipeline runs through that."""
    for number, each in enumerate(body):
        match each:
            case K.For(counter, K.Literal("0"), K.Literal(stop), step, None) if number == _first_loop(body):
                if int(stop) > 0:
                    yield K.Assign((counter,), (K.Full(const(0, counter.dtype), counter.dtype, ()),))
                    yield from each.body
                    each = replace(each, start=step)
        yield each


def _early(statements: list[K.Statement], settled: Collection[K.Var]) -> set[int]:
    """The places of the loads that can go first, and of what they need. None crosses a loop or a dot."""
    needs: dict[K.Var, set[int]] = {each: set() for each in settled}  # for each variable that is known early
    seen, found = set[K.Var](), set[int]()
    for number, statement in enumerate(statements):
        parts = list(K.walk(statement))
        if any(isinstance(each, K.For | K.Dot) for each in parts):
            break
        for target in (target for each in parts if isinstance(each, K.Assign) for target in each.targets):
            needs.pop(target, None)
        if isinstance(statement, K.Assign) and seen.isdisjoint(statement.targets):
            used = [each for each in K.walk(statement.values) if isinstance(each, K.Var)]
            if all(each in needs for each in used) and not any(isinstance(each, _NOT_EARLY) for each in parts):
                places = {number}.union(*(needs[each] for each in used))
                needs |= dict.fromkeys(statement.targets, places)
                found |= places if any(isinstance(each, K.Load) for each in parts) else set()
        seen.update(each for each in parts if isinstance(each, K.Var))
    return found
