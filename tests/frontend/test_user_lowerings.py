"""What a user's lowering can say with indices, axes and values, and the mistakes that it is told of."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import millihenry
from millihenry.codegen.build import inspect
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.extend import Axis, Tensor, Value, apply, cast, const, floordiv, reduce_by, where
from millihenry.runtime.artifact import Build
from tests.driver.test_export import TARGETS
from tests.support import DEVICE, TINY, compiled, ramp, to_device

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
        (lambda x, i, j: x[i, x[i, j]], "must be an integer, not of torch.float32"),
        (lambda x, i, j: x[i, :2], "cannot be slice"),
        (lambda x, i, j: over("add", cast(x[i, j], torch.int64), lambda k: x[i, k]), "build.checked makes indices"),
        (lambda x, i, j: where(i < j, 1.0, 0.0), r"const\(number, dtype\)"),
        (lambda x, i, j: apply("exp", x), "takes values, indices and numbers, not a Tensor of"),
        (lambda x, i, j: over("sum", 4, lambda k: x[i, k]), "one value by add, mul"),
        (lambda x, i, j: over(lambda a, b: a + b, 4, lambda k: x[i, k]), "takes an identity"),
        (lambda x, i, j: reduce_by(lambda a, b: a[0], SHARED, (x[i, SHARED],) * 2, (0, 0)), "must be a tuple of 2"),
        (lambda x, i, j: reduce_by(lambda a, b: a + x[i, j], SHARED, x[i, SHARED], 0), "only its arguments"),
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


@torch.library.custom_op("mh_users::pair", mutates_args=())
def pair(x: torch.Tensor, other: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x.new_full(shape, 7)


pair.register_fake(lambda x, other, shape: x.new_empty(shape))


def of_two(lower, shape, dynamic=False, **options):
    """`pair`, compiled as `lower(build, x, other)`, with a result of `shape(x, other)`."""
    millihenry.lowers(pair)(lambda build, x, other, _: lower(build, x, other))
    function = compiled(lambda x, other: pair(x, other, shape(x, other)), dynamic, bounds="raise", **options)
    return lambda *args: function(*to_device(args)).cpu(), function.report


def filled(build, element):
    return Tensor(build.result.shape, build.result.dtype, lambda at: element(*at))


WILD = torch.tensor([2, -1, 0, 5, 2**63 - 1, -(2**63), 4, 2, 2**32 + 1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_index_reads_zero_outside_or_is_checked(dynamic):
    def strict(build, x, ids):
        rows = build.checked(ids, x.shape[0])
        return filled(build, lambda i, j: x[rows[i], j])

    x, inside, shape = ramp(5, 3), (WILD >= 0) & (WILD < 5), lambda x, ids: [len(ids), x.size(1)]
    loose, _ = of_two(lambda build, x, ids: filled(build, lambda i, j: x[ids[i], j]), shape, dynamic)
    assert torch.equal(loose(x, WILD), x[WILD * inside] * inside[:, None])
    checking, report = of_two(strict, shape, dynamic)
    assert torch.equal(checking(x, WILD[inside].int()), x[WILD[inside]])
    assert (len(report().kernels), report().checks) == (1, 1)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        checking(x, torch.tensor([0, 5, 1, 1], dtype=torch.int32))


@pytest.mark.parametrize(("combine", "name"), [("add", "sum"), ("maximum", "amax"), (None, "amax")])
def test_a_scatter_drops_what_falls_outside(combine, name):
    def lower(build, x, ids):
        return build.scatter(filled(build, lambda i, j: j), x, lambda at: (ids[at[0]], at[1]), combine)

    x, inside = ramp(9, 3) + 3, (WILD >= 0) & (WILD < 5)
    x[7] = x[0]  # their index repeats
    want = torch.arange(3.0).repeat(5, 1).scatter_reduce(0, WILD[inside, None].expand(-1, 3), x[inside], name)
    for dynamic in (False, True):
        assert torch.equal(of_two(lower, lambda x, ids: [5, x.size(1)], dynamic)[0](x, WILD), want)


def test_a_scatter_whose_order_would_show_is_left_to_the_operator_in_deterministic_mode():
    def lower(build, x, ids):
        return build.scatter(filled(build, lambda i: 0), x, lambda at: ids[at], "add")

    torch.use_deterministic_algorithms(True)
    try:
        assert of_two(lower, lambda x, ids: [2])[0](ramp(9), WILD).tolist() == [7, 7]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"target": TINY}])
def test_a_jagged_extent(options):
    def lower(build, x, offsets):
        ends = build.checked(offsets, x.shape[0] + 1)
        return filled(build, lambda b, d: over("add", ends[b + 1] - ends[b], lambda t: x[ends[b] + t, d]))

    function, _ = of_two(lower, lambda x, offsets: [len(offsets) - 1, x.size(1)], **options)
    x, offsets = ramp(50, 3), [0, 2, 2, 45, 40, 50]  # an empty row, and one that runs backwards
    want = torch.stack([x[a:b].sum(0) for a, b in zip(offsets, offsets[1:], strict=False)])
    assert torch.equal(function(x, torch.tensor(offsets)), want)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"target": TINY}])
def test_scans_of_one_tensor_and_of_tuples(options):
    def lower(build, x, gate):
        _, state = build.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (gate, x), 1, reverse=True)
        peaks = build.scan("maximum", x, -1)
        return filled(build, lambda i, j: state[i, j] + peaks[i, j - 1])

    x, gate, states = torch.randn(2, 70), torch.rand(2, 70), [torch.zeros(2)]
    for step in reversed(range(70)):
        states.insert(0, states[0] * gate[:, step] + x[:, step])
    want = torch.stack(states[:-1], 1) + F.pad(x.cummax(1).values, (1, -1))
    torch.testing.assert_close(of_two(lower, lambda x, gate: x.shape, **options)[0](x, gate), want)


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"target": TINY}])
def test_argmax_and_a_combine_function_of_ones_own(options):
    def two_largest(a, b):
        return apply("maximum", a[0], b[0]), where(
            a[0] > b[0], *(apply("maximum", *p) for p in [(a[1], b[0]), (a[0], b[1])])
        )

    def lower(build, x, other):
        def element(i):
            k = Axis("k", x.shape[1])
            lowest = const(-torch.inf, x.dtype)
            _, second = reduce_by(two_largest, k, (x[i, k], lowest), identity=(-torch.inf, -torch.inf))
            norm = reduce_by(lambda a, b: apply("hypot", a, b), k, x[i, k], identity=0)
            return other[i, reduce_by("argmax", k, x[i, k])] + other[i, reduce_by("argmin", k, x[i, k])] * second / norm

        return filled(build, element)

    x, other = torch.randn(3, 100), ramp(3, 100)
    x[0, [17, 60]] = 9  # the first wins a tie
    best, worst = (other.gather(1, at[:, None])[:, 0] for at in (x.argmax(1), x.argmin(1)))
    want = best + worst * x.topk(2).values[:, 1] / x.norm(dim=1)
    torch.testing.assert_close(of_two(lower, lambda x, other: [len(x)], **options)[0](x, other), want)


def test_a_sum_of_products_reaches_the_tensor_cores():
    def lower(build, x, w):
        def term(i, j, k):
            return cast(abs(x[i, k]), torch.float32) * cast(w[j, k], torch.float32)

        return filled(build, lambda i, j: over("add", x.shape[1], lambda k: term(i, j, k)))

    x, w = (torch.randint(-2, 3, (64, 32)).bfloat16() for _ in range(2))
    function, report = of_two(lower, lambda x, w: [len(x), len(w)], contractions="generated")
    assert torch.equal(function(x, w), x.abs() @ w.T)
    (launch,) = report().kernels
    assert "mma" in inspect(Build(launch.kernel, 90, True)).ptx


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (lambda build, x, ids: build.checked(x, 4), "takes a tensor of integers"),
        (lambda build, x, ids: build.checked(ids[0], 4), "checked takes a millihenry.extend.Tensor"),
        (lambda build, x, ids: build.scatter(x, x, lambda at: at, "sum"), "one of add, mul"),
        (lambda build, x, ids: build.scatter(x, x, lambda at: SHARED), "the axis 'k' is used outside"),
        (lambda build, x, ids: build.scan("add", x, 1), "no dimension 1"),
        (lambda build, x, ids: build.scan(lambda a, b: a, (x, ids), 0), "tensors of one shape"),
        (lambda build, x, ids: build.scan(lambda a, b: a if a > b else b, x, 0), "this condition .* where"),
    ],
)
def test_a_mistake_with_the_builder_is_an_error_in_the_users_terms(lower, message):
    with pytest.raises(Exception, match=message):
        of_two(lower, lambda x, ids: x.shape)[0](ramp(4), WILD)
