"""A strided view that is really a slice computes only that slice, and overlapping windows need no atomics."""

import torch

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"


def second_half(x):
    rows, columns = x.shape
    return x.exp().as_strided((rows, columns // 2), (columns, 1), columns // 2) + 1


def window_energy(x):
    return x.unfold(1, 8, 4).square().sum(-1)


x = torch.randn(16, 64, device=device)
report = millihenry.explain(second_half, x)
print(f"The input has {x.nbytes:,} bytes. Half of them are read, and as many written:\n\n{report}\n\n{report.ir}")
torch.testing.assert_close(torch.compile(second_half, backend="millihenry")(x), second_half(x))

x.requires_grad_()
backward = millihenry.explain(window_energy, x).kernels[-1]
print(f"In the gradient, each element collects from the windows that hold it:\n\n{backward.source}")
compiled = torch.compile(window_energy, backend="millihenry")
torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (compiled, window_energy)))
