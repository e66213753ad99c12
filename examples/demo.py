"""A small function becomes one kernel, and then a pretrained language model runs through millihenry."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import millihenry

MODEL = "distilbert/distilgpt2"
PROMPT = "The capital of France is the city of"
device = "cuda" if torch.cuda.is_available() else "cpu"


def add_and_normalise(x, skip, weight, bias):
    return F.layer_norm(x + skip, weight.shape, weight, bias)


def show_a_kernel():
    arguments = [torch.randn(shape, device=device) for shape in [(64, 768), (64, 768), (768,), (768,)]]
    report = millihenry.explain(add_and_normalise, *arguments)
    print("An addition and a layer norm become this kernel:", *(k.source for k in report.kernels), report, sep="\n\n")


def show_a_model():
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    except OSError as error:
        print(f"\nThe weights of {MODEL} could not be fetched, so that part is skipped.\n{error}")
        return
    print(f"\nCompiling {MODEL}. Its likeliest next tokens after {PROMPT!r}:\n", flush=True)
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
    compiled = torch.compile(model, backend="millihenry", fullgraph=True, options={"fallback": "error"})
    with torch.no_grad():
        ours, eagers = (run(tokens, use_cache=False).logits[0, -1].softmax(-1) for run in (compiled, model))

    def likeliest(chances):
        return [f"{tokenizer.decode(token)!r:<16}{chance:8.4%}" for chance, token in zip(*chances.topk(5), strict=True)]

    for left, right in [("millihenry", "eager"), *zip(likeliest(ours), likeliest(eagers), strict=True)]:
        print(f"{left:<32}{right}")
    torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-6)


if __name__ == "__main__":
    show_a_kernel()
    show_a_model()
