"""The index simplifier and the range analysis, against brute force. MILLIHENRY_EXAMPLES sets how many cases run."""

import itertools
import math
import operator
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from millihenry.ir.index import arithmetic as ix
from millihenry.ir.index.atoms import Axis, FloorDiv, Max, Min, Mod, axes_of, leaves_of, terms, varies
from millihenry.ir.index.ranges import at_most, factor, interval, nonnegative, residue, within
from millihenry.ir.text.notation import index_text
from millihenry.ir.values import Buffer, indirect, load

seeded = settings(
    max_examples=int(os.environ.get("MILLIHENRY_EXAMPLES", 120)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

n, m, z = ix.size("n", 1, hint=3), ix.size("m", 2, 4), ix.size("z", 0, hint=2)
signed = ix.size("signed", None, 2, hint=1)
i, j, k, e = Axis("i", 12), Axis("j", n), Axis("k", 3), Axis("e", z)
flat, triangle = Axis("flat", ix.normal(2 * n * m)), Axis("triangle", k)
start = indirect(load(Buffer("starts", torch.int64, (), ""), []), n + 1)
row = Axis("row", ix.normal(n - start))
SIZES = {n: (1, 2, 3, 5), m: (2, 3, 4), z: (0, 1, 3), signed: (-7, -1, 0, 2)}
LEAVES = (*SIZES, i, j, k, e, flat, triangle, start, row)  # definitions come first
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EXACT = {**ARITHMETIC, "//": operator.floordiv, "%": operator.mod, "min": min, "max": max}
SIMPLIFYING = {**ARITHMETIC, "//": ix.floordiv, "%": ix.mod, "min": ix.minimum, "max": ix.maximum}
ATOMS = {FloorDiv: "//", Mod: "%", Min: "min", Max: "max"}

# Trees of (operation, left, right). A divisor may be zero or negative at some points, which are then left out.
divisors = st.sampled_from(
    [1, 2, 3, 4, 6, 8, 12, n, m, z, ("*", n, m), ("*", 2, n), ("*", 2, m), ("+", n, 1), ("+", k, 1), ("//", m, 2)]
    + [("-", n, 1), ("-", n, start), signed]
)
weights = st.sampled_from([-6, -4, -3, -2, -1, 2, 3, 4, 6, 8, n, m, ("*", n, m), ("*", -1, n)])


def digits(tree, divisor, weight):
    return "+", ("*", ("//", tree, divisor), weight), ("%", tree, divisor)


def grown(trees):
    return st.one_of(
        st.tuples(st.sampled_from(["+", "-"]), trees, trees),
        st.tuples(st.just("+"), st.tuples(st.just("*"), trees, weights), trees),
        st.tuples(st.sampled_from(["//", "%"]), trees, divisors),
        st.tuples(st.sampled_from(["//", "%"]), st.tuples(st.sampled_from(["//", "%"]), trees, divisors), divisors),
        st.tuples(st.sampled_from(["*", "min", "max"]), trees, trees),
        st.builds(lambda tree, divisor: digits(tree, divisor, divisor), trees, divisors),
        st.builds(digits, trees, divisors, divisors),
    )


trees = st.recursive(st.sampled_from(LEAVES) | st.integers(-9, 9), grown, max_leaves=5)


class Unused(Exception):
    """A divisor is not positive."""


def build(tree):
    if not isinstance(tree, tuple):
        return tree
    return ix.normal(SIMPLIFYING[tree[0]](build(tree[1]), build(tree[2])))


def exact(tree, point):
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    left, right = exact(tree[1], point), exact(tree[2], point)
    if tree[0] in ("//", "%") and right <= 0:
        raise Unused
    return EXACT[tree[0]](left, right)


def at(index, point):
    def atom(of):
        return point[of] if of in point else EXACT[ATOMS[type(of)]](at(of.left, point), at(of.right, point))

    return sum(c * math.prod(map(atom, monomial)) for monomial, c in terms(index).items())


def leaves(tree):
    if isinstance(tree, tuple):
        return leaves(tree[1]) | leaves(tree[2])
    return set() if type(tree) is int else set(leaves_of(tree))


def cases(*some):
    """Points of the domain, with each tree's value there: all of them, or an even sample of a large domain."""
    used, points = set().union(*map(leaves, some)), [{}]
    for leaf in filter(used.__contains__, LEAVES):
        points = [{**p, leaf: x} for p in points for x in SIZES.get(leaf) or range(at(leaf.operands[0], p))]
        points = points[:: len(points) // 1500 * 2 + 1]
    for point in points:
        try:
            yield point, *(exact(tree, point) for tree in some)
        except Unused:
            continue


@seeded
@given(trees)
def test_simplifying_keeps_the_value_and_the_facts_hold(tree):
    index = build(tree)
    (low, high), (modulus, rest), positive = interval(index), residue(index), nonnegative(index)
    least, most = ix.extreme(index, False), ix.extreme(index, True)
    assert ix.normal(index) == index
    assert not any(varies(end) for end in (least, most) if end is not None)
    source = compile(index_text(index, lambda leaf: f"leaf{LEAVES.index(leaf)}"), "index", "eval")
    for point, value in cases(tree):
        assert at(index, point) == value, (index, point)
        assert eval(source, {f"leaf{LEAVES.index(leaf)}": x for leaf, x in point.items()}) == value
        assert low <= value <= high, (index, point)
        assert value % modulus == rest if modulus else value == rest, (index, point)
        assert value % factor(index) == 0 if factor(index) else value == 0
        assert value >= 0 or not positive, (index, point)
        assert least is None or at(least, point) <= value, (index, least, point)
        assert most is None or value <= at(most, point), (index, most, point)


@seeded
@given(trees, trees)
def test_no_false_inequality_is_proved(first, second):
    a, b = build(first), build(second)
    values = list(cases(first, second))
    assert not within(a, b) or all(0 <= x < y for _, x, y in values)
    # The strongest false claims are the likeliest to be proved by mistake.
    assert not values or not at_most(a + min(y - x for _, x, y in values) + 1, b)
    assert not values or not at_most(b, a + max(y - x for _, x, y in values) - 1)


@seeded
@given(st.lists(trees, min_size=1, max_size=3))
def test_a_guard_holds_where_its_conditions_do(some):
    conditions = ix.guard(*map(build, some))
    for point, *values in cases(*some):
        assert all(at(condition, point) >= 0 for condition in conditions) == (min(values) >= 0), (conditions, point)


@seeded
@given(trees, trees)
def test_replacing_an_axis_is_composition(outer, inner):
    def composed(tree):
        return (tree[0], *map(composed, tree[1:])) if isinstance(tree, tuple) else position if tree is i else tree

    position, outer = ("%", inner, 12), ("+", outer, ("//", i, 4))
    index = ix.replace(build(outer), lambda leaf: build(position) if leaf is i else leaf)
    for point, value in cases(composed(outer)):
        assert at(index, point) == value, (index, point)


@seeded
@given(st.lists(st.sampled_from([1, 2, 3, 4, n, m, z, n + 1]), min_size=1, max_size=4))
def test_unflatten_gives_row_major_coordinates(shape):
    position, axes = Axis("position", ix.prod(shape)), ix.loops(shape)
    coordinates = ix.unflatten(position, shape)
    for point in ({n: 1, m: 2, z: 1}, {n: 2, m: 3, z: 3}, {n: 3, m: 2, z: 0}):
        for number, expected in enumerate(itertools.product(*(range(at(size, point)) for size in shape))):
            assert tuple(at(c, {**point, position: number}) for c in coordinates) == expected
    axes = tuple(0 if axis.extent == 1 else axis for axis in axes)
    assert ix.unflatten(ix.linearise(axes, ix.dense_strides(shape)), shape) == axes


def test_the_usual_simplifications_are_made():
    assert ix.normal(ix.floordiv(i, 4) * 4 + ix.mod(i, 4)) is i
    assert ix.floordiv(k * n + j, n) is k
    assert ix.mod(k * n + j, n) is j
    assert ix.minimum(j, n) is j
    assert ix.guard(n - 1 - j) == ()
    assert ix.guard(j - n) == ix.NEVER
    assert within(start + row, n)
    assert residue(8 * j + 2) == (8, 2)
    assert interval(2 * i - k) == (-2, 22)


@pytest.mark.parametrize(("bound", "digits"), [(16, 1), (17, 2), (15, 2), (24, 1)])
def test_a_guard_drops_the_low_digits_that_cannot_decide_it(bound, digits):
    high, low = Axis("high", 5), Axis("low", 8)
    for sign in (1, -1):
        (condition,) = ix.guard(sign * (2 * (8 * high + low - bound) + 1))
        assert len(axes_of(condition)) == digits
        for a, b in itertools.product(range(5), range(8)):
            assert (at(condition, {high: a, low: b}) >= 0) == (sign * (2 * (8 * a + b - bound) + 1) >= 0)
