"""The printer, the parser and the verifier."""

import math
import os
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from millihenry.ir.index.arithmetic import floordiv, minimum, mod, size
from millihenry.ir.index.atoms import Axis
from millihenry.ir.ops import DTYPES, FLOAT8S, OPS, kind
from millihenry.ir.program import Call, Check, Nest, Origin, Program, Store
from millihenry.ir.text.notation import index_text
from millihenry.ir.text.parser import parse
from millihenry.ir.text.printer import to_text
from millihenry.ir.text.syntax import ParseError
from millihenry.ir.values import Apply, Buffer, IRError, Load, Param, apply, bitcast, cast, const, load
from millihenry.ir.verifier import verify
from tests.ir.samples import JAGGED, SAMPLES

seeded = settings(
    max_examples=int(os.environ.get("MILLIHENRY_EXAMPLES", 300)), derandomize=True, database=None, deadline=None
)


def scalars(inputs, values):
    stores = tuple(Store(Buffer(f"y{n}", v.dtype, (), ""), (), (), v) for n, v in enumerate(values))
    return Program(tuple(inputs), (Nest(stores),), tuple(store.buffer for store in stores))


def assert_round_trip(program):
    again = parse(to_text(program))
    assert (again.inputs, again.outputs) == (program.inputs, program.outputs)
    assert [nest.effects for nest in again.nests] == [nest.effects for nest in program.nests]
    assert to_text(again) == to_text(program)
    return again


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_print_as_they_are_written(name):
    assert to_text(parse(SAMPLES[name])) == SAMPLES[name]


def test_every_operation_and_cast_round_trips():
    inputs = [Buffer(f"x_{name}", dtype, (), "") for name, dtype in DTYPES.items()]
    values = []
    for a in (load(buffer, []) for buffer in inputs):
        if a.dtype in FLOAT8S:
            values += [bitcast(a, torch.uint8), bitcast(cast(load(inputs[0], []), torch.uint8), a.dtype)]
            continue
        values += (cast(a, dtype) for dtype in DTYPES.values() if dtype not in FLOAT8S)
        for op, rule in OPS.items():
            if kind(a.dtype) in rule.kinds and (op not in ("tf32", "e4m3") or a.dtype == torch.float32):
                once = cast(apply(op, *[a] * rule.arity), a.dtype)
                values += [apply(op, *[-3] * (rule.arity - 1), once), apply(op, a, *[once] * (rule.arity - 1))]
    assert_round_trip(scalars(inputs, values))


@seeded
@given(st.floats() | st.sampled_from([-0.0, 0.1, math.nan, 5e-324]))
def test_constants_are_exact(number):
    assert_round_trip(scalars([], [const(number, dtype) for dtype in DTYPES.values() if dtype.is_floating_point]))


@seeded
@given(st.text(st.characters()) | st.sampled_from(["f32", "for", "add", "i", "v0", "_", "index", "origin", "range"]))
def test_names_and_messages_stay_text(text):
    n = size(text)
    x, y, i = Buffer(text, torch.int64, (n,), ""), Buffer(text, torch.float32, (n,), ""), Axis("i", n)
    value, origin = load(x, [i]), Origin(text, text)
    nest = Nest((Store(y, (i,), (i,), cast(value, y.dtype)), Check((i,), value, n, 0, text, origin)), (origin,))
    again = assert_round_trip(Program((x,), (nest, Call(text, (text,), ((text, n),), origin=origin)), (y, text)))
    call = again.body[1]
    assert (call.target, call.args, call.kwargs, call.origin) == (text, (text,), ((text, n),), origin)
    assert again.body[0].origins == (origin,)


def test_index_text_is_python():
    n, i = size("n"), Axis("i", 64)
    assert index_text(3 - 2 * floordiv(n, 4)) == "-2 * (n // 4) + 3"
    assert index_text(mod(i + 1, n * n), lambda leaf: leaf.name.upper()) == "(I + 1) % (N * N)"
    assert index_text(-minimum(n, 5)) == "-min(5, n)"


