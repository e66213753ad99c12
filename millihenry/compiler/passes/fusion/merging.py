"""Greedy merging of nests on the graph of dependences, which stays acyclic. What may merge is the caller's rule."""

from collections import defaultdict
from collections.abc import Callable, Collection

import networkx as nx

from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import footprints
from millihenry.ir.dataflow import dependences
from millihenry.ir.program import Check, Nest, Program, Statement
from millihenry.ir.values import Buffer

NEARBY_READERS = 8  # of one buffer, that are tried as partners

# The first nest never reads from the second. The buffers are those of its results that only the second reads.
Rule = Callable[[Nest, Nest, Collection[Buffer]], Nest | None]
Score = Callable[[Nest, Nest], float]


def bytes_saved(first: Nest, second: Nest) -> float:
    """The default fusion score: what the second nest reads that the first has already read or written."""
    read, written, wanted = footprints(first.loads), footprints(first.stores), footprints(second.loads)
    return sum(
        min(read.get(buffer, 0), size) + 2 * min(written.get(buffer, 0), size) + (buffer in read or buffer in written)
        for buffer, size in wanted.items()
    )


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
            dead = {b for b in self.nest(first).writes if self.readers[b] == {second} and b not in self.program.kept}
            if score > 0 and (merged := self.rule(self.nest(first), self.nest(second), dead)) is not None:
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
