"""What is worked out for one nest is taken over for another only if they differ in nothing but names."""

import pytest

from millihenry.ir.forms import once_per_form
from tests.passes.harness import read


def two_nests(first, second):
    return read(f"""
        def program(a: f32[4], b: f32[4], c: f32[4], wide: f32[8], gaps: f32[4](strides=(2,)), k: i64[4], m: i64[4]):
            y = f32[4]
            for i in loops(4):
                y[i] = {first}
            z = f32[4]
            for i in loops(4):
                z[i] = {second}
            return y, z
    """)


@pytest.mark.parametrize(
    ("first", "second", "calls"),
    [
        ("a[i] - b[3 - i]", "c[i] - a[3 - i]", 1),
        ("reduce(add, [a[r] * b[i] for r in range(4)])", "reduce(add, [b[r] * c[i] for r in range(4)])", 1),
        ("a[indirect(k[i], below=4)]", "b[indirect(k[i], below=4)]", 1),
        ("a[indirect(k[i], below=4)]", "a[indirect(m[i], below=4)]", 2),
        ("a[i] - b[3 - i]", "c[i] - c[3 - i]", 2),
        ("a[i] * b[i] - a[i]", "a[i] * b[i] - b[i]", 2),
        ("a[i] + 1.0", "a[i] + 2.0", 2),
        ("a[i]", "wide[i]", 2),
        ("a[i]", "gaps[i]", 2),
    ],
)
def test_a_function_is_called_once_for_each_form(first, second, calls):
    program, seen = two_nests(first, second), []
    same = once_per_form(lambda nest: seen.append(nest) or nest, program)
    assert [same(nest).effects for nest in program.nests] == [nest.effects for nest in program.nests]
    assert len(seen) == calls


def test_which_buffers_two_nests_share_is_part_of_their_form():
    program = two_nests("a[i] + 1.0", "b[i] + 1.0")
    first, second = program.nests
    shares = once_per_form(lambda one, other: one.reads == other.reads, program)
    assert (shares(first, first), shares(first, second)) == (True, False)
