"""Masks that are tensors, in plain attention and in SDPA. Their summaries by tile let kernels skip what they hide."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import millihenry
from millihenry.codegen import kernel as K
from millihenry.compiler.frontend.products import masked_attention
from millihenry.compiler.passes import masked_values
from millihenry.ir.contraction import dots_in
from tests.frontend.test_attention import LENGTH, SMALL, largest, qkv, run
from tests.support import DEVICE, assert_as_accurate, check, compiled, to_device

bf16 = torch.bfloat16
LEAST = torch.finfo(bf16).min
SPELLINGS = {
    "selected": lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1),
    "least": lambda s, keep: torch.where(keep, s, LEAST).softmax(-1),
    "added": lambda s, keep: (s + keep).softmax(-1),
    "multiplied": lambda s, keep: s.sigmoid() * keep,
}


@pytest.fixture(autouse=True)
def two_heads_will_do(monkeypatch):
    monkeypatch.setattr(masked_values, "LEAST_SHARING", 2)


def sparse(length=LENGTH, hidden_rows=()):
    """A window and the first few keys, so that empty tiles lie between live ones, and a square that is all live."""
    i, j = torch.arange(length)[:, None], torch.arange(length)
    keep = ((j <= i) & ((j < 4) | (i - j < 20))) | ((i >= 96) & (i < 128) & (j >= 96) & (j < 128))
    keep[list(hidden_rows)] = False
    return keep


def walks_runs(graph):
    kernels = (each.function for each in graph.launches if "tl.dot" in each.kernel.source)
    return all(any(isinstance(x, K.While) for x in K.walk(kernel)) for kernel in kernels)


def as_given(keep, spelling):
    return torch.where(keep, 0, LEAST).to(bf16) if spelling == "added" else keep


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_tensor_mask_with_a_row_that_is_all_hidden(spelling):
    mask = as_given(sparse(hidden_rows=[70] * (spelling != "selected")), spelling).to(DEVICE)
    graphs = run(lambda q, k, v: SPELLINGS[spelling](q @ k.mT / 4, mask) @ v, *qkv(heads=2), grad=True)
    assert largest(graphs) < LENGTH**2 / 4 and all(map(walks_runs, graphs))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_empty_tiles_are_not_read(spelling):
    def fn(q, k, v, mask):
        return SPELLINGS[spelling](q @ k.mT / 4, mask) @ v

    keep = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    keep[:, 32:96] = False
    q, k, v, mask = to_device([*qkv(heads=2), as_given(keep, spelling)])
    want = fn(q, k, v, mask)
    v[:, :, 32:96] = math.nan
    torch.testing.assert_close(compiled(fn, target=SMALL)(q, k, v, mask), want, atol=0.1, rtol=0.02)


def test_a_hidden_row_spreads_its_nan_to_every_value_s_gradient():
    keep = sparse(hidden_rows=[70]).to(DEVICE)
    q, k, v = to_device(qkv())
    y = compiled(lambda v: SPELLINGS["selected"](q @ k.mT, keep) @ v, target=SMALL)(v.requires_grad_())
    assert y.isnan().any(-1).flatten().nonzero().tolist() == [[70]]
    assert torch.autograd.grad(y, v, torch.ones_like(y))[0].isnan().all()


def test_layers_share_one_summary():
    def layers(count):
        def fn(q, k, v, keep):
            for _ in range(count):
                q = SPELLINGS["selected"](q @ k.mT / 4, keep[:, None]) @ v
            return q

        (graph,) = run(
            fn, *(x.repeat(2, 1, 1, 1) for x in qkv(140, heads=2)), torch.stack([sparse(140), sparse(140).T])
        )
        return [nest for nest in graph.optimised.nests if not dots_in(nest)]

    summary = layers(1)
    assert len(summary) == len(layers(2)) == 2 and summary[-1].writes[0].shape == (2, 5, 5)


@pytest.mark.parametrize("mask", ["boolean", "least", "bias", "keys"])
def test_sdpa_with_a_mask_is_generated(mask):
    keep = sparse(152, hidden_rows=[70])
    given = {
        "boolean": keep,
        "least": as_given(keep, "added"),
        "bias": torch.randn(152, 152).to(bf16),
        "keys": keep[-1:],
    }
    given, (q, k, v) = given[mask].to(DEVICE), qkv(152, heads=2)

    def fn(q, k, v):
        return F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k,
            v,
            given.to(given.dtype if given.dtype == torch.bool else q.dtype),
            enable_gqa=mask == "boolean",
        )

    heads = slice(1 if mask == "boolean" else 2)
    graphs = run(fn, q.transpose(1, 2).contiguous(), k[:, heads], v[:, heads], grad=mask != "least")
    assert not any("attention" in getattr(each, "callee", "") for graph in graphs for each in graph.optimised.body)
    assert largest(graphs) < 152**2 / 4


def test_equal_layers_of_sdpa_share_a_trace():
    keep = sparse(152).to(DEVICE)

    def fn(q, k, v):
        return sum(F.scaled_dot_product_attention(q * n, k, v + n, keep, scale=n % 2 / 4 + 0.25) for n in (1, 2, 3))

    with mock.patch.object(masked_attention, "trace", wraps=masked_attention.trace) as trace:
        assert not check(fn, *qkv(152), grad=True, target=SMALL).externs
    assert trace.call_count == 4  # the forward and the backward, for each scale


def test_sdpa_keeps_its_library_if_it_has_no_mask_or_the_user_chose():
    backend = SDPBackend.EFFICIENT_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION

    def calls(fn):
        function = compiled(fn, target=SMALL)
        function(*to_device([*qkv(152), sparse(152)]))
        return sum("attention" in each for each in function.report().externs)

    def chosen(*args):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*args)

    assert calls(lambda *args: F.scaled_dot_product_attention(*args)) == 0
    assert calls(chosen) == calls(lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True)) == 1
    with sdpa_kernel(backend):
        assert calls(lambda *args: F.scaled_dot_product_attention(*args)) == 1


@pytest.mark.skipif(DEVICE.type != "cuda", reason="these kernels are CUDA's")
@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_hidden_rows_and_a_learned_bias_are_as_in_each_kernel(kernel, dtype):
    attend, keep = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention"), sparse(152, hidden_rows=[70])
    for hidden in -math.inf, torch.finfo(dtype).min, -1e4:
        args = to_device([*qkv(152, heads=2, dtype=dtype), torch.where(keep, 0, hidden).to(dtype).repeat(1, 2, 1, 1)])
        function = compiled(lambda *args: attend(*args, True)[0], target=SMALL)
        torch.testing.assert_close(function(*args), attend(*args, True)[0], atol=0.03, rtol=0.03, equal_nan=True)
        assert not function.report().externs
    if kernel == "efficient":
        args = [x.requires_grad_() for x in (*args[:3], torch.randn_like(args[3]))]
        for got, want in zip(
            *(torch.autograd.grad(y, args, args[2]) for y in (function(*args), attend(*args, True)[0])), strict=True
        ):
            assert (got - want).norm() <= 0.02 * want.norm()


def test_sdpa_with_dynamic_lengths_in_a_checkpoint_that_saves_it():
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "attention" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    def attend(q, k, v, keep):
        return F.scaled_dot_product_attention(q.sin(), k, v, keep).sin()

    saving = functools.partial(create_selective_checkpoint_contexts, policy)
    function = compiled(
        lambda *args: checkpoint(attend, *args, use_reentrant=False, context_fn=saving), None, target=SMALL
    )
    for length in 152, 40:
        *args, keep = to_device([*(x.requires_grad_() for x in qkv(length)), sparse(length)])
        for x, dim in (*((x, 2) for x in args), (keep, 0), (keep, 1)):
            torch._dynamo.maybe_mark_dynamic(x, dim)
        results = function(*args, keep), attend(*args, keep)
        for got, want in zip(*([y, *torch.autograd.grad(y, args, args[2])] for y in results), strict=True):
            assert (got - want).norm() <= 0.02 * want.norm()
    assert len(function.graphs) == 2 and not function.report().externs
    assert largest(function.graphs.values()) < 152**2 / 4


@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_relative_bias_that_no_fused_kernel_takes(scale):
    """Its heads are innermost, so eager computes in float32. Large scores make the gradient's terms cancel."""
    buckets = (torch.arange(152)[:, None] - torch.arange(152)).clamp(-8, 7).to(DEVICE) + 8

    def attend(q, k, v, table):
        bias = F.embedding(buckets, table).permute(2, 0, 1)[None]
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)

    def results(function, dtype):
        args = [x.to(DEVICE, dtype, copy=True).requires_grad_() for x in tensors]
        return [y := function(*args), *torch.autograd.grad(y, args, args[2].detach().flip(2))]

    tensors = [*(torch.randn(8, 2, 152, 16).to(bf16) for _ in range(3)), torch.randn(16, 2).to(bf16)]
    function = compiled(attend, target=replace(SMALL, block=512))
    for got, want, exact in zip(
        results(function, bf16), results(attend, bf16), results(attend, torch.float64), strict=True
    ):
        assert_as_accurate(got, want, exact, exact.abs())
    assert not function.report().externs and largest(function.graphs.values()) < 8 * 152**2


def test_an_exported_decoder_generates_its_attention_and_asks_the_device_about_hidden_rows():
    def attend(q, k, v, lengths):
        live = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, live, enable_gqa=True)
        return q

    args = [*(torch.randn(3, *shape, 16).to(bf16) for shape in [(4, 1), (1, 80), (1, 80)]), torch.tensor([80, 0, 33])]
    model, args = millihenry.export(attend, args, targets=["sm_90"]), to_device(args)
    with mock.patch("millihenry.runtime.torch_private.find_operator") as find:
        find.return_value = spy = mock.Mock(wraps=F.scaled_dot_product_attention)
        torch.testing.assert_close(model(*args), attend(*args), atol=0.01, rtol=0.02)
    assert spy.call_count == 1 and len(spy.call_args.args[0]) == 1
