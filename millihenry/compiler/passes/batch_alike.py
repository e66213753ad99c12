"""Horizontal fusion: joins independent nests of the same operations, as in an optimiser's step, into one launch.

    for i in loops(8): a[i] = p[i] * 2
    for i in loops(5): b[i] = q[i] * 2
becomes
    with nest():
        for i in loops(8): a[i] = p[i] * 2
        for j in loops(5): b[j] = q[j] * 2

Small neighbours are joined too, whatever their operations. It takes three or more, but only two matrix products
that each leave most of the GPU idle. Each keeps its own axes, so it has blocks of its own.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from millihenry.ir.access import buffer_bytes, bytes_moved
from millihenry.ir.contraction import dots_in, matrix_vector_products
from millihenry.ir.dataflow import dependences
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.inlining import joined
from millihenry.ir.loops import moved
from millihenry.ir.program import Effect, Nest, Program, Statement
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Apply, Buffer
from millihenry.schedule import estimates
from millihenry.schedule.space import can_batch, independent_parts
from millihenry.schedule.target import target_of

MOST_PARAMETERS = 448  # of 8 bytes each; CUDA takes 4,096 bytes
LEAST_MEMBERS = 3
MOST_TILES = 1 / 2  # for each SM, of a product that leaves room for another
MOST_WAITING = 1 / 4  # of the L2 cache: the bytes that are kept for sums that wait
SMALL_BLOCKS = 128  # a nest that moves fewer bytes than these have elements takes little but its launch


def batch_alike(program: Program) -> Program:
    def size(nest: Nest) -> str | None:
        if len(independent_parts(nest)) > 1:
            return None
        if dots := dots_in(nest):
            return "thin" if all(estimates.fills_the_gpu(fold, program) <= MOST_TILES for fold in dots) else None
        return "small" if bytes_moved(nest) <= SMALL_BLOCKS * target_of(program).block else None

    return _batched(_batched(_with_totals_together(program), _operations, hurries=True), size, hurries=False)


def _with_totals_together(program: Program) -> Program:
    """Short sums that only the caller reads, such as the parameters' gradients, wait while their terms are few."""
    graph, most_bytes = dependences(program), target_of(program).l2_bytes * MOST_WAITING
    body, waiting, held = list[Statement](), list[Nest](), 0
    for number, statement in enumerate(program.body):
        if isinstance(statement, Nest) and not graph.out_degree(number) and _is_short_sum(statement, most_bytes / 4):
            waiting.append(statement)
            if (held := held + sum(map(buffer_bytes, statement.reads))) > most_bytes:
                body, waiting, held = body + waiting, [], 0
        else:
            body.append(statement)
    return program.with_body(body + waiting)


def _is_short_sum(nest: Nest, most_bytes: float) -> bool:
    is_plain = bool(nest.folds) and can_batch(nest) and not dots_in(nest) and not nest.bases and not nest.sizes
    return is_plain and sum(map(buffer_bytes, nest.reads)) <= most_bytes


def _batched(program: Program, kind: Callable[[Nest], object], hurries: bool) -> Program:
    """Joins nests of one kind, unless that is None. Only if it `hurries` need they not be neighbours."""
    graph, updates = dependences(program), set(program.updates.values())
    kinds: dict[int, tuple[object, int]] = {}  # a nest's kind, and how many nests of that lead up to it
    waiting: dict[object, deque[tuple[int, Nest]]] = defaultdict(deque)
    uses = Counter(buffer for statement in program.body for buffer in statement.reads)
    for number, statement in enumerate(program.body):
        if isinstance(statement, Nest) and can_batch(statement):
            is_in_place = all(uses[base] == 1 and buffer in updates for buffer, base in statement.bases)
            if not is_in_place or (ops := kind(statement)) is None:
                continue
            stages = [kinds[n][1] + 1 for n in graph.predecessors(number) if n in kinds and kinds[n][0] == ops]
            kinds[number] = ops, max(stages, default=0)
            waiting[kinds[number]].append((number, statement))
    done: set[int] = set()
    body: list[Statement] = []
    for number, statement in enumerate(program.body):
        if number in done:
            continue
        queue, room = waiting[kinds.get(number)], MOST_PARAMETERS
        members: dict[int, Nest] = {}
        for position, nest in queue:
            room -= len(nest.reads) + len(nest.writes) + 2 * len(nest.sizes) + bool(nest.sizes)
            in_time = position == number + len(members) or (hurries and _may_hurry(nest, updates, program))
            if room < 0 or not in_time or not done.issuperset(graph.predecessors(position)):
                break
            members[position] = nest
        batch = len(members) >= (2 if any(map(dots_in, members.values())) else LEAST_MEMBERS)
        body.append(_side_by_side(list(members.values())) if batch else statement)
        done.update(members if batch else [number])
        while queue and queue[0][0] in done:
            queue.popleft()
    return program.with_body(body)


def _operations(nest: Nest) -> frozenset[object] | None:
    """Matrix-vector products of one length are alike, whatever follows them."""
    if dots_in(nest):
        return None
    if products := matrix_vector_products(nest):
        return frozenset(fold.axis.extent for fold in products)
    return frozenset([*(node.op for node in nest.nodes if isinstance(node, Apply)), *(f.combine for f in nest.folds)])


def _may_hurry(nest: Nest, updates: set[Buffer], program: Program) -> bool:
    """Running it early must not take up much memory."""
    return all(b in updates or buffer_bytes(b) <= 16 * target_of(program).block for b in nest.writes)


def _side_by_side(members: list[Nest]) -> Nest:
    names = (f"i{n}" for n in itertools.count())
    effects: list[Effect] = []
    for nest in members:
        renamed: dict[Axis, Index] = {}
        for axis in nest.axes:
            renamed[axis] = Axis(next(names), Substitution(renamed).index(axis.extent))
        effects += moved(nest, renamed, {}).effects
    return Nest(tuple(effects), joined(*(nest.origins for nest in members)))
