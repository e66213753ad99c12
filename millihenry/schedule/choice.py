"""Prices a kernel's tilings by the part of the cost function that suits it, and chooses the cheapest."""

from itertools import islice

from millihenry.ir.contraction import dots_in
from millihenry.schedule import cost, streaming
from millihenry.schedule.rules import by_rules
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Choice, Tiling, neighbours
from millihenry.schedule.work import Counter


def choices(
    outline: Outline, target: Target, may_assume: bool = True, most: int = 1, warps: int | None = None
) -> list[Choice]:
    """The `most` fastest, in order. Where rules tile, just theirs.

    With `may_assume`, a dimension of dynamic length may be held on the assumption that it stays near its hint.
    A kernel without dots can be tiled for a given number of `warps`.
    """
    if dots_in(outline.nest) and (found := [*islice(cost.ranked(outline, target, may_assume), most)]):
        return found
    if tiling := by_rules(outline, target, may_assume):
        return [Choice(cost.floor_seconds(outline.nest, target), tiling, is_priced=False)]
    return streaming.cheapest(outline, target, may_assume, most, warps)


def tilings(outline: Outline, target: Target, most: int = 12) -> list[Tiling]:
    """Those that are worth trying: with dots, all that fit. The rules' one comes with its neighbours."""
    if dots_in(outline.nest) and (found := [each.tiling for each in cost.ranked(outline, target, True)]):
        return found
    best, *others = choices(outline, target, most=most)
    later = [each.tiling for each in others] if best.is_priced else neighbours(outline, best.tiling, target)
    return list(dict.fromkeys([best.tiling, *later]))


def tiled_seconds(outline: Outline, tiling: Tiling, target: Target) -> float:
    """Blocks that leave a dot no tensor cores make it an ordinary reduction."""
    if dots_in(outline.nest) and (work := Counter(outline).work(tiling)):
        return float(cost.seconds(work, tiling, target))
    if by_rules(outline, target, True):
        return cost.floor_seconds(outline.nest, target)
    return streaming.tiled_seconds(outline, tiling, target)
