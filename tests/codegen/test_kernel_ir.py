"""What lowering makes of a tiled nest, as the kernel IR shows it."""

from dataclasses import replace

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.host import generate
from millihenry.ir.index.atoms import Axis
from tests.passes.harness import read

CENTRED = """
    def program(x: f32[6, 40], w: f32[6]):
        y = f32[6, 40]
        for i, j in loops(6, 40):
            y[i, j] = (x[i, j] - reduce(add, [x[i, r] for r in range(40)])) * w[i]
        return y
"""
RUNNING = """
    def program(x: f32[4, 64]):
        y = f32[4, 64]
        for i, j in loops(4, 64):
            y[i, j] = scan(add, [x[i, r] for r in range(64)], at=j)
        return y
"""


def lowered(text, blocks=None, mode=None, asserts=False):
    def tiling(outline, default):
        return replace(default, blocks=blocks, modes=("grid", mode)) if blocks else default

    (launch,) = generate(read(text), asserts, tiling).launches
    return launch.function


def parts(kind, within):
    return [each for each in K.walk(within) if isinstance(each, kind)]


def sizes(block):
    """Rows first, whichever order suits this version of Triton."""
    return [side.size for side in sorted(block.shape, key=lambda side: side.axis.name)]


def test_a_held_row_is_loaded_once_and_reduced_along_its_own_axis():
    function = lowered(CENTRED, (2, 64), "held")
    (total,) = parts(K.Reduce, function)
    assert not parts(K.For, function) and [sizes(each) for each in parts(K.Load, function)] == [[2, 64], [2, 1]]
    assert total.operands[0].shape[total.position].axis.extent == 40 and sizes(total) == [2, 1]
    assert all(each.mask is not None for each in parts(K.Store, function))


def test_a_looped_row_takes_two_passes_and_invariants_leave_the_loops():
    function = lowered(CENTRED, (2, 8), "loop")
    first, second = parts(K.For, function)
    assert [[sizes(each) for each in parts(K.Load, loop)] for loop in (first, second)] == [[[2, 8]], [[2, 8]]]
    assert len(parts(K.Load, function)) == 3 and not parts(K.Reduce, (first, second))
    assert not parts(K.Store, first) and [each.mask for each in parts(K.Store, second)] == [None]


def test_a_row_of_weights_is_loaded_in_its_own_rank_and_the_data_in_the_blocks():
    text = """
        def program(x: f32[64, 128], w: f32[128]):
            y = f32[64, 128]
            columns = f32[128]
            with nest():
                for i, j in loops(64, 128):
                    y[i, j] = x[i, j] - reduce(add, [x[i, r] * w[r] for r in range(128)])
                for j in loops(128):
                    columns[j] = reduce(add, [x[r, j] for r in range(64)])
            return y, columns
    """

    def tiling(outline, default):
        return replace(default, blocks=(8, 128), modes=("loop", "held"), warps=4)

    (launch,) = generate(read(text), False, tiling).launches
    assert {tuple(sizes(each)) for each in parts(K.Load, launch.function)} == {(8, 128), (128,)}


def test_a_vector_changes_place_through_its_own_rank():
    """From a row that was reshaped to a column, Triton gave each thread a whole tile, and LLVM never finished."""
    rows, columns = Axis("i", 32), Axis("j", 128)
    row = K.Var("peak", torch.float32, (K.Side(columns, 1), K.Side(rows, 32)))
    column = K.aligned(row, row.shape[::-1])
    assert [(each.name, len(each.shape)) for each in parts(K.Op, column)] == [("expand", 2), ("reshape", 1)]


def test_a_scan_carries_or_looks_back():
    looped, chained = (lowered(RUNNING, (1, 16), mode) for mode in ("loop", "chain"))
    assert [len(parts(kind, looped)) for kind in (K.For, K.Scan, K.While, K.Atomic)] == [1, 1, 0, 0]
    assert [len(parts(kind, chained)) for kind in (K.For, K.Scan, K.While, K.Atomic)] == [0, 2, 1, 3]


def test_a_check_is_an_assert_or_a_store():
    text = """
        def program(k: i64[8]):
            for i in loops(8):
                check(k[i], below=5)
            return k
    """
    asserted, reported = (lowered(text, asserts=asserts) for asserts in (True, False))
    assert [len(parts(kind, each)) for each in (asserted, reported) for kind in (K.Assert, K.Store)] == [1, 0, 0, 3]


def test_equal_parts_of_a_batch_share_a_function():
    text = """
        def program(p: f32[8], q: f32[8], r: f32[3]):
            a = f32[8]
            b = f32[8]
            c = f32[3]
            with nest():
                for i in loops(8):
                    a[i] = p[i] * 2
                for j in loops(8):
                    b[j] = q[j] * 2
                for k in loops(3):
                    c[k] = r[k] * 2
            return a, b, c
    """
    assert [len(parts(kind, lowered(text))) for kind in (K.If, K.Call)] == [2, 2]


def test_expressions_are_equal_by_structure_and_print_with_their_axes():
    x = K.Var("x", torch.int32)
    assert len({x + 1, x + 1, x - 1, (x + 1) * 2}) == 3 and (x < 1).dtype == torch.bool
    text = K.to_text(lowered(CENTRED, (2, 64), "held"))
    assert any(f"float32[{sides}] = reduce(combiner=add" in text for sides in ("x0:2, y0:1", "y0:1, x0:2"))


def test_a_division_of_scalars_comes_after_the_loads_and_before_the_work_on_blocks():
    function = lowered("""
        def program(x: f32[4096], a: f32[()], b: f32[()]):
            y = f32[4096]
            for i in loops(4096):
                y[i] = tanh(x[i]) * (a[()] / b[()])
            return y
    """)
    steps = [getattr(each, "name", "load") for each in parts(K.Load | K.Op, function)]
    assert [step for step in steps if step in ("load", "div", "tanh")] == ["load", "load", "load", "div", "tanh"]
