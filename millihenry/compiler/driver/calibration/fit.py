"""Fits the coefficients to timings: most of all to their differences within a kernel, which decide a choice."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from millihenry.compiler.driver.calibration.records import LIBRARY, Record, kernel
from millihenry.ir.contraction import dots_in
from millihenry.schedule import cost, streaming
from millihenry.schedule.candidates import Array, Tilings
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling
from millihenry.schedule.traffic import Traffic, traffic
from millihenry.schedule.work import Counter, Flavours, Work

Numbers = Mapping[str, float]

GENERATIONS, TRIALS = 150, 48
SOFTNESS = 0.015  # estimates this close count as a toss-up
PULL = 1e-4  # back to the first coefficients, for those that the timings say little of


class Timings:
    """Of kernels of one kind. The arrays have an element for each tiling, and a kernel's tilings lie together."""

    def __init__(self, groups: Sequence[Sequence[float]], estimate: Callable[[Numbers], Array]) -> None:
        self.estimate, self.logs = estimate, np.log(np.concatenate(groups) * 1e-6)
        self.kernels = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        self.starts = np.searchsorted(self.kernels, np.arange(len(groups)))
        self.behind = self.logs - np.minimum.reduceat(self.logs, self.starts)[self.kernels]
        self.weights = self._shares(np.exp(-3 * self.behind))  # slow tilings need only look slow

    def _shares(self, amounts: Array) -> Array:
        return amounts / np.add.reduceat(amounts, self.starts)[self.kernels]

    def loss(self, numbers: Numbers) -> float:
        estimates = np.log(self.estimate(numbers))
        errors = estimates - self.logs
        common = np.add.reduceat(self.weights * errors, self.starts)[self.kernels]
        chances = self._shares(
            np.exp((np.minimum.reduceat(estimates, self.starts)[self.kernels] - estimates) / SOFTNESS)
        )
        terms = self.weights * (0.15 * abs(common) + 0.7 * abs(errors - common)) + chances * self.behind
        return float(terms.sum()) / len(self.starts)

    def regret(self, numbers: Numbers) -> float:
        """The time of the tiling that is chosen over that of the best, as a geometric mean."""
        return float(np.exp(self.behind[np.lexsort((self.estimate(numbers), self.kernels))[self.starts]].mean()))


def timings_by_kind(records: Sequence[Record], target: Target) -> dict[str, Timings]:
    has_dots = [bool(dots_in(kernel(each.text, target)[1].nest)) for each in records]
    kinds = {"dots": (_of_dots, True), "streaming": (_of_streams, False)}
    return {
        kind: make([each for each, has in zip(records, has_dots, strict=True) if has == wanted], target)
        for kind, (make, wanted) in kinds.items()
        if wanted in has_dots
    }


def _of_dots(records: Sequence[Record], target: Target) -> Timings:
    groups, parts = list[list[float]](), collections.defaultdict[int, list[tuple[Work, Tiling]]](list)
    for record in sorted(records, key=lambda record: record.bandwidth):
        counter, timings = Counter(kernel(record.text, target)[1]), record.timings
        works = {tiling: work for tiling in timings if (work := counter.work(tiling))}
        groups += [[timings[tiling] for tiling in works]] * bool(works)
        parts[record.bandwidth] += ((work, tiling) for tiling, work in works.items())
    estimates: list[Callable[[Numbers], Array]] = []
    for bandwidth, pairs in parts.items():
        counts = Work(*np.array([work for work, _ in pairs], float).T)
        flavours = Flavours(*(np.array([getattr(tiling, name) for _, tiling in pairs]) for name in Flavours._fields))
        estimates.append(functools.partial(cost.seconds, counts, flavours, replace(target, bandwidth=bandwidth * 1e9)))
    for record in (record for record in records if LIBRARY in record.microseconds):
        own = replace(target, bandwidth=record.bandwidth * 1e9)
        groups.append([record.microseconds[LIBRARY]])
        estimates.append(functools.partial(cost.library_seconds, kernel(record.text, target)[1].nest, own))
    return Timings(groups, lambda numbers: np.hstack([each(numbers) for each in estimates]))


def _of_streams(records: Sequence[Record], target: Target) -> Timings:
    groups, parts = [], collections.defaultdict[int, list[Traffic]](list)
    for record in sorted(records, key=lambda record: record.bandwidth):
        outline, timings = kernel(record.text, target)[1], record.timings
        by_modes = collections.defaultdict[tuple[str, ...], list[Tiling]](list)
        for tiling in timings:
            by_modes[tiling.modes].append(tiling)
        groups.append([timings[tiling] for alike in by_modes.values() for tiling in alike])
        parts[record.bandwidth] += (traffic(outline, Tilings.of(outline, alike)) for alike in by_modes.values())
    counts = {
        replace(target, bandwidth=bandwidth * 1e9): Traffic(*map(np.concatenate, zip(*each, strict=True)))
        for bandwidth, each in parts.items()
    }
    return Timings(groups, lambda c: np.concatenate([streaming.seconds(each, own, c) for own, each in counts.items()]))


def fitted(timings: Timings, first: Numbers) -> dict[str, float]:
    """By an evolution strategy over their logarithms. A choice jumps as they change, so there is no gradient."""
    random, start = np.random.default_rng(0), np.log(list(first.values()))
    point, spread = start, np.full(len(first), 0.3)
    weights = np.log((TRIALS // 3 + 0.5) / np.arange(1, TRIALS // 3 + 1))
    weights /= weights.sum()

    def loss(logs: Array) -> float:
        return timings.loss(dict(zip(first, np.exp(logs).tolist(), strict=True))) + PULL * ((logs - start) ** 2).sum()

    for _ in range(GENERATIONS):
        steps = random.standard_normal((TRIALS, len(first)))
        best = steps[np.argsort([loss(point + spread * step) for step in steps])[: len(weights)]]
        point, spread = point + spread * (weights @ best), spread * 0.988 * np.exp(0.05 * (weights @ best**2 - 1))
    return {name: float(f"{x:.3g}") for name, x in zip(first, np.exp(min(point, start, key=loss)), strict=True)}
