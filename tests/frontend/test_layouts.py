"""Custom operators and users' Triton kernels get the strides that they ask for."""

import types

import pytest
import torch
import triton
import triton.language as tl
from torch.library import custom_op, triton_op, wrap_triton

from millihenry import Layout
from tests.support import DEVICE, check, compiled, ramp, to_device

SEEN = []


def spies(layout):
    """A functional and a mutating operator with a layout's tag, or none, which note the strides that they get."""
    name, tags = ("untagged", []) if layout is None else (layout.name, [getattr(torch.Tag, layout.name)])

    @custom_op(f"millihenry_layouts::double_{name}", mutates_args=(), tags=tags)
    def double(x: torch.Tensor) -> torch.Tensor:
        SEEN.append(x.stride())
        return (x * 2).contiguous()

    @custom_op(f"millihenry_layouts::bump_{name}", mutates_args=["x"], tags=tags)
    def bump(x: torch.Tensor, by: float) -> None:
        SEEN.append(x.stride())
        x.add_(by)

    double.register_fake(lambda x: x.new_empty(x.shape))
    return double, bump


SPIES = {layout: spies(layout) for layout in (None, *Layout)}


def strides_seen(function, *args, **options):
    check(function, *args, **options)
    SEEN.clear()
    compiled(function, **options)(*to_device(args))
    return SEEN.copy()


def spied_on(double, bump):
    def function(x):
        y, z = x.t() + 1, x + 2
        bump(y, 1.0)
        bump(z[:, 1:5:2], 2.0)
        bump(x[1:].t(), 3.0)
        return double(y), double(z[:, 1::2]), double(y[:1].expand(2, 4))

    return function


EXACT = sorted([(1, 6), (6, 2), (1, 6), (1, 6), (6, 2), (0, 6)])
CONTIGUOUS = sorted([(4, 1), (2, 1), (3, 1), (4, 1), (3, 1), (4, 1)])


@pytest.mark.parametrize(
    ("tag", "option", "expected"),
    [
        (None, "needs_exact_strides", EXACT),
        (None, "needs_fixed_stride_order", EXACT),
        (None, "needs_contiguous_strides", CONTIGUOUS),
        (Layout.needs_contiguous_strides, "needs_exact_strides", CONTIGUOUS),
        (Layout.needs_exact_strides, "needs_contiguous_strides", EXACT),
    ],
)
def test_an_operators_tag_wins_over_the_option(tag, option, expected):
    assert sorted(strides_seen(spied_on(*SPIES[tag]), ramp(4, 6), custom_op_layout=option)) == expected


@pytest.mark.parametrize("tag", Layout)
def test_every_layout_gives_eagers_results_for_any_size(tag):
    check(spied_on(*SPIES[tag]), ramp(4, 6), dynamic=True, also=[(ramp(4, 9),)])


def test_the_producer_writes_straight_into_the_layout():
    double, _ = SPIES[Layout.needs_contiguous_strides]
    report = check(lambda x: double((x + 1).t()), ramp(4, 6))
    assert (len(report.kernels), report.temp_bytes) == (1, 4 * 6 * 4)
    assert report.externs == ["millihenry_layouts.double_needs_contiguous_strides.default"]


def test_a_view_of_an_input_with_gaps_is_copied_out_and_back():
    _, bump = SPIES[Layout.needs_contiguous_strides]
    check(lambda x: bump(x[1:].t()[:2], 3.0), ramp(8, 6)[::2, 1:4])


ADDRESSES = []


