"""Small configurations of models from transformers, timm and torchvision against eager, forward and backward."""

import copy
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves

from tests.conformance.campaign import command_line, conduct, exit_status
from tests.support import DEVICE, assert_accurate, compiled, to_device

WORDS = 43
LAYER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": WORDS, "max_position_embeddings": 16, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | {
    f"{stack}_{setting}": size
    for stack in ("encoder", "decoder")
    for setting, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
}


class Scores(torch.nn.Module):
    """A model from transformers that takes its keywords by position, and returns its loss and logits."""

    def __init__(self, model, keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *args):
        result = self.model(**dict(zip(self.keywords, args, strict=True)))
        return result.loss, result.logits


def sentences():
    tokens, mask = torch.randint(3, WORDS, (2, 7)), (torch.arange(7) < torch.tensor([[7], [5]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def pictures(side=16):
    return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([1, 0])}


def speech():
    return {"input_features": torch.randn(2, 6, 20), "labels": torch.randint(WORDS, (2, 5))}


def from_transformers(name, inputs, settings, **more):
    def build():
        import transformers

        kind, batch = getattr(transformers, name), inputs()
        config = kind.config_class(**settings | more)
        config.use_cache = False
        model = kind(config).eval()  # without dropout, whose draws are not eager's
        model.loss_type = model.loss_type or "ForCausalLM"  # or it logs a warning, which breaks the graph
        return Scores(model, list(batch)), *batch.values()

    return build


def from_library(make, side=32):
    def build():
        import timm
        import torchvision

        model = make(timm.models, torchvision.models).eval()
        for module in model.modules():
            module.training = isinstance(module, torch.nn.BatchNorm2d)
        for parameter in model.parameters():  # some start at zero, which would hide the gradients behind them
            parameter.data += torch.randn_like(parameter) / 20
        return model, torch.randn(2, 3, side, side)

    return build


def shortened(model, **kept):
    """With only the first few members of some containers, then global pooling."""
    members = [member for name, count in kept.items() for member in list(getattr(model, name).children())[:count]]
    return torch.nn.Sequential(*members, torch.nn.AdaptiveAvgPool2d(1))


def mobilenet_v3(timm, vision):
    return shortened(vision.mobilenet_v3_small(), features=3)


def shufflenet(timm, vision):
    return shortened(vision.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8]), conv1=3, stage2=2)


def swin(timm, vision):
    return vision.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], stochastic_depth_prob=0, num_classes=5)


def segmenter(timm, vision):
    return torch.nn.Sequential(vision.segmentation.deeplabv3.ASPP(3, [2], 4), torch.nn.Upsample(20, mode="bilinear"))


