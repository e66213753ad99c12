"""Whole models on the batches that users really have: padded, with a mask. Real widths, few layers, random weights."""

import runpy
from pathlib import Path

import torch

_base = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Job, rand, workload, WORKLOADS = (_base[name] for name in ("Job", "rand", "workload", "WORKLOADS"))
WORKLOADS.clear()
bf16 = torch.bfloat16


def padded_training(kind, batch, length, head="AutoModelForCausalLM", attention=None, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    model = getattr(transformers, head).from_config(config, attn_implementation=attention).to(bf16).train()
    tokens = torch.randint(5, config.vocab_size, (batch, length))
    mask = (torch.arange(length) < torch.linspace(length // 4, length, batch).long()[:, None]).long()

    def fn(model, tokens, mask, labels):
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    return Job(fn, (model, tokens, mask, tokens.masked_fill(mask == 0, -100)), train=True, floor_bytes=0)


def vision(name, batch, train):
    import timm

    model = timm.create_model(name, drop_path_rate=0.0).to(bf16).train(train).requires_grad_(train)
    return Job(lambda model, x: model(x), (model, rand(batch, 3, 224, 224, dtype=bf16)), train=train, floor_bytes=0)


@workload("real")
def qwen3_padded_train():
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    return padded_training("qwen3", 4, 2048, num_hidden_layers=6, tie_word_embeddings=True, **sizes)


@workload("real")
def gemma2_padded_train():
    """Its logit cap needs the hand-written attention."""
    return padded_training(
        "gemma2", 2, 2048, attention="eager", num_hidden_layers=4, sliding_window=1024, vocab_size=64000
    )


@workload("real")
def t5_padded_train():
    sizes = {
        "d_model": 768,
        "d_ff": 3072,
        "num_heads": 12,
        "num_layers": 3,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    }
    return padded_training("t5", 16, 512, head="AutoModelForSeq2SeqLM", **sizes)


@workload("real")
def qwen3_experts_train():
    sizes = {"num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "vocab_size": 32000}
    return padded_training("qwen3_moe", 4, 2048, **sizes)


@workload("real")
def swin_train():
    return vision("swin_tiny_patch4_window7_224", 64, train=True)


@workload("real")
def efficientnet_infer():
    return vision("efficientnet_b0", 256, train=False)
