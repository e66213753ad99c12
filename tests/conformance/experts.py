"""transformers' mixtures of experts train and decode in bfloat16, by grouped products and with no fallback."""

import sys
import warnings

import torch

from tests.conformance.architectures import DECODER, WORDS
from tests.conformance.campaign import command_line, conduct, exit_status
from tests.support import DEVICE, compiled
from tests.ties import StableTies

MODELS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def trained(run, model, tokens):
    loss = run(input_ids=tokens, labels=tokens, use_cache=False, output_router_logits=True).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def decoded(model, tokens):
    """The logits of a prompt, and of two steps from a static cache."""
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        return [model(input_ids=part, past_key_values=cache).logits for part in tokens.split([5, 1, 1], 1)]


def check_model(name):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**DECODER | MODELS[name], experts_implementation="grouped_mm"))
    model.to(DEVICE, torch.bfloat16).loss_type = "ForCausalLM"
    tokens = torch.randint(3, WORDS, (2, 7), device=DEVICE)
    with warnings.catch_warnings(action="ignore"):
        with StableTies():  # a router's scores often tie in bfloat16
            want = *trained(model, model, tokens), *decoded(model, tokens)
        got = *trained(compiled(model), model, tokens), *decoded(compiled(model), tokens)
    for ours, eagers in zip(got, want, strict=True):
        assert (ours - eagers).abs().max() <= 4 * torch.finfo(torch.bfloat16).eps * eagers.abs().max()
    return {"status": "passed"}


if __name__ == "__main__":
    sys.exit(exit_status(conduct(check_model, list(MODELS), command_line(__doc__).parse_args())))
