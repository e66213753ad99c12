"""Splits reductions into partial results and their totals, where that is estimated to be faster.

    y[()] = reduce(add, [x[r] for r in range(65536)])
becomes
    for c in loops(16): partial[c] = reduce(add, [x[4096 * c + r] for r in range(4096)])
    y[()] = reduce(add, [partial[c] for c in range(16)])

That fills the GPU where rows are few. It also lets a neighbour that reads or makes the same terms compute the partial
results, a chunk in each program, as the kernel of a norm's input gradient does for its weight gradient.
This is sound because a reduction's combiner is associative and commutative.
"""

import collections
import functools
import math
from collections.abc import Collection, Iterator

import networkx as nx

from millihenry.compiler.passes.fusion.chunked_rows import partial_results, shares_enough, with_chunked_rows
from millihenry.compiler.passes.fusion.merging import NEARBY_READERS, bytes_saved, merge_nests
from millihenry.compiler.passes.fusion.splits import (
    beats,
    cheapest,
    divided,
    fastest,
    seconds_after,
    splits_of,
    trial_names,
    with_stored,
)
from millihenry.ir.contraction import contraction, dots_in
from millihenry.ir.dataflow import dependences
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.atoms import estimate
from millihenry.ir.loops import fresh_names, per_nest
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Buffer, Projection, walk
from millihenry.schedule import estimates, reductions
from millihenry.schedule.reductions import Split
from millihenry.schedule.space import parallel_axes
from millihenry.schedule.target import target_of

MOST_HOSTS = 2  # that are priced for one reduction


def split_reductions(program: Program, split_k: bool = True) -> Program:
    names, neighbours = fresh_names(program, "partial"), _Neighbours(program)
    splits, hosts = dict[Nest, Split | None](), dict[Nest, Split]()
    hosted = once_per_form(functools.partial(_hosted, program), program)
    alone = once_per_form(lambda nest: fastest(nest, program).split, program)

    def choose(nest: Nest) -> Split | None:
        """In a host, or else alone. All that one host takes have the same chunks."""
        plain = splits_of(nest, program)
        for host in neighbours.of(nest) if plain or reductions.splits_for_a_host(nest, program) else ():
            if how := hosted(nest, host, neighbours.precedes(host, nest), hosts.get(host)):
                hosts[host] = how
                return how
        return alone(nest) if plain else None

    for nest in program.nests:
        if nest.folds and not dots_in(nest) and (split_k or not any(map(contraction, nest.folds))):
            splits[nest] = choose(nest)

    def split(nest: Nest, how: Split | None) -> list[Nest]:
        if how is None:
            return [nest]
        *earlier, rest = divided(nest, how, program, names)
        return [*earlier, *split(rest, alone(rest) if len(earlier) > 1 else None)]

    def planned(nest: Nest) -> list[Nest]:
        return (
            _as_host(nest, program, names) if nest in hosts and not splits.get(nest) else split(nest, splits.get(nest))
        )

    return _with_hosts(per_nest(program, planned)) if any(splits.values()) else program


def _hosted(program: Program, nest: Nest, host: Nest, is_earlier: bool, taken: Split | None) -> Split | None:
    """The split with which the host had better compute the nest's partial results. It may have `taken` one already."""
    plain, by_rows = splits_of(nest, program)[:1], reductions.splits_for_a_host(nest, program)
    halves = [Split(-(-estimate(nest.folds[0].axis.extent) // 2))]  # for columns that fill the GPU as they are
    *statistics, rows = _as_host(host, program, trial_names())
    splits = [taken] if taken else by_rows if rows.folds else plain or halves * len(statistics)
    floor = estimates.floor(rows, program) + 2 * target_of(program).launch_seconds
    price = functools.partial(_seconds_in, rows, is_earlier, nest, program)
    seconds, split = cheapest(dict.fromkeys(splits, floor), price)
    pays = split and beats(seconds + sum(fastest(x, program).seconds for x in statistics), [host, nest], program)
    return split if pays else None


def _seconds_in(host: Nest, is_earlier: bool, nest: Nest, program: Program, split: Split) -> float:
    partial, *later = divided(nest, split, program, trial_names())
    first, second = (host, partial) if is_earlier else (partial, host)
    merged = with_chunked_rows(first, second, partial_results([partial, *later]), program)
    return estimates.seconds(merged, program) + seconds_after(later, program) if merged else math.inf


def _as_host(nest: Nest, program: Program, names: Iterator[str]) -> list[Nest]:
    """If its rows leave no registers for the sums of their columns, it stores its own reductions first."""
    rows = parallel_axes(nest)
    used = walk((effect.value for effect in nest.effects), into_folds=False)
    results = {
        x.fold: [Projection(x.fold, n) for n in range(len(x.fold.operands))] for x in used if isinstance(x, Projection)
    }
    is_plain = all(fold.at is None and fold.axes <= {*rows} for fold in results) and nest.axes != rows
    if not results or not is_plain or reductions.can_host_column_sums(nest, program):
        return [nest]
    return with_stored(nest, results, rows, names)


def _with_hosts(program: Program) -> Program:
    partials = partial_results(program.nests)

    def if_faster(first: Nest, second: Nest, *_: object) -> Nest | None:
        merged = with_chunked_rows(first, second, partials, program)
        return merged if merged and beats(estimates.seconds(merged, program), [first, second], program) else None

    def rule(first: Nest, second: Nest, _: Collection[Buffer]) -> Nest | None:
        chunked = [partials.get(buffer) for buffer in (*first.writes, *second.writes)]
        return remembered(first, second, *chunked) if any(chunked) else None

    remembered = once_per_form(if_faster, program)
    return merge_nests(program, rule)


class _Neighbours:
    def __init__(self, program: Program) -> None:
        self.program, self.places = program, {statement: number for number, statement in enumerate(program.body)}
        self.graph, self.users = dependences(program), collections.defaultdict[Buffer, list[Nest]](list)
        for nest in (nest for nest in program.nests if nest.stores and not dots_in(nest)):
            for buffer in (*nest.reads, *nest.writes):
                self.users[buffer].append(nest)

    def precedes(self, one: Nest, other: Nest) -> bool:
        return self.places[one] < self.places[other]

    def of(self, nest: Nest) -> list[Nest]:
        """Those that could spare it the most of its reads, and need neither its totals nor anything in between."""
        near = dict.fromkeys(other for buffer in nest.reads for other in self.users[buffer][-NEARBY_READERS:])
        sharing = (other for other in near if other is not nest and shares_enough(other, nest))
        ranked = sorted(sharing, key=lambda other: -bytes_saved(other, nest))
        return [other for other in ranked[:MOST_HOSTS] if not self._is_separated(other, nest)]

    def _is_separated(self, host: Nest, nest: Nest) -> bool:
        first, last = sorted((self.places[host], self.places[nest]))
        between = nx.restricted_view(self.graph.subgraph(range(first, last + 1)), [], [(self.places[host], last)])
        return nx.has_path(between, first, last)
