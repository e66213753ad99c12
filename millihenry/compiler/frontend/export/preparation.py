"""Moves what depends only on unwritten weights into a program of its own, which runs again only if they change.

    a[j] = -exp(w[j]); y[i, j] = x[i, j] * a[j]
becomes
    preparation: a[j] = -exp(w[j])
    each call:   y[i, j] = x[i, j] * a[j]

The results may together be no larger than the weights that they come from, so quantised weights stay packed.
"""

import hashlib
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from millihenry.compiler.frontend.export.trace import DEVICE, Exported
from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import buffer_bytes
from millihenry.ir.index.arithmetic import Guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.program import Call, Nest, Opaque, Operand, Program, Statement, View, operands_in
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.text.printer import to_text
from millihenry.ir.values import Buffer, Load, Value, load

Sources = Mapping[Buffer, frozenset[Buffer]]  # for each buffer that is the same in every call, the weights behind it


def split_preparation(exported: Exported, written: Collection[str]) -> tuple[Exported, Exported | None]:
    """The method, which then takes the derived tensors last; and their preparation, if there are any."""
    program = prune(exported.program)
    weights = dict(zip(program.inputs[len(program.inputs) - len(exported.state) :], exported.state, strict=True))
    # A caller could write to a weight through a result that is a view of it.
    exposed = {*program.kept, *(x for s in program.body if isinstance(s, Call) and s.aliases for x in s.reads)}
    sources = {x: frozenset([x]) for x, name in weights.items() if name not in written and x not in exposed}
    writers: dict[Buffer, Statement] = {}
    for statement in program.body:
        if _is_repeatable(statement) and {*statement.reads} <= sources.keys() and exposed.isdisjoint(statement.writes):
            writers |= dict.fromkeys(statement.writes, statement)
            sources |= dict.fromkeys(statement.writes, frozenset().union(*map(sources.__getitem__, statement.reads)))
    constant = {*writers.values()}
    varying = [statement for statement in program.body if statement not in constant]
    needed = {x for statement in varying for x in statement.reads if x in writers}
    chosen = _choose(needed, {x for s in varying if isinstance(s, Call) for x in s.reads}, writers, sources)
    if not (derived := tuple(x for x in writers if x in chosen)):
        return exported, None
    strides = {**program.strides, **{x: program.strides_of(x) for x in derived}}
    body = tuple(statement for statement in program.body if chosen.isdisjoint(statement.writes))
    method = prune(replace(program, inputs=program.inputs + derived, body=body, strides=strides))
    inputs = tuple(x for x in weights if any(x in sources[each] for each in derived))
    constants: dict[Buffer | Opaque, Any] = {DEVICE: exported.device}
    steps = tuple(dict.fromkeys(writers.values()))
    preparation = prune(Program(inputs, steps, derived, strides, constants=constants))
    names = {x: f"{name} {strides[x]}" for x, name in weights.items()}
    for statement in preparation.body:
        text = _recipe(statement, names)
        for number, x in enumerate(statement.writes):
            names[x] = hashlib.sha256(
                f"{text} {number} {x.dtype} {x.shape} {program.strides_of(x)}".encode()
            ).hexdigest()
    state = {weights[x]: exported.state[weights[x]] for x in inputs}
    return (
        replace(exported, program=method, derived=[names[x] for x in derived]),
        Exported(preparation, [], {}, None, state, examples=[], device=exported.device),
    )


def _is_repeatable(statement: Statement) -> bool:
    """Whether it does nothing but give the same tensors for the same tensors."""
    if statement.sizes or any(x.place for x in (*statement.reads, *statement.writes)):
        return False
    if isinstance(statement, Nest):
        return len(statement.stores) == len(statement.effects)
    operands = operands_in((statement.args, statement.kwargs, statement.results))
    if any(isinstance(x, Opaque | Program) and x != DEVICE for x in operands):
        return False
    is_plain = statement.pure and statement.role != "host" and not statement.aliases and not statement.bases
    if not (is_plain and isinstance(statement.target, str) and statement.target.startswith("aten.")):
        return False
    return torch.Tag.nondeterministic_seeded not in operator.attrgetter(statement.target)(torch.ops).tags


def _choose(
    needed: set[Buffer], for_calls: set[Buffer], writers: Mapping[Buffer, Statement], sources: Sources
) -> set[Buffer]:
    """Starts with all that the calls need, and puts its operands in the place of whatever is not worth keeping."""
    order = {x: number for number, x in enumerate(writers)}

    def is_pointless(x: Buffer) -> bool:
        """A kernel makes a copy, or a tensor with no sources, at no cost."""
        writer = writers[x]
        is_copy = isinstance(writer, Nest) and all(isinstance(store.value, Load) for store in writer.stores)
        return not sources[x] or len(writer.writes) > 1 or (is_copy and x not in for_calls)

    chosen: set[Buffer] = set()
    groups, refused = _groups(needed, sources), set[Buffer]()
    while groups:
        group = groups.pop()
        computed = group & writers.keys()
        unwanted = [x for x in computed if x in refused or is_pointless(x)]
        budget = sum(map(buffer_bytes, frozenset[Buffer]().union(*(sources[x] for x in group))))
        if computed and not unwanted and sum(map(buffer_bytes, group)) > budget:
            unwanted = [max(computed, key=lambda x: (buffer_bytes(x), order[x]))]
        if unwanted:
            refused.update(unwanted)
            groups += _groups((group - {*unwanted}).union(*(writers[x].reads for x in unwanted)), sources)
        else:
            chosen |= computed
    return chosen


def _groups(buffers: Iterable[Buffer], sources: Sources) -> list[set[Buffer]]:
    """Those that have a weight in common are judged together, as the two halves of a byte must be."""
    groups: dict[frozenset[Buffer], set[Buffer]] = {}
    for x in filter(sources.__getitem__, buffers):
        touching = [weights for weights in groups if weights & sources[x]]
        members = {x}.union(*map(groups.pop, touching))
        groups[sources[x].union(*touching)] = members
    return list(groups.values())


class _Renamer(Rewriter):
    def __init__(self, buffers: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.buffers = buffers

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return load(self.buffers[buffer], index, conditions)


def _recipe(statement: Statement, names: Mapping[Buffer, str]) -> str:
    """Says what it computes without its buffers' own names, so that methods which compute the same can share it."""
    used = (*statement.reads, *statement.writes)
    plain = {x: Buffer(f"b{number}", x.dtype, x.shape, x.place) for number, x in enumerate(used)}

    def operand(x: Operand) -> Operand:
        if isinstance(x, View):
            return replace(x, buffer=plain[x.buffer])
        return tuple(map(operand, x)) if isinstance(x, tuple) else plain[x] if isinstance(x, Buffer) else x

    renamed: Statement
    if isinstance(statement, Nest):
        stores = statement.rebuilt(_Renamer(plain)).stores
        renamed = Nest(tuple(replace(s, buffer=plain[s.buffer], base=operand(s.base)) for s in stores))
    else:
        renamed = Call(statement.target, *map(operand, (statement.args, statement.kwargs, statement.results)))
    return to_text(Program(operand(statement.reads), (renamed,), ())) + repr([names[x] for x in statement.reads])
