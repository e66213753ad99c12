"""Computes again the few elements of a large result that a nest reads, so that the rest need not be stored for it."""

from collections.abc import Iterator, Mapping

from millihenry.ir.access import points
from millihenry.ir.index.atoms import estimate, varies
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import stored
from millihenry.ir.program import Nest, Store
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Buffer, load

SPARSE = 16  # a load takes at most one element in this many


def with_picks_recomputed(nest: Nest, stores: Mapping[Buffer, Store], names: Iterator[str]) -> list[Nest]:
    """Each pick has a nest of its own, whose programs share out its elements. The reader comes last."""
    picks = {
        each: stored(next(names), sorted(each.axes, key=lambda axis: axis.name), Inliner(stores).value(each))
        for each in nest.loads
        if each.buffer in stores and not any(varies(axis.extent) for axis in each.axes)
        if SPARSE * points(each.axes) <= estimate(each.buffer.numel)
    }
    reader = nest.rebuilt(Rewriter({each: load(store.buffer, store.axes) for each, store in picks.items()}))
    return [*(Nest((store,), nest.origins) for store in picks.values()), reader]
