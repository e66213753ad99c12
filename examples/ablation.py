"""Drops each pass in turn, and plots the kernels and bytes that a layer's forward and backward then take."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import millihenry


def layer(table, tokens):
    hidden = F.gelu(table[tokens % 16])
    return (hidden.softmax(-1) * hidden).sum(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
args = torch.randn(16, 32, device=device, requires_grad=True), torch.randint(99, (24,), device=device)
passes = millihenry.default_passes()
variants = {"nothing": passes} | {gone.__name__: [step for step in passes if step is not gone] for gone in passes}

kernels, moved = [], []
print(f"{'left out':<20}{'kernels':>8}{'bytes moved':>13}")
for name, kept in variants.items():
    report = millihenry.explain(layer, *args, passes=kept)
    kernels.append(len(report.kernels))
    moved.append(sum(kernel.bytes_moved for kernel in report.kernels))
    print(f"{name:<20}{kernels[-1]:>8}{moved[-1]:>13,}")

figure = Figure(figsize=(9, 5), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
for axes, values, label in [(left, kernels, "kernels"), (right, moved, "bytes moved")]:
    axes.barh(list(variants), values)
    axes.axvline(values[0], color="black", linewidth=1)
    axes.set_xlabel(label)
left.set_ylabel("pass left out")
left.invert_yaxis()
figure.savefig(path := Path(tempfile.mkdtemp(), "ablation.png"))
print(f"wrote {path}")
