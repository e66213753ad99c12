"""Exports a language model's prefill and decode into one file, with no GPU, and generates text from that file.

python examples/serve.py export distilbert/distilgpt2 served      on any machine
python examples/serve.py generate served "Once upon a time"       on a GPU, needs neither Triton nor transformers
python examples/serve.py                                          both, for a tiny GPT-2 with random weights
"""

import argparse
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch

import millihenry


class Decoder(torch.nn.Module):
    """Holds the cache as buffers, so that both methods update the same one."""

    def __init__(self, model, capacity):
        from transformers import StaticCache

        super().__init__()
        self.model, self.capacity, self.cache_type = model.eval(), capacity, StaticCache
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.register_buffer("length", torch.zeros((), dtype=torch.int64), persistent=False)
        for name in (f"{kind}_{n}" for n in range(config.num_hidden_layers) for kind in ("keys", "values")):
            self.register_buffer(name, torch.zeros(1, heads, capacity, width, dtype=model.dtype), persistent=False)

    def prefill(self, tokens):
        self.length.zero_()
        return self.decode(tokens)

    def decode(self, tokens):
        cache = self.cache_type(self.model.config, self.capacity)
        if any(cache.is_sliding):
            raise ValueError("this example does not handle a sliding window, whose cache counts its tokens in Python")
        for n, layer in enumerate(cache.layers):
            layer.keys, layer.values = getattr(self, f"keys_{n}"), getattr(self, f"values_{n}")
            layer.cumulative_length, layer.device, layer.is_initialized = self.length.clone(), tokens.device, True
        self.length += tokens.size(1)
        return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)


def export(model, tokenizer, folder, targets, capacity):
    prompt = {1: torch.export.Dim("prompt", min=1, max=capacity - 1)}
    methods = {
        "prefill": {"args": (torch.zeros(1, 4, dtype=torch.int64),), "dynamic_shapes": [prompt]},
        "decode": {"args": (torch.zeros(1, 1, dtype=torch.int64),)},
    }
    compiled = millihenry.export(Decoder(model, capacity), methods=methods, targets=targets)
    folder.mkdir(parents=True, exist_ok=True)
    compiled.save(folder / "model.mh")
    tokenizer.save(str(folder / "tokenizer.json"))
    print(f"{compiled} takes {(folder / 'model.mh').stat().st_size:,} bytes")


def generate(folder, text, count):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = millihenry.load(folder / "model.mh", device, cuda_graphs=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt, capacity = tokenizer.encode(text).ids, model.state_dict()["keys_0"].size(2)
    if not prompt or not 0 < count <= capacity - len(prompt):
        sys.exit(f"the prompt has {len(prompt)} tokens and {count} are wanted, but the cache holds {capacity}")
    tokens = [model.prefill(torch.tensor([prompt], device=device))]
    while len(tokens) < count:
        tokens.append(model.decode(tokens[-1]))
    print(tokenizer.decode(prompt + torch.cat(tokens, 1)[0].tolist()))
    print("imported:", {name: name in sys.modules for name in ("triton", "transformers", "millihenry.compiler")})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command")
    add = commands.add_parser("export").add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("folder", type=Path)
    add("--targets", nargs="+", default=["sm_90"])
    add("--capacity", type=int, default=256, help="of the cache, in tokens")
    add = commands.add_parser("generate").add_argument
    add("folder", type=Path)
    add("prompt")
    add("--tokens", type=int, default=16)
    args = parser.parse_args()

    if args.command == "generate":
        generate(args.folder, args.prompt, args.tokens)
    elif args.command == "export":
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
        export(model, tokenizer.backend_tokenizer, args.folder, args.targets, args.capacity)
    else:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        config = GPT2Config(vocab_size=26, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(ord("a") + n): n for n in range(26)}, []))
        target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "sm_90"
        with tempfile.TemporaryDirectory() as folder:
            export(GPT2LMHeadModel(config), letters, Path(folder), [target], capacity=16)
            generate(Path(folder), "once", 3)


if __name__ == "__main__":
    main()
