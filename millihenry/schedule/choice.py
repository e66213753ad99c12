"""Chooses a kernel's tiling: the one that is estimated to be fastest."""

from millihenry.ir.contraction import dots_in
from millihenry.schedule import cost, streaming
from millihenry.schedule.rules import by_rules
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling, neighbours


def choose(outline: Outline, target: Target, may_assume: bool) -> Tiling:
    """With `may_assume`, a dimension of dynamic length may be held on the assumption that it stays near its hint."""
    if dots_in(outline.nest) and (found := cost.ranked(outline, target, may_assume)):
        return found[0].tiling
    return by_rules(outline, target, may_assume) or streaming.cheapest(outline, target, may_assume)[0].tiling


def tilings(outline: Outline, target: Target, most: int = 12) -> list[Tiling]:
    """The fastest first: with dots all, and without them the `most` best. Or that of the rules, and its neighbours."""
    if dots_in(outline.nest) and (found := cost.ranked(outline, target, True)):
        return [choice.tiling for choice in found]
    if default := by_rules(outline, target, True):
        return list(dict.fromkeys([default, *neighbours(outline, default, target)]))
    return [choice.tiling for choice in streaming.cheapest(outline, target, True, most)]
