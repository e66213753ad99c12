"""Host microseconds a call: tiny compiled functions beside Inductor's, and the steps that a call is made of.

python host_time.py [--backends inductor,millihenry]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from race import compiled, stepper
from workloads import Job

from millihenry.runtime.host import host_names

CALLS = 200  # few enough that the launch queue never fills, which would time the GPU


def microseconds(step: Callable[[], Any]) -> float:
    def batch() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        return (time.perf_counter() - start) / CALLS

    return statistics.median([batch() for _ in range(12)][2:]) * 1e6


def jobs() -> dict[str, Job]:
    x = torch.randn(32, 64, device="cuda", dtype=torch.bfloat16)
    layers = [torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)]
    return {
        "one kernel": Job(lambda a, b: (a + b).relu(), (x, x.clone())),
        "small MLP": Job(torch.nn.Sequential(*layers).to(x).requires_grad_(False), (x,)),
        "training": Job(lambda a: a.tanh().softmax(1), (x.clone().requires_grad_(),), train=True),
    }


def steps() -> dict[str, Callable[[], Any]]:
    names = host_names(torch.device("cuda", torch.cuda.current_device()))
    empty, view, conform = names["empty"], names["view"], names["conform"]
    x, weight, bias = (torch.randn(shape, device="cuda").bfloat16() for shape in [(128, 768), (768, 768), (768,)])
    turned, heads, stream = weight.t(), x.view(1, 128, 12, 64).transpose(1, 2), torch.cuda.current_stream().cuda_stream
    mask, matrices = x.new_zeros(1, 1, 128, 128), [(tuple(each.shape), each.stride(), 0) for each in (x, turned)]
    product, biased = (names["product"](x.dtype, *matrices, each).run for each in (False, True))
    return {
        "allocation": lambda: empty((128, 768), (768, 1), torch.bfloat16),
        "view": lambda: view(x, (768, 128), (1, 768), 0),
        "check of strides": lambda: conform(x, (768, 1)),
        "torch.add": lambda: torch.add(x, x),
        "torch.mm": lambda: torch.mm(x, turned),
        "torch.addmm": lambda: torch.addmm(bias, x, turned),
        "planned product": lambda: product(stream, x, weight),
        "planned product with bias": lambda: biased(stream, x, weight, bias),
        "attention": lambda: F.scaled_dot_product_attention(heads, heads, heads),
        "attention with a mask": lambda: F.scaled_dot_product_attention(heads, heads, heads, mask),
        "flash attention": lambda: torch._scaled_dot_product_flash_attention(heads, heads, heads),
        "efficient attention": lambda: torch._scaled_dot_product_efficient_attention(heads, heads, heads, None, False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="inductor,millihenry,millihenry-graphs")
    backends = parser.parse_args().backends.split(",")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")
    for name, step in steps().items():
        print(f"{name:28} {microseconds(step):6.1f} us", flush=True)
    for name, job in jobs().items():
        for backend in backends:
            function = compiled(job, backend, dynamic=False)
            step = stepper(job, function, job.args[0].detach()) if job.train else functools.partial(function, *job.args)
            print(f"{name:10} {backend:17} {microseconds(step):6.1f} us", flush=True)


if __name__ == "__main__":
    main()
