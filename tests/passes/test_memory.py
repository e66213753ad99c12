"""Planning memory. The kernels' programs run in a shuffled order, so a write over what another still reads shows."""

import pytest

from millihenry.compiler.passes.free_early import free_early
from millihenry.compiler.passes.memory import plan_memory
from millihenry.compiler.passes.postpone_calls import postpone_calls
from tests.passes.harness import after, homes


@pytest.mark.parametrize(
    ("value", "in_place"),
    [
        ("x[i, j] + 1", True),
        ("x[j, i]", False),
        ("x[i, j] + x[0, j]", False),
        ("x[i, 11 - j]", False),
        ("x[indirect(k[i], below=12), j]", False),
        ("x[i, j] - reduce(add, [x[r, j] * x[i, r] for r in range(12)])", False),
    ],
)
def test_an_input_is_overwritten_only_where_each_element_is_read_by_its_own_writer(value, in_place):
    text = f"""
        def program(x: f32[12, 12], k: i64[12]):
            y = f32[12, 12]
            for i, j in loops(12, 12):
                y[i, j] = {value}
            update(x, y)
            return ()
    """
    assert homes(after([plan_memory], text)) == ({"y": "x"} if in_place else {})


@pytest.mark.parametrize(("second", "in_place"), [("2 * i", True), ("11 - 2 * i", False)])
def test_a_thread_that_writes_several_elements_may_read_any_of_them(second, in_place):
    text = f"""
        def program(x: f32[12, 300]):
            y = f32[12, 300]
            for i, j in loops(6, 300):
                y[2 * i, j] = x[2 * i, j] + x[2 * i + 1, j]
                y[2 * i + 1, j] = x[{second}, j]
            update(x, y)
            return ()
    """
    assert homes(after([plan_memory], text)) == ({"y": "x"} if in_place else {})


@pytest.mark.parametrize(("outputs", "expected"), [("y", {"y": "t"}), ("y, t", {})])
def test_a_scatter_takes_its_base_unless_that_is_still_needed(outputs, expected):
    text = f"""
        def program(x: f32[20], k: i64[3]):
            t = f32[20]
            for i in loops(20):
                t[i] = x[i] * 2
            y = f32[20](base=t)
            for i in loops(3):
                y[indirect(k[i], below=20)] += x[i]
            return {outputs}
    """
    assert homes(after([plan_memory], text)) == expected


def test_an_input_keeps_its_old_value_for_a_later_reader():
    text = """
        def program(x: f32[20]):
            new = f32[20]
            for i in loops(20):
                new[i] = x[i] + 1
            y = f32[20]
            for i in loops(20):
                y[i] = x[19 - i] * new[i]
            update(x, new)
            return y
    """
    assert "x" not in homes(after([plan_memory], text)).values()


def test_storage_that_a_call_may_keep_is_never_reused():
    text = """
        def program(x: f32[20]):
            t = f32[20]
            for i in loops(20):
                t[i] = x[i] + 1
            alias: f32[20] = call(aten.alias.default(t), aliases=True)
            y = f32[20]
            for i in loops(20):
                y[i] = t[i] * 2
            return y, alias
    """
    assert homes(after([plan_memory], text)) == {}


def test_a_call_waits_for_a_neighbour_that_frees_a_large_temporary():
    text = """
        def program(g: f32[16, 64], x: f32[2, 16], w: f32[64, 3]):
            big: f32[2, 64] = call(aten.mm.default(x, g))
            twice = f32[64, 3](strides=(3, 1))
            for i, j in loops(64, 3):
                twice[i, j] = w[i, j] * 2
            small: f32[16, 3] = call(aten.mm.default(g, twice))
            return big, small
    """
    assert [each.writes[0].name for each in after([postpone_calls], text).body] == ["twice", "small", "big"]
    still_needed = text.replace("return big, small", "return big, small, twice")
    assert after([postpone_calls], still_needed).body[0].writes[0].name == "big"


def test_the_last_reader_of_a_large_buffer_runs_early_with_its_fill():
    text = """
        def program(saved: f32[4, 64](donated=True), x: f32[2, 4], k: i64[4]):
            big: f32[2, 2] = call(aten.mm.default(x, view(x, (4, 2), (1, 4), 0)))
            zeros = f32[2]
            for i in loops(2):
                zeros[i] = f32(0.0)
            small = f32[2](base=zeros)
            for i in loops(4):
                small[indirect(k[i], below=2)] += reduce(add, [saved[i, r] for r in range(64)])
            return big, small
    """
    assert [each.writes[0].name for each in after([free_early], text).body] == ["zeros", "small", "big"]
    assert after([free_early], text.replace("(donated=True)", "")).body[0].writes[0].name == "big"
