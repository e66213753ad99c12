"""Random values: substitution captures nothing, and text gives the same objects back."""

import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from millihenry.ir.folds import reduce_by, scan, simple
from millihenry.ir.index import arithmetic as ix
from millihenry.ir.index.atoms import Axis
from millihenry.ir.interpreter import interpret
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.rewrite import substitute
from millihenry.ir.text.parser import parse
from millihenry.ir.text.printer import to_text
from millihenry.ir.values import Buffer, apply, const, holds, index_value, indirect, load, where

seeded = settings(
    max_examples=int(os.environ.get("MILLIHENRY_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

N = 3
x, y = Buffer("x", torch.int64, (N, N), ""), Buffer("y", torch.int64, (N, N), "")
DATA = torch.tensor([[2, -1, 0], [1, 5, -3], [0, 2, 1]])
NAMES = ["i", "r0", "r1"]  # the last two are also what folds call their axes


def position(draw, axes, depth):
    a, b = draw(st.sampled_from(axes)), draw(st.sampled_from(axes))
    if depth and draw(st.integers(0, 3)) == 0:
        return indirect(value(draw, axes, depth - 1), N, draw(st.sampled_from([0, N])))
    return draw(st.sampled_from([a, N - 1 - a, ix.mod(a + b, N), ix.floordiv(a + b, 2), ix.maximum(a, b)]))


def value(draw, axes, depth):
    form = draw(st.sampled_from(["fold", "fold", "binary", "shared", "guarded", "index"])) if depth else "load"
    if form == "load":
        return load(x, [position(draw, axes, 0), position(draw, axes, 0)])
    at = position(draw, axes, depth - 1)
    if form == "fold":
        axis = Axis(f"t{depth}", ix.normal(draw(st.sampled_from([N, N, at + 1]))))
        body = value(draw, [*axes, axis], depth - 1) * (index_value(axis) + 1)
        if draw(st.booleans()):
            return reduce_by("add", axis, body)
        return scan(simple("add", torch.int64), axis, [body], at, draw(st.booleans()))[0]
    inner = value(draw, axes, depth - 1)
    if form == "guarded":
        return where(holds(ix.guard(at - 1)), load(x, [at - 1, axes[0]], ix.guard(at - 1)), inner)
    other = {"shared": -inner, "index": index_value(at)}.get(form)
    op = draw(st.sampled_from(["add", "sub", "mul", "bit_xor", "bit_and", "maximum"]))
    return apply(op, value(draw, axes, depth - 1) if other is None else other, inner)


def table(axes, element):
    return Program((x,), (Nest((Store(y, axes, axes, element),)),), (y,))


def run(program):
    return interpret(program, [DATA], None)[0]


axis_pairs = st.permutations(NAMES).map(lambda names: (Axis(names[0], N), Axis(names[1], N)))


@seeded
@given(st.data(), axis_pairs, axis_pairs)
def test_substitution_is_composition(data, old, new):
    original = value(data.draw, list(old), 3)
    index = [position(data.draw, list(new), 2) for _ in old]
    expected = run(table(old, original))[tuple(run(table(new, index_value(at))) for at in index)]
    assert torch.equal(run(table(new, substitute(original, dict(zip(old, index, strict=True))))), expected)


@seeded
@given(st.data(), axis_pairs)
def test_text_gives_the_same_value_back(data, axes):
    program = table(axes, value(data.draw, list(axes), 4))
    text = to_text(program)
    assert parse(text).body[0].effects == program.body[0].effects, text
    assert to_text(parse(text)) == text


def test_equal_reductions_are_one_object():
    i, s, t = (Axis(name, N) for name in "ist")
    assert reduce_by("add", s, load(x, [i, s])) is reduce_by("add", t, load(x, [i, t]))


def test_text_is_linear_in_a_shared_graph():
    i, j, t = (Axis(name, N) for name in ("i", "j", "r0"))
    shared = load(x, [i, t])
    for _ in range(500):
        shared = shared * shared + 1
    total = sum((reduce_by("add", t, shared + k) for k in range(20)), const(0, torch.int64))
    program = table((i, j), total)
    text = to_text(program)
    assert len(text) < 600 * 60
    assert parse(text).body[0].effects == program.body[0].effects