def test_editors_do_not_matter():
    commented = "# é\n" + JAGGED.replace("\n", "  # note\n")
    tabs = JAGGED.replace("    ", "\t")
    mixed = JAGGED.replace("    pooled = ", "\tpooled = ")
    for text in ("\ufeff" + JAGGED.replace("\n", "\r\n"), commented, tabs, mixed):
        assert to_text(parse(text)) == JAGGED


@pytest.mark.parametrize("name", SAMPLES)
def test_text_without_a_marker_is_of_version_1(name):
    assert to_text(parse(SAMPLES[name].removeprefix("version = 2\n"))) == SAMPLES[name]


def nest(*lines, declared="f32[4]"):
    head = f"def program(x: f32[4], k: i64[4], w: f32[n]):\n    y = {declared}\n    for i in loops(4):\n"
    return head + "".join(f"        {line}\n" for line in lines) + "    return y\n"


ERRORS = [
    ("", 1, 1, "no `def program"),
    ("# new\nversion = 3\n<?>", 2, 1, "version 3"),
    ("def program():\n    return ()\nversion = 1", 3, 1, "a second starts here"),
    ("import os", 1, 1, "expected"),
    ("x = '\0'", 1, 6, "not a character"),
    ("n = size(low=3, high=2)", 1, 1, "low <= hint <= high"),
    ("def program(x):\n    return x", 1, 1, "a type"),
    ("def program(x: f32[n // 2]):\n    return x", 1, 1, "size n is not bound"),
    ("def program(x: f32[2]):\n\treturn z", 2, 9, "z is not defined"),
    ("def program(x: f32[2]):\n    return 'é', z", 2, 17, "z is not defined"),
    ("def program(x: f32[2]):\n    y = f32[2]\n    return y", 1, 1, "y is used before it is defined"),
    ("def program(x: f32[2]):\n    x = aten.neg.default(x)\n    return x", 2, 5, "x is written twice"),
    (nest("y[i] = x[i] +"), 4, 22, "invalid syntax"),
    (nest("y[i] = __import__('os')"), 4, 16, "unknown operation"),
    (nest("y[i] = x[9 ** 9 ** 9]"), 4, 23, "no such operator"),
    (nest("y[i] = x[k[i]]"), 4, 18, "indirect"),
    (nest("y[i] = x[i // 0]"), 4, 18, "positive"),
    (nest("y[i] = x[i, i]"), 4, 16, "1 dimensions"),
    (nest("y[i] = x[i] + k[i]"), 4, 16, "one dtype"),
    (nest("y[i] = f32(k[i] * 0.5)"), 4, 20, "does not fit"),
    (nest("a = x[i]", "y[i] = reduce(add, [a * x[i] for i in range(4)])"), 5, 29, "another i"),
    (nest("y[i] = reduce(argmax, [x[t] for t in range(4)])"), 4, 23, "argmax takes"),
    (nest("y[i] = k[i]"), 3, 5, "statement 1, the nest that writes y: it stores torch.int64"),
    (nest("y[i] = y[i]"), 3, 5, "reads y, which it writes"),
    (nest("y[i] = x[i + 1]"), 3, 5, r"i \+ 1 is out of range for dimension 0 of x"),
    (nest("y[i - 1] = x[i]"), 3, 5, "out of range"),
    (nest("y[i] = w[n]"), 3, 5, "out of range"),
    (nest("y[i] += x[i]"), 3, 5, "combine but no base"),
    (nest("y[i] += x[i]", declared="f32[4](base=w)"), 3, 5, "another shape"),
    (nest("y[i] = 0", declared="f32[4](strides=(1, 1))"), 3, 5, "one stride"),
    (nest("for j in range(4):", "    a = x[j]", "y[i] = a"), 3, 5, "no loop binds the axis j"),
    (nest("y[i] = 0", "check(x[i], below=4)"), 3, 5, "takes an integer"),
    (nest("y[i] = 0", declared="f32[4](home=x)"), 1, 1, "x, which is not donated"),
    (nest("y[i] = 0", declared="f32[4](donated=True)"), 1, 1, "not an input"),
    (SAMPLES["pieces"].replace("return swapped", "return x"), 3, 1, "x is still needed"),
    (nest("y[i] = 0").replace("return y", "update(w, y)\n    return ()"), 1, 1, "the updates"),
]


