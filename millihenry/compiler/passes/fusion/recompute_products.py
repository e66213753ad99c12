"""Computes a product again in each of its readers, where it is far larger than its factors and that is faster.

    s[i, j] = reduce(add, [q[i, e] * k[j, e] ...]); a[i] = reduce(add, [s[i, j] ...]); b[j] = reduce(add, [s[i, j] ...])
becomes
    a[i] = reduce(add, [reduce(add, [q[i, e] * k[j, e] ...]) ...]); b[j] = reduce(add, [reduce(add, [...]) ...])

Nothing is saved until the last reader has it, and all that is as large between them, so no merge of two finds this.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import networkx as nx

from millihenry.compiler.passes.fusion.factor_sums import factored
from millihenry.compiler.passes.fusion.fuse import MOST_NODES
from millihenry.compiler.passes.prune import prune
from millihenry.ir.access import address_of, buffer_bytes, footprints, inverse, points, stride_along, windowed
from millihenry.ir.contraction import LEAST_GROWTH, as_dot, contraction, dots_in
from millihenry.ir.folds import reduce, simple_op
from millihenry.ir.index.arithmetic import exact_quotient
from millihenry.ir.index.atoms import Axis, Mod, atoms_of, estimate, indirects_of, varies
from millihenry.ir.inlining import Inliner, joined
from millihenry.ir.loops import fresh_names, reindexed, stored, unused_names
from millihenry.ir.program import Call, Nest, Program, Statement, Store
from millihenry.ir.repair import peak_of
from millihenry.ir.rewrite import Rewriter, Transform
from millihenry.ir.values import Buffer, Fold, Load, Projection, Sort, Value, indices_of, load, walk
from millihenry.schedule.dots import LARGEST_BOX, LEAST_BLOCK
from millihenry.schedule.masks import as_guard
from millihenry.schedule.target import target_of

IsFaster = Callable[[Program, Program, float], bool]  # than the second program's time, times the number
MOST_LEEWAY = 2.5


def recompute_products(program: Program, is_faster: IsFaster) -> Program:
    large, changes = _large_buffers(program), dict[int, list[Nest]]()
    names = fresh_names(program, "picked")
    groups = nx.utils.UnionFind()
    for number, statement in enumerate(program.body):
        if touched := large.keys() & {*statement.reads, *statement.writes}:
            groups.union(number, *touched)
    for group in groups.to_sets():
        numbers = sorted(each for each in group if isinstance(each, int))
        if any(isinstance(each, Call) and each.is_barrier for each in program.body[numbers[0] : numbers[-1]]):
            continue
        nests = [each for each in map(program.body.__getitem__, numbers) if isinstance(each, Nest)]
        copies = _copies(program, numbers[-1])
        sources = Inliner({buffer: store for buffer, store in copies.items() if buffer not in large})
        inlined = [_staged(nest.rebuilt(sources), names, program) for nest in _inlined(nests, large)]
        results = tuple(buffer for nest in nests for buffer in nest.writes if buffer not in large)
        parts = (replace(program, body=tuple(each), outputs=results, updates={}) for each in (nests, chain(*inlined)))
        before, after = map(prune, parts)
        leeway = _leeway(nests, results)
        if all(len(nest.nodes) <= MOST_NODES for nest in after.nests) and is_faster(after, before, leeway):
            changes |= dict(zip(numbers, inlined, strict=True))
    body = [new for number, old in enumerate(program.body) for new in changes.get(number, [old])]
    return prune(program.with_body(body)) if changes else program


def _leeway(nests: list[Nest], results: tuple[Buffer, ...]) -> float:
    """Memory is worth some time, and the more so the larger a product is beside its factors and the results."""
    growth = max((growth_of(nest) for nest in nests if dots_in(nest)), default=0)
    sizes = {buffer: estimate(buffer.numel) for nest in nests for buffer in nest.writes}
    if 2 * max((sizes[buffer] for buffer in results), default=0) > max(sizes.values(), default=0):
        return 1
    return min(1 + growth / (4 * LEAST_GROWTH), MOST_LEEWAY)


def growth_of(nest: Statement) -> float:
    """From the elements that it reads to those of its result."""
    sizes = footprints(nest.loads) if isinstance(nest, Nest) else {each: buffer_bytes(each) for each in nest.reads}
    read = sum(size / buffer.dtype.itemsize for buffer, size in sizes.items())
    return max(estimate(buffer.numel) for buffer in nest.writes) / max(read, 1)


def _is_thin(nest: Nest) -> bool:
    """Whether it has a few rows of short sums, as in decoding. No merge of just two nests leads to its best kernel."""
    found = filter(None, map(as_dot, nest.folds))
    sides = [sorted(map(points, (each.m, each.n))) for each in found]
    is_short = all(estimate(fold.axis.extent) <= LARGEST_BOX for fold in nest.folds)
    return is_short and all(few <= LEAST_BLOCK < many / LEAST_BLOCK for few, many in sides)


def _large_buffers(program: Program) -> dict[Buffer, int]:
    """Such products, and what is computed from them and as large, with their points. Each need not be stored."""
    needed, large = set(program.kept), dict[Buffer, int]()
    for statement in program.body:
        needed.update(statement.reads if isinstance(statement, Call) or not _is_regular(statement) else ())
        needed.update(buffer for pair in statement.bases for buffer in pair)
        needed.update(windowed(statement) if isinstance(statement, Nest) else ())  # each tap would be a dot
    for nest in filter(_is_regular, program.nests):
        for store in nest.stores:
            is_product = dots_in(nest) and (growth_of(nest) >= LEAST_GROWTH or _is_thin(nest))
            is_derived = any(points(store.axes) >= large[buffer] for buffer in nest.reads if buffer in large)
            others = (buffer for buffer in nest.reads if buffer not in large and buffer.dtype.itemsize > 1)
            is_derived &= all(estimate(buffer.numel) < points(store.axes) for buffer in others)  # so no residual
            is_part = dots_in(nest) and large.keys() & {*nest.reads} and _is_only_summed(store.buffer, program)
            if (
                (is_product or is_derived or is_part)
                and store.buffer not in needed
                and inverse(store, store.index) is not None
            ):
                large[store.buffer] = points(store.axes)
    return large


def _is_only_summed(buffer: Buffer, program: Program) -> bool:
    """As the gradients of grouped heads are. The sums must leave enough results to fill the GPU."""
    least = 8 * target_of(program).processors * target_of(program).block
    match [each for each in program.body if buffer in each.reads]:
        case [Nest([store]) as nest] if nest.reads == (buffer,) and len(nest.folds) == 1:
            return simple_op(nest.folds[0].combine) == "add" and points(store.axes) >= least
    return False


def _copies(program: Program, end: int) -> dict[Buffer, Store]:
    """Those before a statement that only repeat, reorder or pad whole rows, for a library's sake."""
    found: dict[Buffer, Store] = {}
    for statement in program.body[:end]:
        match statement:
            case Call(is_barrier=True):
                found = {}
            case Nest(stores=stores):
                found |= {store.buffer: store for store in stores if _is_copy(store, program)}
    return found


