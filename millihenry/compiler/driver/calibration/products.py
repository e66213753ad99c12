"""The matrix products that the cost function is fitted to. A case is a maker and its sizes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from millihenry.compiler.frontend.decompositions.custom import fast_exp

Case = tuple[Any, ...]  # a function and its arguments


def given(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def plain(m: int, n: int, k: int, layout: str = "nt") -> Case:
    a, b = given(m, k) if layout[0] == "n" else given(k, m).t(), given(k, n) if layout[1] == "n" else given(n, k).t()
    return torch.mm, a, b


def activated(m: int, n: int, k: int) -> Case:
    return lambda x, w, b: F.gelu(F.linear(x, w, b)), given(m, k), given(n, k), given(n)


def residual(m: int, n: int, k: int) -> Case:
    return lambda x, w, r: (F.linear(x, w) + r).relu(), given(m, k), given(n, k), given(m, n)


def gated(m: int, n: int, k: int, saves: bool = False) -> Case:
    def fn(x: Tensor, first: Tensor, second: Tensor) -> Any:
        gate, up = F.linear(x, first), F.linear(x, second)
        return F.silu(gate) * up, *[gate, up] * saves

    return fn, given(m, k), given(n, k), given(n, k)


def gate_gradient(m: int, n: int, k: int) -> Case:
    def fn(x: Tensor, w: Tensor, gate: Tensor, up: Tensor) -> Any:
        y = x @ w
        return y * F.silu(gate), torch.ops.aten.silu_backward(y * up, gate)

    return fn, given(m, k), given(k, n), given(m, n), given(m, n)


def scaled(m: int, n: int, k: int) -> Case:
    return lambda x, w, a, b: (F.linear(x, w) * a.rsqrt() + b).relu(), given(m, k), given(n, k), given(n), given(n)


def normed(m: int, n: int, k: int) -> Case:
    def fn(x: Tensor, w: Tensor) -> Any:
        y = F.rms_norm(x, [k])
        return F.linear(y, w), y

    return fn, given(m, k), given(n, k)


def summed(m: int, n: int, k: int) -> Case:
    return lambda a, b, c, d: a @ b + c @ d, given(m, k), given(k, n), given(m, k), given(k, n)


def reduced(m: int, n: int, k: int) -> Case:
    return lambda x, w, b: (b - F.linear(x, w)).float().amin(1), given(m, k), given(n, k), given(n)


def chained(m: int, n: int, k: int) -> Case:
    return (
        lambda x, a, b: x + F.linear(F.gelu(F.linear(F.layer_norm(x, [k]), a)), b),
        given(m, k),
        given(n, k),
        given(k, n),
    )


def int8(m: int, n: int, k: int) -> Case:
    return lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, given(m, k), torch.empty(n, k, dtype=torch.int8), given(n)


def int4(m: int, n: int, k: int) -> Case:
    def fn(x: Tensor, packed: Tensor, scales: Tensor) -> Any:
        codes = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, 128)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))

    return fn, given(m, k), torch.empty(n, k // 2, dtype=torch.uint8), given(n, k // 128)


def coded(m: int, n: int, k: int) -> Case:
    return (
        lambda x, w, table: F.linear(x, table[w.long()]),
        given(m, k),
        torch.empty(n, k, dtype=torch.uint8),
        given(256),
    )


def batched(count: int, m: int, n: int, k: int) -> Case:
    return torch.bmm, given(count, m, k), given(count, n, k).mT


def scored(count: int, length: int, width: int) -> Case:
    return lambda q, k, v: F.silu(q @ k.mT) @ v, *(given(count, length, width) for _ in range(3))


def changed(scores: Tensor, kind: str, bias: Tensor) -> Tensor:
    at = torch.arange(scores.shape[-1])
    if kind == "biased":
        return scores + bias
    scores = (scores * 0.01).tanh() * 10 if kind == "capped" else scores * 0.1
    return scores.masked_fill(at > at[:, None], -math.inf) if kind != "full" else scores


def attended(count: int, length: int, width: int, kind: str = "causal") -> Case:
    def fn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return changed(q @ k.mT, kind, bias).softmax(-1) @ v

    return fn, *(given(count, length, width) for _ in range(3)), given(length, length)


def attended_back(count: int, length: int, width: int, to: str, kind: str = "causal", groups: int = 1) -> Case:
    def fn(
        q: Tensor, k: Tensor, v: Tensor, grad: Tensor, bias: Tensor, peak: Tensor, share: Tensor, delta: Tensor
    ) -> Any:
        k, v = k.repeat_interleave(groups, 0), v.repeat_interleave(groups, 0)
        weights = fast_exp(changed(q @ k.mT, kind, bias).float() - peak) * share
        scores = (weights * ((grad @ v.mT).float() - delta)).to(q.dtype)
        if to == "queries":
            return scores @ k
        results = (scores.mT @ q, weights.to(q.dtype).mT @ grad)[: 1 + (to == "both")]
        return [x.unflatten(0, (-1, groups)).sum(1) if groups > 1 else x for x in results]

    q, k = given(count, length, width), given(count // groups, length, width)
    return fn, q, k, k.clone(), q.clone(), given(length, length), *(torch.empty(count, length, 1) for _ in range(3))


def normalised(length: int, width: int) -> Case:
    return lambda a, b: (a @ b.T).float().logsumexp(-1), given(length, width), given(length, width)


def decoded(count: int, queries: int, length: int, width: int) -> Case:
    def fn(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return (q @ k.mT).softmax(-1) @ v

    return fn, given(count, queries, width), given(count, length, width), given(count, length, width)


CASES: list[tuple[Any, ...]] = [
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
    *((batched, *sizes) for sizes in [(256, 512, 512, 64), (4096, 64, 64, 64), (8192, 50, 50, 32), (8192, 50, 32, 50)]),
    *((batched, *sizes) for sizes in [(1024, 197, 197, 64), (1024, 197, 64, 197), (16384, 17, 17, 16)]),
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
