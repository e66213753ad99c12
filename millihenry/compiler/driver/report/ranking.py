"""Ranks kernels and fallbacks by the time that they lose against their floor."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from millihenry.codegen.host import Launch
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.timing import Timing, call_bytes, fallback_calls
from millihenry.ir.contraction import dots_in
from millihenry.ir.program import Call, Nest, Origin
from millihenry.schedule.choice import tiled_seconds
from millihenry.schedule.cost import floor_seconds
from millihenry.schedule.flatten import addressed
from millihenry.schedule.space import independent_parts
from millihenry.schedule.specialise import specialised
from millihenry.schedule.target import Target, target_of
from millihenry.schedule.work import tensor_work

HEADER = ("kernel", "count", "bytes moved", "FLOPs", "us", "floor", "lost", "line")


@dataclass(frozen=True)
class Entry:
    """A kernel or a fallback, with totals over its `count` places in the programs. Times are in microseconds."""

    name: str
    line: str  # of the user's code, as "model.py:41"
    count: int
    bytes_moved: int
    flops: int
    time: float | None  # a fallback's is known only if it is measured
    floor: float
    is_fallback: bool = False

    @property
    def lost(self) -> float | None:
        return None if self.time is None else max(self.time - self.floor, 0)

    def times(self, count: int) -> "Entry":
        totals = {name: (x := getattr(self, name)) and count * x for name in ("bytes_moved", "flops", "time", "floor")}
        return dataclasses.replace(self, count=count, **totals)


def of_launch(launch: Launch, timing: Timing | None) -> Entry:
    target = target_of(launch.program)
    parts = independent_parts(launch.nest) if dots_in(launch.nest) else [launch.nest]
    times, counts, least = zip(*(_work(part, launch, is_alone=len(parts) == 1) for part in parts), strict=True)
    seconds, flops, arithmetic = max(times), sum(counts), sum(least)  # parts run side by side
    time, floor = timing[:2] if timing else (1e6 * seconds, _copying(launch.bytes_moved, target))
    if flops:
        floor = max(floor, 1e6 * (target.launch_seconds + arithmetic))
    return Entry(launch.name, _line(launch.origins), 1, launch.bytes_moved, flops, time, floor)


def _work(nest: Nest, launch: Launch, is_alone: bool) -> tuple[float, int, float]:
    """Its seconds, its FLOPs on tensor cores, and the least seconds that those take."""
    target = target_of(launch.program)
    if not dots_in(nest):
        return floor_seconds(nest, target), 0, 0
    outline, usual, _ = specialised(addressed(nest, launch.program)[0], target)
    tiling = launch.tiling if is_alone else usual.tiling
    return tiled_seconds(outline, tiling, target), *tensor_work(outline, tiling, target)


def _of_fallback(call: Call, target: Target, timing: Timing | None) -> Entry:
    time, floor = timing[:2] if timing else (None, _copying(call_bytes(call), target))
    return Entry(call.callee, _line(call.origins), 1, call_bytes(call), 0, time, floor, is_fallback=True)


def entries(graph: Compiled, timings: Mapping[Hashable, Timing]) -> Iterator[tuple[Hashable, Entry]]:
    """Those with equal keys, as in a model's layers, are one line of the ranking."""
    known: dict[Hashable, Entry] = {}
    for launch in graph.launches:
        if (key := (launch.kernel, launch.bytes_moved)) not in known:
            known[key] = of_launch(launch, timings.get(launch.kernel))
        yield key, known[key]
    for call in fallback_calls(graph.optimised):
        entry = _of_fallback(call, target_of(graph.optimised), timings.get(call))
        yield (entry.name, entry.line, entry.bytes_moved), entry


def ranked(keyed: Iterable[tuple[Hashable, Entry]]) -> list[Entry]:
    """The worst first: what nothing estimates, then by the time lost, and then by the time taken."""
    groups: dict[Hashable, list[Entry]] = {}
    for key, entry in keyed:
        groups.setdefault(key, []).append(entry)
    merged = (group[0].times(len(group)) for group in groups.values())
    return sorted(merged, key=lambda x: (x.time is None, round(x.lost or 0, 1), x.time or x.floor), reverse=True)


def table_rows(ranking: Sequence[Entry]) -> list[tuple[str, ...]]:
    """Under `HEADER`, and ending in the totals."""

    def row(name: str, line: str, of: Sequence[Entry]) -> tuple[str, ...]:
        counts = (f"{sum(getattr(x, field) for x in of):,}" for field in ("count", "bytes_moved", "flops"))
        times = ([getattr(x, field) for x in of] for field in ("time", "floor", "lost"))
        return name, *counts, *("?" if None in each else f"{sum(each):.1f}" for each in times), line

    return [*(row(x.name + " (fallback)" * x.is_fallback, x.line, [x]) for x in ranking), row("total", "", ranking)]


def _copying(count: int, target: Target) -> float:
    return 1e6 * (target.launch_seconds + count / target.bandwidth)


def _line(origins: Sequence[Origin]) -> str:
    return next((origin.line.partition(": ")[0] for origin in reversed(origins) if origin.line), "")
