"""Choosing a schedule from outside, and asking the cost function about it."""

from collections.abc import Iterable, Iterator

import torch

from millihenry.ir.contraction import as_dot
from millihenry.ir.index.atoms import Axis, varies
from millihenry.ir.loops import fresh_names, per_nest, rfactor, unused_names, with_results
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Fold, IRError
from millihenry.schedule import choice, estimates
from millihenry.schedule.reductions import Split, rows_per_program
from millihenry.schedule.space import Outline, independent_parts
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling, assumptions


def tilings(outline: Outline, target: Target | None = None) -> list[Tiling]:
    """The default, and then the next fastest by the estimates. For a kernel with dots, all that fit."""
    return list(_legal(outline, choice.tilings(outline, _target(target))))


def estimate_tiling(outline: Outline, tiling: Tiling, target: Target | None = None) -> float:
    """The seconds that one kernel takes. It raises if the tiling cannot be right."""
    assumptions(outline, tiling)
    return choice.tiled_seconds(outline, tiling, _target(target))


def estimate(program: Program) -> float:
    """The seconds that a program's nests take, each under its default tiling."""
    if not isinstance(program, Program):
        raise TypeError(f"estimate takes a Program, not {program!r:.80}")
    return sum(estimates.seconds(part, program) for nest in program.nests for part in independent_parts(nest))


def split_reduction(program: Program, fold: Fold, length: int) -> Program:
    """With partial results for each `length` terms of the reduction, and of those that run beside it, stored first."""
    if not (isinstance(fold, Fold) and type(length) is int and length > 0):
        raise TypeError(f"split_reduction takes a Fold and a positive integer, not {fold!r:.80} and {length!r:.80}")
    if not any(fold in nest.folds for nest in program.nests):
        raise IRError("the fold is not one of this program's: take it from the folds of one of its nests")
    if fold.at is not None or any(varies(axis.extent) for axis in (fold.axis, *fold.axes)):
        raise IRError("a scan, a sort or a jagged reduction cannot be split")
    names, chunks = fresh_names(program, "partial"), Split(length)

    def split(nest: Nest) -> list[Nest]:
        if fold not in nest.folds:
            return [nest]
        if not fold.axes <= {*nest.axes}:
            raise IRError("the reduction varies along another one that it is inside: split that one")
        unused = unused_names(nest, *(each.axis for each in nest.folds))
        outer, rows = [Axis(next(unused), *chunks.counts(fold.axis.extent))], [a for a in nest.axes if a in fold.axes]
        inner, position = chunks.within(fold.axis.extent, outer, next(unused))
        # The partial results lie as their terms do, so that both kernels' accesses coalesce.
        layout = [*outer, *rows] if as_dot(fold) or rows_per_program(nest, program) > 1 else [*rows, *outer]
        beside = (
            f for f in nest.folds if (f.axis, f.axes, f.height, f.at) == (fold.axis, fold.axes, fold.height, None)
        )
        parts = {each: rfactor(each, outer, inner, position, layout, names) for each in beside}
        partials = Nest(tuple(store for stores, _ in parts.values() for store in stores), nest.origins)
        return [partials, with_results(nest, {each: totals for each, (_, totals) in parts.items()})]

    return per_nest(program, split)


def _legal(outline: Outline, candidates: Iterable[Tiling]) -> Iterator[Tiling]:
    for tiling in candidates:
        try:
            assumptions(outline, tiling)
        except ValueError:
            continue
        yield tiling


def _target(given: Target | None) -> Target:
    return given or Target.of_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
