"""Small matrix products through cuBLASLt. Without a GPU, a stand-in follows its documentation on CPU memory."""

import ctypes
import itertools

import pytest
import torch
import torch.nn.functional as F

from millihenry.runtime import products
from tests.support import DEVICE, check, compiled


class StandInLibrary:
    def __init__(self):
        self.objects = [None]
        self.cublasLtCreate = self.cublasLtMatmulPreferenceCreate = self.cublasLtMatmulDescCreate = self.create
        self.cublasLtMatrixLayoutCreate = self.create
        self.cublasLtMatmulPreferenceSetAttribute = self.cublasLtMatmulDescSetAttribute

    def __getattr__(self, destroy):
        return lambda handle: 0

    def create(self, handle, *args):
        handle._obj.value = len(self.objects)
        self.objects.append({"args": [getattr(arg, "value", arg) for arg in args]})

    def cublasLtMatmulDescSetAttribute(self, handle, attribute, value, size):
        self.objects[handle.value][attribute] = value._obj.value

    def cublasLtMatmulAlgoGetHeuristic(self, *args):
        args[-1]._obj.value, args[-2]._obj.workspace_bytes = 1, 64

    def cublasLtMatmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        def matrix(address, kind, rows, columns, step):
            assert step >= rows
            memory = (ctypes.c_int16 * (step * (columns - 1) + rows)).from_address(address)
            dtype = {2: torch.float16, 14: torch.bfloat16}[kind]
            return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, step))

        pairs, settings = ((a, a_layout), (b, b_layout), (d, d_layout)), self.objects[operation.value]
        a, b, d = (matrix(at.value, *self.objects[layout.value]["args"]) for at, layout in pairs)
        bias = matrix(settings[8], self.objects[d_layout.value]["args"][0], len(d), 1, len(d)) if 7 in settings else 0
        d.copy_((a.t() if settings[3] else a).float() @ (b.t() if settings[4] else b).float() + bias)


@pytest.fixture
def library(monkeypatch):
    if DEVICE.type == "cpu":
        stand_in = StandInLibrary()
        monkeypatch.setattr(products, "_library", lambda: stand_in)
        monkeypatch.setattr(products, "_handle", lambda device: None)


def integers(*shape, dtype):
    return torch.randint(-1, 2, shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 64, 8), (24, 40, 16), (128, 768, 256), (8, 4096, 64)])
def test_every_layout(library, monkeypatch, dtype, m, k, n):
    def layouts(rows, columns):
        wide = integers(rows + 1, columns + 8, dtype=dtype)
        return [wide[1:, :columns], *[integers(columns, rows, dtype=dtype).t()] * (rows % 8 == 0)]

    monkeypatch.setattr(products.Product, "through_aten", lambda *args: pytest.fail("cuBLASLt refused"))
    for a, b, biased in itertools.product(layouts(m, k), layouts(k, n), (False, True)):
        views = [(tuple(x.shape), x.stride(), x.storage_offset()) for x in (a, b)]
        run = products.Product(a.device, dtype, *views, biased)._plan()
        for bias in [integers(n, dtype=dtype) for _ in range(2)] if biased else [None]:
            want = (a.double() @ b.double() + (bias if biased else 0)).to(dtype)
            assert torch.equal(run(0, a._base, b._base, bias), want)


def test_unaligned_operands_go_through_pytorch(library):
    a, b = integers(65, dtype=torch.half)[1:].view(8, 8), integers(8, 8, dtype=torch.half)
    run = products.Product(a.device, a.dtype, *[((8, 8), (8, 1), 0)] * 2, False)._plan()
    assert torch.equal(run(0, a, b), a @ b)


def test_compiled_code_uses_it_where_rows_are_aligned():
    def fn(x, weight, bias):
        return (
            F.linear(x, weight, bias),
            x[0, 8:] @ weight.t(),
            x[0] @ weight[:5].t(),
            x[0].float() @ weight.float().t(),
        )

    args = [integers(*shape, dtype=torch.bfloat16) for shape in [(2, 16, 24), (8, 24), (8,)]]
    check(fn, *args, grad=True)
    function = compiled(fn)
    function(*args)
    (graph,) = function.graphs.values()
    assert graph.artifact.host.count(".run(stream") == 2
