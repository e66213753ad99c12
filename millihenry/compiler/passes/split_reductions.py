"""Where a nest has too few rows to fill the GPU, splits its reductions into partial results and a second nest.

    y[()] = reduce(add, [x[r] for r in range(65536)])
becomes
    for c in loops(16): partial[c] = reduce(add, [x[4096 * c + r] for r in range(4096)])
    y[()] = reduce(add, [partial[c] for c in range(16)])

This is sound because a reduction's combiner is associative and commutative.
"""

from collections.abc import Iterator

from millihenry.ir.access import by_stride
from millihenry.ir.contraction import contraction
from millihenry.ir.index.arithmetic import prod
from millihenry.ir.index.atoms import Axis, varies
from millihenry.ir.loops import fresh_names, per_nest, rfactor, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Fold, load
from millihenry.schedule import reductions as schedule
from millihenry.schedule.space import parallel_axes


def split_reductions(program: Program, split_k: bool = True) -> Program:
    names = fresh_names(program, "partial")
    # A kernel that reduces rows can also sum their columns, if each of its programs has one chunk of the rows.
    hosts = [
        n
        for n in program.nests
        if schedule.can_host_column_sums(n, program) and schedule.rows_per_program(n, program) == 1
    ]
    hosted = {(b, prod(a.extent for a in parallel_axes(n))) for n in hosts for b in (*n.reads, *n.writes)}

    def split_all(nest: Nest) -> list[Nest]:
        if any(fold.at is not None for fold in nest.folds) or not split_k and any(map(contraction, nest.folds)):
            return [nest]
        if found := schedule.split_by_sample(nest, program):
            (samples, split), first = found, nest.folds[0]
            rows = prod([samples, first.axis.extent])
            if any((x.buffer, rows) in hosted for x in nest.loads if x.axes > first.axes):
                return _split_lowest(nest, [*nest.folds], split, program, names)
        if not schedule.needs_split(nest, program):
            return [nest]
        shared = any((buffer, fold.axis.extent) in hosted for buffer in nest.reads for fold in nest.folds)
        first = min(long := schedule.long_reductions(nest, program), key=lambda fold: fold.height)
        if any(varies(axis.extent) for axis in first.axes):
            return [nest]
        *earlier, rest = _split_lowest(nest, long, schedule.choose_split(first, nest, program, shared), program, names)
        return [*earlier, *(split_all(rest) if len(earlier) == 2 else [rest])]

    return per_nest(program, split_all, with_dots=False)


def _split_lowest(
    nest: Nest, long: list[Fold], split: schedule.Split, program: Program, names: Iterator[str]
) -> list[Nest]:
    """Splits the reductions that need no other long one. If others need them, their results are stored too."""
    first = min(long, key=lambda fold: fold.height)
    folds = [fold for fold in long if (fold.height, fold.axis, fold.axes) == (first.height, first.axis, first.axes)]
    address = schedule.main_address(nest, program)
    rows, unused = by_stride([axis for axis in nest.axes if axis in first.axes], [address]), unused_names(nest)
    outer = [Axis(next(unused), count) for count in split.counts(first.axis.extent)]
    inner, position = split.within(first.axis.extent, outer, next(unused))
    layout = [*rows, *outer]
    if schedule.rows_per_program(nest, program) > 1:  # an outer reduction's partial results lie as its data does
        layout = by_stride([*outer, *rows], [Substitution({first.axis: position}).index(address)])
    partials, finals, results = list[Store](), list[Store](), {}
    for fold in folds:
        stores, results[fold] = rfactor(fold, outer, inner, position, layout, names)
        partials += stores
        if len(folds) < len(long):
            stores = [stored(next(names), rows, total) for total in results[fold]]
            finals, results[fold] = finals + stores, [load(store.buffer, rows) for store in stores]
    return [
        *(Nest(tuple(stores), nest.origins) for stores in (partials, finals) if stores),
        with_results(nest, results),
    ]
