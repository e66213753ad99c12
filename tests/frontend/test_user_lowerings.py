"""What a user's lowering can say with indices, axes and values, and the mistakes that it is told of."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import millihenry
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.extend import Axis, Tensor, Value, apply, cast, const, floordiv, reduce_by, where
from tests.driver.test_export import TARGETS
from tests.support import DEVICE, compiled, ramp

HALF = const(0.5, torch.float32)
SHARED = Axis("k", 4)


@torch.library.custom_op("mh_users::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def forget_lowerings():
    with mock.patch.dict(LOWERINGS):
        yield


def lowered(element, dynamic=False):
    """`same`, compiled to give `element(x, row, column)`."""
    millihenry.lowers(same)(lambda build, x: Tensor(build.result.shape, x.dtype, lambda at: element(x, *at)))
    return compiled(lambda x: same(x * 1), dynamic)


def over(op, extent, term, name="k"):
    axis = Axis(name, extent)
    return reduce_by(op, axis, term(axis))


def grid(x):
    return torch.meshgrid(*(torch.arange(n, device=x.device) for n in x.shape), indexing="ij")


CONDITIONS = [
    lambda i, j, n: i == j,
    lambda i, j, n: i != j,
    lambda i, j, n: (i < j) | (j >= n - 1),
    lambda i, j, n: ~(i >= 0) ^ (1 > j) & (i <= 2),  # noqa: SIM300
    lambda i, j, n: (n == 5) & (abs(i - j) ** 2 > 1),
    lambda i, j, n: (i + j) // -2 % -3 == -(7 // n),
]


@pytest.mark.parametrize("dynamic", [False, True])
def test_comparing_indices_and_sizes_gives_values(dynamic):
    def element(x, i, j):
        return sum(where(test(i, j, x.shape[1]), x[i, j] * 2**k, 0) for k, test in enumerate(CONDITIONS))

    function = lowered(element, dynamic)
    for x in (ramp(*shape).to(DEVICE) for shape in [(4, 5), (3, 7), (1, 1)]):
        want = sum(test(*grid(x), x.size(1)) * x * 2**k for k, test in enumerate(CONDITIONS))
        torch.testing.assert_close(function(x), want)


def test_values_compare_and_mix_with_indices_and_constants():
    def element(x, i, j):
        assert isinstance(x[i, j], Value) and x.shape[0] == 3 and i >= 0 and floordiv(x.shape[1], 2) == 2
        return HALF * where(x[i, j] == x[j % 3, i], cast(i, x.dtype), j) + where(x[i, j] != 4, x[i, -1], HALF * j)

    x = ramp(3, 4).to(DEVICE)
    i, j = grid(x)
    torch.testing.assert_close(
        lowered(element)(x), (x == x[j % 3, i]).mul(i - j).add(j) / 2 + x[i, -1].where(x != 4, j / 2)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_read_past_an_edge_is_zero(dynamic):
    function = lowered(lambda x, i, j: where(j >= 1, x[i, j - 1], -1.0) + x[i + 1, j], dynamic)
    x = ramp(3, 4).to(DEVICE)
    torch.testing.assert_close(function(x), F.pad(x, (1, -1), value=-1) + F.pad(x, (0, 0, -1, 1)))


@pytest.mark.parametrize("name", ["k", "i0", "i1", "r0", "e0", "g1", "at", "chunk", "it's\n"])
def test_axes_stay_apart_whatever_they_are_called(name):
    def element(x, i, j):
        return over("add", 4, lambda a: over("maximum", 4, lambda b: x[i, a] * x[b, j] - x[a, b], name), name)

    x = torch.randn(4, 4, device=DEVICE)
    want = (x[:, None, :, None] * x.t()[None, :, None, :] - x).amax(3).sum(2)
    torch.testing.assert_close(lowered(element)(x), want)


def test_one_axis_may_serve_several_reductions_and_a_length_may_be_an_index():
    def element(x, i, j):
        sums = Tensor([4], x.dtype, lambda at: reduce_by("add", SHARED, x[at[0], SHARED]))
        top = reduce_by("maximum", SHARED, x[i, SHARED])
        total = reduce_by("add", SHARED, apply("exp", x[i, SHARED] - top) * sums[[SHARED]])
        return total + over("add", j - 1, lambda k: x[i, k])

    x = torch.randn(4, 4, device=DEVICE)
    want = (x - x.amax(1, keepdim=True)).exp() @ x.sum(1, keepdim=True) + F.pad(x.cumsum(1), (2, -2))
    torch.testing.assert_close(lowered(element)(x), want)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda x, i, j: x[i, j] if i == j else 0, "TypeError: this condition .* where"),
        (lambda x, i, j: x[i, j] if i else 0, "this condition"),
        (lambda x, i, j: x[i, j] if (i, j) != (0, 0) else 0, "this condition"),
        (lambda x, i, j: x[i, j] if j in (0, 1) else 0, "this condition"),
        (lambda x, i, j: x[i, j] if j in range(2) else 0, "this condition"),
        (lambda x, i, j: x[i, j] if j in {0, 1} else 0, "no set or dict"),
        (lambda x, i, j: x[min(i, j), j], "this condition"),
        (lambda x, i, j: 1 if x[i, j] == 0 else 2, "this condition"),
        (lambda x, i, j: 1 if x[0, 0] == x[0, 1] else 2, "this condition"),
        (lambda x, i, j: 1 if x == 0 else 2, "an element at a time"),
        (lambda x, i, j: [1, 2, 3, 4][j], "no Python number"),
        (lambda x, i, j: i / 2, r"use cast\(index"),
        (lambda x, i, j: cast(j, torch.int32) * 0.5, "cannot hold it"),
        (lambda x, i, j: x[i, 4], "index 4 is out of bounds"),
        (lambda x, i, j: x[i], "takes as many indices"),
        (lambda x, i, j: x[i, SHARED], "the axis 'k' is used outside a reduction"),
        (lambda x, i, j: reduce_by("add", Axis("k", 4), x[i, SHARED]), "the axis 'k' is used outside"),
        (lambda x, i, j: reduce_by("add", SHARED, reduce_by("mul", SHARED, x[SHARED, SHARED])), "an Axis of its own"),
    ],
)
def test_a_mistake_is_an_error_in_the_users_terms(element, message):
    with pytest.raises(Exception, match=message):
        lowered(element)(ramp(4, 4).to(DEVICE))


def test_a_branch_on_a_dynamic_size_leaves_the_call_to_pytorch():
    function, x = lowered(lambda x, i, j: x[i, j] if x.shape[1] == 4 else x[i, 0], True), ramp(3, 4).to(DEVICE)
    assert torch.equal(function(x), x) and function.report().externs == ["mh_users.same.default"]


@pytest.mark.parametrize("compile", [torch.compile, None])
def test_a_lowering_takes_effect_at_once_even_for_an_operator_that_is_decomposed(compile):
    def run(x):
        return (compiled_once or millihenry.export(function, (x,), targets=TARGETS))(x)

    def function(x):
        return F.hardswish(x)

    x, compiled_once = ramp(4).to(DEVICE), compile and compile(function, backend="millihenry")
    torch.testing.assert_close(run(x), function(x))
    millihenry.lowers(torch.ops.aten.hardswish)(lambda build, x: Tensor(x.shape, x.dtype, lambda at: -x[at]))
    assert torch.equal(run(x), -x)


def test_an_operator_that_no_lowering_can_reach_is_refused():
    for operator in (torch.ops.aten.softmax, torch.ops.aten.linear.default):
        with pytest.raises(ValueError, match="turns .* into other operators"):
            millihenry.lowers(operator)
    with pytest.raises(ValueError, match="mutates an argument"):
        millihenry.lowers(torch.ops.aten.sin_)
    millihenry.lowers(torch.ops.aten.add, torch.ops.aten.sum)
