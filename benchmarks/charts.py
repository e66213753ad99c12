"""Draws the results of race.py: bars against the floor for the workloads, and a heat map for the shape sweep.

python benchmarks/charts.py bars docs/kernels.png dense.json sparse.json
python benchmarks/charts.py heat docs/sweep.png sweep.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

COLOURS = {"inductor": "#9aa0a6", "millihenry": "#1a6fb5"}
LONGEST_BAR = 3.0


def bars(rows: dict[str, Any]) -> None:
    rows = {name: row for name, row in rows.items() if row.get("floor")}
    _, axes = plt.subplots(figsize=(8, 1 + 0.3 * len(rows)))
    for shift, (backend, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        ratios = np.array([row[backend].get("us", np.nan) / row["floor"] for row in rows.values()])
        drawn = axes.barh(np.arange(len(rows)) + shift, ratios.clip(max=LONGEST_BAR), 0.4, color=colour, label=backend)
        axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, LONGEST_BAR + 0.3), ylim=(len(rows) - 0.5, -0.5), xlabel="time over the memory floor (cut at 3)")
    axes.set_yticks(range(len(rows)), rows)
    axes.legend(loc="upper right")


def heat(rows: dict[str, Any], backend: str, over: str) -> None:
    """A workload's name is its row's parts and its column, with colons between."""
    table: dict[str, dict[str, float]] = {}
    for name, row in rows.items():
        *parts, length = name.partition("/")[2].split(":")
        base = row["floor"] if over == "floor" else row[over]["us"]
        table.setdefault(", ".join(parts), {})[f"{int(length):,}"] = row[backend]["us"] / base
    ratios = np.array([list(row.values()) for row in table.values()])
    _, axes = plt.subplots(figsize=(10, 1.3 + 0.3 * len(table)))
    highest = 4 if over == "floor" else 1.5
    axes.imshow(ratios, cmap="OrRd", vmin=1, vmax=highest, aspect="auto")
    for (row, column), ratio in np.ndenumerate(ratios):
        colour = "white" if ratio > (1 + 2 * highest) / 3 else "black"
        axes.text(column, row, f"{ratio:.2f}", ha="center", va="center", color=colour)
    axes.set_xticks(range(ratios.shape[1]), next(iter(table.values())))
    axes.set_yticks(range(len(table)), table)
    mean, base_name = np.exp(np.log(ratios).mean()), "the memory floor" if over == "floor" else f"that of {over}"
    axes.set(xlabel="row length" if over == "floor" else "M", title=f"Time over {base_name}; geometric mean {mean:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["bars", "heat"])
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--backend", default="millihenry", help="the one that a heat map shows")
    parser.add_argument("--over", default="floor", help="what it divides by: the floor, or another back end's time")
    args = parser.parse_args()
    rows = {name: row for path in args.results for name, row in json.loads(path.read_text()).items()}
    if args.kind == "bars":
        bars(rows)
    else:
        heat(rows, args.backend, args.over)
    plt.savefig(args.picture, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
