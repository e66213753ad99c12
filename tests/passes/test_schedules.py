"""The passes that reshape work for the machine: merged and split reductions, shared sweeps, runs of a scatter."""

import pytest
import torch

from millihenry.compiler.passes import default_passes
from millihenry.compiler.passes.batch_alike import batch_alike
from millihenry.compiler.passes.combine_runs import combine_runs
from millihenry.compiler.passes.fusion.fuse import MOST_NODES
from millihenry.compiler.passes.merge_reductions import merge_reductions
from millihenry.compiler.passes.order_folds import order_folds
from millihenry.compiler.passes.split_reductions import split_reductions
from millihenry.compiler.passes.spread_scatters import spread_scatters
from millihenry.compiler.passes.unroll_pieces import unroll_pieces
from millihenry.ir.index.arithmetic import replace
from millihenry.ir.text.printer import to_text
from millihenry.schedule.target import Target
from tests.passes.harness import after, read, runners, written
from tests.support import DEVICE, TINY, check, compiled, to_device

STATISTIC = """
    def program(x: f32[16, {n}]):
        y = f32[16]
        for i in loops(16):
            k = reduce({first}, [x[i, r] for r in range({n})]) / {divisor}
            y[i] = reduce(add, [{second} for r in range({n})])
        return y
"""
SOFTMAX = {"first": "maximum", "divisor": 1, "second": "fast_exp(x[i, r] - k)"}
SPREAD = {"first": "add", "divisor": 64, "second": "(x[i, r] - k) * (x[i, r] - k)"}


@pytest.mark.parametrize(("statistic", "combine"), [(SOFTMAX, "online_softmax"), (SPREAD, "moments")])
def test_dependent_statistics_share_a_sweep_only_on_a_long_row(statistic, combine):
    long = after([merge_reductions], STATISTIC.format(n=70, **statistic))
    assert combine in to_text(long)
    assert {fold.height for fold in long.nests[0].folds} == {1}
    assert combine not in to_text(after([merge_reductions], STATISTIC.format(n=7, **statistic)))


@pytest.mark.parametrize("bandwidth", [3.0e12, 4.3e12])
@pytest.mark.parametrize(("length", "is_online"), [(32768, False), (262144, True)])
def test_a_softmax_is_online_only_where_the_caches_cannot_serve_its_later_passes(length, is_online, bandwidth):
    text = f"""
        def program(x: bf16[4096, {length}]):
            y = f32[4096]
            for i in loops(4096):
                k = reduce(maximum, [f32(x[i, r]) for r in range({length})])
                y[i] = reduce(add, [fast_exp(f32(x[i, r]) - k) for r in range({length})])
            return y
    """
    assert ("online_softmax" in to_text(merge_reductions(read(text, Target(bandwidth=bandwidth))))) == is_online


def test_an_online_softmax_keeps_infinities_and_nan():
    x = torch.randn(16, 70)
    x[0, :40], x[1], x[2, 9], x[3, 9] = -torch.inf, -torch.inf, torch.inf, torch.nan
    assert "online_softmax" in to_text(after([merge_reductions], STATISTIC.format(n=70, **SOFTMAX), x=x))


def policy_terms(new, old):
    new, old = new.log_softmax(-1), old.log_softmax(-1)
    return (new.exp() * (new - old)).sum(-1), -(new.exp() * new).sum(-1)


def expected_value(x, values):
    return ((x * 0.5).softmax(-1) * values).sum(-1)


def unnormalised(x, y):
    return ((x - x.amax(-1, keepdim=True)).exp() * (y - y.amax(-1, keepdim=True))).sum(-1)


SLOW_MEMORY = Target(processors=4, block=8, row=32, bandwidth=1e7, l2_bytes=1)  # a second pass is never worth it


def passes_of(report):
    return max(fold.height for each in report.kernels for fold in each.nest.folds)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [policy_terms, expected_value, unnormalised])
def test_sums_that_a_softmax_weights_take_one_pass(fn, dynamic):
    x, y = torch.randn(16, 71) * 3, torch.randn(16, 71) * 3
    far, near = (x + 1e4, y - 1e4), (x, x + y / 1000)  # neither may lose digits
    also = [far, near, (x, x.clone()), *[(torch.randn(5, 200), torch.randn(5, 200))] * dynamic]
    assert passes_of(check(fn, x, y, also=also, dynamic=dynamic, target=SLOW_MEMORY)) == 1


