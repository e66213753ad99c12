"""Pretrained BERT, ResNet-18 and Whisper-tiny give eager's predictions. It downloads about 650 MB of weights."""

import sys

import torch

from tests.conformance.campaign import command_line, conduct, exit_status
from tests.support import DEVICE, compiled, to_device


def bert():
    from transformers import AutoTokenizer, BertForMaskedLM

    name = "google-bert/bert-base-uncased"
    model, tokenizer = BertForMaskedLM.from_pretrained(name).to(DEVICE), AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["The capital of France is [MASK].", "Cats chase [MASK]."], padding=True, return_tensors="pt")
    arguments = batch.input_ids, batch.attention_mask
    masked = batch.input_ids == tokenizer.mask_token_id
    return lambda *args: model(*args).logits, arguments, lambda best: tokenizer.decode(best[masked])


def resnet18():
    import timm
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(DEVICE)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photograph = prepare(Image.open(get_sample_data("grace_hopper.jpg")))
    return model, (photograph[None],), lambda best: timm.data.ImageNetInfo().index_to_description(int(best))


def whisper():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    name = "openai/whisper-tiny"
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
    seconds = torch.arange(48000) / 16000
    siren = torch.sin(2 * torch.pi * (600 * seconds + 40 * torch.sin(2 * torch.pi * seconds)))
    features = processor(siren.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    transcript = model.generate(features, language="en", max_new_tokens=6, return_dict_in_generate=True)["sequences"]
    model.to(DEVICE)

    def next_tokens(features, tokens):
        return model(features, decoder_input_ids=tokens, use_cache=False).logits

    return next_tokens, (features, transcript), lambda best: processor.tokenizer.decode(best[0])


MODELS = {"bert": bert, "resnet18": resnet18, "whisper": whisper}


@torch.no_grad()
def check_model(name):
    function, arguments, describe = MODELS[name]()
    got, want = compiled(function)(*to_device(arguments)), function(*to_device(arguments))
    assert torch.equal(got.argmax(-1), want.argmax(-1))
    torch.testing.assert_close(got.softmax(-1), want.softmax(-1), rtol=0, atol=1e-3)
    print(f"{name} predicts {describe(got.argmax(-1).cpu())!r}", flush=True)
    return {"status": "passed"}


if __name__ == "__main__":
    sys.exit(exit_status(conduct(check_model, list(MODELS), command_line(__doc__).parse_args())))
