"""Time and peak memory of causal attention's training step against its length, in plain PyTorch and with cuDNN.

    python benchmarks/attention_lengths.py measure lengths.json     on a GPU
    python benchmarks/attention_lengths.py plot lengths.json docs/attention_lengths.png

One compilation with a dynamic length serves them all. Eager stops where its scores would fill a fifth of the GPU.
"""

import argparse
import functools
import gc
import json
from pathlib import Path

import torch
from attention import cudnn_attention
from race import microseconds, relative_error

HEADS, WIDTH = 8, 128
LENGTHS = [2**power for power in range(11, 18)]


def plain(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    return (q @ k.mT * WIDTH**-0.5).masked_fill(at > at[:, None], -torch.inf).softmax(-1) @ v


def step(function, args, grad):
    result = function(*args)
    return [result.detach(), *torch.autograd.grad(result, args, grad)]


def measure():
    compiled = torch.compile(plain, backend="millihenry")
    contenders = {"cuDNN": functools.partial(cudnn_attention, is_causal=True), "millihenry": compiled, "eager": plain}
    for length in LENGTHS:
        *args, grad = (torch.randn(1, HEADS, length, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(4))
        for x in args:
            torch._dynamo.maybe_mark_dynamic(x.requires_grad_(), 2)
        expected = step(contenders["cuDNN"], args, grad)
        for name, function in contenders.items():
            if name == "eager" and 5 * 2 * HEADS * length**2 > torch.cuda.get_device_properties().total_memory:
                continue
            error = relative_error(step(function, args, grad), expected)
            gc.collect()  # what is freed during the timing would hide part of the peak
            torch.cuda.reset_peak_memory_stats()
            held, time = torch.cuda.memory_allocated(), microseconds(functools.partial(step, function, args, grad))
            peak = (torch.cuda.max_memory_allocated() - held) / 1e6
            print(f"{name:11}{length:7} {time:9.0f} us {peak:7.0f} MB  err {error:.0e}", flush=True)
            yield {"contender": name, "length": length, "milliseconds": time / 1000, "peak MB": peak}


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, quantity in zip(figure.subplots(1, 2), ("milliseconds", "peak MB"), strict=True):
        for name, style in (("eager", "o-"), ("cuDNN", "o-"), ("millihenry", "x--")):
            own = [row for row in rows if row["contender"] == name]
            axes.loglog([row["length"] for row in own], [row[quantity] for row in own], style, label=name)
        axes.set_xticks(LENGTHS, [f"{length // 1024}K" for length in LENGTHS])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="length", ylabel=quantity)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(f"Causal attention, forward and backward: {HEADS} heads of {WIDTH} in bf16")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["measure", "plot"])
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("attention_lengths.png"))
    arguments = parser.parse_args()
    if arguments.command == "measure":
        arguments.figures.write_text(json.dumps(list(measure()), indent=1))
    else:
        plot(json.loads(arguments.figures.read_text()), arguments.picture)
