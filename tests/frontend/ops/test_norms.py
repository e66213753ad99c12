import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, TINY, check, compiled, to_device

DTYPES = [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax(dtype):
    def fn(x):
        return x.softmax(-1), x.softmax(0, dtype=torch.float32), x.log_softmax(1), x.transpose(0, 2).softmax(1)

    check(fn, torch.randn(3, 5, 9, dtype=dtype) * 4, grad=True)


def test_softmax_of_infinities():
    x, safe_softmax = torch.randn(4, 70), torch.ops.aten._safe_softmax
    x[0], x[1, :65], x[2, 40] = -math.inf, -math.inf, math.inf
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), safe_softmax(x, 1)), x, target=TINY)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w, b: F.layer_norm(x, (6,), w, b),
        lambda x, w, b: F.layer_norm(x, (6, 6)),
        lambda x, w, b: F.rms_norm(x, (6,), w),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    ],
    ids=["layer", "plain layer", "rms", "group", "batch", "instance"],
)
def test_norms(norm, dtype):
    check(norm, (torch.randn(4, 6, 6) + 2).to(dtype), torch.randn(6).to(dtype), torch.randn(6).to(dtype), grad=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_with_running_statistics(training, memory_format):
    norm = nn.BatchNorm2d(3).train(training)
    for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(x, 0.5, 2)
    check(norm, torch.randn(4, 3, 5, 2).contiguous(memory_format=memory_format), grad=True)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False)]
)
def test_half_inputs_with_float32_parameters_keep_precise_statistics(norm):
    if DEVICE.type == "cuda" and not isinstance(norm, nn.BatchNorm1d):
        pytest.skip("on CUDA only batch norm takes mixed dtypes")
    check(norm, (torch.randn(3, 4, 6) + 30).bfloat16(), grad=True)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    check(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 5), dim=dim), torch.randn(2, 3, 7))


def test_symbolic_sizes():
    def fn(x, w):
        return F.layer_norm(x, w.shape, w), x.softmax(0), F.batch_norm(x, None, None, w, training=True)

    check(fn, torch.randn(4, 6), torch.randn(6), grad=True, dynamic=True, also=[(torch.randn(7, 9), torch.randn(9))])


def llama_norm(x, w, labels):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, labels: F.cross_entropy(x.float(), labels),
        lambda x, w, labels: F.cross_entropy(x, labels),
        lambda x, w, labels: F.layer_norm(x, w.shape, w, w),
        llama_norm,
        lambda x, w, labels: F.batch_norm(x, None, None, w, w, training=True).relu(),
        lambda x, w, labels: F.gelu(x + w),
        lambda x, w, labels: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        lambda x, w, labels: x.softmax(-1, dtype=torch.float32).to(x.dtype),
    ],
    ids=["cross entropy", "half cross entropy", "layer norm", "rms norm", "batch norm", "gelu", "swiglu", "softmax"],
)
def test_the_backward_keeps_only_the_input_and_statistics(fn):
    x, w = torch.randn(32, 64).bfloat16().requires_grad_(), torch.randn(64).bfloat16().requires_grad_()
    x, w, labels = to_device((x, w, torch.arange(32)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        compiled(fn)(x, w, labels)
    assert {kept.untyped_storage().data_ptr() for kept in saved if kept.numel() > 64} == {x.data_ptr()}
