"""A linear layer with 4-bit weights, in plain PyTorch. The kernel unpacks them as it multiplies."""

import torch
import torch.nn.functional as F

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = 64  # weights that share a scale


def quantise(weight):
    groups = weight.unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1) / 7
    codes = ((groups / scales[..., None]).round() + 8).to(torch.uint8).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def int4_linear(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, GROUP)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))


weight = (torch.randn(4096, 1024, device=device) / 32).bfloat16()
args = torch.randn(16, 1024, device=device).bfloat16(), *quantise(weight)

report = millihenry.explain(int4_linear, *args, contractions="generated")
print(report)
assert report.temp_bytes < weight.nbytes / 4  # the weights are never expanded

compiled = torch.compile(int4_linear, backend="millihenry", options={"contractions": "generated"})
torch.testing.assert_close(compiled(*args), int4_linear(*args), atol=2e-2, rtol=2e-2)
