"""Seconds of a first call, each in a fresh process: cold (every cache empty), and warm (the same caches again).

    python compile_time.py models [-k gpt2,bert] [--jobs 12 --batch 2]
    python compile_time.py scaling

A back end's own time is its first call less `aot_eager`'s, since Dynamo and AOTAutograd cost every back end the same.
`--jobs` runs processes side by side, which is quicker, and slows those that build on many cores. `--batch` cuts the
models' batches, so that they fit on the GPU together.
`scaling` compiles a small and a ten times larger program of each kind, and also runs without a GPU.
"""

import argparse
import dataclasses
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

MODELS = ["gpt2_train", "llama_train", "resnet50_infer", "bert_latency"]  # of workloads.py, and then of models.py
MODELS += ["qwen3_padded_train", "gemma2_padded_train", "t5_padded_train", "qwen3_experts_train"]
MODELS += ["swin_train", "efficientnet_infer"]
SCALED = {"layers": (4, 40), "chain": (500, 5000), "inputs": (100, 1000), "cat": (30, 300)}
READY = "ready to compile"
CACHES = ["MILLIHENRY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]


def scaled_step(kind: str, size: int, backend: str) -> Callable[[], Any]:
    import torch

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(size // 2):
            x = x.sin() + 1
        return x

    def grown(x: torch.Tensor) -> torch.Tensor:
        steps = x[:4]
        for _ in range(size):
            x = x.sin() + 1
            steps = torch.cat([steps, x[:4]])
        return steps

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if kind == "layers":
            layers = (torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True) for _ in range(size))
            model, x = torch.compile(torch.nn.Sequential(*layers), backend=backend), torch.randn(2, 4, 16)
            return lambda: model(x).sum().backward()
        xs = [torch.randn(64) for _ in range(size if kind == "inputs" else 1)]
    fn = {"chain": chain, "inputs": lambda *xs: sum(xs), "cat": grown}[kind]
    return lambda: torch.compile(fn, backend=backend)(*xs)


def measure_here(name: str, backend: str, batch: int) -> None:
    """Gets ready and waits for its input to end. Then prints the seconds and peak megabytes that a first call adds."""
    import models
    import torch
    import torch._dynamo  # every back end pays for this alike
    from race import compiled, make_job, stepper
    from workloads import WORKLOADS

    if name in MODELS:

        def build() -> Any:
            job = (WORKLOADS.get(f"model/{name}") or models.WORKLOADS[f"real/{name}"])()
            model, *inputs = job.args
            return dataclasses.replace(job, args=(model, *(x[: batch or None].clone() for x in inputs)))

        job, seed = make_job(build)
        stepper(job, job.fn, seed)()  # loads the libraries' kernels
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

        def step() -> None:
            stepper(job, compiled(job, backend, False), seed)()
            torch.cuda.synchronize()
    else:
        kind, size = name.split()
        step = scaled_step(kind, int(size), backend)
    print(READY, flush=True)
    sys.stdin.read()
    start, held = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step()
    print(json.dumps([time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1e3]))


def measure(name: str, backend: str, batch: int, runs: int) -> list[list[float]]:
    """Seconds and megabytes of `runs` processes, which start together and then take turns with the same caches."""
    found, pipe = [], subprocess.PIPE
    command = [sys.executable, __file__, "one", "-k", name, "--backends", backend, "--batch", str(batch)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | {cache: os.path.join(folder, cache) for cache in CACHES}
        children = [subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) for _ in range(runs)]
        for child in children:
            any(line.strip() == READY for line in child.stdout)
        for child in children:
            output, _ = child.communicate()
            found.append([float("nan")] * 2 if child.returncode else json.loads(output.splitlines()[-1]))
            print(f"{name} with {backend}: {found[-1][0]:.1f} s", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["models", "scaling", "one"])
    parser.add_argument("-k", default="", help="comma-separated parts of names")
    parser.add_argument("--backends", help="by default inductor,millihenry for models, and millihenry for scaling")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=0, help="the most samples in a model's batch")
    args = parser.parse_args()
    if args.what == "one":
        return measure_here(args.k, args.backends, args.batch)
    models = args.what == "models"
    kinds = [kind for kind in (MODELS if models else SCALED) if any(part in kind for part in args.k.split(","))]
    names = kinds if models else [f"{kind} {size}" for kind in kinds for size in SCALED[kind]]
    backends = (args.backends or ("inductor,millihenry" if models else "millihenry")).split(",")
    with ThreadPoolExecutor(args.jobs) as pool:
        pending = {
            (name, backend): pool.submit(measure, name, backend, args.batch, 1 + (models and backend == "millihenry"))
            for backend in [*backends, "aot_eager"]
            for name in names
        }
    print()
    for name in names:
        ((seconds, megabytes),) = pending[name, "aot_eager"].result()
        line = f"{name:20} aot_eager {seconds:5.1f} s"
        for backend in backends:
            cold, *warm = pending[name, backend].result()
            line += f" | {backend} own: cold {cold[0] - seconds:5.1f} s, {cold[1] - megabytes:4.0f} MB"
            line += "".join(f", warm {each[0] - seconds:4.1f} s" for each in warm)
        print(line)


if __name__ == "__main__":
    main()
