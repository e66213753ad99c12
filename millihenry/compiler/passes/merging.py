"""Greedy merging of nests on the graph of dependences, which stays acyclic. What may merge is the caller's rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import networkx as nx

from millihenry.codegen.traffic import footprints
from millihenry.compiler.passes.prune import prune
from millihenry.ir.program import Call, Check, Nest, Opaque, Program, Statement, operands_in, sizes_in
from millihenry.ir.values import Buffer

NEARBY_READERS = 8  # of one buffer, that are tried as partners

Rule = Callable[[Nest, Nest], Nest | None]  # the first never reads from the second
Score = Callable[[Nest, Nest], float]


def bytes_saved(first: Nest, second: Nest) -> float:
    """The default fusion score: what the second nest reads that the first has already read or written."""
    read, written, wanted = footprints(first.loads), footprints(first.stores), footprints(second.loads)
    return sum(
        min(read.get(buffer, 0), size) + 2 * min(written.get(buffer, 0), size) + (buffer in read or buffer in written)
        for buffer, size in wanted.items()
    )


def dependences(program: Program) -> nx.DiGraph:
    """Over positions in the body. Nothing moves above an impure call, or below a barrier."""
    graph = nx.DiGraph()
    makers: dict[object, int] = {}
    given, impure, barrier, data_dependent = set(sizes_in(program.inputs)), None, 0, False
    for number, statement in enumerate(program.body):
        used: list[object] = [*statement.reads, *(statement.sizes if data_dependent else ())]
        after = [impure]
        made: list[object] = [*statement.writes]
        if isinstance(statement, Call):
            used += (
                o for o in operands_in((statement.target, statement.args, statement.kwargs)) if isinstance(o, Opaque)
            )
            made += (o for o in operands_in(statement.results) if isinstance(o, Opaque))
            new_sizes = [size for size in sizes_in(statement.results) if size not in given and size not in makers]
            made, data_dependent = made + new_sizes, data_dependent or bool(new_sizes)
            if statement.is_barrier:
                after, barrier = [*range(barrier, number)], number
            impure = impure if statement.pure else number
        graph.add_node(number)
        graph.add_edges_from((source, number) for source in (*after, *map(makers.get, used)) if source is not None)
        makers.update(dict.fromkeys(made, number))
    return graph


class _Merger:
    """Statements are visited in order. A merged nest takes the position of its earliest member."""

    def __init__(self, program: Program, rule: Rule, score: Score) -> None:
        self.program, self.rule, self.score = program, rule, score
        self.graph = dependences(program)
        self.statements: dict[int, Statement] = dict(enumerate(program.body))
        self.ancestors: dict[int, int] = {}  # bit sets
        self.users: dict[Buffer, dict[int, None]] = defaultdict(dict)  # visited nests that read or write a buffer
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        for number, statement in self.statements.items():
            for buffer in statement.reads:
                self.readers[buffer].add(number)

    def run(self) -> Program:
        for number in range(len(self.program.body)):
            self.ancestors[number] = 0
            for parent in self.graph.predecessors(number):
                self.ancestors[number] |= self.ancestors[parent] | 1 << parent
            current: int | None = number
            while current is not None and isinstance(nest := self.statements[current], Nest):
                for buffer in (*nest.reads, *nest.writes):
                    self.users[buffer][current] = None
                current = self.merge_with_best(current, nest, number)
        return prune(
            self.program.with_body([self.statements[n] for n in nx.lexicographical_topological_sort(self.graph)])
        )

    def merge_with_best(self, number: int, nest: Nest, visited: int) -> int | None:
        pairs = []
        near = (list(self.users[buffer]) for buffer in (*nest.reads, *nest.writes))
        for other in {user for users in near for user in (users[0], *users[-NEARBY_READERS:])} - {number}:
            follows = self.ancestors[other] >> number & 1 or (
                other > number and not self.ancestors[number] >> other & 1
            )
            first, second = (number, other) if follows else (other, number)
            if not any(
                self.ancestors[parent] >> first & 1 for parent in self.graph.predecessors(second) if parent <= visited
            ):
                pairs.append((self.score(self.nest(first), self.nest(second)), first, second))
        for score, first, second in sorted(pairs, reverse=True):
            if score > 0 and (merged := self.rule(self.nest(first), self.nest(second))) is not None:
                return self.replace(first, second, merged, visited)
        return None

    def nest(self, number: int) -> Nest:
        statement = self.statements[number]
        assert isinstance(statement, Nest)
        return statement

    def replace(self, first: int, second: int, merged: Nest, visited: int) -> int:
        kept, gone = sorted((first, second))
        for number in (first, second):
            for buffer in (*self.statements[number].reads, *self.statements[number].writes):
                self.readers[buffer].discard(number)
                self.users[buffer].pop(number, None)
        live = (
            e for e in merged.effects if isinstance(e, Check) or self.readers[e.buffer] or e.buffer in self.program.kept
        )
        self.statements[kept] = merged = Nest(tuple(dict.fromkeys(live)), merged.origins)
        for buffer in merged.reads:
            self.readers[buffer].add(kept)
        self.graph.add_edges_from([(parent, kept) for parent in self.graph.predecessors(gone) if parent != kept])
        self.graph.add_edges_from([(kept, child) for child in self.graph.successors(gone) if child != kept])
        self.graph.remove_node(gone)
        both = 1 << first | 1 << second
        self.ancestors[kept] = above = (self.ancestors[kept] | self.ancestors.pop(gone)) & ~both
        pending = [kept]
        for number in pending:
            for child in self.graph.successors(number):
                if child <= visited and (above | 1 << kept) & ~self.ancestors[child]:
                    self.ancestors[child] |= above | 1 << kept
                    pending.append(child)
        return kept


def merge_nests(program: Program, rule: Rule, score: Score = bytes_saved) -> Program:
    return _Merger(program, rule, score).run()
