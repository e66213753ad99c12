"""Attention pooling over users' histories: written on padded tensors, and compiled to loops over the real items."""

import torch
import torch.nn.functional as F

import millihenry
from millihenry.jagged import to_padded

device = "cuda" if torch.cuda.is_available() else "cpu"
MAX_LENGTH, WIDTH = 1000, 16


def pool(items, offsets, query):
    scores = to_padded((items * query).sum(-1), offsets, MAX_LENGTH, float("-inf"))
    return (scores.softmax(1)[..., None] * to_padded(items, offsets, MAX_LENGTH)).sum(1)


torch.manual_seed(0)
lengths = torch.tensor([3, 41, 1, 12, 7], device=device)
offsets = F.pad(lengths.cumsum(0), (1, 0))
items = torch.randn(int(offsets[-1]), WIDTH, device=device, requires_grad=True)
query = torch.randn(WIDTH, device=device, requires_grad=True)

pooled = torch.compile(pool, backend="millihenry", fullgraph=True)(items, offsets, query)
expected = torch.stack([(history @ query).softmax(0) @ history for history in items.split(lengths.tolist())])
gradients = [torch.autograd.grad(result.square().sum(), (items, query)) for result in (pooled, expected)]
torch.testing.assert_close((pooled, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)
print("The result and its gradients equal those of a loop over the users.\n")

print(millihenry.explain(pool, items, offsets, query))
print(f"\nThe padded items alone would take {len(lengths) * MAX_LENGTH * WIDTH * 4:,} bytes.")
