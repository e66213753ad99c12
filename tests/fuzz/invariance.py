"""Whether a row has the same bits in any batch: in random programs, or in a Llama at each size of its batch.

python -m tests.fuzz.invariance --count 200
python -m tests.fuzz.invariance --llama
"""

import argparse
import contextlib
import functools
import math
import random
import sys
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from millihenry.runtime import emulation
from millihenry.schedule.target import Target
from tests.support import DEVICE, TINY, compiled

TARGETS = None, TINY, Target(4, 64, 256), Target(16, 256, 1024)


@contextlib.contextmanager
def with_a_gpus_freedom():
    """A reduction's order follows its block's shape, and a dot of under 64 rows is another instruction.

    What that changes is magnified, since a rounding to half precision would mostly hide it.
    """
    reduce, dot = emulation.reduce, emulation.dot

    def magnified(usual, other):
        return np.where(usual == other, usual, usual + 1024 * (other - usual)) if usual.dtype.kind == "f" else other

    def shuffled(combine, xs):
        order = np.random.default_rng(xs[0].shape).permutation(len(xs[0]))
        return list(map(magnified, reduce(combine, xs), reduce(combine, [x[order] for x in xs])))

    def by_rows(a, b, total):
        usual = dot(a, b, total)
        are_halves = all(
            x.dtype == np.float16 or not (x.astype(np.float32).view(np.int32) & 0xFFFF).any() for x in (a, b)
        )
        return magnified(usual, np.matmul(a, b, dtype=total.dtype) + total) if len(a) < 64 and are_halves else usual

    with mock.patch.multiple(emulation, reduce=shuffled, dot=by_rows):
        yield


def bits(x):
    return x.contiguous().flatten().view(torch.uint8)


def differing(function, rows, picks):
    """The batches, each a list of row numbers, in which some row is not what it was in an earlier one."""
    seen, found = {}, []
    for pick in picks:
        results = function(*(x[pick] for x in rows))
        for number, *row in zip(pick, *(results if isinstance(results, tuple) else [results]), strict=True):
            row = torch.cat(list(map(bits, row)))
            found += [pick] * (not torch.equal(seen.setdefault(number, row), row) and pick not in found)
    return found


def compiled_apart(fn, **options):
    return lambda *args: compiled(fn, **{"batch_invariant": True} | options)(*args)


