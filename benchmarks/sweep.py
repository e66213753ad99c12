"""The shape sweep: seven operators over row lengths from 8 to a million, in two dtypes, at 200 MB or more each.

python benchmarks/race.py benchmarks/sweep.py --backends millihenry --json sweep.json
"""

import functools
import itertools
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

Job = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["Job"]

LENGTHS = 8, 33, 128, 577, 1024, 4096, 12345, 32768, 131072, 1000003
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
INPUT_BYTES = 256e6


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def layer_norm_backward(dy, x, mean, rstd, w):
    return torch.ops.aten.native_layer_norm_backward(dy, x, w.shape, mean, rstd, w, w, [True] * 3)


def backward_arguments(x):
    w = torch.randn_like(x[0])
    _, mean, rstd = torch.native_layer_norm(x, w.shape, w, w, 1e-5)
    return torch.randn_like(x), x, mean, rstd, w


OPERATORS = {
    "softmax": (lambda x: x.softmax(-1), lambda x: (x,)),
    "layer_norm": (layer_norm, lambda x: (x, torch.randn_like(x[0]), torch.randn_like(x[0]))),
    "layer_norm_backward": (layer_norm_backward, backward_arguments),
    "row_sum": (lambda x: x.sum(1), lambda x: (x,)),
    "column_sum": (lambda x: x.sum(0), lambda x: (x,)),
    "cumsum": (lambda x: x.cumsum(1), lambda x: (x,)),
    "transpose_add": (lambda a, b: a + b.t(), lambda x: (x, x.t().contiguous())),
}


def job(operator, dtype, length):
    fn, arguments = OPERATORS[operator]
    rows = -(-int(INPUT_BYTES / DTYPES[dtype].itemsize / length) // 8) * 8
    return Job(fn, arguments(torch.randn(rows, length, dtype=DTYPES[dtype])))


WORKLOADS = {
    f"sweep/{operator}:{dtype}:{length}": functools.partial(job, operator, dtype, length)
    for operator, dtype, length in itertools.product(OPERATORS, DTYPES, LENGTHS)
}
