"""The differential fuzzer: `python -m tests.fuzz --count 1000 --seconds 120 --workers 16`.

It runs on CUDA where there is a GPU. A seed gives the same programs on any machine and to any number of workers.
Each mismatch is saved as a script, to run from the repository's root.
"""

import argparse
import multiprocessing.forkserver
import os
import sys
import time
from pathlib import Path

# Imported once for all workers. None of these starts CUDA, which would not survive a fork.
SHARED = ["millihenry.compiler.driver.report.summary", "millihenry.runtime.triton_private"]
PROGRESS_SECONDS = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="programs to compare")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--patience", type=float, default=900, help="seconds after which a program has hung")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=int, default=0, help="pass over this many programs, to go on with a stopped run")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="the folder for failing scripts")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--keep-unusable", action="store_true", help="also save the programs that are set aside")
    parser.add_argument("--sequences", action="store_true", help="call each program in many ways, with the cache on")
    args = parser.parse_args()
    start = shown = time.monotonic()
    os.environ.update(OMP_NUM_THREADS="1", MILLIHENRY_CACHE_MB="0")
    multiprocessing.set_forkserver_preload(SHARED)
    multiprocessing.forkserver.ensure_running()  # now, so that it imports while this process does
    from tests.fuzz.campaign import Campaign

    flags = not args.no_shrink, args.keep_unusable, args.sequences
    campaign = Campaign(args.seed, args.count, args.out, args.patience, start + args.seconds, *flags, args.skip)
    for _ in campaign.run(args.workers):
        if time.monotonic() - shown > PROGRESS_SECONDS:
            shown = time.monotonic()
            print(f"{shown - start:.0f} s: {campaign}", flush=True)
    print(f"{campaign} It took {time.monotonic() - start:.0f} s.", flush=True)
    return campaign.counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
