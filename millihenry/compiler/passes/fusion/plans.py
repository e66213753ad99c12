"""The ways to compute a nest with contractions: by the library, as one kernel, or split along a sum."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from millihenry.compiler.passes.fusion.library import library_call
from millihenry.compiler.passes.fusion.split_sums import splits
from millihenry.compiler.passes.split_axes import refined
from millihenry.ir.access import address_of, stride_along
from millihenry.ir.contraction import as_dot, contraction, dequantises, dots_in
from millihenry.ir.folds import combined
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.arithmetic import exact_quotient
from millihenry.ir.index.atoms import Axis, Mod, atoms_of, axes_of
from millihenry.ir.loops import fresh_names, reindexed, stored, with_results
from millihenry.ir.program import Check, Nest, Program, Statement, Store
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Fold, Load, Value, indices_of, load, walk
from millihenry.schedule import estimates
from millihenry.schedule.estimates import Times
from millihenry.schedule.target import target_of

Mode = Literal["auto", "library", "generated"]
Measure = Callable[[Nest, Sequence[Statement], Program], float | None]  # the seconds that a nest's plan takes, if known

MOST_PACKED = 8  # values in one word of a quantised operand
MARGIN = 1.1  # by which the estimate for a plain product must beat the library's, since it may be off
SAVED_HOST_SECONDS = 1.5e-6  # a library call takes the host several microseconds more, but the GPU often hides that


@dataclass(frozen=True)
class Plan:
    """It holds no statements, so that it serves all nests of one form."""

    times: Times
    way: int | None  # its place among the ways to generate kernels, or None for the library
    is_measured: bool = False

    @property
    def is_library(self) -> bool:
        return self.way is None


class Planner:
    def __init__(
        self, program: Program, mode: Mode = "auto", split_k: bool = True, measure: Measure | None = None
    ) -> None:
        self.program, self.mode, self.split_k, self.measure = program, mode, split_k, measure
        self.names = fresh_names(program, "staged")
        self.copies: dict[Value, Store] = {}  # which the plans of several nests may share
        self.best = once_per_form(self._best, program)
        self.generated = once_per_form(self._generated, program)

    def statements(self, nest: Nest) -> Sequence[Statement]:
        """Of its best plan."""
        if (way := self.best(nest).way) is not None:
            return next(itertools.islice(self._ways(nest), way, None))
        call = library_call(nest, self.program)
        assert call is not None
        return [call]

    def _best(self, nest: Nest) -> Plan:
        library = self.by_library(nest) if self.mode != "generated" else None
        if library and self.mode == "library":
            return library
        ours = self.generated(nest)
        if library is None:
            return ours
        pairs = zip(ours.times, library.times, strict=True)
        is_faster = all(margin(library) * own < theirs + SAVED_HOST_SECONDS for own, theirs in pairs)
        return ours if is_faster else library

    def by_library(self, nest: Nest) -> Plan | None:
        if (call := library_call(nest, self.program)) is None:
            return None
        return self._measured(nest, [call], Plan(estimates.by_library(nest, self.program), None))

    def _measured(self, nest: Nest, statements: Sequence[Statement], plan: Plan) -> Plan:
        can_run = math.isfinite(plan.times[0])
        seconds = self.measure(nest, statements, self.program) if self.measure and can_run else None
        return plan if seconds is None else Plan((seconds, seconds), plan.way, is_measured=True)

    def _generated(self, nest: Nest) -> Plan:
        def cost(pair: tuple[list[Nest], Plan]) -> float:
            host = len(pair[0]) * target_of(self.program).launch_seconds / 2  # about half of a launch is not hidden
            return math.prod(seconds + host for seconds in pair[1].times)

        plans = ((nests, Plan(self._times(nests), way)) for way, nests in enumerate(self._ways(nest)))
        return self._measured(nest, *min(plans, key=cost))

    def _times(self, nests: list[Nest]) -> Times:
        at_hints, grown = zip(*(estimates.generated(nest, self.program) for nest in nests), strict=True)
        return sum(at_hints), sum(grown)

    def _ways(self, nest: Nest) -> Iterator[list[Nest]]:
        if not any(map(contraction, nest.folds)):
            yield [nest]
            return
        checks, stores = without_checks(nest) if dots_in(nest) else ([], nest)
        *copies, whole = self._unpacked(refined(stores) if _lacks_rows(stores) else stores)
        in_chunks = splits(whole, self.program, self.names) if self.split_k and dots_in(whole) else ()
        for parts in itertools.chain([[whole]], in_chunks, self._transposed(whole)):
            yield [*checks, *copies, *parts]

    def _transposed(self, nest: Nest) -> Iterator[list[Nest]]:
        """With copies of the tensors whose tiles are scattered in memory, as a bias with its heads innermost is."""
        tiles, copies = [(found.m, found.n) for found in map(as_dot, dots_in(nest)) if found], {}
        for each in (each for each in nest.loads if not each.inputs and len(each.index) > 2):
            address = address_of(each, self.program)
            sides = {x for m, n in tiles if each.axes & m and each.axes & n for x in each.axes & (m | n)}
            if sides and all(stride_along(address, axis) not in (1, None) for axis in sides):
                order = sorted(range(len(each.index)), key=lambda dim: bool(axes_of(each.index[dim]) & sides))
                axes = {dim: Axis(f"i{place}", each.buffer.shape[dim]) for place, dim in enumerate(order)}
                whole = load(each.buffer, [axes[dim] for dim in sorted(axes)])
                copy = self.copies.setdefault(whole, stored(next(self.names), list(axes.values()), whole))
                copies[each] = copy, load(copy.buffer, [each.index[dim] for dim in order], each.guard)
        if copies:
            staged = nest.rebuilt(Rewriter({each: new for each, (_, new) in copies.items()}))
            yield [
                *(Nest((copy,), nest.origins) for copy in dict.fromkeys(copy for copy, _ in copies.values())),
                staged,
            ]

    def _unpacked(self, nest: Nest) -> list[Nest]:
        """Where a factor has several values in a word, a sum for each place in it, so that words are loaded whole.

        The other factor is then read at a stride, so it is first copied out place by place.
        """
        results, copies = {}, {}
        for fold in (fold for fold in nest.folds if dequantises(fold) and fold.height == 1 and not fold.order):
            if (count := _packing(fold)) == 1:
                continue
            words = Axis(fold.axis.name, exact_quotient(fold.axis.extent, count))
            sums = [reindexed(fold, words, count * words + place) for place in range(count)]
            results[fold] = functools.reduce(functools.partial(combined, fold.combine), sums)
            for each in (node for node in walk(results[fold]) if isinstance(node, Load) and not node.inputs):
                along = [axis for axis in each.axes if axis not in nest.axes]
                if len(along) == 1 and stride_along(address_of(each, self.program), along[0]) == count:
                    axes = [*(axis for axis in nest.axes if axis in each.axes), *along]
                    copies[each] = self.copies.setdefault(each, stored(next(self.names), axes, each))
        staged = Rewriter({each: load(copy.buffer, copy.axes) for each, copy in copies.items()})
        return [
            *[Nest(tuple(copies.values()), nest.origins)] * bool(copies),
            with_results(nest, results).rebuilt(staged),
        ]


def margin(plan: Plan) -> float:
    """By which a rival must be faster."""
    return MARGIN if plan.is_library and not plan.is_measured else 1


def without_checks(nest: Nest) -> tuple[list[Nest], Nest]:
    """Beside a dot, every program would repeat a check. It can run apart, since a bad index is safe to use."""
    alike: dict[tuple[Axis, ...], list[Check]] = {}
    for check in sorted((each for each in nest.effects if isinstance(each, Check)), key=lambda each: not each.axes):
        alike.setdefault(check.axes or next(iter(alike), ()), []).append(check)
    checks = [Nest(tuple(group), nest.origins) for group in alike.values()]
    return checks, Nest(nest.stores, nest.origins) if checks else nest


def _lacks_rows(nest: Nest) -> bool:
    """Whether its dots would be padded. A split may give them rows, as from heads that share their keys."""
    found = [each for each in map(as_dot, nest.folds) if each]
    return bool(found) and all(any(all(x.extent == 1 for x in side) for side in (each.m, each.n)) for each in found)


def _packing(fold: Fold) -> int:
    """The small number that the sum's axis is taken modulo, if there is one."""
    indices = (index for node in walk(fold.operands) for index in indices_of(node))
    counts = {atom.right for atom in atoms_of(*indices) if isinstance(atom, Mod) and atom.left is fold.axis}
    small = (
        n for n in counts if type(n) is int and n <= MOST_PACKED and exact_quotient(fold.axis.extent, n) is not None
    )
    return max(small, default=1)
