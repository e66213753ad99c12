"""Everyday training and serving, end to end against eager."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from millihenry.compiler.frontend.rewrites import rng
from tests.support import DEVICE, check, compiled, ramp, to_device
from tests.test_models import tiny_gpt2, tiny_llama


def twins(model):
    return model.to(DEVICE), copy.deepcopy(model)


def test_generating_with_a_static_cache():
    model, eager = twins(tiny_llama().eval())
    model.forward = compiled(model.forward)
    prompt = torch.tensor([[5, 9, 3]], device=DEVICE)
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    settings |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    got, want = model.generate(prompt, **settings), eager.generate(prompt, **settings)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits)


def test_updating_a_static_cache_does_not_cost_more_for_a_longer_one():
    config = tiny_llama().config

    def bytes_moved(length):
        cache, new = transformers.StaticCache(config, length), torch.randn(1, 1, 1, 8, device=DEVICE)
        cache.update(new, new, 0)

        def step(new):
            keys, values = cache.update(new * 2, new * 3, 0)
            return F.scaled_dot_product_attention(new, keys, values)

        function = compiled(step)
        with torch.no_grad():
            function(new)
        assert torch.equal(cache.layers[0].values[0, 0, :3], new[0, 0] * new.new_tensor([[1], [3], [0]]))
        return sum(k.bytes_moved for k in function.report().kernels)

    assert 0 < bytes_moved(16) == bytes_moved(256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_and_accumulated_gradients(dtype):
    batches = torch.randint(43, (3, 2, 2, 6), device=DEVICE)

    def train(model, forward):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256, enabled=dtype == torch.float16)
        for step in batches:
            for tokens in step:
                with torch.autocast(DEVICE.type, dtype):
                    losses.append(forward(tokens, labels=tokens).loss)
                scaler.scale(losses[-1] / len(step)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return torch.stack(losses), torch.nn.utils.parameters_to_vector(model.parameters())

    model, eager = twins(tiny_gpt2())
    tolerance = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(train(model, compiled(model)), train(eager, eager), rtol=tolerance, atol=tolerance)


def test_a_compiled_optimizer_step_with_clipping():
    shapes = [(5, 3), (7,), (2, 3, 4), ()]
    gradients = [[torch.randn(shape, device=DEVICE) for shape in shapes] for _ in range(3)]

    def train(compile):
        weights = [torch.full(shape, 0.5, device=DEVICE, requires_grad=True) for shape in shapes]
        optimizer = torch.optim.AdamW(weights, 0.1, foreach=True)

        def update():
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            return norm

        step, norms = compile(update), []
        for each in gradients:
            for weight, gradient in zip(weights, each, strict=True):
                weight.grad = gradient.clone()
            norms.append(step())
        return step, (norms, weights, [weight.grad for weight in weights], optimizer.state_dict()["state"])

    (step, got), (_, want) = train(lambda update: compiled(update, fullgraph=False)), train(lambda update: update)
    torch.testing.assert_close(got, want, check_device=False)
    assert any("sqrt" in kernel.source for kernel in step.report().kernels)


@pytest.mark.parametrize("fallback", ["error", "allow"])
def test_a_checkpoint_draws_the_same_masks_again(monkeypatch, fallback):
    def block(x):
        return F.dropout(x * x, 0.5) * (torch.rand_like(x) < 0.5)

    if fallback == "allow":  # as for a draw that has no lowering
        monkeypatch.setattr(rng, "_ONE_SEED", ())
    x = ramp(20, 30).to(DEVICE).requires_grad_()
    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False), fallback=fallback)
    results = [function(x), function(x)]
    assert not torch.equal(*results)
    for result in results:
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], 4 * x * (result != 0))
        assert 0.15 < (result != 0).float().mean() < 0.35


def test_checkpointed_attention_is_no_fallback():
    def block(x):
        return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True).tanh()

    check(lambda x: checkpoint(block, x, use_reentrant=False), torch.randn(1, 2, 4, 8), grad=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_in_training_and_then_in_evaluation(layout):
    layers = torch.nn.Conv2d(2, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)
    model, eager = twins(torch.nn.Sequential(*layers).double().to(memory_format=layout))
    function = compiled(model)
    for training in (True, True, False):
        x = torch.randn(3, 2, 4, 5, dtype=torch.float64, device=DEVICE).contiguous(memory_format=layout)
        model.train(training), eager.train(training)
        got, want = function(x), eager(x)
        (got + want).square().sum().backward()
        torch.testing.assert_close((got, model.state_dict()), (want, eager.state_dict()))
        torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, eager)))


def test_changing_lengths_recompile_no_more_than_aot_eager():
    table = torch.randn(43, 8, device=DEVICE)
    batches = [torch.randint(43, shape, device=DEVICE) for shape in [(2, 5), (3, 9), (1, 4), (4, 17), (3, 1), (1, 11)]]

    def model(tokens):
        x = F.layer_norm(F.embedding(tokens, table) + table[: tokens.shape[1]], (8,))
        return (x @ x.mT / tokens.shape[1] ** 0.5).tril().softmax(-1)

    def frames(function):
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for tokens in batches:
            torch.testing.assert_close(function(tokens), model(tokens))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before

    ours = frames(compiled(model, dynamic=None))
    torch.compiler.reset()
    assert 0 < ours <= frames(torch.compile(model, backend="aot_eager", fullgraph=True))


def test_a_mixture_of_experts_some_of_which_get_no_tokens():
    def mixture(x, scores, weights):
        gates, choices = scores.softmax(-1).topk(2)
        order = choices.flatten().argsort(stable=True)
        counts = F.one_hot(choices.flatten(), len(weights)).sum(0)
        parts = x[order // 2].split(counts.tolist())
        results = torch.cat([F.silu(part @ weight) for part, weight in zip(parts, weights, strict=True)])
        return torch.zeros_like(x).index_add(0, order // 2, results * gates.flatten()[order, None])

    biases = torch.tensor([[0.0, 0, 0], [0, -20, 0]], dtype=torch.float64)
    calls = [(torch.randn(5, 4).double(), torch.randn(5, 3) + bias, torch.randn(3, 4, 4).double()) for bias in biases]
    check(mixture, *calls[0], also=calls[1:], grad=True)


def test_gradients_for_each_sample():
    def loss(weights, x, target):
        hidden = F.conv2d(x[None], weights[0]).relu().flatten(1)
        return F.cross_entropy(hidden @ weights[1], target[None])

    def gradients(*arguments):
        return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(*arguments)

    weights = torch.randn(2, 1, 3, 3).double(), torch.randn(8, 5).double()
    check(gradients, weights, torch.randn(3, 1, 4, 4).double(), torch.tensor([4, 0, 2]))


@contextlib.contextmanager
def never_synchronised():
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def test_host_scalars_and_changing_floats_in_inference_mode():
    def scaled(x, on_host, factor):
        x.mul_(factor)
        return (x * on_host.exp() + factor * 2 - on_host) / (1 + factor)

    function = compiled(scaled, dynamic=None)
    calls = [(torch.tensor(n / 4), 0.5 + n) for n in range(5)]
    with torch.inference_mode():
        x, y = to_device(ramp(2, 3)), to_device(ramp(2, 3))
        got = [function(x, *call) for call in calls[:3]]
        graphs = len(function.graphs)
        with never_synchronised():
            got += [function(x, *call) for call in calls[3:]]
        want = [scaled(y, *call) for call in calls]
    assert len(function.graphs) == graphs
    torch.testing.assert_close(got, want)
