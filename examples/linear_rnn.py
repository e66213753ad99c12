"""Trains a small gated linear RNN to predict the next byte of Python's own reference manual.

The recurrence `h[t] = keep[t] * h[t-1] + (1 - keep[t]) * value[t]` is one fused scan, and so is its gradient.
"""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"
# On CPU the kernels run in Triton's interpreter, so the run is tiny.
BATCH, LENGTH, WIDTH, STEPS = (32, 256, 256, 300) if device == "cuda" else (4, 32, 32, 30)


def compose(earlier, later):
    """Each step is the map `h -> a * h + b`, and composing such maps is associative."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


class LinearRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, WIDTH)
        self.gates = nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, text):
        x = self.embed(text[:, :-1])
        gate, value = self.gates(x).chunk(2, -1)
        keep = gate.sigmoid()
        _, states = millihenry.associative_scan(compose, (keep, (1 - keep) * value), dim=1)
        return F.cross_entropy(self.head(x + F.gelu(states)).flatten(0, 1), text[:, 1:].flatten())


torch.manual_seed(0)
corpus = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")), device=device)
windows = corpus.unfold(0, LENGTH + 1, 1)
model = torch.compile(LinearRNN().to(device), backend="millihenry", fullgraph=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02 if device == "cpu" else 0.003)

losses = []
for step in range(STEPS):
    loss = model(windows[torch.randint(len(windows), (BATCH,))])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % (STEPS // 10) == 0:
        print(f"step {step:3}  loss {losses[-1]:.3f}")
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
assert losses[-1] < 0.8 * losses[0]
