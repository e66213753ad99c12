"""Hands fuzzed programs to worker processes, counts the verdicts, and saves each failure as a script."""

import collections
import faulthandler
import gc
import logging
import math
import multiprocessing
import time
import traceback
import warnings
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.fuzz.oracle import Unusable
from tests.fuzz.programs import programs


def save(case, fault, path):
    """As a script that fails, with the fault in a comment."""
    comment = "".join(f"# {line}\n" for line in "".join(traceback.format_exception(fault, limit=-4)).splitlines()[:60])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{comment}import sys\n\nsys.path.insert(0, ".")\n\n{case.script()}')


def report(case, fault, path):
    save(case, fault, path)
    print(f"{path}: {type(fault).__name__}: {str(fault).strip().partition(chr(10))[0][:200]}", flush=True)


def judge(case, path, shrink=False, keep_unusable=False):
    """Either "agreed", "failed", or the way in which the case is `Unusable`."""
    try:
        case.run()
    except Unusable as reason:
        if keep_unusable:
            save(case, reason, path.with_stem(f"unusable_{path.stem}"))
        return type(reason).__name__.lower()
    except Exception as fault:
        report(case, fault, path)
        if shrink and _is_healthy():
            save(*case.shrunk(fault), path)
        return "failed"
    return "agreed"


# CPython maps and unmaps memory whenever calls cross the end of a 16 KB chunk of its stack. A huge frame has room.
judge.__code__ = judge.__code__.replace(co_stacksize=2**17)


@dataclass
class Campaign:
    seed: int
    count: int
    folder: Path
    patience: float  # seconds for one case
    deadline: float = math.inf  # by `time.monotonic`
    shrink: bool = False
    keep_unusable: bool = False
    sequences: bool = False
    skip: int = 0
    counts: collections.Counter = field(default_factory=collections.Counter)

    def __str__(self):
        return (
            "{agreed} programs agreed with eager and {failed} did not. "
            "Set aside: {refused} that eager refused, and {mistraced} that PyTorch's tracing refused or changed."
        ).format_map(self.counts)

    def run(self, workers):
        """Yields after each verdict. A worker that dies, or loses its CUDA context, is replaced."""
        _quieten()
        cases = enumerate(programs(self.seed, sequences=self.sequences, first=self.skip), self.skip)
        idle, busy = [_worker() for _ in range(workers)], {}
        while True:
            left = self.count - self.counts["agreed"] - self.counts["failed"]
            while idle and len(busy) < left and time.monotonic() < self.deadline:
                (number, case), worker = next(cases), idle.pop()
                path = self.folder / f"case_{self.seed}_{number}.py"
                job = worker.submit(_work, self.patience, case, path, self.shrink, self.keep_unusable)
                busy[job] = worker, case, path
            if not busy:
                return
            for job in futures.wait(busy, return_when=futures.FIRST_COMPLETED).done:
                worker, case, path = busy.pop(job)
                if job.exception():
                    report(case, job.exception(), path)
                verdict, is_healthy = ("failed", False) if job.exception() else job.result()
                self.counts[verdict] += 1
                idle.append(worker if is_healthy else _worker())
                yield


def _worker():
    """Its process ends when nothing refers to it."""
    return futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _quieten)


def _quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)  # PyTorch logs each program that it refuses
    gc.freeze()
    gc.set_threshold(200_000)


def _work(patience, *job):
    """A case that hangs prints where, and ends its process. So it counts as failed, and is saved."""
    faulthandler.dump_traceback_later(patience, exit=True)
    result = judge(*job), _is_healthy()
    faulthandler.cancel_dump_traceback_later()
    return result


def _is_healthy():
    try:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
