"""`flex_attention` against PyTorch's own unfused form of it."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import millihenry
from tests.frontend.test_attention import LENGTH, SMALL, is_bounded, largest, loops, qkv, run
from tests.support import DEVICE, check, compiled, to_device

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
bf16 = torch.bfloat16


@pytest.fixture(autouse=True)
def gradients_on_any_device(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *args: None)


def blocks(visible):
    return create_block_mask(visible, 1, None, LENGTH, LENGTH, device=DEVICE)


def test_documents_store_no_scores_and_skip_the_future():
    document = (torch.arange(LENGTH, device=DEVICE) // 47)[None]
    mask = blocks(lambda b, h, i, j: (j <= i) & (document[b, i] == document[0][j]))
    graphs = run(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), *qkv(), grad=True)
    assert largest(graphs) < LENGTH**2 / 4 and all(any(map(is_bounded, loops(graph))) for graph in graphs)


def test_grouped_heads_a_cap_and_the_log_sum_exp():
    def fn(q, k, v):
        q = q.transpose(1, 2)
        y, lse = flex_attention(q, k, v, lambda s, b, h, i, j: (s / 4).tanh() * 4, enable_gqa=True, return_lse=True)
        return y * lse.sigmoid()[..., None].to(y.dtype)

    assert largest(run(fn, torch.randn(1, LENGTH, 2, 16).to(bf16), *qkv()[1:], grad=True)) < LENGTH**2 / 4


def test_gradients_of_captured_tensors():
    def fn(q, k, v, slopes, bias):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i) / 64 + bias[j])

    def plain(q, k, v, slopes, bias):
        at = torch.arange(LENGTH, device=DEVICE)
        scores = q.float() @ k.float().mT / 4 + slopes[:, None, None] * (at - at[:, None]) / 64 + bias
        return scores.softmax(-1) @ v.float()

    args = [x.requires_grad_() for x in to_device([*qkv(heads=2), torch.randn(2), torch.randn(LENGTH)])]
    function = compiled(fn, target=SMALL)
    for got, want in zip(*(torch.autograd.grad(f(*args).square().sum(), args) for f in (function, plain)), strict=True):
        assert (got - want).norm() <= 0.02 * want.norm()
    assert largest(function.graphs.values()) < LENGTH**2 / 4


def test_hidden_rows_and_a_score_that_is_undefined_where_it_is_hidden():
    mask = blocks(lambda b, h, i, j: j < i - 20)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s / (i - j - 20).sqrt(), mask, return_lse=True)

    check(lambda *args: fn(*args)[0], *qkv(), grad=True, target=SMALL)
    check(fn, *qkv(), target=SMALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_and_a_shared_batch(dtype):
    q, (_, k, v) = torch.randn(2, 2, 20, 16).to(dtype), qkv(30, heads=2, dtype=dtype)
    mask = create_block_mask(lambda b, h, i, j: j <= i + b, 2, None, 20, 30, device=DEVICE)
    check(lambda q, k, v: flex_attention(q, k, v, None, mask, scale=0.3), q, k, v, grad=True, target=SMALL)


def test_it_exports():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(LENGTH, device=DEVICE))
            self.mask = blocks(lambda b, h, i, j: j <= i)

        def forward(self, q, k, v):
            return flex_attention(q, k, v, lambda s, b, h, i, j: s + self.bias[j], self.mask)

    model, args = Model(), tuple(to_device(qkv()))
    exported = millihenry.export(model, args, options={"fallback": "error", "target": SMALL})
    assert len(exported.forward.code.artifact.kernels) == 1
    torch.testing.assert_close(exported(*args), model(*args), atol=0.02, rtol=0.02)


def test_autocast():
    def fn(q, k, v):
        with torch.autocast(DEVICE.type, bf16):
            return flex_attention(q, k, v)

    args = to_device(qkv(40, dtype=torch.float32))
    torch.testing.assert_close(compiled(fn, target=SMALL)(*args), fn(*args), atol=0.02, rtol=0.02)
