"""Matmuls with what feeds or follows them, written as their users write them: in plain PyTorch."""

import dataclasses
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, rand, workload, WORKLOADS = (_base[name] for name in ("Job", "rand", "workload", "WORKLOADS"))
WORKLOADS.clear()
bf16 = torch.bfloat16


def half(*shape, grad=False, scale=1.0):
    return (torch.randn(shape) * scale).to(bf16).requires_grad_(grad)


def weight(*shape, grad=False):
    return half(*shape, grad=grad, scale=shape[-1] ** -0.5)


@workload("matmul")
def swiglu_mlp_train():
    def fn(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    args = half(16384, 1024, grad=True), *(weight(*s, grad=True) for s in ((3072, 1024), (3072, 1024), (1024, 3072)))
    return Job(fn, args, True, flops=3 * 3 * 2 * 16384 * 1024 * 3072)


@workload("matmul")
def narrow_mlp():
    """A ConvNeXt or Swin block's MLP: narrow enough that the hidden layer need never reach memory."""

    def fn(x, w1, b1, w2, b2):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (128,)), w1, b1)), w2, b2)

    args = half(401408, 128), weight(512, 128), half(512), weight(128, 512), half(128)
    return Job(fn, args, flops=2 * 2 * 401408 * 128 * 512)


@workload("matmul")
def linear_cross_entropy_train():
    def fn(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    args = half(8192, 1024, grad=True), weight(151936, 1024, grad=True), torch.randint(151936, (8192,))
    return Job(fn, args, True, flops=3 * 2 * 8192 * 1024 * 151936)


@workload("matmul")
def linear_cross_entropy_budget():
    """The same, with a memory budget that leaves no room for the logits."""
    return dataclasses.replace(linear_cross_entropy_train(), memory_budget=0.5)


@workload("matmul")
def contrastive_loss_train():
    def fn(images, texts):
        logits = (F.normalize(images, dim=-1) @ F.normalize(texts, dim=-1).T).float() * 20
        labels = torch.arange(len(logits), device=logits.device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    return Job(fn, (half(16384, 256, grad=True), half(16384, 256, grad=True)), True, flops=3 * 2 * 16384**2 * 256)


@workload("matmul")
def nearest_centroid():
    """The assignment step of k-means, or a vector quantiser."""

    def fn(points, centres):
        return (centres.square().sum(1) - 2 * points @ centres.T).float().min(1).values

    return Job(fn, (half(262144, 128), half(4096, 128)), flops=2 * 262144 * 4096 * 128)


@workload("matmul")
def int8_decode():
    def fn(x, w, scales):
        return F.linear(x, w.to(x.dtype)) * scales

    return Job(fn, (half(1, 8192), torch.randint(-127, 128, (28672, 8192), dtype=torch.int8), half(28672)))


@workload("matmul")
def int4_batch16():
    """Two weights to a byte, with a scale for each 128."""

    def fn(x, packed, scales):
        w = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 128)
        return F.linear(x, ((w.to(x.dtype) - 8) * scales[..., None]).flatten(1))

    return Job(fn, (half(16, 8192), torch.randint(256, (57344, 4096), dtype=torch.uint8), half(57344, 64, scale=0.01)))


@workload("matmul")
def fp8_mlp():
    """Row-wise dynamic quantisation, as torchao does it."""
    fp8 = torch.float8_e4m3fn

    def quantised(x):
        scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
        return (x / scale).clamp(-448, 448).to(fp8), scale

    def linear(x, w, scale):
        x, x_scale = quantised(x)
        return torch._scaled_mm(x, w.T, x_scale, scale.T, out_dtype=bf16)

    def fn(x, w1, s1, w2, s2):
        return linear(F.gelu(linear(x, w1, s1)), w2, s2)

    args = half(16384, 2048), *quantised(weight(8192, 2048)), *quantised(weight(2048, 8192))
    return Job(fn, args, flops=2 * 2 * 16384 * 2048 * 8192 / 2)  # fp8 runs at twice the rate


def experts(width, train):
    """Route, sort, two grouped matmuls, combine."""

    def fn(x, scores, w1, w2):
        weights, experts = scores.softmax(-1).topk(4)
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True).int()
        gate, up = torch._grouped_mm(x[order // 4], w1.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * up, w2.mT, ends)
        return (y[order.argsort()].view(len(x), 4, -1) * weights[..., None].to(x.dtype)).sum(1)

    args = half(8192, width, grad=train), rand(8192, 32, grad=train), weight(32, 1536, width, grad=train)
    flops = (3 if train else 1) * 2 * 32768 * width * 768 * 3
    return Job(fn, (*args, weight(32, width, 768, grad=train)), train, flops=flops)


@workload("matmul")
def experts_train():
    return experts(2048, True)


@workload("matmul")
def experts_narrow_train():
    return experts(512, True)


@workload("matmul")
def experts_prefill():
    return experts(2048, False)


@workload("matmul")
def experts_decode():
    """One token. The floor reads the chosen experts' weights once."""

    def fn(x, chosen, weights, w1, w2):
        gate, up = torch.einsum("i,eoi->eo", x, w1[chosen]).chunk(2, -1)
        return torch.einsum("eo,e->o", torch.einsum("ei,eoi->eo", F.silu(gate) * up, w2[chosen]), weights)

    args = half(4096), torch.tensor([5, 2]), half(2), weight(8, 14336, 4096), weight(8, 4096, 7168)
    return Job(fn, args, floor_bytes=2 * 3 * 7168 * 4096 * 2)
