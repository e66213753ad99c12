"""Attention, written as its users write it: in plain PyTorch. The back end "expert" is cuDNN or Inductor's flex."""

import math
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, skewed_offsets, workload, WORKLOADS = (_base[name] for name in ("Job", "skewed_offsets", "workload", "WORKLOADS"))
WORKLOADS.clear()
bf16 = torch.bfloat16


def half(*shape, grad=False):
    return torch.randn(shape).to(bf16).requires_grad_(grad)


def qkv(batch, heads, kv_heads, length, width, grad=False):
    return tuple(half(batch, n, length, width, grad=grad) for n in (heads, kv_heads, kv_heads))


def attention_flops(pairs, width, train):
    """`pairs` counts the query-key pairs that the mask lets through. Backward needs five products, forward two."""
    return 2 * float(pairs) * width * (7 if train else 2)


def cudnn_attention(q, k, v, **options):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, **options)


inductor_flex = torch.compile(flex_attention, dynamic=False)


def textbook(train):
    def fn(q, k, v):
        keep = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        scores = (q @ k.transpose(-2, -1)) / math.sqrt(q.shape[-1])
        return scores.masked_fill(~keep, float("-inf")).softmax(-1) @ v

    flops = attention_flops(2 * 16 * 4096 * 4097 / 2, 128, train)
    args = qkv(2, 16, 16, 4096, 128, train)
    return Job(fn, args, train, flops=flops, expert=lambda *a: cudnn_attention(*a, is_causal=True))


@workload("attention")
def causal():
    return textbook(train=False)


@workload("attention")
def causal_train():
    return textbook(train=True)


@workload("attention")
def softcap_window_train():
    """Gemma 2: grouped heads, capped logits, a sliding window."""

    def visible(b, h, i, j):
        return (j <= i) & (i - j < 1024)

    def fn(q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = torch.tanh(q @ k.mT * 128**-0.5 / 50) * 50
        scores = scores + torch.where(visible(0, 0, at[:, None], at), 0, torch.finfo(q.dtype).min).to(q.dtype)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    blocks = create_block_mask(visible, None, None, 4096, 4096)

    @torch.compile
    def expert(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.tanh(s / 50) * 50, blocks, enable_gqa=True)

    flops = attention_flops(2 * 16 * (4096 * 1024 - 1024 * 1023 / 2), 128, True)
    return Job(fn, qkv(2, 16, 8, 4096, 128, True), True, flops=flops, expert=expert)


@workload("attention")
def sinks_train():
    """gpt-oss: a learned logit for each head joins the softmax, and its column is dropped."""

    def fn(q, k, v, sinks):
        at = torch.arange(q.shape[2], device=q.device)
        k, v = k.repeat_interleave(8, 1), v.repeat_interleave(8, 1)
        scores = (q @ k.mT * 0.125).masked_fill(at > at[:, None], float("-inf"))
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 2048, 2048)

    @torch.compile
    def expert(q, k, v, sinks):
        out, lse = flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, return_lse=True)
        return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype)

    flops = attention_flops(2 * 64 * 2048 * 2049 / 2, 64, True)
    return Job(fn, (*qkv(2, 64, 8, 2048, 64, True), half(64, grad=True)), True, flops=flops, expert=expert)


@workload("attention")
def pair_bias_train():
    """AlphaFold's triangle attention: narrow heads, a learned bias that all rows share, and a gate."""

    def fn(q, k, v, gate, bias, keep):
        scores = torch.einsum("rhid,rhjd->rhij", q * 32**-0.5, k) + bias + (keep[:, None, None] - 1) * 1e9
        return torch.einsum("rhij,rhjd->rhid", scores.softmax(-1), v) * gate.sigmoid()

    def expert(q, k, v, gate, bias, keep):
        def modify(score, r, h, i, j):
            return score + bias[h, i, j] + (keep[r, j] - 1) * 1e9

        return flex_attention(q, k, v, modify) * gate.sigmoid()

    keep = (torch.rand(512, 512) > 0.05).to(bf16)
    args = *qkv(512, 4, 4, 512, 32, True), half(512, 4, 512, 32, grad=True), half(4, 512, 512, grad=True), keep
    return Job(fn, args, True, flops=attention_flops(512 * 4 * 512 * 512, 32, True), expert=torch.compile(expert))


@workload("attention")
def padded_sdpa_train():
    """What transformers passes for a padded batch: a dense mask, known only at run time."""
    lengths, at = torch.linspace(512, 2048, 8).long(), torch.arange(2048)
    keep = ((at <= at[:, None]) & (at < lengths[:, None, None]))[:, None]

    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), keep)

    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (j < lengths[b]), 8, None, 2048, 2048)

    def expert(q, k, v, keep):
        return inductor_flex(q, k, v, block_mask=blocks, enable_gqa=True)

    flops = attention_flops(16 * keep.sum(), 128, True)
    return Job(fn, (*qkv(8, 16, 4, 2048, 128, True), keep), True, flops=flops, expert=expert)


@workload("attention")
def flex_documents_train():
    """Packed documents, through PyTorch's own flex_attention."""
    document = (torch.rand(2, 4096) < 1 / 700).cumsum(1)

    def visible(b, h, i, j):
        return (j <= i) & (document[b, i] == document[b, j])

    blocks = create_block_mask(visible, 2, None, 4096, 4096)
    pairs = (document[:, :, None] == document[:, None]).tril().sum()

    def fn(q, k, v):
        return flex_attention(q, k, v, block_mask=blocks)

    return Job(fn, qkv(2, 16, 16, 4096, 128, True), True, flops=attention_flops(16 * pairs, 128, True))


@workload("attention")
def paged_decode():
    """One new token for each of 64 sequences, over a paged cache. The floor reads only the live entries."""
    lengths, pages = torch.randint(256, 4096, (64,)), torch.randperm(64 * 256).view(64, 256)

    def fn(q, keys, values, pages, lengths):
        k, v = keys[pages].flatten(1, 2), values[pages].flatten(1, 2)
        scores = torch.einsum("bhgd,bjhd->bhgj", q, k) * 128**-0.5
        live = torch.arange(k.shape[1], device=q.device) < lengths[:, None, None, None]
        return torch.einsum("bhgj,bjhd->bhgd", scores.masked_fill(~live, float("-inf")).softmax(-1), v)

    args = half(64, 8, 4, 128), half(64 * 256, 16, 8, 128), half(64 * 256, 16, 8, 128), pages, lengths
    return Job(fn, args, floor_bytes=int(lengths.sum()) * 8 * 128 * 2 * 2)


@workload("attention")
def jagged_silu():
    """HSTU: attention with no softmax over user histories, padded and unpadded around it."""
    offsets = skewed_offsets(256, 1024)
    aten, total = torch.ops.aten, int(offsets[-1])

    def fn(q, k, v, offsets):
        padded = (aten._jagged_to_padded_dense_forward(t, [offsets], [1024]) for t in (q, k, v))
        q, k, v = (t.unflatten(-1, (4, 128)).transpose(1, 2) for t in padded)
        out = (F.silu(q @ k.mT * 128**-0.5) / 1024).tril() @ v
        return aten._padded_dense_to_jagged_forward(out.transpose(1, 2).flatten(2), [offsets], total)

    flops = attention_flops(4 * (offsets.diff() ** 2).sum() / 2, 128, False)
    return Job(fn, (half(total, 512), half(total, 512), half(total, 512), offsets), flops=flops)
