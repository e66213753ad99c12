"""One token at a time: what rides in the matrix-vector products, and how many kernels are left."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, assert_accurate, check, compiled

from millihenry.codegen.host import generate
from millihenry.schedule.space import independent_parts
from millihenry.schedule.target import Target

GPU = {"target": Target(processors=4), "contractions": "auto"}


def half(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / shape[-1] ** 0.25).to(dtype)


def rotated(x, angles):
    low, high = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)


def next_logits(layers, dtype, attention, compile):
    """Of the second token after a prompt. Also the cache, and the function that was called."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16().to(DEVICE, dtype).requires_grad_(False)
    cache, tokens = transformers.StaticCache(config, 512), torch.arange(7, device=DEVICE)[None]
    model(tokens[:, :5], past_key_values=cache)
    step = compile(lambda token: model(token, past_key_values=cache).logits)
    return [step(tokens[:, n : n + 1].clone()) for n in (5, 6)][-1], cache, step


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_layer_of_llama_is_at_most_six_kernels(attention):
    got, cache, step = next_logits(2, torch.bfloat16, attention, lambda fn: compiled(fn, **GPU))
    want, eagers, _ = next_logits(2, torch.bfloat16, attention, lambda fn: fn)
    exact, exacts, _ = next_logits(2, torch.float64, attention, lambda fn: fn)
    assert_accurate(got, want, exact)
    for layers in zip(cache.layers, eagers.layers, exacts.layers, strict=True):
        assert_accurate(*(layer.keys for layer in layers))
        assert_accurate(*(layer.values for layer in layers))
        assert layers[0].cumulative_length == 7
    report = step.report()
    assert not report.externs and len(report.kernels) <= 2 * 6 + 4  # the checks, a norm, the head and the positions
    assert report.temp_bytes < cache.layers[0].keys.nbytes  # so no head is copied


def test_a_norm_rotations_and_the_caches_updates_share_a_launch_with_three_products():
    def fn(x, gain, wq, wk, wv, angles, *layers):
        for at, keys, values in layers:
            x = F.rms_norm(x, x.shape[-1:], gain)
            q, k, v = (F.linear(x, w).view(-1, 1, 16) for w in (wq, wk, wv))
            keys.index_copy_(1, at[None], rotated(k, angles))
            values.index_copy_(1, at[None], v)
            at.add_(1)
            x = F.linear(rotated(q, angles).view(1, -1), wq)
        return x

    def layers(*positions):
        return [(torch.tensor(at), half(2, 9, 16), half(2, 9, 16)) for at in positions]

    args = half(1, 48), half(48), half(48, 48), half(32, 48), half(32, 48), torch.randn(16)
    assert len(check(fn, *args, *layers(8, 0), **GPU).kernels) == 1 + 2 * 2 + 1  # checks; layers; positions
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match="index 9 is out of bounds"):
            compiled(fn, **GPU)(*args, *layers(0, 9))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_products_of_a_few_rows_share_a_launch_unless_that_kernel_does_not_fit(batch_invariant):
    def fn(*operands):
        return [F.linear(x, w).relu() for x, w in zip(operands[::2], operands[1::2], strict=True)]

    args = half(8, 128), half(256, 128), half(5, 192), half(48, 192)
    (launch,) = check(fn, *args, batch_invariant=batch_invariant, contractions="generated").kernels
    assert len(independent_parts(launch.nest)) == launch.source.count("tl.dot") == 2
    (together,) = generate(launch.program, asserts=True).launches
    assert len(generate(launch.program, asserts=True, unfit=frozenset([together.kernel])).launches) == 2

    def persistent(outline, usual):
        return replace(usual, persistent=True)

    assert (
        len(check(fn, *args, batch_invariant=batch_invariant, contractions="generated", tiling=persistent).kernels) == 2
    )


def test_a_result_does_not_take_the_place_of_what_a_repeated_norm_still_reads():
    def fn(x, y, *weights):
        scaled = y / x.cumsum(0).square().sum().sqrt()
        return [w @ scaled for w in weights]

    check(fn, torch.randn(32), torch.randn(32), *torch.randn(3, 32, 32).unbind(), **GPU)


@pytest.mark.parametrize("fn", [lambda x, a, b: b @ (a @ x).relu(), lambda x, a, b: (a @ x).softmax(0)])
def test_a_product_stays_out_of_a_kernel_that_would_repeat_it_or_serialise_it(fn):
    assert len(check(fn, half(64), half(64, 64), half(64, 64), **GPU).kernels) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("codes", [torch.uint8, torch.int8])
def test_packed_weights_are_read_once_and_unpacked_four_at_a_time(dtype, codes):
    def fn(x, packed, scales):
        weights = torch.stack([packed & 15, packed >> 4 & 15], -1).view(len(packed), -1, 32)
        return F.linear(x, ((weights.to(x.dtype) - 8) * scales).flatten(1))

    packed = torch.randint(256, (24, 64), dtype=torch.uint8).view(codes)
    product = check(fn, half(1, 128, dtype=dtype), packed, half(24, 4, 1, dtype=dtype), **GPU).kernels[-1]
    assert product.source.count("0x0F0F0F0F") == 2
    assert sum(each.dtype == codes for each in product.nest.loads) == 1
