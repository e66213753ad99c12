"""Tensors of more than 2**31 elements, grids past 65,535, and inputs that lose their alignment. These need a GPU."""

import pytest
import torch

from tests.support import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

WIDTH = 1 << 16
ROWS = (1 << 15) + 3  # so that there are just over 2**31 elements

PROGRAMS = {
    "pointwise": lambda x: x + 1,
    "transposed": lambda x: x.t().contiguous(),
    "rows": lambda x: x.amax(1),
    "columns": lambda x: x.amin(0),
    "everything": lambda x: x.argmax(),
    "row scan": lambda x: x.cumsum(1, dtype=torch.int8),
    "column scan": lambda x: x.cumsum(0, dtype=torch.int8),
    "gather": lambda x: x.flatten()[x.numel() - 1 - x[-1].long().abs() * 1001],
}


def ramp(rows):
    x = torch.randint(-100, 100, (rows, WIDTH), dtype=torch.int8, device="cuda")
    x[-1, -2], x[-1, 5] = 120, -120  # only the elements past 2**31 decide these results
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_more_elements_than_32_bits_can_count(dynamic):
    small, large = ramp(96), ramp(ROWS)
    for name, fn in PROGRAMS.items():
        function = compiled(fn, dynamic)
        for x in [small, large] if dynamic else [large]:
            assert torch.equal(function(x), fn(x)), name
        assert len(function.graphs) == 1, f"{name} was compiled again"
    del small, large, x
    torch.cuda.empty_cache()


def test_one_scan_over_more_elements_than_32_bits_can_count():
    x = ramp(ROWS)
    rows = x.cumsum(1, dtype=torch.int8)
    rows += (rows[:, -1].cumsum(0, dtype=torch.int8) - rows[:, -1])[:, None]
    assert torch.equal(compiled(lambda x: x.flatten().cumsum(0, dtype=torch.int8))(x), rows.flatten())
    del x, rows
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(70_000, 3, 40), (3, 70_000, 40), (5, 2, 70_000 * 64)])
def test_more_than_65535_programs_along_any_dimension(shape):
    x = torch.randint(99, shape, device="cuda", dtype=torch.int32)
    for fn in (lambda x: x.transpose(0, 2).contiguous() + 1, lambda x: x - x.amax(1, keepdim=True)):
        assert torch.equal(compiled(fn)(x), fn(x))


@pytest.mark.parametrize("width", [1024, 577])
def test_an_input_that_loses_its_alignment(width):
    def fn(x):
        return x - x.amax(1, keepdim=True), x.cumsum(0, dtype=x.dtype)

    storage, function = torch.randint(9, (64 * width + 8,), device="cuda").half(), compiled(fn)
    for offset in (0, 1, 4, 0):
        x = storage[offset : offset + 64 * width].view(64, width)
        assert all(map(torch.equal, function(x), fn(x)))
