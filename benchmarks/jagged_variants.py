"""The jagged reductions again, with ten times the padding and with widths that are no power of two.

    python benchmarks/race.py benchmarks/jagged_variants.py --backends millihenry

Each variant of one width has the same data, so `longest_10240` should take the time of `longest_1024`.
"""

import functools
import runpy
from pathlib import Path

import torch

aten = torch.ops.aten
shared = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
ROWS, LONGEST = 8192, 1024


def padded_sum(values, offsets, longest):
    return aten._jagged_to_padded_dense_forward(values, [offsets], [longest]).sum(1)


def padded_softmax(values, offsets, longest):
    dense = aten._jagged_to_padded_dense_forward(values, [offsets], [longest], float("-inf"))
    return aten._padded_dense_to_jagged_forward(dense.softmax(1), [offsets], len(values))


def nested_mean_pool(values, offsets, longest):
    rows = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=longest)
    return rows.tanh().sum(1) / offsets.diff().clamp(min=1)[:, None]


def job(fn, longest, width):
    """No row is longer than LONGEST and the padding is neutral, so eager need pad no further."""
    args = shared["jagged"](ROWS, LONGEST, width)
    return shared["Job"](lambda *args: fn(*args, longest), args, reference=lambda *args: fn(*args, LONGEST))


WORKLOADS = {
    f"{fn.__name__}/longest_{longest}_width_{width}": functools.partial(job, fn, longest, width)
    for fn in (padded_sum, padded_softmax, nested_mean_pool)
    for longest, width in [(LONGEST, 128), (10 * LONGEST, 128), (LONGEST, 96), (LONGEST, 100), (LONGEST, 200)]
}
