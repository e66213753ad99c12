"""How long a nest is estimated to take, as a kernel of ours or as a call to the library."""

import math
from dataclasses import replace

from millihenry.ir.access import points
from millihenry.ir.contraction import as_dot, dots_in, matrix_vector_products, needs_dot
from millihenry.ir.index.atoms import Atom, Index, Size
from millihenry.ir.interning import memoised
from millihenry.ir.program import Effect, Nest, Program, Store
from millihenry.ir.values import Fold
from millihenry.schedule.cost import floor_seconds, library_seconds, ranked
from millihenry.schedule.flatten import addressed
from millihenry.schedule.specialise import Resizing, specialised
from millihenry.schedule.target import Target, target_of
from millihenry.schedule.tiling import power_of_two

GROWN = 2048  # what a dynamic size may well come to, whatever it was in the first call

Times = tuple[float, float]  # in seconds: at the size hints, and once dynamic sizes have grown


def seconds(nest: Nest, program: Program) -> float:
    """Under the tiling that it will get, at the size hints. Infinite if no tiling of its dots fits."""
    return _seconds(addressed(nest, program)[0], target_of(program))


def floor(nest: Nest, program: Program) -> float:
    """Of a nest without dots. It takes no search."""
    return floor_seconds(nest, target_of(program))


def is_priced(nest: Nest, program: Program) -> bool:
    """Whether its estimate knows of its tiling. That of a nest which rules tile is only its floor."""
    return specialised(addressed(nest, program)[0], target_of(program))[1].is_priced


def generated(nest: Nest, program: Program) -> Times:
    """For planning products. A neighbour that has none counts at its floor, since its reductions are not yet split."""
    effects, target = addressed(nest, program)[0], target_of(program)
    price = _seconds if dots_in(nest) or matrix_vector_products(nest) else _floor
    return price(effects, target), price(_grown(effects), target)


def by_library(nest: Nest, program: Program) -> Times:
    effects, target = addressed(nest, program)[0], target_of(program)
    return library_seconds(Nest(effects), target), library_seconds(Nest(_grown(effects)), target)


def fills_the_gpu(fold: Fold, program: Program) -> float:
    """About how many small tiles of its results there are for each SM."""
    found = as_dot(fold)
    sides = (found.m, found.n) if found else (fold.axes,)
    tiles = math.prod(-(-points(side) // 64) for side in sides)
    return tiles * points(fold.axes.difference(*sides)) / target_of(program).processors


def _floor(effects: tuple[Effect, ...], target: Target) -> float:
    return floor_seconds(Nest(effects), target)


@memoised
def _seconds(effects: tuple[Effect, ...], target: Target) -> float:
    nest = Nest(effects)
    if any(needs_dot(fold) and not as_dot(fold) for fold in nest.folds):
        return math.inf
    space, chosen, _ = specialised(effects, target)
    return math.inf if dots_in(nest) and not any(ranked(space, target, True)) else chosen.seconds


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