@pytest.mark.parametrize("fn", [policy_terms, expected_value, unnormalised])
@pytest.mark.parametrize("special", [-torch.inf, torch.inf, torch.nan, torch.finfo(torch.float32).min])
def test_weighted_sums_give_eagers_results_under_masks_and_infinities(fn, special):
    x, y = torch.randn(2, 16, 71)
    for row, columns in enumerate([slice(40), slice(30, None), 9]):
        x[row, columns] = y[row + 3, columns] = x[row + 6, columns] = y[row + 6, columns] = special
    x[9] = special
    if fn is unnormalised:
        y = y.clamp(min=-1e30)  # or eager's own sum overflows
    assert passes_of(check(fn, x, y, target=SLOW_MEMORY)) == 1


@pytest.mark.parametrize(("launch", "nests"), [(1e-9, 2), (1.0, 1)])
def test_the_estimate_decides_whether_a_split_is_worth_a_launch(launch, nests):
    text = """
        def program(x: f32[400]):
            y = f32[()]
            with nest():
                y[()] = reduce(add, [x[r] for r in range(400)])
            return y
    """
    assert len(after([split_reductions], text, Target(4, 8, 32, launch_seconds=launch)).nests) == nests


@pytest.mark.parametrize(("launch", "kernels"), [(1e-9, 3), (1.0, 1)])
def test_the_estimate_decides_whether_a_fusion_is_worth_its_parallelism(launch, kernels):
    report = check(lambda x: x - x.sum(), torch.randn(400), target=Target(4, 8, 32, launch_seconds=launch))
    assert len(report.kernels) == kernels


def test_rows_of_many_different_lengths_do_not_multiply_the_tilings():
    rows = [torch.randn(64, 300 + 97 * n) for n in range(10)]
    assert len(check(lambda *rows: sum(each.sum(1) for each in rows), *rows).kernels) == 1


@pytest.mark.parametrize(("rows", "nests"), [(1, 2), (32, 1)])
def test_a_long_reduction_splits_where_rows_are_few(rows, nests):
    text = f"""
        n = size(low=1, hint=131)
        def program(x: f32[{rows}, n]):
            y = i64[{rows}]
            for i in loops({rows}):
                peak, position = reduce(argmax, [(x[i, r], index(r)) for r in range(n)])
                y[i] = position
            return y
    """
    assert len(after([split_reductions], text, Target(4, 8, 32, launch_seconds=1e-9)).body) == nests


@pytest.mark.parametrize(
    ("rows", "width", "less", "phases"),
    [(203, 8, "reduce(add, [x[i, r] for r in range(8)])", 1), (204, 7, 1, 4), (202, 6, 1, 2), (203, 7, 1, 1)],
)
def test_column_sums_ride_along_and_read_odd_rows_side_by_side(rows, width, less, phases):
    text = f"""
        def program(x: f32[{rows}, {width}]):
            y = f32[{rows}, {width}]
            for i, j in loops({rows}, {width}):
                y[i, j] = x[i, j] - {less}
            columns = f32[{width}]
            for j in loops({width}):
                columns[j] = reduce(add, [x[r, j] for r in range({rows})])
            return y, columns
    """
    program = after([split_reductions], text, Target(processors=4, block=16, row=64))
    (reader,) = (nest for nest in program.nests if program.inputs[0] in nest.reads)
    assert max(store.buffer.numel for store in reader.stores if store.value.height) % (width * phases) == 0
    assert (len(reader.axes) == 4) == (phases > 1)


def test_the_name_of_an_axis_means_nothing():
    text = """
        def program(x: f32[64, 8]):
            y = f32[64, 8]
            for i, j in loops(64, 8):
                y[i, j] = x[i, j] * 2
            sums = f32[64]
            for {name} in loops(64):
                sums[{name}] = reduce(add, [x[{name}, r] for r in range(8)])
            return y, sums
    """
    assert [len(after([split_reductions], text.format(name=name)).nests) for name in ("i", "chunk")] == [2, 2]