def tiny_llama(attention="sdpa", layers=1):
    import transformers

    sizes = {"vocab_size": 43, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": attention}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).eval().requires_grad_(False)


def generating(model, dynamic=False, capacity=40, **options):
    """From prompts, each with a mask for its padding, to their logits and those of one more token."""
    import transformers

    def step(tokens, mask, start, *states):
        cache = transformers.StaticCache(model.config, capacity)
        for layer, keys, values in zip(cache.layers, states[::2], states[1::2], strict=True):
            layer.keys, layer.values, layer.cumulative_length = keys, values, start.clone()
            layer.device, layer.is_initialized = keys.device, True
        return model(tokens, attention_mask=mask, past_key_values=cache).logits

    def generate(tokens, mask):
        shape = len(tokens), model.config.num_key_value_heads, capacity, model.config.head_dim
        states = [torch.zeros(shape, dtype=model.dtype, device=DEVICE) for _ in 2 * [*model.model.layers]]
        mask, parts = (
            F.pad(mask, (0, capacity - mask.size(1)), value=1),
            [tokens[:, :-1].clone(), tokens[:, -1:].clone()],
        )
        for x in (*parts, mask, *states) if dynamic else ():
            torch._dynamo.maybe_mark_dynamic(x, 0)
        starts = torch.tensor([0, tokens.size(1) - 1], device=DEVICE)
        return tuple(function(part, mask, start.clone(), *states) for part, start in zip(parts, starts, strict=True))

    function = compiled(step, batch_invariant=True, **options) if dynamic else compiled_apart(step, **options)
    return generate


def prompts(count, length=6):
    padding = torch.arange(count, device=DEVICE)[:, None] % 3
    return torch.randint(43, (count, length), device=DEVICE), (torch.arange(length, device=DEVICE) >= padding).long()


def _step(rng, x):
    """A function of x, of shape [batch, length, width], that treats each row of the batch on its own."""
    _, length, width = x.shape

    def weight(*shape):
        return (torch.randn(shape, device=DEVICE) / math.sqrt(shape[-1])).to(x.dtype)

    out, dims = rng.choice([1, 8, 16, 40, 64, 130]), rng.choice([(1,), (2,), (2,), (1, 2)])
    w, bias, table, scale = weight(out, width), weight(out), weight(rng.choice([3, 48, 300]), width), weight(width)
    codes, heads = torch.randint(-8, 8, (out, width), device=DEVICE).to(torch.int8), math.gcd(width, rng.choice([1, 4]))
    hidden, is_causal = torch.ones(length, length, dtype=torch.bool, device=DEVICE).triu(1), rng.random() < 0.5

    def by_head(x):
        return x.unflatten(2, (heads, -1)).transpose(1, 2)

    def attention(q, k, **settings):
        return F.scaled_dot_product_attention(by_head(q), by_head(k), by_head(k).cos(), **settings)

    steps = {
        "linear": lambda x: F.linear(x, w, bias),
        "gated": lambda x: F.silu(F.linear(x, w)) * F.linear(x, w.flip(0)),
        "residual": lambda x: x + (x @ w.T).relu() @ w,
        "quantised": lambda x: x @ (codes.to(x.dtype) * 0.02).T,
        "widened": lambda x: (x.float() @ w.float().T).to(x.dtype),
        "matrix-vector": lambda x: x + (x @ scale)[..., None],
        "broadcast product": lambda x: (x[:, :, None].float() * w.float()).sum(-1).to(x.dtype),
        "einsum": lambda x: torch.einsum("blw,ow,ov->blv", x, w, w),
        "gram": lambda x: x @ x.mT / width,
        "last": lambda x: x[:, -1:],
        "transposed": lambda x: x.mT,
        "batch inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "repeated": lambda x: x[..., :1].expand(-1, -1, width),
        "mean": lambda x: x - x.mean(dims, keepdim=True),
        "sum": lambda x: x.sum(dims, keepdim=True) / 8,
        "product": lambda x: x * (1 + x.tanh() / 16).prod(dims[0], keepdim=True),
        "variance": lambda x: x / (x.var(dims, correction=0, keepdim=True) + 1),
        "norm": lambda x: F.normalize(x + 0.01, dim=dims[0]),
        "layer norm": lambda x: F.layer_norm(x, [width], scale + 1),
        "rms norm": lambda x: F.rms_norm(x, [width], scale + 1, 1e-2),
        "softmax": lambda x: x.softmax(dims[0]),
        "log-sum-exp": lambda x: x - (x @ table.T).float().logsumexp(-1, keepdim=True).to(x.dtype),
        "maximum": lambda x: x - (x @ table.T).amax(-1, keepdim=True),
        "memory": lambda x: (x @ table.T).softmax(-1) @ table,
        "plain attention": lambda x: (x @ x.mT / width).masked_fill(hidden, -math.inf).softmax(-1) @ x,
        "attention": lambda x: attention(x, x.sin(), is_causal=is_causal).transpose(1, 2).flatten(2),
        "masked": lambda x: attention(x, x, attn_mask=~hidden | hidden.flip(0).T).transpose(1, 2).flatten(2),
        "one query": lambda x: attention(x[:, -1:], x).transpose(1, 2).flatten(2),
    }
    return rng.choice(list(steps.items()))


def compare(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    count, length, width = rng.choice([3, 5, 18, 70]), rng.choice([1, 1, 3, 17, 70]), rng.choice([3, 32, 48, 100, 515])
    count = max(min(count, 20_000 // (length * width)), 3)
    x = y = torch.randn(count, length, width, device=DEVICE).to(rng.choice([torch.bfloat16, torch.half, torch.float]))
    names, steps = [], []
    for _ in range(rng.randint(1, 4)):
        name, step = _step(rng, y)
        names, steps, y = [*names, name], [*steps, step], step(y)

    def fn(x):
        for step in steps:
            x = step(x)
        return x

    @functools.cache
    def dynamic():
        return compiled(fn, batch_invariant=True, target=rng.choice(TARGETS), dynamic=None)

    def run(x):
        if len(results) < 3:
            results.append(compiled_apart(fn, target=rng.choice(TARGETS if x.numel() < 4000 else TARGETS[::3]))(x))
        else:
            torch._dynamo.maybe_mark_dynamic(x, 0)
            results.append(dynamic()(x))
        return results[-1]

    results, picks = [], [rng.sample(range(count), n) for n in (1, 2, min(count, 4), rng.randint(2, count))]
    title = f"{names} on {x.dtype}{list(x.shape)}"
    assert not (found := differing(run, [x], [list(range(count)), *picks])), f"{title} differs in {found}"
    error = (results[0].double() - y.double()).norm() / y.double().norm().clamp(min=1e-3)
    assert error < (1e-3 if x.dtype == torch.float else 0.1) or not y.isfinite().all(), f"{title} is off by {error}"


def _llamas():
    rows, everything = prompts(64), list(range(64))
    for attention, dynamic in (("sdpa", False), ("sdpa", True), ("eager", False)):
        model = tiny_llama(attention, layers=2)
        sizes = range(1, 64) if attention == "sdpa" else (1, 2, 3, 17, 33)
        picks = [everything, *(random.sample(everything, n) for n in sizes)]
        found = differing(generating(model, dynamic), rows, picks)
        print(f"{attention}, {'dynamic' if dynamic else 'static'}: differs at {list(map(len, found))}", flush=True)
        yield bool(found)


def _programs(seeds):
    for seed in seeds:
        try:
            compare(seed)
        except Exception as error:
            print(f"seed {seed}: {type(error).__name__}: {error}"[:1500], flush=True)
            yield True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="store_true")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    args = parser.parse_args()
    with with_a_gpus_freedom():
        failed = sum(_llamas() if args.llama else _programs(range(args.seed, args.seed + args.count)))
    print(f"{failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
