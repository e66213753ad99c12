"""Substitutes a producer into all of its readers, where that costs less than storing it.

    a[i] = x[i] * 2; b[i, j] = a[i] + y[j]
becomes
    b[i, j] = x[i] * 2 + y[j]

This is sound because buffers are written once and values are pure. Reductions and scans are left to `fuse`, and
the operands of matrix products to `fuse_contractions`.
"""

import math
from collections import defaultdict

from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import buffer_bytes, footprints, inverse, points
from millihenry.ir.contraction import contraction, dots_in, matrix_vector_products
from millihenry.ir.index.atoms import axes_of, estimate, indirects_of, varies
from millihenry.ir.inlining import Inliner, joined
from millihenry.ir.program import Call, Nest, Origin, Program, Statement, Store
from millihenry.ir.values import Buffer, Load, Predicate
from millihenry.schedule.target import target_of
from millihenry.schedule.work import instructions

MOST_NODES = 256
MOST_LOADS = 32
UNFUSED = 0.36  # how often a producer that stays takes a launch of its own, and does not join another
SHARED_BY = 16  # a thread computes a broadcast value once for about this many elements


def inline(program: Program) -> Program:
    readers: dict[Buffer, dict[Nest, list[Load]]] = defaultdict(lambda: defaultdict(list))
    required = set(program.kept)
    for statement in program.body:
        if isinstance(statement, Nest) and not dots_in(statement):
            required.update(base for _, base in statement.bases)
            for each in statement.loads:
                readers[each.buffer][statement].append(each)
        else:
            required.update(statement.reads)
    stores: dict[Buffer, Store] = {}
    origins: dict[Buffer, tuple[Origin, ...]] = {}
    inliner = Inliner(stores)
    body: list[Statement] = []
    results: set[Buffer] = set()  # of matrix-vector products, and of the epilogues that will join them
    written: set[Buffer] = set()  # by nests
    for statement in program.body:
        if isinstance(statement, Nest) and not dots_in(statement):
            if inlined := [origins[buffer] for buffer in statement.reads if buffer in stores]:
                statement = Nest(statement.rebuilt(inliner).effects, joined(*inlined, statement.origins))
            own = _own_inputs(statement, written, readers, required)
            is_epilogue = bool(own & results) and points(statement.axes) <= target_of(program).row
            results.update(statement.writes if is_epilogue or matrix_vector_products(statement) else ())
            for store in () if is_epilogue else statement.stores:
                buffer, alone = store.buffer, statement if len(statement.effects) == 1 else Nest((store,))
                is_whole = len(statement.stores) == 1
                if buffer in readers and _pays(
                    alone, readers[buffer], buffer in required, is_whole, bool(own), program
                ):
                    stores[buffer], origins[buffer] = store, statement.origins
        elif isinstance(statement, Call) and statement.is_barrier:
            stores = {}
            inliner = Inliner(stores)
        body.append(statement)
        written.update(statement.writes if isinstance(statement, Nest) else ())
    return prune(program.with_body(body)) if origins else program


def _own_inputs(
    nest: Nest, written: set[Buffer], readers: dict[Buffer, dict[Nest, list[Load]]], kept: set[Buffer]
) -> set[Buffer]:
    """The results that it alone reads, element by element. It could run at the end of the kernel that makes one."""
    own = (buffer for buffer in nest.reads if buffer in written and buffer not in kept and len(readers[buffer]) == 1)
    return set() if nest.folds else {buffer for buffer in own if estimate(buffer.numel) == points(nest.axes)}


def _evaluations(access: Load) -> int:
    """Jagged rows do not overlap, so reading within them takes each element once, however much padding there is."""
    lengths = indirects_of(*access.guard)
    count = points(axes_of(*access.index))
    return min(count, estimate(access.buffer.numel)) if any(varies(leaf.below) for leaf in lengths) else count


def _pays(
    producer: Nest, readers: dict[Nest, list[Load]], required: bool, is_whole: bool, can_follow: bool, program: Program
) -> bool:
    """A store that is not the whole of its nest shares its loads with others, so that moving it does not save them."""
    (store,) = producer.stores
    if store.value.height or len(producer.nodes) > MOST_NODES or len(producer.loads) > MOST_LOADS:
        return False
    if inverse(store, store.index) is None:
        return False
    if not required and any(isinstance(node, Predicate) and indirects_of(*node.guard) for node in producer.nodes):
        return True  # padding is never worth storing, and the hints cannot tell how much of it there is
    elements, size = max(estimate(store.buffer.numel), 1), buffer_bytes(store.buffer)
    read = footprints(producer.loads)
    saved, evaluations = 0.0 if required else size + sum(read.values()) * is_whole, 0.0
    for reader, loads in readers.items():
        if not reader.stores:
            continue  # a check will share a nest, and so its loads, with the reader that it protects
        counts = list(map(_evaluations, loads))
        # The cache serves a reader's regular repeats, but not its gathers.
        fraction = min(sum(counts) / elements, math.inf if any(indirects_of(*each.index) for each in loads) else 1)
        already = footprints(each for each in reader.loads if each.buffer in read) if len(reader.loads) > 1 else {}
        saved += fraction * (size - sum(max(amount - already.get(buffer, 0), 0) for buffer, amount in read.items()))
        evaluations += sum(max(count, points(reader.axes) / SHARED_BY) for count in counts)
        for fold in filter(contraction, reader.folds):  # each row of a matrix computes its vector again
            evaluations += sum(
                points({*fold.axes, fold.axis}) / 2 for x in loads if fold.axis in x.axes and not fold.axes <= x.axes
            )
    target, repeats = target_of(program), evaluations - (0 if required else elements)
    repeated = repeats * sum(map(instructions, producer.nodes)) / target.scalar_rate
    launch = 0 if required else target.launch_seconds * UNFUSED
    return saved > 0 and repeated <= saved * (UNFUSED if can_follow else 1) / target.bandwidth + launch
