"""Products of M x K by K x N in bf16, from 1 to 16,384 a side, in all four transpositions, bare and with an epilogue.

python benchmarks/race.py benchmarks/matmul_sweep.py --backends millihenry-library,millihenry --json sweep.json
"""

import functools
import itertools
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

Job = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["Job"]

ROWS = 1, 16, 129, 1024, 4096, 16384
COLUMNS = [  # N, K, and whether each factor is transposed
    (1, 4096, "nt"),
    (4096, 1, "nn"),
    (64, 16384, "tn"),
    (16384, 64, "tt"),
    (768, 768, "nt"),
    (1001, 1001, "nn"),
    *((4096, 4096, layout) for layout in ("nn", "nt", "tn", "tt")),
]
EPILOGUES = {"bare": lambda a, b: a @ b, "bias and GELU": lambda a, b, bias: F.gelu(torch.addmm(bias, a, b))}


def matrix(rows, columns, layout):
    x = torch.randn(rows, columns, dtype=torch.bfloat16) * columns**-0.25
    return x.t().contiguous().t() if layout == "t" else x


def job(epilogue, m, n, k, layout):
    bias = [torch.randn(n, dtype=torch.bfloat16)] * (epilogue != "bare")
    return Job(EPILOGUES[epilogue], (matrix(m, k, layout[0]), matrix(k, n, layout[1]), *bias), flops=2 * m * n * k)


WORKLOADS = {
    f"sweep/{epilogue}:N={n}:K={k}:{layout}:{m}": functools.partial(job, epilogue, m, n, k, layout)
    for epilogue, (n, k, layout), m in itertools.product(EPILOGUES, COLUMNS, ROWS)
}