def _is_copy(store: Store, program: Program) -> bool:
    source = store.value if (guarded := as_guard(store.value)) is None else guarded
    if not isinstance(source, Load) or store.axes != store.index or inverse(store, store.index) is None:
        return False
    is_gathered = any(x.source.axes & {*store.axes[-2:]} for x in indirects_of(*source.index))
    return not is_gathered and 1 in (stride_along(address_of(source, program), axis) for axis in store.axes[-2:])


def _is_regular(nest: Nest) -> bool:
    is_plain = len(nest.writes) == len(nest.stores) and all(f.at is None or isinstance(f, Sort) for f in nest.folds)
    return is_plain and not any(varies(axis.extent) for axis in nest.axes)


def _inlined(nests: list[Nest], large: dict[Buffer, int]) -> list[Nest]:
    stores, writers, results = dict[Buffer, Store](), dict[Buffer, Nest](), []
    for nest in nests:
        origins = joined(*(writers[buffer].origins for buffer in nest.reads if buffer in stores), nest.origins)
        nest = Nest(nest.rebuilt(Transform(_by_dimension)).rebuilt(Inliner(stores)).effects, origins)
        results.append(nest := factored(nest))
        stores |= {store.buffer: store for store in nest.stores if store.buffer in large}
        writers |= dict.fromkeys(nest.writes, nest)
    return results


def _by_dimension(x: Value) -> Value | None:
    """A reduction over several dimensions as one within another, since a dot has the rows of just one matrix."""
    if not isinstance(x, Projection) or contraction(fold := x.fold) or len(fold.operands) > 1 or fold.at is not None:
        return None
    if fold.order:
        return None
    atoms = atoms_of(*(index for node in walk(fold.operands) for index in indices_of(node)))
    lengths = [atom.right for atom in atoms if isinstance(atom, Mod) and atom.left is fold.axis]
    if not lengths or (count := exact_quotient(fold.axis.extent, lengths[0])) is None:
        return None
    outer, inner = map(Axis, unused_names(fold.axis, *fold.axes), (count, lengths[0]))
    return reduce(fold.combine, outer, reindexed(fold, inner, outer * inner.extent + inner))[0]


def _staged(nest: Nest, names: Iterator[str], program: Program) -> list[Nest]:
    """An inner reduction gets a kernel of its own, if the outer one would leave too few programs to share it out, if
    each tile of an outer dot would repeat it, or if a sort would hold all of its terms. So does one that is scattered.
    """
    outer = [fold for fold in nest.folds if fold.axes <= {*nest.axes}]
    can_split = any(as_dot(fold) and peak_of(fold) for fold in outer)  # with the maximum and the sums beside it
    outer += [fold for fold in dots_in(nest) if fold not in outer]  # as for grouped heads
    inner = [(fold, x) for fold in outer for x in walk(fold.operands, into_folds=False) if isinstance(x, Projection)]

    def is_wasteful(fold: Fold, x: Projection) -> bool:
        if found := as_dot(fold):
            return x.axes.isdisjoint(found.m | found.n)
        return isinstance(fold, Sort) or (points(fold.axes) < target_of(program).processors and not can_split)

    varying = dict.fromkeys(x for fold, x in inner if x.axes - {*nest.axes} and is_wasteful(fold, x))
    scattered = walk((store.value for store in nest.stores if store.base is not None), into_folds=False)
    varying |= dict.fromkeys(x for x in scattered if isinstance(x, Projection) and x.fold.height > 1)
    stores = {x: stored(next(names), sorted(x.axes, key=lambda axis: axis.name), x) for x in varying}
    reader = nest.rebuilt(Rewriter({x: load(store.buffer, store.axes) for x, store in stores.items()}))
    return [*(Nest((store,), nest.origins) for store in stores.values()), reader]