@pytest.mark.parametrize(("text", "line", "column", "reason"), ERRORS, ids=[case[3] for case in ERRORS])
def test_an_error_says_where_and_why(text, line, column, reason):
    with pytest.raises(ParseError, match=reason) as caught:
        parse(text)
    assert str(caught.value).startswith(f"line {line}, column {column}: ")


TOO_LARGE = {
    "length": " " * (2**24 + 1),
    "brackets": nest("y[i] = " + "(" * 5000 + "x[i]" + ")" * 5000),
    "signs": nest("y[i] = " + "-" * 100_000 + "x[i]"),
    "sum": nest("y[i] = x[i]" + " + x[i]" * 100_000),
    "short sum": nest("y[i] = x[i]" + " + x[i]" * 200),
    "digits": nest("y[i] = " + "9" * 100_000),
    "squared number": nest("a = 3", *["a = a * a"] * 100),
    "squared index": nest("a = i + n", *["a = a * a"] * 100),
    "divisions": nest("a = i + n", *["a = (3 * a + i) // n"] * 100),
    "guard": nest("if " + " and ".join(["i < n"] * 99) + ": pass"),
    "loops": nest(f"for {', '.join(f'j{n}' for n in range(99))} in loops({'2, ' * 99}): pass"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_limits(name):
    with pytest.raises(ParseError, match="limit|too many|below 2"):
        parse(TOO_LARGE[name])


def tokens(text):
    return re.findall(r'"(?:\\.|[^"])*"|\w+|\s+|.', text)


VOCABULARY = sorted({token for text in SAMPLES.values() for token in tokens(text)} | {"()", "*x", "None", "1e999", ""})


@seeded
@given(st.sampled_from(sorted(SAMPLES)), st.randoms(use_true_random=True))
def test_any_edit_gives_a_program_or_a_parse_error(name, random):
    parts = tokens(SAMPLES[name])
    for _ in range(random.randint(1, 2)):
        at = random.randrange(len(parts))
        # Most edits swap a word for a word, so that they get past Python's own parser.
        similar = [token for token in VOCABULARY if token[:1].isalnum() == parts[at][:1].isalnum()]
        parts[at] = random.choice(similar + ["()", "None", "x[()]", "(1, 2)", "-1", "1.5", '"a"', "opaque"])
    try:
        text = to_text(parse("".join(parts)))
    except ParseError as error:
        assert 1 <= error.line <= len("".join(parts).split("\n")) and error.column >= 1
    else:
        assert to_text(parse(text)) == text


def test_faults_that_text_cannot_express():
    program = parse(nest("y[i] = x[i]"))
    (store,), x = program.body[0].effects, program.inputs[0]
    (i,) = store.axes
    faults = {
        "outside its combine": replace(store, value=Param(0, torch.float32)),
        "ragged axis t comes before i": replace(store, axes=(Axis("t", i), i)),
        "bound twice": replace(store, axes=(i, i)),
        "size free is not bound": replace(store, axes=(i, Axis("t", size("free")))),
        "has 1 dimensions": replace(store, value=Load(x, (), ())),
        "does not give": replace(store, value=Apply("lt", (store.value, store.value), torch.float32)),
    }
    for reason, effect in faults.items():
        with pytest.raises(IRError, match=reason):
            verify(program.with_body([Nest((effect,))]))
