"""What eager refuses, compiled code refuses too, and when it runs."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, check, compiled, ramp, to_device

T = torch.tensor
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="eager on CUDA does not refuse it")


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: x.masked_fill(x > 1, -1e9), torch.float16),
        (lambda x: torch.full_like(x, 300), torch.uint8),
        (lambda x: torch.full((5,), 1e39, device=x.device), torch.float32),
        (lambda x: F.pad(x, (1, 1), value=7e4), torch.float16),
        (lambda x: F.threshold(x, 0, -1e9), torch.float16),
        (lambda x: x.softmax(0), torch.int64),
        (lambda x: x.argmax(), torch.bool),
        (lambda x: x.std(), torch.int64),
        (lambda x: F.hardswish(x), torch.int32),
        (lambda x: F.interpolate(x[None, None], 5, mode="linear"), torch.int64),
    ],
)
def test_a_number_or_a_dtype_that_eagers_kernel_refuses(fn, dtype):
    x = ramp(3).to(DEVICE, dtype)
    with pytest.raises(RuntimeError) as eager:
        fn(x)
    with pytest.raises(RuntimeError) as ours:
        compiled(fn, fallback="allow")(x)
    assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))


def test_large_numbers_that_eager_accepts_stay_in_the_kernel():
    def fn(x):
        return x * 1e9, x < 1e9, x.masked_fill(x > 1, -torch.inf), x.to(torch.uint8) + 300

    report = check(fn, T([0.0, 1e-5, 2.0]).half())
    assert len(report.kernels) == 1


@on_cpu
@pytest.mark.parametrize(
    "divide", [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]
)
def test_integer_division_by_zero(divide):
    function = compiled(lambda a, b: divide(a, b))
    assert function(T([7, -7]), T([2, 3])).tolist() == divide(T([7, -7]), T([2, 3])).tolist()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        function(T([7, -7]), T([2, 0]))
    assert compiled(lambda a: divide(a, a.sum()))(T([], dtype=torch.int64)).shape == (0,)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x: F.binary_cross_entropy(x, torch.ones_like(x)), 1.0, 1.01),
        (lambda x: F.binary_cross_entropy(x, torch.ones_like(x)), 0.0, torch.nan),
        (lambda x: F.binary_cross_entropy(torch.ones_like(x), x), 0.0, -0.01),
        (lambda x: torch.bernoulli(x), 1.0, 1.01),
        (lambda x: torch.normal(x, x), 0.0, -1.0),
        (lambda x: F.one_hot(x.long(), 3), 2.0, 3.0),
        (lambda x: F.one_hot(x.long(), 3), 0.0, -1.0),
    ],
)
def test_a_value_outside_the_domain(fn, good, bad):
    function = compiled(fn, bounds="raise")
    function(T([0.5, good], device=DEVICE, requires_grad=True))
    with pytest.raises(RuntimeError, match="should be|out of bounds"):
        function(T([0.5, bad], device=DEVICE, requires_grad=True))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "unused",
    [
        lambda x, i: x[i].sin(),
        lambda x, i: F.cross_entropy(x[:2], i),
        lambda x, i: x.clone().index_add_(0, i, x[:2]),
        lambda x, i: x.clone().__setitem__(i, 1.0),
        lambda x, i: x.clone().t().index_add_(0, i, x[:2]),
        lambda x, i: x.clone()[1].__setitem__(i, 1.0),
    ],
)
def test_a_bad_index_whose_result_is_unused(unused, grad):
    def fn(x, i):
        unused(x, i)
        return x * 2

    function, (x, i) = compiled(fn, bounds="raise"), to_device((ramp(3, 3).requires_grad_(grad), T([0, 2])))
    assert torch.equal(function(x, i), x * 2) and function.report().temp_bytes == 0
    with pytest.raises(IndexError, match="3 is out of bounds"):
        function(x, i + 1)


def test_a_wrong_count_of_selected_rows_whose_result_is_unused():
    def fn(x, y):
        x[x[:, 0] > 0] + y
        return y * 2

    function, (x, y) = compiled(fn), to_device((T([[1.0], [-1], [2], [3]]), ramp(3, 1)))
    assert torch.equal(function(x, y), y * 2)
    with pytest.raises(RuntimeError, match="data-dependent size"):
        function(x.abs(), y)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x, s: x.index_add(1, T([0, 2], device=x.device), s), (3, 2), (1, 2)),
        (lambda x, s: x.index_add(0, T([1], device=x.device), s), (1, 4), ()),
        (lambda x, s: x.index_reduce(1, T([0, 2], device=x.device), s, "amax"), (3, 2), (2, 2)),
        (lambda x, s: x.put(T([0, 2], device=x.device), s), (2,), (3,)),
        (lambda x, s: x.slice_scatter(s, 1, 2), (3, 2), (3, 5)),
        (lambda x, s: x.select_scatter(s, 1, 0), (3,), (5,)),
        (lambda x, s: x.diagonal_scatter(s), (3,), (2,)),
    ],
)
def test_a_source_of_the_wrong_shape(fn, good, bad):
    function, x = compiled(fn, dynamic=True, fallback="allow"), to_device(ramp(3, 4))
    good, bad = (torch.ones(shape, device=DEVICE) for shape in (good, bad))
    assert function(x, good).equal(fn(x, good))
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(x, bad)
    with pytest.raises(eager.type):
        function(x, bad)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_source_that_does_not_fit_a_data_dependent_size(rows):
    def fn(x, repeats, source):
        return x.repeat_interleave(repeats, 0).index_add(1, T([0, 1], device=x.device), source)

    function, (x, good, bad, source) = compiled(fn), to_device((ramp(2, 3), T([rows, 0]), T([2, 1]), ramp(rows, 2)))
    assert function(x, good, source).equal(fn(x, good, source))
    with pytest.raises(RuntimeError, match="another shape|data-dependent size"):
        function(x, bad, source)
