"""Turns a nest into kernels: one that is specialised for the size hints, and a generic one for when its guards fail."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.accesses import FAULTS, variable
from millihenry.codegen.lower import LoweredKernel, lower
from millihenry.codegen.scans import SCRATCH
from millihenry.codegen.triton import signature_name, source
from millihenry.ir.index.arithmetic import Guard, guard
from millihenry.ir.index.atoms import Index, estimate
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES
from millihenry.ir.program import Check, Effect, Nest, Origin, Store
from millihenry.ir.values import Buffer
from millihenry.runtime.artifact import Kernel, Parameter
from millihenry.schedule.flatten import outline
from millihenry.schedule.heuristics import choose
from millihenry.schedule.space import VECTOR_BYTES, Outline
from millihenry.schedule.specialise import Divisibility, int32_guards, specialised
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling, assumptions

NAMED_OPERATORS = 5

Chooser = Callable[[Outline, Tiling], Tiling]


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    function: K.Function  # its first statement numbers the program
    guards: Guard
    programs: Index
    arguments: tuple[Any, ...]  # flat buffers, indices, "scratch" and "faults"
    scratch: Index = 0
    checks: tuple[Check, ...] = ()  # those that report through "faults"


def kernel_name(origins: tuple[Origin, ...]) -> str:
    words = (
        re.sub(r"[^a-zA-Z0-9]+", "_", origin.op.removeprefix("aten.").split(".")[0]).strip("_") for origin in origins
    )
    return "_".join(["fused", *list(dict.fromkeys(filter(None, words)))[-NAMED_OPERATORS:]])[:80]


@memoised
def variants(
    effects: tuple[Effect, ...], name: str, target: Target, asserts: bool, in_place: bool, chooser: Chooser | None
) -> tuple[Variant, ...]:
    """The kernels for addressed effects. The host runs the first whose guards hold; the last has none."""
    nest = Nest(effects)
    has_asserts = asserts and not all(isinstance(effect, Store) for effect in effects)

    def variant(space: Outline, tiling: Tiling, narrow: Guard | None, multiples: Divisibility | None) -> Variant:
        restore = multiples.restore if multiples else lambda index: index
        guards = [
            *map(restore, [*(narrow or ()), *assumptions(space, tiling)]),
            *(multiples.guards if multiples else ()),
        ]
        code = lower(space, tiling, torch.int64 if narrow is None else torch.int32, asserts, in_place)
        variables, parameters, arguments = zip(*_signature(nest, code, restore), strict=True)
        function, context = K.Function(name, variables, (code.numbering, *code.body)), code.context
        kernel = Kernel(name, source(function), parameters, tiling.warps, has_asserts, generic=multiples is None)
        programs, scratch = restore(context.grid.programs), restore(context.scratch)
        return Variant(kernel, function, guard(*guards), programs, arguments, scratch, tuple(context.checks))

    space, tiling, multiples = specialised(effects, target)
    fast = variant(space, chooser(space, tiling) if chooser else tiling, int32_guards(space), multiples)
    if not fast.guards:
        return (fast,)
    space = outline(nest, target)
    return fast, variant(
        space, choose(space, target, may_assume=False), () if int32_guards(space) == () else None, None
    )


def _signature(
    nest: Nest, code: LoweredKernel, restore: Callable[[Index], Index]
) -> list[tuple[K.Var, Parameter, Any]]:
    """Each parameter as the kernel and as the launcher see it, and what the host passes for it."""
    buffers = (*dict.fromkeys(load.buffer for load in nest.loads), *nest.writes)
    extras = [SCRATCH] * (code.context.scratch != 0) + [FAULTS] * bool(code.context.checks)
    return [
        *((variable(buffer), _parameter(buffer), buffer) for buffer in buffers),
        *((each, Parameter(each.name, "*i64"), each.name) for each in extras),
        *((x, Parameter(x.name, signature_name(x.dtype)), restore(size)) for size, x in code.context.sizes.items()),
    ]


def _parameter(buffer: Buffer) -> Parameter:
    dtype = buffer.dtype
    if buffer.place:  # a number, which is passed by value
        passed = torch.float32 if dtype in HALVES else dtype if dtype.is_floating_point else torch.int64
        return Parameter(buffer.name, signature_name(passed))
    has_vectors = estimate(buffer.shape[0]) * dtype.itemsize >= VECTOR_BYTES
    return Parameter(buffer.name, "*" + signature_name(dtype), has_vectors)