def test_column_sums_of_a_result_join_those_of_the_input():
    text = """
        def program(x: f32[256, 8]):
            before = f32[8]
            for j in loops(8):
                before[j] = reduce(add, [x[r, j] for r in range(256)])
            y = f32[256, 8]
            for i, j in loops(256, 8):
                y[i, j] = x[i, j] - reduce(add, [x[i, r] for r in range(8)])
            after = f32[8]
            for j in loops(8):
                after[j] = reduce(add, [y[r, j] for r in range(256)])
            return y, before, after
    """
    program = after([split_reductions], text, Target(processors=4, block=16, row=64))
    assert written(program)[0] == ["partial0", "partial1", "y"]


@pytest.mark.parametrize("term", ["y[r // 7, r % 7]", "x[r // 7, r % 7] * 2"])
def test_a_total_rides_along_with_the_nest_that_makes_or_reads_its_terms(term):
    text = f"""
        def program(x: f32[203, 7]):
            y = f32[203, 7]
            for i, j in loops(203, 7):
                y[i, j] = x[i, j] - 1
            total = f32[()]
            with nest():
                total[()] = reduce(add, [{term} for r in range(1421)])
            return y, total
    """
    program = after([split_reductions], text, Target(processors=4, block=16, row=64))
    assert written(program) == [["partial0", "y"], ["total"]]


@pytest.mark.parametrize(("width", "sweeps"), [(8, 1), (150, 2)])
def test_a_norms_gradient_reads_its_inputs_once_or_twice_if_no_program_can_hold_a_row(width, sweeps):
    text = f"""
        def program(x: f32[40, {width}], g: f32[40, {width}]):
            k = f32[40]
            for i in loops(40):
                k[i] = reduce(add, [x[i, r] * g[i, r] for r in range({width})])
            y = f32[40, {width}]
            for i, j in loops(40, {width}):
                y[i, j] = g[i, j] - x[i, j] * k[i]
            columns = f32[{width}]
            for j in loops({width}):
                columns[j] = reduce(add, [x[r, j] * g[r, j] for r in range(40)])
            return y, columns
    """
    program = after(default_passes(), text, Target(processors=2, block=16, row=64))
    readers = [nest for nest in program.nests if program.inputs[0] in nest.reads]
    assert len(readers) == sweeps
    assert len(readers[-1].stores) == 2


@pytest.mark.parametrize(("updates", "width", "sorts"), [(45, 1, False), (131, 8, True)])
def test_updates_of_one_address_are_combined_before_they_are_stored(updates, width, sorts):
    text = f"""
        def program(table: f32[5, {width}], x: f32[{updates}, {width}], k: i64[{updates}]):
            y = f32[5, {width}](base=table)
            for i, j in loops({updates}, {width}):
                y[indirect(k[i], below=5, wrap=True), j] += x[i, j]
                check(k[i], below=5, wrap=True)
            return y
    """
    k = torch.randint(-5, 5, [updates]).repeat_interleave(3)[:updates]
    program = after([combine_runs], text, Target(processors=1, block=4, row=16), k=k)
    assert sum(bool(store.guard) for store in program.nests[-1].stores) > 1
    assert ("aten.sort" in to_text(program)) == sorts


@pytest.mark.parametrize(
    "use",
    [
        lambda x, edges: x.new_zeros(len(edges) + 1).index_add(0, torch.bucketize(x, edges).flatten(), x.flatten()),
        lambda x, edges: torch.bucketize(torch.cat([x, -x, x * 2, x + 1], 1), edges),
    ],
)
def test_copies_of_a_long_search_do_not_outgrow_a_kernel(use):
    x, edges = torch.arange(64.0, device=DEVICE).view(2, 32) / 4, torch.arange(9.0, device=DEVICE)
    torch._dynamo.mark_dynamic(edges, 0)  # so its search has 31 steps
    sizes = []

    def measure(program):
        sizes.extend(len(nest.nodes) for nest in program.nests)
        return program

    function = compiled(use, None, target=Target(processors=1, block=4, row=16), passes=[*default_passes(), measure])
    assert torch.equal(function(x, edges), use(x, edges))
    assert MOST_NODES // 4 < max(sizes) <= MOST_NODES