GPT2 = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
WHISPER = {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 8, "decoder_start_token_id": 1}
SEGFORMER = {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
ARCHITECTURES = {
    "transformers/albert": from_transformers("AlbertForMaskedLM", sentences, TEXT, embedding_size=8),
    "transformers/bart": from_transformers("BartForConditionalGeneration", sentences, TWO_STACKS),
    "transformers/bert": from_transformers("BertForMaskedLM", sentences, TEXT),
    "transformers/bloom": from_transformers("BloomForCausalLM", sentences, GPT2),
    "transformers/deberta_v2": from_transformers("DebertaV2ForMaskedLM", sentences, TEXT, relative_attention=True),
    "transformers/dinov2": from_transformers(
        "Dinov2ForImageClassification", pictures, LAYER, patch_size=4, image_size=8
    ),
    "transformers/distilbert": from_transformers("DistilBertForMaskedLM", sentences, TEXT, hidden_dim=32),
    "transformers/gemma2": from_transformers("Gemma2ForCausalLM", sentences, DECODER, sliding_window=4),
    "transformers/gpt2": from_transformers("GPT2LMHeadModel", sentences, GPT2),
    "transformers/gpt_neox": from_transformers("GPTNeoXForCausalLM", sentences, TEXT),
    "transformers/gptj": from_transformers("GPTJForCausalLM", sentences, GPT2, rotary_dim=4),
    "transformers/llama": from_transformers("LlamaForCausalLM", sentences, DECODER),
    "transformers/mamba": from_transformers("MambaForCausalLM", sentences, TEXT, state_size=4),
    "transformers/mistral": from_transformers("MistralForCausalLM", sentences, DECODER, sliding_window=4),
    "transformers/mixtral": from_transformers(
        "MixtralForCausalLM", sentences, DECODER, num_local_experts=4, experts_implementation="batched_mm"
    ),
    "transformers/opt": from_transformers("OPTForCausalLM", sentences, TEXT, ffn_dim=32),
    "transformers/phi": from_transformers("PhiForCausalLM", sentences, DECODER),
    "transformers/qwen3": from_transformers("Qwen3ForCausalLM", sentences, DECODER),
    "transformers/roberta": from_transformers("RobertaForMaskedLM", sentences, TEXT),
    "transformers/segformer": from_transformers(
        "SegformerForImageClassification", pictures, SEGFORMER, sr_ratios=[2, 1]
    ),
    "transformers/t5": from_transformers("T5ForConditionalGeneration", sentences, T5, decoder_start_token_id=0),
    "transformers/vit": from_transformers("ViTForImageClassification", pictures, LAYER, patch_size=4, image_size=16),
    "transformers/whisper": from_transformers("WhisperForConditionalGeneration", speech, TWO_STACKS | WHISPER),
    "timm/beit": from_library(
        lambda timm, vision: timm.Beit(16, 4, 3, 5, embed_dim=16, depth=1, num_heads=2, use_rel_pos_bias=True), 16
    ),
    "timm/convmixer": from_library(lambda timm, vision: timm.ConvMixer(8, 1, 3, 4, num_classes=5), 16),
    "timm/convnext_v2": from_library(
        lambda timm, vision: timm.ConvNeXt(3, 5, depths=[1] * 4, dims=[8] * 4, use_grn=True)
    ),
    "timm/eva": from_library(
        lambda timm, vision: timm.Eva(
            16, 4, 3, 5, embed_dim=16, depth=1, num_heads=2, use_rot_pos_emb=True, swiglu_mlp=True
        ),
        16,
    ),
    "timm/mlp_mixer": from_library(
        lambda timm, vision: timm.MlpMixer(5, 16, patch_size=4, num_blocks=1, embed_dim=16), 16
    ),
    "timm/poolformer": from_library(lambda timm, vision: timm.MetaFormer(3, 5, depths=[1, 1], dims=[8, 8])),
    "timm/resnetv2": from_library(
        lambda timm, vision: timm.ResNetV2([1], channels=[32], stem_chs=32, bottle_ratio=1.0, num_classes=5), 16
    ),
    "torchvision/deeplab_aspp": from_library(segmenter, 8),
    "torchvision/densenet": from_library(lambda timm, vision: vision.DenseNet(4, (2, 1), 8, num_classes=5)),
    "torchvision/efficientnet": from_library(lambda timm, vision: shortened(vision.efficientnet_b0(), features=2), 16),
    "torchvision/mobilenet_v3": from_library(mobilenet_v3, 16),
    "torchvision/shufflenet_v2": from_library(shufflenet, 16),
    "torchvision/squeezenet": from_library(lambda timm, vision: shortened(vision.squeezenet1_1(), features=6)),
    "torchvision/swin": from_library(swin, 16),
}


def observe(run, model, inputs):
    """The outputs, and the gradient of each parameter."""
    outputs = tree_leaves(run(*inputs))
    weights = [((torch.arange(x.numel()) * 7 + 3) % 13 / 8 - 0.5).view(x.shape).to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(model.parameters()), weights, materialize_grads=True)
    return [x.detach() for x in outputs], gradients


def check_architecture(name):
    """The outputs, and all the gradients taken together, are about as near to a float64 run as eager's are."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        model, *inputs = ARCHITECTURES[name]()
        model.requires_grad_()
        ours, wide = copy.deepcopy(model.to(DEVICE)), copy.deepcopy(model).double()
        function = compiled(ours, fallback="allow")
        got, want = observe(function, ours, to_device(inputs)), observe(model, model, to_device(inputs))
        exact = observe(wide, wide, to_device(inputs, widen=True))
    for outputs in zip(got[0], want[0], exact[0], strict=True):
        assert_accurate(*outputs, "an output")
    together = [torch.cat([x.flatten() for x in run[1]]) for run in (got, want, exact)]
    assert_accurate(*together, "the gradient")
    noise = torch.finfo(torch.float32).eps * together[1].abs().max()  # all there is to one that should be zero
    for (parameter, _), mine, eager, true in zip(model.named_parameters(), got[1], want[1], exact[1], strict=True):
        error, allowed = (mine - true).abs().max(), 2 * (eager - true).abs().max() + 1e-3 * true.abs().max() + noise
        assert error <= allowed, f"the gradient of {parameter} is off by {error:.3g}, where {allowed:.3g} is allowed"
    torch.testing.assert_close(dict(ours.named_buffers()), dict(model.named_buffers()))
    return {"status": "passed", "fallbacks": sorted(set(function.report().fallbacks))}


if __name__ == "__main__":
    sys.exit(exit_status(conduct(check_architecture, list(ARCHITECTURES), command_line(__doc__).parse_args())))
