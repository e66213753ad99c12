"""Keeps a matrix-vector product from reading the rows that a mask hides, as when one query attends to a cache.

    s[j] = reduce(add, [q[e] * k[j, e] ...]); p[j] = exp(where(j < n, s[j], -inf) - m)
    y = reduce(add, [p[j] * v[j] ...])
gets the guard `j < n` on its loads of `k` and `v`. Products with dots skip whole blocks instead.
"""

from collections import defaultdict
from collections.abc import Iterator

from millihenry.ir.access import inverse, points
from millihenry.ir.contraction import contraction, dots_in
from millihenry.ir.index.arithmetic import Guard, guard
from millihenry.ir.index.atoms import Index, axes_of, indirects_of
from millihenry.ir.inlining import Inliner
from millihenry.ir.loops import per_nest
from millihenry.ir.program import Nest, Program, Statement, Store, roots_of
from millihenry.ir.rewrite import Rewriter, Substitution, Transform
from millihenry.ir.values import Buffer, Fold, Load, Predicate, Value, load, walk
from millihenry.schedule.masks import as_guard, hiding, is_selected_away, polarities, where_false


def skip_hidden_loads(program: Program) -> Program:
    masked = {nest: found for nest in program.nests if not dots_in(nest) and (found := _with_guards(nest))}
    readers = defaultdict[Buffer, list[Statement]](list)
    for statement in program.body if masked else ():
        for buffer in statement.reads:
            readers[buffer].append(statement)
    weights = {x.buffer: x for nest in masked.values() for x in nest.stores if inverse(x, x.index) is not None}

    def guarded(nest: Nest) -> Nest:
        wanted: Guard = ()
        match nest.stores:
            case (store,) if store.buffer not in program.kept and all(x in masked for x in readers[store.buffer]):
                wanted = _wanted(store, [masked[x] for x in readers[store.buffer] if isinstance(x, Nest)])
        guarded = masked.get(nest, nest)
        loads: dict[Value, Value] = {}
        for fold in filter(contraction, guarded.folds):
            loads.update(_guarded(guarded, fold, (*wanted, *_used(fold, guarded), *_counted(fold, weights))))
        return guarded.rebuilt(Rewriter(loads)) if loads else nest

    return per_nest(program, guarded, with_dots=False) if masked else program


def _with_guards(nest: Nest) -> Nest | None:
    """If it compares positions with loaded lengths."""
    compares = any(isinstance(x, Value) and isinstance(as_guard(x), Predicate) for x in nest.nodes)
    return nest.rebuilt(Transform(as_guard)) if compares and len(nest.writes) == len(nest.stores) else None


def _guarded(nest: Nest, fold: Fold, conditions: Guard) -> Iterator[tuple[Load, Value]]:
    """Its matrix, unless something else needs all of that. The vector is read as before, and so is any NaN in it."""
    found = contraction(fold)
    assert found is not None
    conditions = Substitution({axis: 0 for axis in nest.axes if axis.extent == 1}).all(conditions)
    matrix = found.left if points(found.m) > 1 else found.right if points(found.n) > 1 else None
    roots = (root for effect in nest.effects for root in roots_of(effect))
    if not isinstance(matrix, Load) or not conditions or not axes_of(*conditions) <= matrix.axes:
        return
    if matrix not in walk(roots, lambda node: node is fold):
        yield matrix, load(matrix.buffer, matrix.index, guard(*matrix.guard, *conditions))


def _counted(fold: Fold, weights: dict[Buffer, Store]) -> Guard:
    """Where its terms may be other than zero."""
    whole = Fold(fold.combine, fold.axis, tuple(map(Inliner(weights).value, fold.operands)), None, False)
    return tuple(each for each in hiding([whole], least_hides=False, shifts=True) if indirects_of(each))


def _wanted(store: Store, readers: list[Nest]) -> Guard:
    """Where the readers use what is stored, on the store's axes."""
    found: list[set[Index]] = []
    for reader, each in ((nest, x) for nest in readers for x in nest.loads if x.buffer is store.buffer):
        point = inverse(Store(each.buffer, tuple(each.axes), each.index, each), store.index)
        found.append(set() if point is None else {*Substitution(point).all(_used(each, reader))})
    return guard(*set.intersection(*found)) if found else ()


def _used(x: Load | Fold, nest: Nest) -> Guard:
    """Where the nest uses it, as far as loaded lengths say."""
    tests = (each for each in nest.nodes if isinstance(each, Predicate) and each.axes <= x.axes)
    return tuple(c for test in tests for c in polarities(test) if indirects_of(c) and _is_unused(x, c, nest))


def _is_unused(x: Load | Fold, condition: Index, nest: Nest) -> bool:
    """Where the condition fails."""
    known = where_false(condition, nest.nodes, least_hides=False, shifts=False)
    roots = (root for effect in nest.effects for root in roots_of(effect))
    return x not in walk(roots, lambda node: is_selected_away(node, known))