@pytest.mark.parametrize(("update", "rows", "copies"), [("+=", 2, 8), ("*=", 3, 4), ("+=", 50, None)])
def test_many_updates_of_few_addresses_are_dealt_out_over_copies(update, rows, copies):
    text = f"""
        def program(table: i64[{rows}, 2], x: i64[601, 2], k: i64[601]):
            y = i64[{rows}, 2](base=table)
            for i, j in loops(601, 2):
                y[indirect(k[i], below={rows}, wrap=True), j] {update} 2 * x[i, j] - 1
                check(k[i], below={rows}, wrap=True)
            return y
    """
    program = after([combine_runs, spread_scatters], text, Target(processors=1, block=4, row=16))
    (scatter,) = (nest for nest in program.nests if nest.bases)
    assert scatter.writes[0].shape == ((copies, rows, 2) if copies else (rows, 2))


@pytest.mark.parametrize(("rows", "copies"), [(2, 16), (20, 3), (100, 1)])
def test_a_target_that_outgrows_its_hint_gets_fewer_copies(rows, copies):
    text = """
        n = size(low=0, hint=1)
        def program(table: i64[n], k: i64[601]):
            y = i64[n](base=table)
            for i in loops(601):
                y[indirect(k[i], below=n, wrap=True)] += 1
                check(k[i], below=n, wrap=True)
            return y
    """
    program = spread_scatters(read(text, Target(processors=1, block=4, row=16)))
    (count, size), table, k = program.nests[0].writes[0].shape, torch.arange(rows), torch.arange(601) % rows
    assert replace(count, lambda atom: rows if atom == size else atom) == copies
    for run in runners(program):
        assert run(to_device([table, k]))[0].tolist() == (table + k.bincount()).tolist()


def test_sums_of_rows_and_of_columns_share_a_sweep_of_dynamic_width():
    def sums(x):
        return x.sum(1), x.sum(0), (x * x).sum(0)

    check(sums, torch.randn(200, 6), also=[(torch.randn(90, 7),)], dynamic=True, target=TINY)


@pytest.mark.parametrize("position", ["r // 3, 3 * g + r % 3", "r % 40, 3 * g + r // 40"])
def test_groups_of_channels_that_lie_side_by_side_are_reduced_as_columns(position):
    text = f"""
        def program(x: f32[40, 12]):
            y = i64[4]
            for g in loops(4):
                peak, where_at = reduce(argmax, [(x[{position}], index(r)) for r in range(120)])
                y[g] = where_at
            return y
    """
    program = after([order_folds, split_reductions], text, Target(16, 16, 64, launch_seconds=1e-9))
    assert program.nests[0].writes[0].shape[-2:] == (4, 3)


@pytest.mark.parametrize(("half", "stores"), [(16, 2), (4, 1)])
def test_equal_pieces_are_computed_side_by_side_unless_they_are_tiny(half, stores):
    text = f"""
        def program(x: f32[3, {2 * half}]):
            y = f32[3, {2 * half}]
            for i, j in loops(3, {2 * half}):
                late = load(x[i, j + {half}], when=j < {half})
                early = load(x[i, j - {half}], when=j >= {half})
                y[i, j] = where(holds(j < {half}), -late, early)
            return y
    """
    program = after([unroll_pieces], text)
    assert len(program.nests[0].stores) == stores
    assert ("holds" in to_text(program)) == (stores == 1)


@pytest.mark.parametrize(("source", "nests"), [("x{}", 1), ("y0", 2)])
def test_alike_nests_share_a_launch_unless_one_feeds_another(source, nests):
    steps = "".join(
        f"""
            y{n} = f32[{9 - n}]
            for i in loops({9 - n}):
                y{n}[i] = {source.format(n) if n else "x0"}[i] * 2"""
        for n in range(4)
    )
    text = f"""
        def program(x0: f32[9], x1: f32[8], x2: f32[7], x3: f32[6]):{steps}
            return y0, y1, y2, y3
    """
    assert len(after([batch_alike], text).body) == nests


@pytest.mark.parametrize(("l2_bytes", "launches"), [(2**20, 4), (2**10, 6)])
def test_sums_that_only_the_caller_reads_wait_for_each_other_if_their_terms_are_few(l2_bytes, launches):
    steps = "".join(
        f"""
            x{n + 1}: f32[4, 8] = aten.neg.default(x{n})
            y{n} = f32[8]
            for j in loops(8):
                y{n}[j] = reduce(add, [x{n + 1}[r, j] for r in range(4)])"""
        for n in range(3)
    )
    text = f"""
        def program(x0: f32[4, 8]):{steps}
            return y0, y1, y2
    """
    assert len(after([batch_alike], text, Target(l2_bytes=l2_bytes)).body) == launches
