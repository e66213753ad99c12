"""Joins the kernels of a nest's independent parts into one launch. Equal parts share their code."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.triton import source
from millihenry.codegen.variants import Variant
from millihenry.ir.index.arithmetic import guard, normal
from millihenry.ir.index.atoms import Index
from millihenry.runtime.artifact import Kernel, Parameter

_PROGRAM = K.Var("program", torch.int32)


def batched(parts: Sequence[Sequence[Variant]], unfit: Collection[Kernel]) -> Sequence[Variant] | None:
    """From the variants of each part, those of the whole. None if they must be launched apart."""
    if len(parts) == 1:
        return parts[0]
    if any(each.tiling.persistent or each.tiling.descriptors for variants in parts for each in variants):
        return None  # a user's hook chose that
    fast = _together([variants[0] for variants in parts])
    if fast.kernel in unfit:
        return None
    return [fast, _together([variants[-1] for variants in parts])] if fast.guards else [fast]


def _together(members: list[Variant]) -> Variant:
    alike: dict[object, list[Variant]] = {}
    for member in members:
        alike.setdefault((member.function, member.kernel.parameters), []).append(member)
    members = [member for group in alike.values() for member in group]
    starts = [*map(normal, itertools.accumulate((member.programs for member in members), initial=0))]
    parameters: dict[Any, tuple[K.Var, Parameter]] = {}

    def passed(argument: Any, variable: K.Var, like: Parameter) -> K.Var:
        name = f"a{len(parameters)}"
        return parameters.setdefault((argument, like.type), (replace(variable, name=name), replace(like, name=name)))[0]

    def number(index: Index) -> K.Expr:
        return K.literal(index) if type(index) is int else passed(index, _PROGRAM, Parameter("", "i32"))

    def search(cuts: Sequence[int], leaf: Callable[[int, int], K.Body]) -> K.Body:
        """A binary search for the range of members, between two of `cuts`, that this program belongs to."""
        if len(cuts) == 2:
            return leaf(*cuts)
        middle = len(cuts) // 2
        is_before = K.op("lt", _PROGRAM, number(starts[cuts[middle]]))
        return (K.If(is_before, search(cuts[: middle + 1], leaf), search(cuts[middle:], leaf)),)

    def call(first: int, stop: int) -> K.Body:
        own, (numbering, *body) = members[first].function.parameters, members[first].function.body
        assert isinstance(numbering, K.Assign)
        part = K.Function(f"part{first}", (*numbering.targets, *own), tuple(body))
        program, *others = (replace(each, name=f"{each.name}_{first}") for each in (_PROGRAM, *own))

        def select(n: int, _: int) -> K.Body:
            place = _PROGRAM - number(starts[n])
            if stop - first > 1:  # Triton merges branches that look alike, and then holds half their values at once
                place = K.Op("labelled", (place, K.literal(n)), place.dtype, ())
            values = place, *map(passed, members[n].arguments, own, members[n].kernel.parameters)
            return (K.Assign((program, *others), values),)

        return *search(range(first, stop + 1), select), K.Call(part, (program.to(part.parameters[0].dtype), *others))

    body = search([*itertools.accumulate(map(len, alike.values()), initial=0)], call)
    first = members[0].kernel
    variables, signature = zip(*parameters.values(), strict=True) if parameters else ((), ())
    function = K.Function(first.name, variables, (K.Assign((_PROGRAM,), (K.PROGRAM_ID,)), *body))
    kernel = replace(
        first,
        source=source(function),
        parameters=signature,
        warps=max(member.kernel.warps for member in members),
        generic=any(member.kernel.generic for member in members),
    )
    guards = guard(*(condition for member in members for condition in member.guards))
    return Variant(
        kernel, members[0].tiling, function, guards, starts[-1], tuple(argument for argument, _ in parameters)
    )
