"""Estimates how long a nest without dots takes, for each of its tilings."""

from collections.abc import Mapping

import numpy as np

from millihenry.ir.index.atoms import estimate
from millihenry.schedule.candidates import Array, Tilings, candidates
from millihenry.schedule.coefficients import COEFFICIENTS
from millihenry.schedule.cost import overlapped
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP, Choice, Tiling
from millihenry.schedule.traffic import Traffic, traffic

GROWTH = 16  # of a dynamic size past its hint, at which a tiling should still be good
MOST_PROGRAMS, MOST_THREADS, MOST_REGISTERS = 32, 2048, 255  # on an SM; of a thread
STEP_SECONDS = 0.25e-6  # the least that a step took, in kernels of a few programs
OVERRATED = 0.5  # of its estimate, that such a tiling is charged
PORT = 3  # instructions of one thread that take as long as a byte from L2 to its SM
INSTRUCTIONS = ("ops", "index_ops", "accesses", "shuffles", "conversions", "steps")
REGISTERS = ("loaded", "totals", "kept", "temporaries", "edges")


def seconds(t: Traffic, target: Target, c: Mapping[str, float] = COEFFICIENTS["streaming"]) -> Array:
    """The busiest of memory, an SM's schedulers and its L1 sets the pace, unless too few programs hide the waits."""

    def weighted(*names: str) -> Array:
        return sum(c[name] * getattr(t, name) for name in names)

    threads, wanted = WARP * t.warps, c["registers"] + weighted(*REGISTERS)
    used = np.minimum(wanted, np.minimum(target.registers / threads, MOST_REGISTERS))
    limits = target.registers / (threads * used), MOST_THREADS / threads, target.shared_bytes / (t.shared_bytes + 1024)
    count, fitting = np.ceil(t.programs / target.processors), np.clip(np.min(limits, 0), 1, MOST_PROGRAMS)
    issued = (c["setup"] + weighted(*INSTRUCTIONS)) * (1 + c["spill"] * (wanted / used - 1))
    slot = target.processors / target.scalar_rate  # the seconds of one thread's instruction, on a busy SM
    issue, l1 = issued * threads * slot, weighted("lines", "staged_bytes", "cache_bytes") * slot
    in_l2 = t.reread_bytes * np.minimum(fitting, count) * target.processors / (c["l2"] * target.l2_bytes + 1)
    extra = t.reread_bytes * in_l2**2 / (1 + in_l2**2) + weighted(
        "runs", "short_loads", "short_stores", "partial_stores"
    )
    memory = c["memory"] * (t.memory_bytes + t.programs * extra) / target.bandwidth
    waiting = (c["start"] + weighted("waits", "loop_waits", "stalls", "barriers")) * 1e-6
    alone = waiting + l1 + np.maximum(issue, issued * c["dependent"] * 1e-9)
    paces = memory, count * issue, count * l1, np.maximum(count / fitting, 1) * alone, count * c["dispatch"] * 1e-6
    total = overlapped(paces, c["overlap"])
    total += c["exposed"] * issue * count ** (1 - c["hidden"])  # arithmetic that no other program's loads cover
    # Under pressure for registers, and in a loop that is not staged, ptxas puts each load just before its use.
    total *= (1 + c["pressure"] * wanted / MOST_REGISTERS) * (1 + c["unstaged"] * (t.loop_waits > 0))
    # A staged loop's copies go past L1, where a later pass could have found them.
    total *= 1 + c["rereads"] * (t.reread_bytes > 0) * (t.loop_waits == 0)
    resident = np.minimum(fitting, count)
    in_flight = resident * t.memory_bytes / t.programs / np.maximum(t.steps, 1) * (1 + (t.shared_bytes > 0))
    total += memory * c["in_flight"] / (in_flight + 1024)  # memory is at its best only with many requests waiting
    total *= 1 + c["lone"] * (t.steps == 0) / np.floor(resident) ** 2  # it loads, computes and stores in turn
    # However few the programs are, each step of a loop waits for memory, and an SM takes in only so much.
    starved = t.steps * STEP_SECONDS, weighted("scan_steps") * 1e-6, count * t.memory_bytes / t.programs * slot * PORT
    return c["launch"] * target.launch_seconds + np.max([total, *starved], 0) * (1 + OVERRATED * t.overrated)


def tiled_seconds(outline: Outline, tiling: Tiling, target: Target) -> float:
    return float(seconds(traffic(outline, Tilings.of(outline, [tiling])), target)[0])


def cheapest(
    outline: Outline, target: Target, may_assume: bool, count: int = 1, warps: int | None = None
) -> list[Choice]:
    """The first few tilings. Where a parallel dimension is dynamic, each is also judged with that grown."""
    dynamic = [dim.axis for dim in outline.dims if dim.spread and type(dim.axis.extent) is not int]
    found = []
    for tilings in candidates(outline, target, may_assume, warps):
        counted = traffic(outline, tilings)
        times = scores = seconds(counted, target)
        if dynamic:
            longest = max(dynamic, key=lambda axis: estimate(axis.extent))
            scores = times * seconds(traffic(outline, tilings, {longest: GROWTH}), target)
        fitting = np.flatnonzero(2 * counted.shared_bytes <= target.shared_bytes)  # two programs, to an SM
        best = fitting[np.argsort(scores[fitting], kind="stable")[:count]]
        found += [(scores[n], Choice(float(times[n]), tilings.one(n))) for n in best]
    return [choice for _, choice in sorted(found, key=lambda pair: pair[0])[:count]]
