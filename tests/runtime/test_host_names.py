"""The names that host programs use."""

import math
import traceback

import pytest
import torch
from handwritten import DEVICE

from millihenry.runtime.artifact import Artifact
from millihenry.runtime.executable import Executable
from millihenry.runtime.host import operator, raise_faults
from millihenry.runtime.layouts import conform


def run(expression, *args, **constants):
    return Executable(Artifact(f"def run(args, stream):\n    return {expression}\n", (), constants), DEVICE)(list(args))


def test_allocation_and_views():
    table = torch.arange(10, device=DEVICE)[2:]
    empty, zeros, view = run(
        "empty((2, 3), (1, 4), torch.half), zeros(2, torch.int64), view(table, (2,), (3,), 1)", table=table
    )
    assert (empty.shape, empty.stride(), empty.dtype, empty.device) == ((2, 3), (1, 4), torch.half, table.device)
    assert zeros.tolist() == [0, 0] and view.tolist() == [3, 6]


def test_a_call_ignores_autograd_and_autocast():
    x = torch.ones(2, 2, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type):
        product = run("operator('aten.mm.default')(*args)", x, x)
        assert torch.is_grad_enabled() and (x @ x).dtype != torch.float
    assert product.dtype == torch.float and not product.requires_grad


def test_tracebacks_show_the_host_program():
    with pytest.raises(ZeroDivisionError) as caught:
        run("1 / args[0]", 0)
    assert "return 1 / args[0]" in "".join(traceback.format_exception(caught.value))


def test_conform():
    x = torch.arange(6).view(2, 1, 3)
    assert conform(x, (3, 99, 1)) is x and conform(empty := x[:0], (1, 1, 7)) is empty
    windows = torch.arange(4).unfold(0, 3, 1).contiguous()
    for tensor, strides in [(x, (1, 1, 2)), (x[:1].repeat(4, 1, 1), (0, 0, 1)), (windows, (1, 1))]:
        assert torch.equal(conform(tensor, strides), tensor) and conform(tensor, strides).stride() == strides


def test_operators():
    x = torch.ones(2, 2)
    assert operator("aten.addmm.out")(x, x, x, beta=3, out=torch.empty(2, 2)).tolist() == [[5, 5], [5, 5]]
    assert operator("aten.add.Tensor")(x, 1, alpha=2).tolist() == [[3, 3], [3, 3]]
    assert operator("aten.convolution.default")(x[None], x[..., None], None, [1], [0], [1], False, [0], 1).sum() == 8
    assert operator("math.sqrt") is math.sqrt and operator("operator.truediv")(1, 2) == 0.5


@pytest.mark.parametrize("name", ["builtins.eval", "operator.call", "torch.load", "aten.mm", "aten.mm.default._op", ""])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="neither an operator"):
        operator(name)


@pytest.mark.parametrize("name", ["mylib.absent.default", "aten.mm.absent", "aten.mm.overloads"])
def test_a_missing_operator_is_named(name):
    with pytest.raises(LookupError, match=f"{name} is not registered"):
        operator(name)


def test_the_first_fault_is_raised():
    sites = (("a", "here"), ("{index} of {size} in {x}", "at {index}"), ("c", "there"))
    raise_faults(torch.zeros(9, dtype=torch.int64), sites)
    with pytest.raises(IndexError) as caught:
        raise_faults(torch.tensor([0, 0, 0, 1, -7, 5, 1, 9, 9]), sites)
    assert str(caught.value) == "-7 of 5 in {x}\n  at {index}"
