"""In-place writes that PyTorch's tracing gets wrong: each equals eager, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import millihenry
from tests.support import DEVICE, check, compiled, ramp, to_device


def between_windows(x):
    x.unfold(1, 2, 3).mul_(2).add_(1)
    return x


def one_window(x):
    windows = x.mul_(2).unfold(1, 3, 1)
    windows[:, 1].neg_()
    return windows + 1


def one_row_of_an_overlap(x):
    rows = x.as_strided((3, 4), (2, 1))
    rows[1] = 100
    rows[0, 1:] += 1
    return rows.sum(0)


def through_expand(x):
    x.expand(2, -1, -1)[1, 2].fill_(1e-9)
    return x * 1e9


def out_argument(x):
    torch.mul(x, 2, out=x)
    return x.as_strided((3,), (2,), 9) + 1


def through_a_transpose(x):
    x.t().cumsum_(0)
    x.unsqueeze(0).sub_(1)
    return x.as_strided((3,), (2,), 9) + 1


WRITES = [between_windows, one_window, one_row_of_an_overlap, through_expand, out_argument, through_a_transpose]


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_to_inputs_at_any_offset(dynamic):
    def program(*inputs):
        return [write(x) for write, x in zip(WRITES, inputs, strict=True)]

    first, second = ([ramp(40)[start : start + 28].view(4, 7) for _ in WRITES] for start in (5, 2))
    check(program, *first, also=[second], dynamic=dynamic, recompiles=not dynamic)


def test_writes_to_computed_tensors_and_their_gradients():
    differentiable = [write for write in WRITES if write is not out_argument]
    check(lambda x: [write(x * 2) for write in differentiable], ramp(4, 7), grad=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_strided_view_that_was_taken_before_a_write(dynamic):
    def program(x):
        view = x.as_strided((3,), (2,), 3)
        x.mul_(2)
        return view, view + 1

    check(program, ramp(12)[4:], dynamic=dynamic)


def test_writes_to_a_reshaped_copy():
    def program(x):
        first, second = x.t().reshape(2, 14), x.t().reshape(14, 2)
        second.t().cumsum_(1)
        return between_windows(first), second.as_strided((3,), (2,), 9) + 1

    check(program, ramp(4, 7), grad=True)


def test_a_slice_of_a_written_tensor_still_fuses():
    report = check(lambda x: (x * 2).relu_().as_strided((4,), (7,), 3) + 1, ramp(4, 7))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


def test_a_write_past_a_view_reaches_its_base():
    def program(x):
        y = x * 2
        y[2:].as_strided((3,), (2,), 1).neg_()
        return y

    check(program, ramp(4, 7))


def test_a_write_to_no_element():
    check(lambda x: x[1:].as_strided((0, 2), (3, 1)).add_(1).sum() + x, ramp(4, 7))


def test_a_write_to_a_strided_slice_of_an_input_with_gaps():
    check(lambda x: x.as_strided((3, 2), (14, 4)).neg_() + 1, ramp(4, 14)[:, ::2])


def test_overlapping_inputs_at_other_offsets():
    def program(x, y):
        x.add_(100)
        return y * 2

    whole = ramp(12)
    check(program, whole[0:5], whole[2:7], also=[(whole[3:8], whole[1:6])], recompiles=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_views_of_overlapping_inputs(dynamic):
    def program(rows, row):
        return rows.mul_(2)[0], row + 1

    def observe(function):
        whole = to_device(ramp(5, 3))
        return [(x.tolist(), x.storage_offset()) for x in function(whole[1:], whole[2])]

    assert observe(compiled(program, dynamic)) == observe(program)


def test_an_export_is_mended_too():
    def program(x):
        return between_windows(x * 2), between_windows(x) + 1

    model = millihenry.export(program, to_device((ramp(4, 7),)))
    torch.testing.assert_close(model(to_device(ramp(4, 7))), program(to_device(ramp(4, 7))))


class Rewrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        return between_windows(x * 2) + between_windows(state)

    @staticmethod
    def backward(ctx, grad):
        return between_windows(grad * 3), None


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_in_nested_functions(dynamic):
    def program(x, state):
        y = x * 2
        checkpoint(lambda y: y.unfold(1, 2, 3), y, use_reentrant=False).neg_()
        kept = checkpoint(lambda x: one_row_of_an_overlap(x * 2), x, use_reentrant=False)
        chosen = torch.cond(state.sum() > 0, lambda x: through_a_transpose(x * 2), lambda x: x[0, :3] * 2, (state,))
        return y, kept, chosen, Rewrites.apply(x, state)

    check(program, ramp(4, 7).requires_grad_(), ramp(40)[5:33].view(4, 7), dynamic=dynamic)


def test_a_view_that_enters_a_nested_function_without_its_base():
    check(lambda x: checkpoint(lambda windows: windows.neg_(), x.unfold(0, 2, 3), use_reentrant=False), ramp(8))
    check(torch.vmap(lambda row: row.unfold(0, 2, 3).neg_()), ramp(2, 7))


REFUSED = {
    "past an input": (lambda x: x.as_strided((3,), (1,), 0).add_(1), ramp(8)[2:], "outside the tensor"),
    "in an input's gaps": (lambda x: x.as_strided((3,), (1,)).add_(1), ramp(8)[::2], "outside the tensor"),
    "past an empty input": (lambda x: x.as_strided((3,), (2,), 1).add_(1), ramp(2, 8)[:0], "outside the tensor"),
    "part of an expanded input": (lambda x: x[0].add_(1), ramp(4).expand(3, 4), "a part of a tensor"),
    "masked windows": (lambda x: x.as_strided((3, 2), (1, 1)).masked_fill_(x[:2] > 1, 0), ramp(4), "share memory"),
}


@pytest.mark.parametrize(("program", "x", "message"), REFUSED.values(), ids=REFUSED)
def test_a_write_that_no_graph_can_express_is_refused(program, x, message):
    given = to_device(x)
    with pytest.raises(RuntimeError, match=f"(?s){message}.*test_writes.py"):
        compiled(program)(given)
    assert torch.equal(given.cpu(), x)


def base_written_later(x):
    base = x * 2
    view = base[1:-1].as_strided((5,), (3,))
    base.mul_(2)
    return view * 3


def gaps_given_a_gradient_later(x):
    base = torch.zeros_like(x)
    view = base[:, ::2].as_strided((5,), (3,))
    base.add_(x)
    return view * 3


def input_written_later(x):
    view = x[1:-1].as_strided((5,), (3,))
    x.detach().add_(2)
    return view


def shape_changed_later(x):
    base = x * 2
    view = base[1:-1].as_strided((5,), (3,))
    base.detach().view(-1).unsqueeze_(0)
    return view * 3


REACHING = {
    "base": base_written_later,
    "gaps": gaps_given_a_gradient_later,
    "input": input_written_later,
    "view": lambda x: (x * 2)[1:-1].as_strided((5,), (3,)).mul_(2) * 3,
    "view of a view": lambda x: (x * 2).as_strided((2,), (1,)).as_strided((5,), (3,)).mul_(2) * 3,
    "shape": shape_changed_later,
    "caller": lambda x: (x * 2)[1:-1].as_strided((5,), (3,)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", REACHING.values(), ids=REACHING)
def test_after_a_write_the_gradient_reaches_all_that_as_strided_read(program, dynamic):
    def gradient(function):
        x = to_device(ramp(3, 8)).requires_grad_()
        return torch.autograd.grad(function(x * 1).mul_(2).sum(), x)[0]

    assert torch.equal(gradient(compiled(program, dynamic, fallback="allow")), gradient(program))
    with pytest.raises(RuntimeError, match=r"(?s)reaches outside its argument.*test_writes.py"):
        gradient(compiled(program, dynamic))
    check(program, ramp(3, 8), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_that_stays_inside_or_follows_the_write_is_compiled(dynamic):
    def program(x):
        inside = (x * 2)[1:].as_strided((5,), (3,)).mul_(2)
        return inside, (x * 3).mul_(2)[1:-1].as_strided((5,), (3,)) * 3

    check(program, ramp(3, 8), grad=True, dynamic=dynamic)


READS = {
    "relative": (lambda x: x.as_strided((8,), (1,)), 4),
    "absolute": (lambda x: x.as_strided((2,), (1,), 5), 4),
    "copy": (lambda x: torch.as_strided_copy(x, (8,), (1,)), 4),
    "empty": (lambda x: x.as_strided((8,), (1,)), 0),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("read", "length"), READS.values(), ids=READS)
def test_as_strided_sees_a_write_to_the_next_input(read, length, dynamic):
    def program(x, y):
        y.add_(1)
        between = read(x) * 2
        y.mul_(3)
        return between

    def observe(function):
        first, second = to_device(ramp(8)), to_device(ramp(8))
        results = function(first[:length], second[4:]), function(first[:length], first[4:])
        return [x.tolist() for x in (*results, first, second)]

    assert observe(compiled(program, dynamic, fallback="allow")) == observe(program)


def test_as_strided_that_stays_inside_an_input_is_compiled_beside_a_write():
    check(lambda x, y: y.add_(x.as_strided((2, 2), (1, 2)).sum()), *ramp(2, 4))


def with_gradient(program, part):
    leaf = to_device(ramp(6, 8)).requires_grad_()
    whole = leaf * 1
    result = program(part(whole))
    (gradient,) = torch.autograd.grad(result.sum() + whole.square().sum(), leaf)
    return result.tolist(), whole.tolist(), gradient.tolist()


PARTS = {
    "offset": (lambda x: x[2:], 20),
    "gaps": (lambda x: x[:, 1::2], None),
    "short": (lambda x: x[0, :3], None),
    "empty": (lambda x: x[2:2], None),
    "empty, of a view": (lambda x: x.flatten().view(6, 8)[2:2], None),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("part", "offset"), PARTS.values(), ids=PARTS)
def test_as_strided_of_a_written_part_that_needs_a_gradient(part, offset, dynamic):
    def program(x):
        return x.neg_().as_strided((3,), (2,), offset) * 3

    assert with_gradient(compiled(program, dynamic, fallback="allow"), part) == with_gradient(program, part)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[2:].t()], ids=["whole", "dense"])
def test_as_strided_that_cannot_tell_a_written_input_from_its_clone_is_compiled(part, dynamic):
    def program(x):
        return x.neg_().as_strided((3,), (2,)) * 3

    assert with_gradient(compiled(program, dynamic), part) == with_gradient(program, part)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_detached_input_keeps_the_gradient_that_a_write_gave_it(dynamic):
    def program(x):
        return x.detach().add_(x.sum())[1:]

    function = compiled(program, dynamic, fallback="allow")
    assert with_gradient(function, lambda x: x) == with_gradient(program, lambda x: x)


def copied_before_a_write(x):
    copy = x.contiguous()
    return x.add_(1) * copy


def copy_written(x):
    x.neg_().reshape(-1).add_(1)
    return x * 2


MISTRACED = {
    "contiguous": (copied_before_a_write, lambda x: x[:, ::2]),
    "reshape that copies": (copy_written, lambda x: x[:, :5]),
    "reshape that is only read": (lambda x: x.neg_().reshape(-1) * 2, lambda x: x[:, :5]),
    "reshape that views": (lambda x: x.neg_()[:, ::2].reshape(-1).add_(1) * 2, lambda x: x[:, :7]),
    "view under no_grad": (torch.no_grad()(lambda x: x.t()), lambda x: x),
    "expanded": (lambda x: x.neg_().expand(2, -1, -1).as_strided((2,), (3,)), lambda x: x),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("program", "part"), MISTRACED.values(), ids=MISTRACED)
def test_what_tracing_does_around_a_graph_is_not_seen(program, part, dynamic):
    function = compiled(lambda x: program(x), dynamic, fallback="allow")
    assert with_gradient(function, part) == with_gradient(program, part)


def test_an_input_that_is_written_and_transposed_may_move():
    """With static sizes: Dynamo fails its own guards on a dynamic input that is transposed in place."""

    def program(x):
        return x.mul_(2).t_() + 1

    function = compiled(program, False, fallback="allow")
    for part in lambda x: x[:4].clone(), lambda x: x[2:], lambda x: x[:4], lambda x: x[:, ::2]:
        assert with_gradient(function, part) == with_gradient(program, part)


def test_inputs_that_overlap_and_need_a_gradient_are_compiled():
    def program(x, y):
        return y.add_(1).sum() * x

    function = compiled(program)
    got = with_gradient(lambda whole: function(whole[:4], whole[2:]), lambda x: x)
    assert got == with_gradient(lambda whole: program(whole[:4], whole[2:]), lambda x: x)


@pytest.mark.parametrize("before", [1, 3])
def test_views_of_one_result_beside_inputs_that_overlap(before):
    def program(x, y):
        result = y * 2
        y.add_(1)
        return *(y * n for n in range(before)), result, result[1:-1], x * 3

    def joined(function):
        return lambda whole: torch.cat(function(whole[:4], whole))

    function = compiled(program, fallback="allow")
    assert with_gradient(joined(function), lambda x: x) == with_gradient(joined(program), lambda x: x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [lambda x: x[:, 1::2], lambda x: x[1:].t()], ids=["gaps", "transposed"])
def test_windows_of_a_strided_input_are_written_without_a_gradient(part, dynamic):
    def program(x):
        with torch.no_grad():
            x.unfold(0, 2, 3).neg_()
        return x * x.as_strided((2,), (8,)).sum()

    assert with_gradient(compiled(program, dynamic), part) == with_gradient(program, part)


def rows(x):
    return x[:4], x[2:]


def apart(x):
    return x[:4] * 1, x.detach()[2:].clone()


def negated_without_grad(x, y):
    with torch.no_grad():
        x.neg_()
    return (y[1:],)


REMADE = {
    "an input that overlaps": (lambda x, y: (x.mul_(2), y * 3), rows),
    "as_strided of an input that overlaps": (lambda x, y: (y.mul_(2) * 3, x.diagonal().as_strided((3,), (1,))), rows),
    "overlap under no_grad": (negated_without_grad, rows),
    "an input written in the graph": (lambda x, y: (x.mul_(2) * 3, y * 5, y.add_(1)), apart),
    "a transposed input": (lambda x, y: (x * 2, y.contiguous().t_()[::2]), apart),
    "a transposed result": (lambda x, y: ((z := (x * 2).t_()), z[:, 1:-1]), apart),
}


@pytest.mark.parametrize(("program", "parts"), REMADE.values(), ids=REMADE)
def test_outputs_that_are_made_anew_after_the_graph(program, parts):
    def joined(function):
        return lambda whole: torch.cat([x.flatten() for x in function(*parts(whole))])

    function = compiled(program, fallback="allow")
    assert with_gradient(joined(function), lambda x: x) == with_gradient(joined(program), lambda x: x)


def test_a_pool_that_restrides_its_result_is_compiled_beside_other_views():
    def program(x):
        return F.adaptive_avg_pool2d(x, 1).flatten(1), x[1:]

    check(program, ramp(2, 3, 4, 4).contiguous(memory_format=torch.channels_last), grad=True)


def test_slices_of_one_cache_compile_again_only_if_they_overlap():
    def program(keys, values):
        keys[1] = 7
        return keys + values

    cache = ramp(3, 2, 4)
    check(program, *cache[0], also=[tuple(cache[1]), tuple(cache[2])])
    check(program, *cache[0], also=[(cache[1, 0], cache.flatten()[7:11])], recompiles=True)


def test_a_write_to_wide_rows_whose_number_depends_on_data():
    def program(x, mask):
        picked = x[:, mask] * 2
        picked[:, :, 0] = 1
        return picked

    check(program, ramp(2, 3, 1100), torch.tensor([True, False, True]))


def test_a_write_at_an_offset_that_is_a_product_of_dynamic_sizes():
    def program(x):
        rows = x.as_strided([x.size(0) // 2, x.size(1) - 1], [x.stride(0) * 2, x.stride(1)])
        rows[-1, 1:].fill_(3)
        return x + 1, rows[:, 1:]

    check(program, ramp(6, 13)[:, 1::3].t(), also=[(ramp(8, 19)[:, 1::3].t(),)], dynamic=True, recompiles=True)


@pytest.mark.parametrize("strided", [False, True])
def test_a_forward_returns_views_of_a_written_input_where_they_lie(strided):
    def program(x, weight):
        base = x.as_strided([x.size(0) // 2, x.size(1)], [x.stride(0) * 2, x.stride(1)]) if strided else x
        part = base[:, x.size(1) // 2 :]
        part[-1].fill_(3)
        return part, (weight * part).sin()

    check(program, ramp(5, 6)[1:], ramp(3).requires_grad_(), dynamic=True)


@pytest.mark.parametrize("learned", ["nothing", "the weight", "the input"])
def test_returned_views_of_an_input_with_gaps_that_was_written_whole(learned):
    def program(x, weight):
        x.mul_(2)
        return x[x.size(0) // 2 :, x.size(1) - 1], x.view(x.size(0), 2, -1)[1], weight * x

    def observe(function):
        whole = to_device(ramp(6, 13).requires_grad_(learned == "the input")) * 1
        results = function(whole[1:, 1::3], to_device(ramp(4).requires_grad_(learned == "the weight")))
        return [(x.tolist(), x.stride(), x.storage_offset()) for x in (*results, whole)]

    assert observe(compiled(program, dynamic=True)) == observe(program)


@torch.compiler.allow_in_graph
def hidden_writes(x):
    x.expand(2, -1, -1)[1, 2].fill_(1e-9)
    F.relu(x.unfold(1, 2, 3).sub_(9), True)
    return x * 1e9


@torch.library.custom_op("millihenry_writes::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.div_(2)


SPELLINGS = {
    "hidden from Dynamo": hidden_writes,
    "a positional flag": lambda x: F.hardtanh(x.unfold(1, 2, 3), 3.0, 9.0, True),
    "an operator of ATen": lambda x: torch.ops.aten.mul_.Tensor(torch.ops.aten.unfold(x, 1, 2, 3), 2),
    "a list": lambda x: torch._foreach_add_([x[:2].unfold(1, 2, 3), x[2:].unfold(1, 1, 2)], 1),
    "an out argument": lambda x: torch.neg(x[0, :2] * 2, out=x.unfold(1, 2, 3)[1, 1]),
    "a custom operator": lambda x: halve(x.unfold(1, 2, 3)),
    "a custom operator on a slice": lambda x: halve(x[1:, 2]),
    "after detach": lambda x: x.unfold(1, 2, 3).detach().neg_(),
    "broadcast": lambda x: torch.broadcast_tensors(x[0], x)[0][1].fill_(1e-9),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_write_is_found_however_it_is_spelled(spelling, inference):
    def program(x):
        SPELLINGS[spelling](x)
        return x * 1

    with torch.inference_mode(inference):
        check(program, ramp(40)[5:33].view(4, 7))


@pytest.mark.parametrize("kind", [torch.Tensor.detach, lambda x: torch.nn.Parameter(x, False)])
def test_many_inputs_start_and_stop_overlapping(kind):
    def step(xs):
        xs[0].add_(100)
        return sum(xs)

    def observe(function):
        results = []
        for last in (40, 2, 40, 0, 1):
            whole = to_device(ramp(44))
            results += function([kind(whole[start : start + 4]) for start in (*range(0, 40, 4), last)]), whole
        return results

    torch.testing.assert_close(observe(compiled(step, fallback="allow")), observe(step))


@pytest.mark.parametrize(
    "second",
    [lambda x: x.detach()[1:], lambda x: x.view(torch.int32)[1:], lambda x: torch.from_dlpack(x[1:])],
    ids=["no common base", "another dtype", "another storage"],
)
def test_overlaps_that_tracing_cannot_merge_are_left_to_eager(second):
    def step(x, y):
        x.mul_(2)
        return y + 1

    def observe(function):
        whole = to_device(ramp(4))
        return function(whole[:3], second(whole)), whole

    torch.testing.assert_close(observe(compiled(step, fallback="allow")), observe(step))


def test_a_write_to_an_input_that_is_negated_by_a_flag():
    def observe(function):
        whole = torch.complex(*to_device(ramp(2, 3)))
        return function(whole.conj().imag).resolve_neg(), whole

    def step(x):
        return x.add_(1) * 2

    torch.testing.assert_close(observe(compiled(step, fallback="allow")), observe(step))


def test_two_equal_results_are_two_objects():
    first, second = compiled(lambda x: (x.sin().t(), x.sin().t()))(to_device(ramp(2, 3)))
    assert first.data_ptr() != second.data_ptr()
    first, second = compiled(lambda x: ((y := x.sin()), y.view_as(y)))(to_device(ramp(2, 3)))
    assert first.unsqueeze_(0).ndim == 3 and second.ndim == 2


def test_inputs_that_overlap_and_are_not_written_keep_the_gradients_of_their_views():
    def observe(function):
        whole = to_device(ramp(9)).requires_grad_()
        outputs = function(whole.as_strided((3, 3), (1, 1)), whole[1:])
        return torch.autograd.grad(outputs, whole, [to_device(ramp(3, 3)), to_device(ramp(8))])

    def program(x, y):
        return x.t(), y * 2

    torch.testing.assert_close(observe(compiled(program)), observe(program))


def test_overlapping_inputs_of_dynamic_sizes_whose_base_has_gaps():
    def program(x, y):
        x.copy_(x + x[:, :1])
        return y + 1

    def observe(function, n):
        base = to_device(torch.empty(0)).set_(to_device(ramp(3 * n * n)).untyped_storage(), 1, (n, n), (3, 3 * n))
        return function(base[:], base[1:]), base

    function = compiled(program, dynamic=True, fallback="allow")
    for n in (3, 5):
        torch.testing.assert_close(observe(function, n), observe(program, n))


def test_a_graph_that_is_left_to_eager_can_hold_a_scan():
    def program(x):
        x.unfold(0, 2, 1).add_(x[:2].sum() * 0)
        return millihenry.associative_scan(torch.add, x, 0)

    torch.testing.assert_close(compiled(program, fallback="allow")(to_device(ramp(5))), program(to_device(ramp(5))))


def test_a_view_made_in_inference_mode_and_written_with_a_value_that_has_a_gradient():
    def program(x, y):
        return F.pad(x, [1, 1]).unfold(0, 1, 1).copy_(y)

    x, y = (each.requires_grad_() for each in to_device((ramp(4), torch.tensor(3.0))))
    with torch.inference_mode():
        torch.testing.assert_close(compiled(program)(x, y), program(x, y))


def test_overlapping_inputs_in_a_detached_slice():
    def fn(x, y):
        x[1:-1].add_(100)
        return y + 1

    def observed(function):
        whole = torch.arange(60.0, device=DEVICE)
        x = whole[1:37].view(6, 6).detach()
        return function(x, x[1, :2]), whole

    torch.testing.assert_close(observed(compiled(fn, fallback="allow")), observed(fn))


def test_a_write_through_a_view_whose_strides_hold_a_long_sum():
    def fn(x, weight):
        y = torch.nn.functional.conv_transpose2d(x, weight, stride=2, padding=1, groups=len(weight)).square()
        y.unsqueeze(0).expand(1, -1, -1, -1).neg_()
        return y

    check(fn, ramp(3, 5, 4).permute(1, 2, 0), ramp(5, 1, 2, 2), dynamic=True, fallback="allow")
