"""Turns a nest into kernels: one that is specialised for the size hints, and a generic one for when its guards fail."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.accesses import FAULTS, variable
from millihenry.codegen.lower import LoweredKernel, lower
from millihenry.codegen.overlap import overlapped
from millihenry.codegen.scans import SCRATCH
from millihenry.codegen.triton import signature_name, source
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.arithmetic import Guard, guard, minimum
from millihenry.ir.index.atoms import Index, estimate
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES
from millihenry.ir.program import Check, Effect, Nest, Origin, Store, View
from millihenry.ir.values import Buffer
from millihenry.runtime.artifact import Kernel, Parameter
from millihenry.schedule import choice
from millihenry.schedule.cost import ranked
from millihenry.schedule.flatten import outline
from millihenry.schedule.space import VECTOR_BYTES, Outline
from millihenry.schedule.specialise import Divisibility, int32_guards, size_classes, specialised
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling, assumptions

NAMED_OPERATORS = 5
FALLBACKS = 1000  # tilings without dots, among which one that spills looks for a smaller one

Chooser = Callable[[Outline, Tiling], Tiling]


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    tiling: Tiling
    function: K.Function  # its first statement numbers the program, or is the loop over its tiles
    guards: Guard
    programs: Index
    arguments: tuple[Any, ...]  # flat buffers, views for descriptors, indices, "scratch" and "faults"
    scratch: Index = 0
    checks: tuple[Check, ...] = ()  # those that report through "faults"

    @property
    def aligned(self) -> list[Buffer]:
        """The buffers that must start at a multiple of 16 bytes, as TMA needs."""
        return list(dict.fromkeys(each.buffer for each in self.arguments if isinstance(each, View)))


def kernel_name(origins: tuple[Origin, ...]) -> str:
    words = (
        re.sub(r"[^a-zA-Z0-9]+", "_", origin.op.removeprefix("aten.").split(".")[0]).strip("_") for origin in origins
    )
    return "_".join(["fused", *list(dict.fromkeys(filter(None, words)))[-NAMED_OPERATORS:]])[:80]


def shared_warps(parts: Iterable[tuple[Effect, ...]], target: Target) -> int:
    """For the parts of one launch. With fewer than it would choose, a part might not fit its registers."""
    return max(specialised(effects, target)[1].tiling.warps for effects in parts)


@memoised
def variants(
    effects: tuple[Effect, ...],
    name: str,
    target: Target,
    asserts: bool,
    in_place: bool,
    chooser: Chooser | None,
    unfit: frozenset[Kernel] = frozenset(),
    settled: frozenset[Buffer] | None = None,
    warps: int | None = None,
) -> tuple[Variant, ...]:
    """The kernels for addressed effects. The host runs the first whose guards hold; the last has none.

    A kernel that is `unfit` gives way to that of the next best tiling. If `settled` is given, the kernels
    overlap the earlier ones, which write none of those buffers. One that shares a launch is given its `warps`, and has
    no TMA.
    """
    nest = Nest(effects)
    has_asserts = asserts and not all(isinstance(effect, Store) for effect in effects)

    def variant(
        space: Outline, tiling: Tiling, guards: Guard, is_wide: bool, multiples: Divisibility | None
    ) -> Variant:
        restore = multiples.restore if multiples else lambda index: index
        guards = guard(*map(restore, [*guards, *assumptions(space, tiling)]), *(multiples.guards if multiples else ()))
        code = lower(space, tiling, torch.int64 if is_wide else torch.int32, asserts, in_place)
        signature = list(_signature(nest, code, restore))  # a check of positions alone has none
        variables, parameters, arguments = zip(*signature, strict=True) if signature else ((), (), ())
        context, body = code.context, code.body
        if overlaps := settled is not None and context.scratch == 0 and not context.checks:  # those follow a fill
            body = overlapped(body, [*map(variable, settled or ()), *context.sizes.values()])
        function = K.Function(name, variables, body)
        kernel = Kernel(name, source(function), parameters, tiling.warps, has_asserts, multiples is None, overlaps)
        programs = restore(
            minimum(context.grid.programs, target.processors) if tiling.persistent else context.grid.programs
        )
        return Variant(
            kernel,
            tiling,
            function,
            guards,
            programs,
            arguments,
            restore(context.scratch),
            tuple(context.checks),
        )

    def fitting(make: Callable[[Tiling], Variant], tilings: Iterable[Tiling]) -> Variant:
        for tiling in tilings:
            if (made := make(tiling)).kernel not in unfit:
                break
        return made

    space, default, multiples = specialised(effects, target)
    if warps and default.tiling.warps < warps:
        default = choice.choices(space, target, warps=warps)[0]
    narrow, found = int32_guards(space), []
    for guards, extents in size_classes(space) if dots_in(nest) else [((), ())]:
        tilings = _by_rank(space, default.tiling, target, warps is None, extents)
        make = functools.partial(
            variant, space, guards=(*guards, *(narrow or ())), is_wide=narrow is None, multiples=multiples
        )
        found.append(fitting(make, _ever_smaller(tilings)))
        if chooser and not extents:
            found[-1] = make(chooser(space, found[-1].tiling))
    if not any(each.guards or each.aligned for each in found[-1:]):
        return tuple(found)
    space = outline(nest, target)
    roomy = replace(target, shared_bytes=target.shared_bytes // 2)  # it is not built until it is needed, so it must fit
    make = functools.partial(variant, space, guards=(), is_wide=int32_guards(space) != (), multiples=None)
    return *found, make(choice.choices(space, roomy if dots_in(nest) else target, may_assume=False)[0].tiling)


def _by_rank(space: Outline, default: Tiling, target: Target, tma: bool, extents: Sequence[Any]) -> Iterator[Tiling]:
    """The others are listed only if the first is unfit."""
    if dots_in(space.nest) and any(ranked(space, target, tma, *extents)):
        yield from (each.tiling for each in ranked(space, target, tma, *extents))
    else:
        yield default
        yield from choice.tilings(space, target, FALLBACKS)


def _ever_smaller(tilings: Iterable[Tiling]) -> Iterator[Tiling]:
    """In order, but without those that are as large as an earlier one."""
    most = math.inf
    for tiling in tilings:
        if (size := math.prod(tiling.blocks) * (tiling.stages + tiling.persistent) / tiling.warps) < most:
            most = size
            yield tiling


def _signature(
    nest: Nest, code: LoweredKernel, restore: Callable[[Index], Index]
) -> Iterator[tuple[K.Var, Parameter, Any]]:
    """Each parameter as the kernel and as the launcher see it, and what the host passes for it."""
    context = code.context
    for buffer in (*dict.fromkeys(load.buffer for load in nest.loads), *nest.writes):
        yield variable(buffer), _parameter(buffer), buffer
    for tiles, (buffer, found) in context.descriptors.items():
        kind = f"tensordesc<{signature_name(buffer.dtype)}{[side.size for side in tiles.shape]}>".replace(" ", "")
        shape, strides = (tuple(map(restore, each)) for each in ([axis.extent for axis in found.axes], found.strides))
        whole = next(each for each in (*nest.reads, *nest.writes) if each.name == buffer.name)
        yield tiles, Parameter(tiles.name, kind), View(whole, shape, strides, restore(found.offset))
    for extra in [SCRATCH] * (context.scratch != 0) + [FAULTS] * bool(context.checks):
        yield extra, Parameter(extra.name, "*i64"), extra.name
    for size, number in context.sizes.items():
        yield number, Parameter(number.name, signature_name(number.dtype)), restore(size)


def _parameter(buffer: Buffer) -> Parameter:
    dtype = buffer.dtype
    if buffer.place:  # a number, which is passed by value
        passed = torch.float32 if dtype in HALVES else dtype if dtype.is_floating_point else torch.int64
        return Parameter(buffer.name, signature_name(passed))
    has_vectors = estimate(buffer.shape[0]) * dtype.itemsize >= VECTOR_BYTES
    return Parameter(buffer.name, "*" + signature_name(dtype), has_vectors)
