"""Whole models in tiny configurations match eager, forward and backward, with no fallback."""

import pytest
import torch
import torchvision
import transformers

from tests.support import check

TEXT = {"vocab_size": 43, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = {"intermediate_size": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


class Trained(torch.nn.Module):
    """A model from transformers that takes its keywords by position, and returns its loss and logits."""

    def __init__(self, model, *keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *args):
        result = self.model(**dict(zip(self.keywords, args, strict=True)))
        return result.loss, result.logits


def tiny_gpt2(**settings):
    plain = {"use_cache": False, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(n_positions=32, bos_token_id=0, eos_token_id=0, **TEXT | plain | settings)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return model


def tiny_llama(**settings):
    config = transformers.LlamaConfig(intermediate_size=32, num_key_value_heads=1, **TEXT | settings)
    return transformers.LlamaForCausalLM(config)


def on_text(model):
    tokens = torch.randint(TEXT["vocab_size"], (2, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    return Trained(model, "input_ids", "attention_mask", "labels"), tokens, mask, tokens.masked_fill(mask == 0, -100)


def gpt2():
    return on_text(tiny_gpt2())


def llama():
    return on_text(tiny_llama(use_cache=False))


def bert():
    return on_text(transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, **ENCODER, max_position_embeddings=8)))


def vit():
    config = transformers.ViTConfig(**TEXT, **ENCODER, image_size=8, patch_size=4, num_labels=5)
    model = Trained(transformers.ViTForImageClassification(config), "pixel_values", "labels")
    return model, torch.randn(2, 3, 8, 8), torch.tensor([4, 1])


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 5)
    return model, torch.randn(2, 3, 16, 16)


@pytest.mark.parametrize("build", [gpt2, llama, bert, vit, resnet])
def test_a_model_matches_eager(build):
    model, *arguments = build()
    report = check(model, *arguments, pooled=True)
    assert report.kernels and not report.fallbacks
