"""A kernel that assumes contiguous input is kept right by a layout constraint, at no cost in copies."""

import logging

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton

import millihenry

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":  # PyTorch warns at length that it needs a GPU to tell which arguments a kernel writes to
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)


@triton.jit
def sum_rows_kernel(source, target, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    tl.store(target + row, tl.sum(tl.load(source + row * COLUMNS + tl.arange(0, COLUMNS))))


@triton_op("example::sum_rows", mutates_args=())
def sum_rows(x: torch.Tensor) -> torch.Tensor:
    sums = x.new_empty(len(x))
    wrap_triton(sum_rows_kernel)[(len(x),)](x, sums, COLUMNS=x.shape[1])
    return sums


def column_sums(x):
    return sum_rows(x.t() * 2)  # in eager, this product is as transposed as its operand


x = torch.arange(12.0, device=device).view(4, 3)
print(f"{'the right answer':<28}{(x * 2).sum(0).tolist()}")
for layout in (millihenry.Layout.needs_exact_strides, millihenry.Layout.needs_contiguous_strides):
    torch.compiler.reset()
    sums = torch.compile(column_sums, backend="millihenry", options={"triton_kernel_layout": layout})(x)
    print(f"{layout.name:<28}{sums.tolist()}")
assert torch.equal(sums, (x * 2).sum(0))

print("\nThe multiplication writes straight into the contiguous layout:\n")
print(millihenry.explain(column_sums, x, triton_kernel_layout="needs_contiguous_strides"))
