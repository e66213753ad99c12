"""Runs many named cases in worker processes, so that a crash, a hang or a device assert costs only its own case."""

import argparse
import collections
import gc
import json
import multiprocessing
import re
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests.support import DEVICE


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", help="regular expressions; run only the cases that one of them matches")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="run the Kth of N equal parts")
    parser.add_argument("--results", type=Path, help="a JSON Lines file to append to; what it holds is not run again")
    parser.add_argument("--retry", action="store_true", help="run the failures in the results file again")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--case-seconds", type=float, default=600, help="fail a case that takes longer")
    return parser


def _serve(run, pipe):
    torch.set_num_threads(1)
    gc.freeze()
    while True:
        name, start = pipe.recv(), time.process_time()
        try:
            outcome = run(name)
        except Exception:
            outcome = {"status": "failed", "error": traceback.format_exc()}
        try:
            torch.ones(1, device=DEVICE).item()
        except RuntimeError:
            outcome["poisoned"] = True
        pipe.send(outcome | {"seconds": round(time.process_time() - start, 1)})


class Worker:
    def __init__(self, run):
        context = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "fork")  # CUDA cannot be forked
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(run, theirs))
        self.process.start()
        theirs.close()

    def take(self, name):
        self.name, self.since = name, time.monotonic()
        self.pipe.send(name)

    def outcome(self, patience):
        """None while the case is still running."""
        if self.pipe.poll():
            try:
                return self.pipe.recv()
            except (EOFError, ConnectionError):
                return {"status": "failed", "error": "the process died", "poisoned": True}
        if time.monotonic() - self.since > patience:
            return {"status": "failed", "error": f"no result after {patience} s", "poisoned": True}
        return None

    def stop(self):
        self.process.kill()
        self.process.join()


def outcomes(run, names, workers=1, seconds=float("inf"), case_seconds=600):
    """Yields `run(name)`, a dictionary with a "status", for as many of the names as there is time for."""
    pending, deadline, idle, busy = collections.deque(names), time.monotonic() + seconds, [], []
    try:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and len(busy) < workers:
                busy.append(idle.pop() if idle else Worker(run))
                busy[-1].take(pending.popleft())
            wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if (outcome := worker.outcome(case_seconds)) is not None:
                    busy.remove(worker)
                    if outcome.pop("poisoned", False):
                        worker.stop()
                    else:
                        idle.append(worker)
                    yield {"name": worker.name} | outcome
    finally:
        for worker in idle + busy:
            worker.stop()


def conduct(run, names, arguments):
    """Runs the cases that the command line chooses and prints a summary. Returns their outcomes by name."""
    part, parts = map(int, arguments.shard.split("/"))
    names = [name for name in names if any(re.search(pattern, name) for pattern in arguments.patterns or [""])]
    names, path = names[part - 1 :: parts], arguments.results
    if not names:
        raise SystemExit("no case matches")
    lines = path.read_text().splitlines() if path and path.exists() else []
    done = {outcome["name"]: outcome for outcome in map(json.loads, lines)}
    left = [name for name in names if name not in done or (arguments.retry and done[name]["status"] == "failed")]
    for outcome in outcomes(run, left, arguments.workers, arguments.seconds, arguments.case_seconds):
        done[outcome["name"]] = outcome
        print(outcome["status"], outcome["name"], *outcome.get("fallbacks", ()), flush=True)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                print(json.dumps(outcome), file=file)
    chosen = {name: done.get(name, {"status": "not run"}) for name in names}
    for name, outcome in chosen.items():
        if outcome["status"] == "failed":
            print(f"\nFAILED {name}\n{outcome['error'][-1200:]}")
    counts = collections.Counter(outcome["status"] for outcome in chosen.values())
    print("\n" + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    return chosen


def exit_status(chosen):
    return int(any(outcome["status"] in ("failed", "not run") for outcome in chosen.values()))