@custom_op("millihenry_layouts::negate", mutates_args=["tensors", "absent"])
def negate(tensors: list[torch.Tensor], absent: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    ADDRESSES[:] = [x.neg_().data_ptr() for x in tensors]
    return tensors[0].sum(), tensors[-1].amax()


negate.register_fake(lambda tensors, absent: (tensors[0].new_empty(()), tensors[0].new_empty(())))


def test_a_mutated_input_is_not_cloned():
    x = ramp(4, 6).to(DEVICE)
    compiled(lambda x: negate([x], None))(x)
    assert [x.data_ptr()] == ADDRESSES and torch.equal(x.cpu(), -ramp(4, 6))


def test_the_old_value_of_a_mutated_argument_survives():
    def function(x):
        y = x + 1
        old = y.clone()
        return *negate([y[:1], y[2:], x], None), old * y

    check(function, ramp(4, 6))


LOG = []


@custom_op("millihenry_layouts::log", mutates_args=())
def log(x: torch.Tensor) -> None:
    LOG.append((x.sum().item(), x.stride()))


log.register_fake(lambda x: None)
torch._higher_order_ops.effects._register_effectful_op(log, torch._higher_order_ops.effects._EffectType.ORDERED)


def test_effects_keep_their_order():
    def function(x):
        log(x.t() * 2)
        log(x)
        log(x)
        return x + 1

    LOG.clear()
    compiled(function)(ramp(2, 3).to(DEVICE))
    assert LOG == [(42, (1, 3)), (21, (3, 1)), (21, (3, 1))]


@triton.jit
def add_position(source, target, count, BLOCK: tl.constexpr):
    """Takes both tensors to be contiguous."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = position < count
    tl.store(target + position, tl.load(source + position, inside) + position, inside)


tuned = triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])(add_position)


def launched(kernel, x, **constants):
    result = x.new_empty(x.shape)
    kernel[lambda settings: (triton.cdiv(x.numel(), settings["BLOCK"]),)](x, result, x.numel(), **constants)
    return result


@triton_op("millihenry_layouts::positioned", mutates_args=())
def positioned(x: torch.Tensor) -> torch.Tensor:
    return launched(wrap_triton(add_position), x, BLOCK=8)


KERNELS = {
    "plain": lambda x: launched(add_position, x, BLOCK=8),
    "autotuned": lambda x: launched(tuned, x),
    "triton_op": positioned,
}


@pytest.fixture
def traceable_kernels(monkeypatch):
    """PyTorch traces a kernel, and finds what it writes to, only if Triton has a GPU to compile for."""
    if DEVICE.type == "cpu":
        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        driver = types.SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None)
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_the_constraint_is_what_keeps_a_kernel_right(traceable_kernels, kernel, dynamic):
    x = ramp(4, 5).to(DEVICE)
    positions = torch.arange(20, device=DEVICE).view(5, 4)

    def run(layout):
        function = compiled(lambda x: kernel(x.t() * 2) + 1, dynamic, triton_kernel_layout=layout)
        result = function(x)
        assert function.report().externs == ["add_position"]
        return result

    assert torch.equal(run("needs_contiguous_strides"), x.t() * 2 + positions + 1)
    # As in eager, the kernel reads the transposed product in the order of its memory.
    assert torch.equal(run("needs_exact_strides"), x.view(5, 4) * 2 + positions + 1)


def test_a_kernel_that_writes_to_a_view_of_an_input(traceable_kernels):
    def function(x):
        add_position[(1,)](x[0], x[1], 5, BLOCK=8)
        return x.sum(1)

    x = ramp(3, 5).to(DEVICE)
    assert compiled(function)(x).tolist() == [15, 25, 65]
    assert x[1].tolist() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.view(-1), lambda x: x[1], lambda x: x[1:].view(-1), lambda x: x.t()]
)
def test_a_kernel_updates_a_view_where_it_lies(traceable_kernels, view):
    def function(x):
        add_position[(1,)](view(x), view(x), view(x).numel(), BLOCK=16)

    x, want = ramp(3, 5).to(DEVICE), ramp(3, 5)
    count = view(want).numel()
    view(want).as_strided((count,), (1,)).add_(torch.arange(count))
    update = compiled(function)
    update(x)
    assert torch.equal(x.cpu(), want)
    assert (update.report().kernels, update.report().temp_bytes) == ([], 0)


def test_a_kernel_fills_an_output_through_a_view_without_a_copy(traceable_kernels):
    def function(x):
        result = torch.empty_like(x)
        add_position[(1,)](x.view(-1), result.view(-1), x.numel(), BLOCK=16)
        return result

    fill = compiled(function)
    assert torch.equal(fill(ramp(3, 5).to(DEVICE)).cpu(), 2 * ramp(3, 5) - 1)
    assert (fill.report().kernels, fill.report().temp_bytes) == ([], 0)


def test_a_view_keeps_its_old_values_for_those_that_read_them(traceable_kernels):
    def function(x):
        y = x * 2
        old = y.clone()
        add_position[(1,)](x, y[1], 5, BLOCK=8)
        return y - old, y[1] + 1

    difference, row = compiled(function)(ramp(3, 5).to(DEVICE))
    assert difference.tolist() == [[0] * 5, [-11] * 5, [0] * 5] and row.tolist() == [2, 4, 6, 8, 10]


def test_effects_run_in_the_forward_of_a_training_graph():
    LOG.clear()
    x = ramp(2, 3).to(DEVICE).requires_grad_()
    compiled(lambda x: (log(x.detach() * 2), x * x)[1])(x).sum().backward()
    assert LOG == [(42, (3, 1))] and torch.equal(x.grad, 2 * x)
