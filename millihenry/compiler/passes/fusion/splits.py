"""The ways to compute a nest of plain reductions, whole or in chunks, and which is estimated to be fastest."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from millihenry.ir.access import by_stride
from millihenry.ir.index.atoms import Axis, varies
from millihenry.ir.loops import rfactor, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Fold, Value, load
from millihenry.schedule import estimates, reductions
from millihenry.schedule.reductions import Split
from millihenry.schedule.target import target_of

MARGIN = 1.1  # by which a way must beat one that is usually better, since estimates are a little off

_TRIALS = itertools.count()


class Way(NamedTuple):
    seconds: float
    split: Split | None = None


def fastest(nest: Nest, program: Program) -> Way:
    splits, floor = splits_of(nest, program), estimates.floor(nest, program)
    ways = [*splits, None] if reductions.is_underfilled(nest, program) else [None, *splits]

    def price(split: Split | None) -> float:
        if split is None:
            return estimates.seconds(nest, program)
        partial, *later = divided(nest, split, program, trial_names())
        return estimates.seconds(partial, program) + seconds_after(later, program)

    return cheapest({way: floor + 2 * target_of(program).launch_seconds * bool(way) for way in ways}, price)


def cheapest(floors: Mapping[Split | None, float], price: Callable[[Any], float]) -> Way:
    """The ways come with the likeliest first. One is priced only if its floor leaves enough to gain."""
    best = Way(math.inf)
    for split, floor in floors.items():
        if MARGIN * floor < best.seconds and MARGIN * (seconds := price(split)) < best.seconds:
            best = Way(seconds, split)
    return best


def beats(seconds: float, nests: Sequence[Nest], program: Program) -> bool:
    """Whether these nests take longer, or nearly as long. Their floors often settle that."""
    if seconds < MARGIN * sum(estimates.floor(nest, program) for nest in nests):
        return True
    return seconds < math.inf and seconds < MARGIN * sum(fastest(nest, program).seconds for nest in nests)


def splits_of(nest: Nest, program: Program) -> list[Split]:
    """The likeliest first."""
    long = reductions.long_reductions(nest, program)
    if not long or any(fold.at is not None for fold in nest.folds):
        return []
    first = min(long, key=lambda fold: fold.height)
    return [] if any(varies(axis.extent) for axis in first.axes) else reductions.splits(first, nest, program)


def seconds_after(later: Sequence[Nest], program: Program) -> float:
    """Of what follows the partial results, with the host's time for its launches. It may be split in its turn."""
    totals, launches = estimates.floor(later[0], program), len(later) * target_of(program).launch_seconds
    return launches + totals + sum(fastest(each, program).seconds for each in later[1:])


def trial_names() -> Iterator[str]:
    """For buffers that are only priced. No program has such a name."""
    return (f"trial {number}" for number in _TRIALS)


def divided(nest: Nest, split: Split, program: Program, names: Iterator[str]) -> list[Nest]:
    """The partial results of the reductions that need no other long one, and the rest of the nest.

    If other long reductions need their totals, a nest between the two stores those.
    """
    long = reductions.long_reductions(nest, program) or nest.folds
    first = min(long, key=lambda fold: fold.height)
    folds = [fold for fold in long if (fold.height, fold.axis, fold.axes) == (first.height, first.axis, first.axes)]
    address = reductions.main_address(nest, program)
    rows, unused = by_stride([axis for axis in nest.axes if axis in first.axes], [address]), unused_names(nest)
    outer = [Axis(next(unused), count) for count in split.counts(first.axis.extent)]
    inner, position = split.within(first.axis.extent, outer, next(unused))
    layout = [*rows, *outer]
    if reductions.rows_per_program(nest, program) > 1:  # an outer reduction's partial results lie as its data does
        layout = by_stride([*outer, *rows], [Substitution({first.axis: position}).index(address)])
    parts = {fold: rfactor(fold, outer, inner, position, layout, names) for fold in folds}
    partial = Nest(tuple(store for stores, _ in parts.values() for store in stores), nest.origins)
    totals = {fold: values for fold, (_, values) in parts.items()}
    if len(folds) == len(long):
        return [partial, with_results(nest, totals)]
    return [partial, *with_stored(nest, totals, rows, names)]


def with_stored(
    nest: Nest, results: Mapping[Fold, Sequence[Value]], rows: Sequence[Axis], names: Iterator[str]
) -> list[Nest]:
    """A nest that stores these results of its reductions, and one that does the rest."""
    stores = {fold: [stored(next(names), rows, each) for each in values] for fold, values in results.items()}
    loads = {fold: [load(store.buffer, rows) for store in each] for fold, each in stores.items()}
    return [Nest(tuple(itertools.chain(*stores.values())), nest.origins), with_results(nest, loads)]
