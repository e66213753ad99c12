"""The differential fuzzer: `python -m tests.fuzz --count 1000 --seconds 120 --workers 16`.

It runs on CUDA where there is a GPU. Each mismatch is saved as a script, to run from the repository's root.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def work(seed, count, deadline, folder, shrink):
    from tests.fuzz.campaign import campaign  # only after the fork, which CUDA would not survive

    return campaign(seed, count, deadline, folder, shrink)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="programs to compare")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="the folder for failing scripts")
    parser.add_argument("--no-shrink", action="store_true")
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", MILLIHENRY_CACHE_MB="0")
    start, counts = time.time(), collections.Counter(agreed=0, failed=0, unusable=0)
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("fork")) as pool:
        shares = [len(range(n, args.count, args.workers)) for n in range(args.workers)]
        jobs = [
            pool.submit(work, f"{args.seed}_{n}", share, start + args.seconds, args.out, not args.no_shrink)
            for n, share in enumerate(shares)
        ]
        for job in jobs:
            counts.update(job.result())
    print(
        "{agreed} programs agreed with eager and {failed} did not.".format_map(counts),
        f"PyTorch itself refused or mistraced another {counts['unusable']}. It took {time.time() - start:.0f} s.",
    )
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
