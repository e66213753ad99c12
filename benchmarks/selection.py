"""Top-k and sorting, as samplers, routers and searches use them."""

import runpy
from pathlib import Path

import torch

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, rand, workload, WORKLOADS = (_base[name] for name in ("Job", "rand", "workload", "WORKLOADS"))
WORKLOADS.clear()


@workload("select")
def top_k_logits():
    return Job(lambda logits: (logits / 0.7).topk(50).values.softmax(-1), (rand(256, 151936),))


@workload("select")
def top_p_filter():
    """As transformers filters logits before it samples."""

    def fn(logits):
        ordered, order = logits.sort(-1)
        drop = ordered.softmax(-1).cumsum(-1) <= 0.1
        return logits.masked_fill(drop.scatter(-1, order, drop), float("-inf")).softmax(-1)

    return Job(fn, (rand(128, 151936) * 4,))


@workload("select")
def router():
    def fn(scores):
        weights, experts = scores.softmax(-1).topk(8)
        return weights / weights.sum(-1, keepdim=True), experts

    return Job(fn, (rand(262144, 128),))


@workload("select")
def retrieval():
    """The ten best of a million, for each query."""
    queries, items = (torch.randn(count, 128).bfloat16() for count in (1024, 1048576))
    return Job(lambda q, items: (q @ items.T).topk(10).values, (queries, items), flops=2 * 1024 * 1048576 * 128)
