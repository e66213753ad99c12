"""Computes again the few elements of a large product that a nest reads, so that the rest need not be stored for it.

Such a pick is summed in another order than the tiles are, so its last bits may differ from those of the same element.
"""

from collections.abc import Iterator, Mapping

from millihenry.ir.access import points
from millihenry.ir.contraction import dots_in
from millihenry.ir.folds import simple_op
from millihenry.ir.index.atoms import estimate, varies
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import stored
from millihenry.ir.ops import COMPARISONS
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Apply, Buffer, Fold, IndexValue, Load, Node, Predicate, load

SPARSE = 16  # a load takes at most one element in this many

# What a value has of a product: its "elements" one by one, a "pick", an "extreme" such as a row's maximum, or a "sum".
_Sources = frozenset[tuple[str, Buffer]]


def with_picks_recomputed(nest: Nest, stores: Mapping[Buffer, Store], names: Iterator[str]) -> list[Nest]:
    """Each pick has a nest of its own, whose programs share out its elements. The reader comes last."""
    picks = {
        each: stored(next(names), sorted(each.axes, key=lambda axis: axis.name), Inliner(stores).value(each))
        for each in nest.loads
        if each.buffer in stores and _is_pick(each)
    }
    reader = nest.rebuilt(Rewriter({each: load(store.buffer, store.axes) for each, store in picks.items()}))
    return [*(Nest((store,), nest.origins) for store in picks.values()), reader]


def _is_pick(each: Load) -> bool:
    is_regular = not any(varies(axis.extent) for axis in each.axes)
    return is_regular and SPARSE * points(each.axes) <= estimate(each.buffer.numel)


def met_by_their_picks(program: Program) -> list[Buffer]:
    """The products that must be stored, since an element would no longer equal itself.

    A pick meets all the elements in `s > s.diagonal()`, and is compared with their maximum in `s[i, k] == s.amax(1)`.
    """
    held, found = dict[Buffer, _Sources](), dict[Buffer, None]()
    for nest in program.nests:
        sources: dict[Node, _Sources] = {}
        for node in nest.nodes if held.keys() & {*nest.reads} else ():
            own = held.get(node.buffer, frozenset()) if isinstance(node, Load) else _joined(node, sources)
            rivals = ["elements"] + ["extreme"] * (isinstance(node, Apply) and node.op in COMPARISONS)
            found |= {x: None for kind, x in own if kind == "pick" and any((rival, x) in own for rival in rivals)}
            sources[node] = _passed_on(node, own)
        for store in nest.stores:
            own = frozenset([("elements", store.buffer)]) if dots_in(nest) else sources.get(store.value, frozenset())
            held |= {store.buffer: own} if own else {}
    return [*found]


def _joined(node: Node, sources: Mapping[Node, _Sources]) -> _Sources:
    return frozenset().union(*(sources.get(each, ()) for each in node.inputs))


def _passed_on(node: Node, own: _Sources) -> _Sources:
    if isinstance(node, Predicate | IndexValue):  # a position is not the value that is there
        return frozenset()
    whole = {x for kind, x in own if kind == "elements"}
    if whole and (isinstance(node, Fold) or (isinstance(node, Load) and _is_pick(node))):
        taken = "pick" if isinstance(node, Load) else "sum" if simple_op(node.combine) == "add" else "extreme"
        is_scan = type(node) is Fold and node.at is not None
        return own if is_scan else frozenset({*((taken, x) for x in whole), *(x for x in own if x[1] not in whole)})
    return frozenset((kind, x) for kind, x in own if kind != "extreme" or ("sum", x) not in own)  # a sum blurs it
