"""One token from a Llama of 1.1B parameters, with 512 in its static cache. Race the back ends' `-graphs` forms.

The floor reads the weights and the live part of the cache once.
"""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, workload, WORKLOADS = (_base[name] for name in ("Job", "workload", "WORKLOADS"))
WORKLOADS.clear()

LAYERS, PROMPT, GROUP = 22, 512, 128


class Int8(torch.nn.Module):
    """With a scale for each row."""

    def __init__(self, weight):
        super().__init__()
        self.register_buffer("scales", weight.abs().amax(1) / 127)
        self.register_buffer("codes", (weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype)) * self.scales


class Int4(torch.nn.Module):
    """Two weights to a byte, with a scale for each group."""

    def __init__(self, weight):
        super().__init__()
        groups = weight.unflatten(1, (-1, GROUP))
        self.register_buffer("scales", groups.abs().amax(2, keepdim=True) / 7)
        codes = ((groups / self.scales).round() + 8).to(torch.uint8).flatten(1)
        self.register_buffer("packed", codes[:, ::2] | codes[:, 1::2] << 4)

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).view(len(self.packed), -1, GROUP)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scales).flatten(1))


def llama(batch, quantised=None):
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=LAYERS, num_key_value_heads=4)
    model, cache = LlamaForCausalLM(config).bfloat16().eval().requires_grad_(False), StaticCache(config, 2 * PROMPT)
    for name, module in list(model.named_modules()) if quantised else ():
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, quantised(module.weight))
    model(torch.randint(config.vocab_size, (batch, PROMPT)), past_key_values=cache, logits_to_keep=1)

    def fn(model, tokens):
        logits = model(tokens, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)  # so that every call decodes the same position
        return logits

    weights = sum(x.nbytes for x in model.state_dict().values()) - model.model.embed_tokens.weight.nbytes
    live = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) // 2
    return Job(fn, (model, torch.randint(config.vocab_size, (batch, 1))), floor_bytes=weights + live)


@workload("decode")
def llama_1b():
    return llama(1)


@workload("decode")
def llama_1b_batch8():
    return llama(8)


@workload("decode")
def llama_1b_batch32():
    return llama(32)


@workload("decode")
def llama_1b_int8():
    return llama(1, Int8)


@workload("decode")
def llama_1b_int4():
    return llama(1, Int4)
