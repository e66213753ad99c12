"""Generates text with a static KV cache, which the compiled decoding step updates in place.

python examples/generate.py                    a tiny Llama with random weights
python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Once upon a time" --tokens 64
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--prompt", default="Once")
parser.add_argument("--tokens", type=int, default=6)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

if args.model:
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    encode, decode = tokenizer.encode, tokenizer.decode
else:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model, encode, decode = AutoModelForCausalLM.from_config(config), lambda text: list(text.encode()), str
model.to(device).eval()


def next_token(tokens, cache):
    return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)


@torch.no_grad()
def generate(step):
    prompt = torch.tensor([encode(args.prompt)], device=device)
    cache = StaticCache(model.config, prompt.shape[1] + args.tokens)
    tokens = [next_token(prompt, cache)]  # prompts vary in length, so only the steps after one are compiled
    while len(tokens) < args.tokens:
        tokens.append(step(tokens[-1], cache))
    return decode(torch.cat([prompt, *tokens], 1)[0].tolist())


print("millihenry:", generate(torch.compile(next_token, backend="millihenry", mode="reduce-overhead", fullgraph=True)))
print("eager:     ", generate(next_token))
