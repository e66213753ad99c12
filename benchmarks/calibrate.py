"""Times tilings of matrix products on a GPU, and fits the coefficients of the cost function to them.

    python calibrate.py measure timings.csv     on a GPU; appends to the table
    python calibrate.py fit timings.csv         anywhere; rewrites millihenry/schedule/calibration.json

A time is the GPU's alone: that of a launch in a CUDA graph of many. A row of the table is a case, a tiling, its
microseconds, and the GB/s of the GPU's memory, in which alone an H100 and an H200 differ.
"""

import argparse
import csv
import dataclasses
import functools
import json
import math
import multiprocessing
import os
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from millihenry.codegen.build import build
from millihenry.codegen.host import generate
from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.options import Options
from millihenry.compiler.frontend import decompositions
from millihenry.compiler.frontend.decompositions.custom import fast_exp
from millihenry.compiler.frontend.products.rounding import mark_needless_roundings
from millihenry.compiler.frontend.stages import Stages
from millihenry.compiler.passes import default_passes
from millihenry.compiler.passes.summarise_masks import summarise_masks
from millihenry.ir.contraction import dots_in
from millihenry.ir.program import Program
from millihenry.runtime.artifact import Build
from millihenry.runtime.executable import Executable
from millihenry.schedule import cost
from millihenry.schedule.flatten import addressed
from millihenry.schedule.specialise import specialised
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling
from millihenry.schedule.work import Counter

TARGET = Target()
BEST, OTHERS = 10, 8  # tilings a case: those that the cost function likes best, and a sample of the next
LIBRARY = "library"
PASSES = [each for each in default_passes() if each is not summarise_masks]  # a random summary would hide every tile


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def plain(m, n, k, layout="nt"):
    a, b = half(m, k) if layout[0] == "n" else half(k, m).t(), half(k, n) if layout[1] == "n" else half(n, k).t()
    return torch.mm, a, b


def activated(m, n, k):
    return lambda x, w, b: F.gelu(F.linear(x, w, b)), half(m, k), half(n, k), half(n)


def residual(m, n, k):
    return lambda x, w, r: (F.linear(x, w) + r).relu(), half(m, k), half(n, k), half(m, n)


def gated(m, n, k, saves=False):
    def fn(x, first, second):
        gate, up = F.linear(x, first), F.linear(x, second)
        return F.silu(gate) * up, *[gate, up] * saves

    return fn, half(m, k), half(n, k), half(n, k)


def gate_gradient(m, n, k):
    def fn(x, w, gate, up):
        y = x @ w
        return y * F.silu(gate), torch.ops.aten.silu_backward(y * up, gate)

    return fn, half(m, k), half(k, n), half(m, n), half(m, n)


def scaled(m, n, k):
    return lambda x, w, a, b: (F.linear(x, w) * a.rsqrt() + b).relu(), half(m, k), half(n, k), half(n), half(n)


def normed(m, n, k):
    def fn(x, w):
        y = F.rms_norm(x, [k])
        return F.linear(y, w), y

    return fn, half(m, k), half(n, k)


def summed(m, n, k):
    return lambda a, b, c, d: a @ b + c @ d, half(m, k), half(k, n), half(m, k), half(k, n)


def reduced(m, n, k):
    return lambda x, w, b: (b - F.linear(x, w)).float().amin(1), half(m, k), half(n, k), half(n)


def chained(m, n, k):
    return (
        lambda x, a, b: x + F.linear(F.gelu(F.linear(F.layer_norm(x, [k]), a)), b),
        half(m, k),
        half(n, k),
        half(k, n),
    )


def int8(m, n, k):
    return lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, half(m, k), torch.empty(n, k, dtype=torch.int8), half(n)


