"""How long a nest is estimated to take, as a kernel of ours or as a call to the library."""

import math
from dataclasses import replace

from millihenry.ir.access import points
from millihenry.ir.contraction import as_dot, dots_in, matrix_vector_products, needs_dot
from millihenry.ir.index.atoms import Atom, Index, Size
from millihenry.ir.interning import memoised
from millihenry.ir.program import Effect, Nest, Program, Store
from millihenry.ir.values import Fold
from millihenry.schedule.cost import library_seconds, memory_bound_seconds, ranked
from millihenry.schedule.flatten import addressed
from millihenry.schedule.rules import by_rules
from millihenry.schedule.specialise import Resizing, specialised
from millihenry.schedule.streaming import tiled_seconds
from millihenry.schedule.target import Target, target_of
from millihenry.schedule.tiling import power_of_two

GROWN = 2048  # what a dynamic size may well come to, whatever it was in the first call

Times = tuple[float, float]  # in seconds: at the size hints, and once dynamic sizes have grown


def generated(nest: Nest, program: Program) -> Times:
    """Infinite if no tiling of its dots fits."""
    effects, target = addressed(nest, program)[0], target_of(program)
    return _generated(effects, target), _generated(_grown(effects), target)


def by_library(nest: Nest, program: Program) -> Times:
    effects, target = addressed(nest, program)[0], target_of(program)
    return library_seconds(Nest(effects), target), library_seconds(Nest(_grown(effects)), target)


def fills_the_gpu(fold: Fold, program: Program) -> float:
    """About how many small tiles of its results there are for each SM."""
    found = as_dot(fold)
    sides = (found.m, found.n) if found else (fold.axes,)
    tiles = math.prod(-(-points(side) // 64) for side in sides)
    return tiles * points(fold.axes.difference(*sides)) / target_of(program).processors


@memoised
def _generated(effects: tuple[Effect, ...], target: Target) -> float:
    if any(needs_dot(fold) and not as_dot(fold) for fold in Nest(effects).folds):
        return math.inf
    if not dots_in(nest := Nest(effects)):
        if matrix_vector_products(nest) and not by_rules((found := specialised(effects, target))[0], target, True):
            return tiled_seconds(*found[:2], target)
        return memory_bound_seconds(nest, target)
    choices = ranked(specialised(effects, target)[0], target, True)
    return choices[0].seconds if choices else math.inf


class _Growth(Resizing):
    def atom(self, atom: Atom) -> Index:
        if not isinstance(atom, Size):
            return super().atom(atom)
        hint = max(atom.hint, 1) * power_of_two(GROWN / max(atom.hint, 1))  # it stays as divisible
        return Size(atom.name, atom.low, atom.high, hint if atom.high is None else min(hint, atom.high))


@memoised
def _grown(effects: tuple[Effect, ...]) -> tuple[Effect, ...]:
    if not Nest(effects).sizes:
        return effects
    growth = _Growth()
    grown = (effect.rebuilt(growth) for effect in effects)
    return tuple(
        replace(each, buffer=growth.buffer(each.buffer)) if isinstance(each, Store) else each for each in grown
    )
