"""One launch for the independent parts of a nest, each on its own range of programs. Equal parts share their code."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import networkx as nx

from millihenry.codegen.kernels import Variant
from millihenry.codegen.writer import Scope, define, module
from millihenry.ir.atoms import Index
from millihenry.ir.index import guard, normal
from millihenry.ir.program import Nest
from millihenry.runtime.artifact import Parameter


def can_batch(nest: Nest) -> bool:
    """Checks and scans may need memory of their own for each launch."""
    return len(nest.stores) == len(nest.effects) and all(fold.at is None for fold in nest.folds)


def independent_parts(nest: Nest) -> list[Nest]:
    """Groups of stores that have no axis, fold or written buffer in common."""
    if len(nest.effects) == 1 or not can_batch(nest):
        return [nest]
    groups = nx.utils.UnionFind()
    for store in nest.stores:
        groups.union(store.buffer, *(store.axes or [None]), *Nest((store,)).folds)
    parts: dict[object, list[Any]] = {}
    for store in nest.stores:
        parts.setdefault(groups[store.buffer], []).append(store)
    return [Nest(tuple(stores), nest.origins) for stores in parts.values()]


def batched(parts: Sequence[Sequence[Variant]]) -> Sequence[Variant]:
    """From the variants of each part, those of the whole."""
    if len(parts) == 1:
        return parts[0]
    fast = _together([variants[0] for variants in parts])
    return [fast, _together([variants[-1] for variants in parts])] if fast.assumes else [fast]


def _together(members: list[Variant]) -> Variant:
    alike: dict[object, list[Variant]] = {}
    for member in members:
        alike.setdefault((member.kernel.source, member.kernel.parameters), []).append(member)
    members = [member for group in alike.values() for member in group]
    starts = [*map(normal, itertools.accumulate((member.programs for member in members), initial=0))]
    parameters: dict[Any, Parameter] = {}

    def passed(argument: Any, like: Parameter) -> str:
        key = argument, like.type
        return parameters.setdefault(key, replace(like, name=f"a{len(parameters)}")).name

    def number(index: Index) -> str:
        return str(index) if type(index) is int else passed(index, Parameter("", "i32"))

    def search(cuts: Sequence[int], leaf: Any) -> list[str]:
        """A binary search for the range of members, between two of `cuts`, that this program belongs to."""
        if len(cuts) == 2:
            return leaf(*cuts)
        middle, scope = len(cuts) // 2, Scope()
        scope.block(f"if program < {number(starts[cuts[middle]])}:", search(cuts[: middle + 1], leaf))
        scope.block("else:", search(cuts[middle:], leaf))
        return scope.lines

    functions = [text for member in members for text in member.functions]

    def call(first: int, stop: int) -> list[str]:
        own = members[first].kernel.parameters
        names = [f"{name}_{first}" for name in ("program", *(parameter.name for parameter in own))]
        functions.append(define(f"part{first}", ["program", *(each.name for each in own)], members[first].body))

        def select(n: int, _: int) -> list[str]:
            values = [f"program - {number(starts[n])}", *map(passed, members[n].arguments, own)]
            return [f"{', '.join(names)} = {', '.join(values)}"]

        widened = f"{names[0]}.to({members[first].index_type})"
        return [*search(range(first, stop + 1), select), f"part{first}({', '.join([widened, *names[1:]])})"]

    body = ["program = tl.program_id(0)", *search([*itertools.accumulate(map(len, alike.values()), initial=0)], call)]
    first, signature = members[0].kernel, tuple(parameters.values())
    kernel = replace(
        first,
        source=module([*functions, define(first.name, (parameter.name for parameter in signature), body)]),
        parameters=signature,
        warps=max(member.kernel.warps for member in members),
        rare=any(member.kernel.rare for member in members),
    )
    assumes = guard(*(condition for member in members for condition in member.assumes))
    return Variant(kernel, assumes, starts[-1], tuple(argument for argument, _ in parameters))