def int4(m, n, k):
    def fn(x, packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, 128)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))

    return fn, half(m, k), torch.empty(n, k // 2, dtype=torch.uint8), half(n, k // 128)


def coded(m, n, k):
    return lambda x, w, table: F.linear(x, table[w.long()]), half(m, k), torch.empty(n, k, dtype=torch.uint8), half(256)


def batched(count, m, n, k):
    return torch.bmm, half(count, m, k), half(count, n, k).mT


def scored(count, length, width):
    return lambda q, k, v: F.silu(q @ k.mT) @ v, *(half(count, length, width) for _ in range(3))


def changed(scores, kind, bias):
    at = torch.arange(scores.shape[-1])
    if kind == "biased":
        return scores + bias
    scores = (scores * 0.01).tanh() * 10 if kind == "capped" else scores * 0.1
    return scores.masked_fill(at > at[:, None], -math.inf) if kind != "full" else scores


def attended(count, length, width, kind="causal"):
    def fn(q, k, v, bias):
        return changed(q @ k.mT, kind, bias).softmax(-1) @ v

    return fn, *(half(count, length, width) for _ in range(3)), half(length, length)


def attended_back(count, length, width, to, kind="causal", groups=1):
    def fn(q, k, v, grad, bias, peak, share, delta):
        k, v = k.repeat_interleave(groups, 0), v.repeat_interleave(groups, 0)
        weights = fast_exp(changed(q @ k.mT, kind, bias).float() - peak) * share
        scores = (weights * ((grad @ v.mT).float() - delta)).to(q.dtype)
        if to == "queries":
            return scores @ k
        results = (scores.mT @ q, weights.to(q.dtype).mT @ grad)[: 1 + (to == "both")]
        return [x.unflatten(0, (-1, groups)).sum(1) if groups > 1 else x for x in results]

    q, k = half(count, length, width), half(count // groups, length, width)
    return fn, q, k, k.clone(), q.clone(), half(length, length), *(torch.empty(count, length, 1) for _ in range(3))


def normalised(length, width):
    return lambda a, b: (a @ b.T).float().logsumexp(-1), half(length, width), half(length, width)


def decoded(count, queries, length, width):
    def fn(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    return fn, half(count, queries, width), half(count, length, width), half(count, length, width)


CASES = [
    *((plain, *sizes) for sizes in [(8192, 8192, 8192), (16384, 3072, 1024), (4096, 4096, 256), (2048, 2048, 2048)]),
    *((plain, *sizes) for sizes in [(1024, 1024, 1024), (512, 4096, 512), (256, 256, 256), (64, 64, 4096)]),
    *((plain, *sizes) for sizes in [(128, 768, 768), (128, 768, 3072), (16, 16384, 4096), (64, 8192, 8192)]),
    *((plain, *sizes) for sizes in [(262144, 64, 64), (131072, 256, 64), (1001, 1001, 1001), (8, 2048, 2048)]),
    *((plain, *sizes, layout) for sizes in [(4096, 1024, 4096), (768, 768, 8192)] for layout in ("nn", "tn")),
    *((activated, *sizes) for sizes in [(128, 3072, 768), (16384, 4096, 1024), (2048, 1024, 256)]),
    *((residual, *sizes) for sizes in [(401408, 256, 64), (25088, 1024, 256), (8192, 2048, 2048)]),
    *((gated, *sizes) for sizes in [(16384, 3072, 1024), (8192, 4096, 2048, True), (32, 8192, 2048)]),
    *((plain, *sizes) for sizes in [(8192, 12569, 768), (4097, 4096, 2048), (24, 999, 999), (3000, 1111, 1111)]),
    *((plain, *sizes) for sizes in [(2048, 96, 8192, "tn"), (8192, 8192, 96, "tt"), (200, 3072, 3072, "nn")]),
    *((residual, *sizes) for sizes in [(12288, 1024, 3072), (100352, 512, 128)]),
    *((scaled, *sizes) for sizes in [(200704, 64, 256), (25088, 512, 1024), (6272, 512, 2048)]),
    *((gate_gradient, *sizes) for sizes in [(8192, 3072, 1024), (32768, 512, 128)]),
    *((normed, *sizes) for sizes in [(16384, 256, 2048), (128, 1024, 1024)]),
    (summed, 8192, 1024, 3072),
    *((reduced, *sizes) for sizes in [(131072, 4096, 128), (32768, 2048, 512)]),
    *((chained, *sizes) for sizes in [(200704, 512, 128), (200704, 256, 64)]),
    *((int8, *sizes) for sizes in [(16, 28672, 4096), (1024, 4096, 4096)]),
    *((int4, *sizes) for sizes in [(16, 57344, 4096), (64, 8192, 4096)]),
    (coded, 16, 14336, 4096),
    *((batched, *sizes) for sizes in [(256, 512, 512, 64), (4096, 64, 64, 64)]),
    *((scored, *sizes) for sizes in [(64, 2048, 64), (64, 2048, 128)]),
    *((attended, *sizes) for sizes in [(32, 4096, 128), (128, 2048, 64), (16, 4096, 256), (64, 1024, 128, "full")]),
    *((attended, *sizes) for sizes in [(64, 2048, 128, "capped"), (1024, 512, 32, "biased")]),
    *(
        (attended_back, *sizes[:3], to, *sizes[3:])
        for sizes in [(32, 4096, 128), (128, 2048, 64), (1024, 512, 32, "biased")]
        for to in ("queries", "both")
    ),
    *((attended_back, 64, 2048, width, "both", "causal", 4) for width in (64, 128)),
    *((attended_back, 1, 16384, 256, "queries", "full"), (attended_back, 16, 4096, 256, "keys")),
    *((normalised, 16384, 256), (decoded, 2048, 4, 512, 128)),
]
NAMED = {" ".join(map(str, (maker.__name__, *sizes))): functools.partial(maker, *sizes) for maker, *sizes in CASES}


@functools.cache
def kernel_of(name):
    """A program of just the case's nest with dots, and that nest's outline."""
    fn, *args = NAMED[name]()
    module = make_fx(lambda *xs: fn(*xs), decompositions.table(), tracing_mode="fake")(*args)
    options = Options(contractions="generated", split_k=False, passes=PASSES)
    stages = Stages(module, options)
    lowered = stages.lowered(stages.rewritten(module, [mark_needless_roundings]), inference=True)[0]
    # If every kernel takes as long, all that can fuse does, whatever the coefficients are.
    program = [*pipeline.run_passes(lowered, TARGET, options, measure=lambda *_: 1.0)][-1].program
    nest = max(filter(dots_in, program.nests), key=lambda nest: len(nest.nodes))
    strides = {buffer: program.strides_of(buffer) for buffer in (*nest.reads, *nest.writes)}
    alone = Program(nest.reads, (nest,), nest.writes, strides, target=TARGET)
    return alone, specialised(addressed(nest, alone)[0], TARGET)[0]


def built(name, tiling):
    """The artifact, or None if the tiling does not fit after all."""
    artifact = generate(kernel_of(name)[0], True, lambda *_: tiling).artifact
    wanted = Build(artifact.kernels[0], TARGET.capability, True)
    binary = artifact.binaries[wanted] = build(wanted)
    return artifact if binary.shared_bytes <= TARGET.shared_bytes and binary.spill_bytes <= 64 else None


def tilings_of(name, known):
    ranked = cost.ranked(kernel_of(name)[1], TARGET, True)
    shapes = {}  # the best number of stages stands for the others
    for choice in ranked:
        shapes.setdefault(dataclasses.replace(choice.tiling, stages=1), choice.tiling)
    fresh = [each for each in shapes.values() if (name, as_text(each)) not in known]
    rest = [c.tiling for c in ranked[:90] if c.tiling not in fresh[:BEST] and (name, as_text(c.tiling)) not in known]
    return fresh[:BEST] + random.Random(name).sample(rest, min(OTHERS, len(rest)))


def built_for(name, known):
    return [(tiling, built(name, tiling)) for tiling in tilings_of(name, known)]


def microseconds(run):
    run()
    graph, start, end = torch.cuda.CUDAGraph(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), run(), end.record(), end.synchronize()
    count = max(min(int(1 / start.elapsed_time(end)), 20), 2)
    with torch.cuda.graph(graph):
        for _ in range(count):
            run()
    times = []
    for _ in range(3):
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) / count * 1e3)
    return statistics.median(times)


def like(shape, strides, dtype):
    values = torch.randn(shape, device="cuda") if dtype.is_floating_point else torch.randint(99, shape, device="cuda")
    values = values.abs() if math.prod(shape) in shape else values  # a vector may be a variance
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda").copy_(values)


def as_text(tiling):
    return json.dumps(dataclasses.astuple(tiling), separators=(",", ":"))


def read(path):
    rows = csv.reader(path.open()) if path.exists() else ()
    return [(name, text, float(time), int(bandwidth)) for name, text, time, bandwidth in rows]


def row(name, text, run):
    return name, text, f"{microseconds(run):.2f}", round(Target.of_device(torch.device("cuda", 0)).bandwidth / 1e9)


def measure(path, names):
    known, context = {(name, text) for name, text, *_ in read(path)}, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as pool, path.open("a") as file:
        table = csv.writer(file, lineterminator="\n")
        for name, artifacts in zip(names, pool.map(functools.partial(built_for, known=known), names), strict=True):
            program, (fn, *args) = kernel_of(name)[0], NAMED[name]()
            if fn in (torch.mm, torch.bmm) and (name, LIBRARY) not in known:
                run = functools.partial(fn, *(like(x.shape, x.stride(), x.dtype) for x in args))
                table.writerow(row(name, LIBRARY, run))
            args = [like(buffer.shape, program.strides[buffer], buffer.dtype) for buffer in program.inputs]
            first = None
            for tiling, artifact in artifacts:
                if artifact is None:
                    print(f"{name}: {as_text(tiling)} does not fit", flush=True)
                    continue
                run = Executable(artifact, torch.device("cuda"), build)
                result = run(list(args))[0].float()
                first = result if first is None else first
                assert (result - first).norm() <= 0.01 * first.norm(), f"{name}: {tiling} gives another result"
                table.writerow(row(name, as_text(tiling), lambda r=run, a=args: r(list(a))))
            file.flush()


def fit(path):
    """Minimises the error of the logarithms, and most of all of their differences in a case, which decide a choice."""
    cases = {}
    for name, text, time, bandwidth in read(path):
        outline, target = kernel_of(name)[1], dataclasses.replace(TARGET, bandwidth=bandwidth * 1e9)
        if text == LIBRARY:
            estimate = functools.partial(cost.library_seconds, outline.nest, target)
        else:
            blocks, modes, *others = json.loads(text)
            tiling = Tiling(tuple(blocks), tuple(modes), *others)
            estimate = functools.partial(cost.seconds, Counter(outline).work(tiling), tiling, target)
        cases.setdefault((f"{name} at {bandwidth}", text == LIBRARY), []).append((estimate, time * 1e-6))

    def loss(coefficients):
        total = 0
        for rows in cases.values():
            errors, least = (
                [math.log(estimate(coefficients) / time) for estimate, time in rows],
                min(t for _, t in rows),
            )
            weights = [(least / time) ** 2 for _, time in rows]  # slow tilings need only look slow
            mean = sum(w * e for w, e in zip(weights, errors, strict=True)) / sum(weights)
            total += mean**2 + 4 * sum(w * (e - mean) ** 2 for w, e in zip(weights, errors, strict=True)) / sum(weights)
        return total

    best, step = dict(cost.COEFFICIENTS), 1.5
    while step > 1.01:
        before = least = loss(best)
        for name, factor in ((name, factor) for name in best for factor in (step, 1 / step)):
            if (value := loss(trial := best | {name: best[name] * factor})) < least:
                best, least = trial, value
        step = step if least < 0.998 * before else math.sqrt(step)
    for (name, is_library), rows in cases.items():
        estimate, time = min(rows, key=lambda row: row[0](best))
        regret = "library" if is_library else f"{time / min(t for _, t in rows):.2f} times the best"
        print(f"{name:48} {time * 1e6:8.1f} us, estimated {estimate(best) * 1e6:8.1f}  {regret}")
    text = json.dumps({name: float(f"{value:.3g}") for name, value in best.items()}, indent=2)
    Path(cost.__file__).with_name("calibration.json").write_text(text + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["measure", "fit"])
    parser.add_argument("table", type=Path)
    parser.add_argument("-k", default="", help="comma-separated parts of the names of cases to measure")
    arguments = parser.parse_args()
    if arguments.command == "fit":
        fit(arguments.table)
    else:
        measure(arguments.table, [name for name in NAMED if any(part in name for part in arguments.k.split(","))])
