"""Time a running sum and a chain of matrix products over (length, 100, 100), beside Inductor and JAX.

    python benchmarks/scan_lengths.py docs/scan_lengths.png

Writes the plot, and its figures as JSON beside it. Each measurement has a process of its own. They all compile at once,
and then take turns on the GPU. Every contender multiplies in full float32.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import statistics
import threading
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

SCANS = ("sum", "matmul chain")
CONTENDERS = ("millihenry", "inductor", "jax")
PATIENCE = 90  # seconds, after which the others go on without a process that hangs or has died


def matrices(length: int) -> np.ndarray:
    """Stochastic matrices, whose products neither vanish nor overflow."""
    x = np.random.default_rng(0).random((length, 100, 100), dtype=np.float32)
    return x / x.sum(-1, keepdims=True)


def prepare(contender: str, scan: str, x: np.ndarray):
    """A function that starts one scan, and one that waits for a result."""
    if contender == "jax":
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        combine, array = jax.numpy.add if scan == "sum" else jax.numpy.matmul, jax.device_put(x, jax.devices("gpu")[0])
        jitted = jax.jit(lambda x: jax.lax.associative_scan(combine, x))
        return lambda: jitted(array), jax.block_until_ready

    import torch
    from torch._higher_order_ops.associative_scan import associative_scan

    combine, mode = (torch.add, "pointwise") if scan == "sum" else (torch.matmul, "generic")
    function = torch.compile(
        lambda x: associative_scan(lambda a, b: combine(a, b), x, 0, combine_mode=mode),
        backend=contender,
        dynamic=False,
    )
    tensor = torch.from_numpy(x).cuda()
    return lambda: function(tensor), lambda result: torch.cuda.synchronize()


def measure(contender: str, scan: str, length: int, everyone, turn, results) -> None:
    row = {"contender": contender, "scan": scan, "length": length}
    try:
        x = matrices(length)
        start, wait = prepare(contender, scan, x)
        last = np.array(start()[-1].tolist())
        exact = x.sum(0, dtype=np.float64) if scan == "sum" else chain(x)
        row["error"] = float(np.linalg.norm(last - exact) / np.linalg.norm(exact))
    except Exception as failure:  # one contender's failure is a result, and must not leave the others waiting
        row["failed"] = f"{type(failure).__name__}: {failure}"[:300]
    with contextlib.suppress(threading.BrokenBarrierError):
        everyone.wait()
    if "failed" not in row:
        with turn:
            row["us"] = statistics.median(seconds_per_call(start, wait) for _ in range(5)) * 1e6
    results.put(row)
    time.sleep(2 * PATIENCE)  # until it is ended: a process that exits would disturb the one that is being timed


def chain(x: np.ndarray) -> np.ndarray:
    product = np.eye(x.shape[-1])
    for matrix in x:
        product = product @ matrix
    return product


def seconds_per_call(start, wait, calls: int = 10) -> float:
    wait(start())
    began = time.perf_counter()
    for _ in range(calls):
        result = start()
    wait(result)
    return (time.perf_counter() - began) / calls


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, scan in zip(figure.subplots(1, 2), SCANS, strict=True):
        for contender in CONTENDERS:
            mine = [row for row in rows if (row["scan"], row["contender"]) == (scan, contender) and "us" in row]
            axes.plot([row["length"] for row in mine], [row["us"] / 1000 for row in mine], "o-", label=contender)
        axes.set(title=f"{scan} over (length, 100, 100)", xlabel="length", ylabel="milliseconds", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path, help="the PNG file to write")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2000, 6000, 10000, 14000])
    args = parser.parse_args()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    cases = [(contender, scan, length) for scan in SCANS for contender in CONTENDERS for length in args.lengths]
    shared = context.Barrier(len(cases), timeout=PATIENCE), context.Lock(), context.Queue()
    workers = [context.Process(target=measure, args=(*case, *shared)) for case in cases]
    for worker in workers:
        worker.start()
    rows = []
    with contextlib.suppress(queue.Empty):
        while len(rows) < len(cases):
            rows.append(shared[-1].get(timeout=10 if rows else PATIENCE + 30))
    for worker in workers:
        worker.kill()
    rows.sort(key=lambda row: cases.index((row["contender"], row["scan"], row["length"])))
    for row in rows:
        outcome = row.get("failed") or f"{row['us']:8.0f} us  err {row['error']:.0e}"
        print(f"{row['scan']:13}{row['contender']:11}{row['length']:6}  {outcome}")
    args.plot.with_suffix(".json").write_text(json.dumps(rows, indent=1))
    plot(rows, args.plot)


if __name__ == "__main__":
    main()
