"""The passes that decide what is stored and what shares a kernel: prune, inline, fuse and layouts."""

import pytest

from millihenry.compiler.passes.fusion.fuse import fuse
from millihenry.compiler.passes.inline import inline
from millihenry.compiler.passes.layouts import assign_layouts
from millihenry.compiler.passes.prune import prune
from millihenry.compiler.passes.skip_copies import skip_copies
from millihenry.compiler.passes.unroll_folds import unroll_folds
from millihenry.schedule.target import Target
from tests.passes.harness import after, checks, written


def test_prune_keeps_checks_and_impure_calls():
    text = """
        def program(x: f32[4], k: i64[4]):
            unused = f32[4]
            for i in loops(4):
                unused[i] = x[indirect(k[i], below=4)]
                check(k[i], below=4)
            pure: f32[4] = aten.neg.default(unused)
            impure: f32[4] = call(aten.neg.default(x), pure=False)
            return x
    """
    program = after([prune], text)
    assert written(program) == [[], ["impure"]]
    assert len(checks(program)) == 1


def two_nests(first, second, shape="6, 8", outputs="y"):
    return f"""
        def program(x: f32[6, 8], k: i64[6, 8]):
            t = f32[6, 8]
            for i, j in loops(6, 8):
                t[i, j] = {first}
            y = f32[{shape}]
            for i, j in loops({shape}):
                y[i, j] = {second}
            return {outputs}
    """


@pytest.mark.parametrize(
    "reader",
    ["t[i, j] + 1", "t[5 - i, (3 * j) % 8]", "t[indirect(k[i, j], below=6), j]", "load(t[i - 1, j], when=i >= 1)"],
)
def test_a_cheap_producer_is_inlined_through_any_index(reader):
    assert written(after([inline], two_nests("x[i, j] + 2", reader))) == [["y"]]


def test_inlining_keeps_each_rounding():
    program = after([inline], two_nests("f32(bf16(x[i, j] / 3))", "t[i, j] * 3"))
    assert written(program) == [["y"]]


def test_a_reduction_is_not_inlined_where_it_would_be_repeated():
    program = after([inline], two_nests("reduce(add, [x[i, r] * x[0, j] for r in range(8)])", "t[i, j] + t[0, 0]"))
    assert written(program) == [["t"], ["y"]]


@pytest.mark.parametrize(
    ("term", "width", "nests"),
    [("x[i, r] * x[j, r]", 3, 1), ("x[i, r] * x[j, r]", 9, 2), ("x[(i + j) % 12, r] * x[j, r]", 3, 2)],
)
def test_a_short_reduction_over_pairs_is_spelled_out_and_never_stored(term, width, nests):
    text = f"""
        def program(x: f32[12, {width}]):
            t = f32[12, 12]
            for i, j in loops(12, 12):
                t[i, j] = reduce(add, [{term} for r in range({width})])
            y = f32[12]
            for i in loops(12):
                y[i] = reduce(maximum, [t[i, r] for r in range(12)])
            return y
    """
    assert len(after([unroll_folds, inline], text).body) == nests


def test_siblings_share_a_kernel_across_an_axis_that_their_common_input_lacks():
    text = """
        def program(g: f32[4, 8], w: f32[4, 2], x: f32[4, 2, 8]):
            a = f32[4, 2, 8]
            for i, k, j in loops(4, 2, 8):
                a[i, k, j] = g[i, j] * w[i, k]
            b = f32[4, 2]
            for i, k in loops(4, 2):
                b[i, k] = reduce(add, [g[i, r] * x[i, k, r] for r in range(8)])
            return a, b
    """
    assert written(after([fuse], text, Target())) == [["a", "b"]]


NORMALISE = """
    def program(x: f32[8, 8]):
        total = f32[8]
        for i in loops(8):
            total[i] = reduce(add, [x[i, r] for r in range(8)])
        y = f32[8, 8]
        for i, j in loops(8, 8):
            y[i, j] = x[i, j] - total[{at}]
        return y
"""


def test_a_reduction_fuses_with_a_reader_of_its_own_row():
    program = after([fuse], NORMALISE.format(at="i"), Target())
    assert written(program) == [["y"]]
    assert len(program.nests[0].folds) == 1


def test_a_reduction_stays_apart_from_a_reader_of_other_rows():
    assert written(after([fuse], NORMALISE.format(at="(i + j) % 8"), Target())) == [["total"], ["y"]]


def test_readers_of_one_buffer_share_a_kernel():
    assert written(after([fuse], two_nests("x[i, j] + 1", "x[i, j] * 2", outputs="t, y"))) == [["t", "y"]]


def test_nests_on_either_side_of_a_call_stay_apart():
    text = """
        def program(x: f32[8]):
            t = f32[8]
            for i in loops(8):
                t[i] = x[i] + 1
            u: f32[8] = aten.neg.default(t)
            y = f32[8]
            for i in loops(8):
                y[i] = x[i] * t[i] + u[i]
            return y
    """
    assert written(after([fuse], text)) == [["t"], ["u"], ["y"]]


@pytest.mark.parametrize(("reader", "nests"), [("t[i, j] * 2", 1), ("t[i, 7 - j] * 2", 1), ("t[i, j // 2]", 2)])
def test_a_scan_fuses_only_where_it_is_read_along_its_axis(reader, nests):
    assert len(after([fuse], two_nests("scan(add, [x[i, r] for r in range(8)], at=j)", reader)).body) == nests


@pytest.mark.parametrize(("value", "statements"), [("t[(4 * i + j) // 6, (4 * i + j) % 6]", 2), ("t[j, i]", 3)])
def test_a_library_call_takes_the_original_of_a_copy_that_moves_nothing(value, statements):
    text = f"""
        def program(x: f32[4, 6]):
            t: f32[4, 6] = aten.neg.default(x)
            copy = f32[1, 6, 4]
            for one, i, j in loops(1, 6, 4):
                copy[one, i, j] = {value}
            y: f32[1, 6, 4] = aten.abs.default(copy)
            return y
    """
    assert len(after([skip_copies], text).body) == statements


def test_a_temporary_is_laid_out_like_what_it_reads_and_an_output_as_promised():
    program = after(
        [assign_layouts], two_nests("x[i, j]", "t[i, j]").replace("x: f32[6, 8]", "x: f32[6, 8](strides=(1, 6))")
    )
    assert [program.strides_of(nest.writes[0]) for nest in program.nests] == [(1, 6), (8, 1)]


@pytest.mark.parametrize(("source", "stored"), [("x[i]", []), ("s[i]", [["t"]])])
def test_a_producer_that_can_end_its_own_source_is_not_computed_twice(source, stored):
    text = f"""
        def program(x: f32[8192], m: f32[8192, 4]):
            s = f32[8192]
            for i in loops(8192):
                s[i] = reduce(add, [m[i, r] for r in range(4)])
            t = f32[8192]
            for i in loops(8192):
                t[i] = tanh(tanh({source}))
            y = f32[8191]
            for i in loops(8191):
                y[i] = t[i] + t[i + 1]
            return y
    """
    program = after([inline], text, Target(launch_seconds=1e-12))
    assert [each for each in written(program) if each != ["s"]] == [*stored, ["y"]]
