"""Artifacts that were built with no GPU, run on one.

python benchmarks/offline.py build DIR   # on any machine
python benchmarks/offline.py run DIR     # on an H100: beside eager, and beside torch.compile with millihenry
python benchmarks/offline.py decode DIR  # on an H100: exports a 1.1B Llama, and times a token beside torch.compile
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

import millihenry

COMPILER = ("triton", "millihenry.compiler", "millihenry.codegen", "millihenry.ir")
VOCABULARY, POSITIONS = 8192, 512
SHAPES = {"gpt2": (32, POSITIONS), "resnet": (64, 3, 224, 224)}
TARGETS = ["sm_80", "sm_90"]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def make(name):
    torch.manual_seed(0)
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 4, "n_head": 4, "n_embd": 256, "vocab_size": VOCABULARY, "n_positions": POSITIONS}
        model = Logits(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)))
    else:
        from torchvision.models.resnet import BasicBlock, ResNet

        model = ResNet(BasicBlock, [1, 1, 1, 1])
    return model.eval().requires_grad_(False).bfloat16()


def example(name, device):
    torch.manual_seed(1)
    if name == "gpt2":
        return torch.randint(VOCABULARY, SHAPES[name], device=device)
    return torch.randn(SHAPES[name], dtype=torch.bfloat16, device=device)


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in SHAPES:
        start, path = time.perf_counter(), folder / f"{name}.mh"
        model = millihenry.export(make(name), (example(name, "cpu"),), targets=TARGETS, options={"fallback": "error"})
        model.save(path)
        print(f"{path}: {model}, {path.stat().st_size / 1e6:.1f} MB, {time.perf_counter() - start:.0f} s")


def milliseconds(functions, x):
    """The median of interleaved rounds, so that a change in the GPU's clock falls on all alike."""

    def timed(function):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            function(x)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / 20

    rounds = [list(map(timed, functions)) for _ in range(8)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


@torch.no_grad()
def run(folder):
    print(torch.cuda.get_device_name())
    inputs, loaded, results = {name: example(name, "cuda") for name in SHAPES}, {}, {}
    for name, x in inputs.items():
        start = time.perf_counter()
        loaded[name] = millihenry.load(folder / f"{name}.mh", "cuda")
        print(f"{name}: loaded in {time.perf_counter() - start:.2f} s", flush=True)
        results[name] = loaded[name](x)
    imported = [module for module in COMPILER if module in sys.modules]
    print(f"imported to load and run: {', '.join(imported) or 'neither Triton nor the compiler'}", flush=True)
    right = not imported
    for name, x in inputs.items():
        eager = make(name).cuda()
        eager.load_state_dict(loaded[name].state_dict(), strict=False)  # seeds need not agree between machines
        compiled, want = torch.compile(eager, backend="millihenry", fullgraph=True), eager(x)
        ours, jit, plain = milliseconds([loaded[name], compiled, eager], x)
        exact = eager.double()(x.double() if x.is_floating_point() else x)
        error, eagers = ((y - exact).abs().max().item() for y in (results[name], want))
        right &= error <= 2 * eagers + torch.finfo(want.dtype).eps * exact.abs().max().item()
        print(f"{name}: error against float64 {error:.2g} (eager's {eagers:.2g})")
        print(
            f"{name}: {ours:.3f} ms, {ours / jit:.3f} times torch.compile's {jit:.3f} ms; eager {plain:.3f} ms",
            flush=True,
        )
    sys.exit(0 if right else "a result is wrong, or the compiler was imported")


@torch.no_grad()
def decode(folder, layers=22):
    """Both sides replay CUDA graphs, and start with 512 tokens in a cache of 1,024."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from serve import Decoder
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_key_value_heads=4)
    with torch.device("cuda"):
        decoder = Decoder(LlamaForCausalLM(config).bfloat16(), 2 * POSITIONS)
        decoder.prefill(torch.randint(config.vocab_size, (1, POSITIONS)))
        token = torch.randint(config.vocab_size, (1, 1))
    folder.mkdir(parents=True, exist_ok=True)
    millihenry.export(decoder, methods={"decode": {"args": (token,)}}, targets=["sm_90"]).save(folder / "llama.mh")
    loaded = millihenry.load(folder / "llama.mh", "cuda", cuda_graphs=True)
    compiled = torch.compile(decoder.decode, backend="millihenry", mode="reduce-overhead", fullgraph=True)
    agree = sum(torch.equal(loaded.decode(token), compiled(token)) for _ in range(8))
    ours, jit = milliseconds([loaded.decode, compiled], token)
    print(f"a token: {ours:.3f} ms, {ours / jit:.3f} times torch.compile's {jit:.3f} ms; {agree} of 8 tokens agree")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run", "decode"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"build": build, "run": run, "decode": decode}[arguments.action](arguments.folder)
