"""What `batch_invariant=True` costs a 1.1B Llama, and whether each row then has the same bits in every batch.

    python benchmarks/invariance.py [--layers 2]

Batches of 1, 8 and 64 are each compiled apart and timed. One compilation with a dynamic batch then serves 2 to 64.
It fails if a row's logits, of the prompt or of the next token, ever differ from those in the batch of 64.
"""

import argparse
import functools
import sys

import torch
from race import microseconds, relative_error, release_memory
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

PROMPT, CAPACITY, BATCHES = 256, 512, (64, 8, 1)
AIM = 1.3


def step(model, tokens, start, *states):
    cache = StaticCache(model.config, CAPACITY)
    for layer, keys, values in zip(cache.layers, states[::2], states[1::2], strict=True):
        layer.keys, layer.values, layer.cumulative_length = keys, values, start.clone()
        layer.device, layer.is_initialized = keys.device, True
    return model(tokens, past_key_values=cache, logits_to_keep=1).logits


def phases(function, model, tokens, dynamic=False):
    """The calls that fill a cache, and that decode one token. Each can be repeated."""
    shape = len(tokens), model.config.num_key_value_heads, CAPACITY, model.config.head_dim
    states = [tokens.new_zeros(shape, dtype=model.dtype) for _ in 2 * [*model.model.layers]]
    parts = {"prefill": (tokens[:, :PROMPT].clone(), 0), "decode": (tokens[:, PROMPT:].clone(), PROMPT)}
    for x in (*states, *(part for part, _ in parts.values())) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0)
    return {name: functools.partial(function, model, x, x.new_tensor(at), *states) for name, (x, at) in parts.items()}


def compiled(**options):
    release_memory()
    return torch.compile(step, backend="millihenry", fullgraph=True, dynamic=False, options=options)


def compare(model):
    """Whether the bits are the same."""
    tokens = torch.randint(model.config.vocab_size, (BATCHES[0], PROMPT + 1), device=model.device)
    expected, differing = {}, []

    def check(title, name, rows, logits):
        if not torch.equal(logits.view(torch.int16), expected.setdefault(name, logits)[rows].view(torch.int16)):
            differing.append(f"{title} {name} of {len(rows)}")

    for batch in BATCHES:
        rows, times, errors = (torch.randperm if expected else torch.arange)(len(tokens))[:batch], {}, {}
        eager = {name: call() for name, call in phases(step, model, tokens[rows]).items()}
        for invariant in (False, True):
            for name, call in phases(
                compiled(cuda_graphs=True, batch_invariant=invariant), model, tokens[rows]
            ).items():
                errors[name, invariant] = relative_error([logits := call()], [eager[name]])
                times[name, invariant] = microseconds(call)
                if invariant:
                    check("static", name, rows, logits)
        for name in eager:
            ratio = times[name, True] / times[name, False]
            usual, ours = (f"{times[name, x]:8.0f} us (err {errors[name, x]:.0e})" for x in (False, True))
            print(f"{name:8}{batch:3}  default {usual}  invariant {ours}  {ratio:.2f}x", "over the aim" * (ratio > AIM))
    function = compiled(batch_invariant=True)
    for batch in range(2, len(tokens) + 1):
        rows = torch.randperm(len(tokens))[:batch]
        for name, call in phases(function, model, tokens[rows], dynamic=True).items():
            check("dynamic", name, rows, call())
    print(f"bits differ in: {', '.join(differing)}" if differing else "every row has the same bits in every batch")
    return not differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=parser.parse_args().layers))
    with torch.no_grad():
        return not compare(model.to(torch.bfloat16).eval())


if __name__ == "__main__":
    sys.exit(main())
