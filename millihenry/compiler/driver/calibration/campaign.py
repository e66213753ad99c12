"""What `millihenry calibrate` does: times some tilings of each case's kernels, and fits the coefficients."""

import functools
import json
import multiprocessing
import os
import random
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from millihenry.compiler.driver.calibration import fit, measure, records
from millihenry.compiler.driver.calibration.kernels import CASES, kernels_of
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.executable import Executable
from millihenry.runtime.graph_capture import Pool
from millihenry.schedule.choice import choices
from millihenry.schedule.coefficients import COEFFICIENTS
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling

BEST, OTHERS, DRAWN_FROM = 8, 12, 120  # tilings of a kernel: those that are estimated best, and a sample of the next


def record(path: Path, parts: Sequence[str]) -> Iterator[str]:
    """Adds to the file the cases whose names hold one of `parts`, less the kernels that it has. Yields its progress."""
    if not (names := [name for name in CASES if any(part in name for part in parts)]):
        raise ValueError(
            f"no case matches {','.join(parts)!r}; there are {', '.join(dict.fromkeys(x.split()[0] for x in CASES))}"
        )
    if not torch.cuda.is_available():
        raise RuntimeError("calibrating needs a CUDA GPU; with --fit-only it takes the timings that the file has")
    device = torch.device("cuda", torch.cuda.current_device())
    target = Target.of_device(device)
    bandwidth = round(target.bandwidth / 1e9)
    known = {each.text for each in records.read(path) if each.bandwidth == bandwidth}
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"))
    try:
        built = pool.map(functools.partial(_built, target=target, known=known), names)
        for number, (name, kernels) in enumerate(zip(names, built, strict=True), 1):
            for text, artifacts in kernels.items():
                copies, graphs = measure.arguments(records.kernel(text, target)[0], target), Pool(device)
                times = {
                    x: measure.microseconds(Executable(each, device), copies, graphs) for x, each in artifacts.items()
                }
                records.append(path, records.Record(name, text, bandwidth, times))
            yield f"{number} of {len(names)}: {name}"
    finally:
        pool.shutdown(cancel_futures=True)


def _built(name: str, target: Target, known: Collection[str]) -> dict[str, dict[str, Artifact]]:
    found = {}
    for text in (text for text in kernels_of(name, target) if text not in known):
        tilings = _sample(records.kernel(text, target)[1], target, random.Random(name))
        artifacts = {records.as_text(each): measure.built(text, each, target) for each in tilings}
        artifacts[records.LIBRARY] = measure.by_library(text, target)
        if any(artifacts.values()):
            found[text] = {key: each for key, each in artifacts.items() if each}
    return found


def _sample(outline: Outline, target: Target, draw: random.Random) -> list[Tiling]:
    ranked = [each for each in choices(outline, target, most=DRAWN_FROM)[:DRAWN_FROM] if each.is_priced]
    return [each.tiling for each in ranked[:BEST] + draw.sample(ranked[BEST:], min(OTHERS, len(ranked[BEST:])))]


def refit(path: Path, output: Path) -> Iterator[str]:
    """For this machine's GPU, or for an H100 if it has none. Yields what it gains."""
    target = Target.of_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if not (kinds := fit.timings_by_kind(records.read(path), target)):
        raise ValueError(f"{path} holds no timings")
    found = dict(COEFFICIENTS)
    for kind, timings in kinds.items():
        found[kind] = fit.fitted(timings, COEFFICIENTS[kind])
        before, after = (timings.regret(each[kind]) for each in (COEFFICIENTS, found))
        yield f"{kind}: the chosen tiling took {before:.3f} times as long as the best, and now takes {after:.3f}"
    output.write_text(json.dumps(found, indent=2) + "\n")
