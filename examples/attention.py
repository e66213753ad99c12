"""Sliding-window attention with ALiBi, in plain PyTorch. It becomes one kernel that never stores the scores."""

import torch

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH = 4096 if device == "cuda" else 256
# Triton's interpreter needs a small problem, which is worth fusing only on a small GPU.
options = {} if device == "cuda" else {"target": millihenry.Target(processors=2, bandwidth=1e8)}


def attend(q, k, v, slopes):
    at = torch.arange(q.shape[-2], device=q.device)
    distance = at[:, None] - at
    scores = q @ k.mT * q.shape[-1] ** -0.5 - (slopes[:, None, None] * distance).to(q.dtype)
    return scores.masked_fill((distance < 0) | (distance >= 100), -torch.inf).softmax(-1) @ v


args = *torch.randn(3, 2, 4, LENGTH, 16, device=device).bfloat16(), 0.5 ** torch.arange(1.0, 5.0, device=device)

report = millihenry.explain(attend, *args, **options)
print(report, report.kernels[-1].source, sep="\n")
assert report.temp_bytes < LENGTH * LENGTH

compiled = torch.compile(attend, backend="millihenry", options=options)
torch.testing.assert_close(compiled(*args), attend(*args), atol=2e-2, rtol=2e-2)
