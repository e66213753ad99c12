"""Runs many fuzzed programs in one process, and saves each failure as a script."""

import collections
import contextlib
import logging
import time
import traceback
import warnings

import hypothesis
import torch

from tests.fuzz.oracle import Unusable
from tests.fuzz.programs import programs

BATCH = 25


def drawn(seed, strategy):
    """An endless, repeatable stream of distinct cases."""
    seen = set()
    for batch in range(2**32):
        cases = []

        @hypothesis.seed(f"{seed} {batch}")
        @hypothesis.settings(
            max_examples=BATCH, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(strategy)
        def collect(case):
            cases.append(case)  # noqa: B023

        collect()
        for case in cases:
            if (key := hash(case.script())) not in seen:
                seen.add(key)
                yield case


def described(case, fault):
    """A script that fails, with the fault in a comment."""
    comment = "".join(f"# {line}\n" for line in "".join(traceback.format_exception(fault, limit=-4)).splitlines()[:60])
    return f'{comment}import sys\n\nsys.path.insert(0, ".")\n\n{case.script()}'


def campaign(seed, count, deadline, folder, shrink):
    """How many programs agreed, failed and were unusable."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)  # PyTorch logs each program that it refuses
    counts = collections.Counter()
    for number, case in enumerate(drawn(seed, programs())):
        if counts["agreed"] + counts["failed"] >= count or time.time() > deadline:
            break
        try:
            case.run()
            counts["agreed"] += 1
        except Unusable:
            counts["unusable"] += 1
        except Exception as fault:
            counts["failed"] += 1
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"case_{seed}_{number}.py"
            path.write_text(described(case, fault))
            print(f"{path}: {type(fault).__name__}: {str(fault).strip().partition(chr(10))[0][:200]}", flush=True)
            if _context_is_lost():
                break
            if shrink and time.time() < deadline:
                path.write_text(described(*case.shrunk(fault)))
    return counts


def _context_is_lost():
    with contextlib.suppress(RuntimeError):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return False
    return True
