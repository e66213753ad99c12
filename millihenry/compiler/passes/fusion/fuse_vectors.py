"""Moves the small kernels around a matrix-vector product into it, since each would take little but its launch.

    n[k] = x[k] / norm(x); p[i] = reduce(add, [n[k] * w[i, k] ...]); cache[at, i] = p[i] * 2
becomes
    cache[at, i] = reduce(add, [x[k] / norm(x) * w[i, k] ...]) * 2

Every program then computes the vector again, so the estimates decide. The matrix is still read once.
"""

from collections import defaultdict
from collections.abc import Iterable

from millihenry.compiler.passes.fusion.fuse import MOST_NODES
from millihenry.compiler.passes.unroll_pieces import side_by_side
from millihenry.ir.access import inverse, points
from millihenry.ir.contraction import dots_in, matrix_vector_products
from millihenry.ir.index.atoms import varies
from millihenry.ir.inlining import Inliner, joined
from millihenry.ir.program import Call, Nest, Program, Statement
from millihenry.ir.values import Buffer
from millihenry.schedule import estimates
from millihenry.schedule.reductions import is_underfilled
from millihenry.schedule.space import grid_axes


def fuse_vectors(program: Program) -> Program:
    if not any(map(matrix_vector_products, program.nests)):
        return program
    body: dict[int, Statement] = dict(enumerate(program.body))
    readers, barrier = defaultdict[Buffer, set[int]](set), len(body)
    for number in reversed(range(len(body))):  # so a product has its epilogue before it takes its vector
        statement = body[number]
        if isinstance(statement, Call) and statement.is_barrier:
            barrier = number
        places = sorted({place for buffer in statement.writes for place in readers[buffer]})
        if places and places[-1] < barrier and (merged := _absorbed(statement, [body[n] for n in places], program)):
            body |= dict(zip(places, merged, strict=True))
            del body[number]
        for buffer in statement.reads:
            readers[buffer].update([number] if number in body else places)
    return program.with_body(list(body.values()))


def _absorbed(producer: Statement, readers: list[Statement], program: Program) -> list[Nest] | None:
    """The readers, if they are faster with the producer in them."""
    nests = [each for each in (producer, *readers) if isinstance(each, Nest) and _is_plain(each)]
    if len(nests) <= len(readers) or not any(map(matrix_vector_products, nests)):
        return None
    first, *others = nests
    stores = {store.buffer: store for store in first.stores if inverse(store, store.index) is not None}
    if len(stores) < len(first.effects) or stores.keys() & program.kept:
        return None
    merged = []
    for reader in others:
        if any(base in (*first.reads, *first.writes) for _, base in reader.bases):
            return None
        if matrix_vector_products(first):  # the pieces of a rotation read the same results
            reader = side_by_side(reader, program, least_run=0)
        nest = Nest(reader.rebuilt(Inliner(stores)).effects, joined(first.origins, reader.origins))
        if len(nest.nodes) > MOST_NODES or dots_in(nest) or not _keeps_its_programs(nest, reader, program):
            return None
        merged.append(nest)
    if _terms(merged) > _terms(nests):
        return None
    before, after = (zip(*(estimates.generated(x, program) for x in each), strict=True) for each in (nests, merged))
    return merged if all(sum(new) < sum(old) for old, new in zip(before, after, strict=True)) else None


def _is_plain(nest: Nest) -> bool:
    is_regular = not any(varies(axis.extent) for axis in (*nest.axes, *(fold.axis for fold in nest.folds)))
    return is_regular and not dots_in(nest) and all(fold.at is None for fold in nest.folds)


def _keeps_its_programs(nest: Nest, reader: Nest, program: Program) -> bool:
    """Whether it is as parallel as its parts: no product has come to lie inside another reduction."""
    rows, products = grid_axes(nest), matrix_vector_products(nest)
    wanted = {*grid_axes(reader), *(axis for fold in products for axis in fold.axes if axis.extent != 1)}
    return bool(products) and wanted <= rows and not is_underfilled(nest, program)


def _terms(nests: Iterable[Nest]) -> int:
    return sum(points({*fold.axes, fold.axis}) for nest in nests for fold in matrix_vector_products(nest))
