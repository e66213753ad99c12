"""Calls that are left to libraries, and the layouts that they are given."""

import pytest
import torch
import torch.nn.functional as F

from millihenry.compiler.frontend.autograd import channels_last
from millihenry.compiler.frontend.rewrites import attention, matmul_padding
from millihenry.ir.program import Call, buffers_in
from tests.support import DEVICE, check, compiled, to_device


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, so that every library kernel agrees."""
    return torch.randint(-2, 3, shape).to(dtype)


def calls_of(function, *targets):
    """Each with its program."""
    programs = [graph.optimised for graph in function.graphs.values()]
    return [(s, program) for program in programs for s in program.body if isinstance(s, Call) and s.target in targets]


def test_products_attention_and_linear_algebra_are_externs():
    def library(x, w):
        heads = (x @ w).view(2, 4, 2, 8).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return attended, torch.baddbmm(x, x @ x.mT, x), F.linear(x, w, w[0]), torch.linalg.det(w[:3, :3])

    report = check(library, torch.randn(2, 4, 16), torch.randn(16, 16) / 4, contractions="library")
    assert {"aten.mm.default", "aten.bmm.default", "aten.baddbmm.default"} <= set(report.externs)
    assert any("attention" in name for name in report.externs)


@pytest.fixture
def gpu_rules(monkeypatch):
    monkeypatch.setattr(channels_last, "is_gpu", lambda device: True)


def convolutions(x, first, bias, second):
    y = F.conv2d(x, first, bias, padding=1).relu()
    z = F.conv2d(y, second, stride=2, groups=2)
    return z, z[0], z.flatten(1) @ z.flatten(1).t(), F.conv1d(y[:, :, 0], second[:, :, 0], bias, groups=2)


def convolution_arguments(dtype):
    return [whole_numbers(*shape, dtype=dtype) for shape in [(2, 3, 6, 5), (4, 3, 3, 3), (4,), (4, 2, 2, 2)]]


@pytest.mark.parametrize("grad", [False, True])
def test_convolutions_equal_eager(gpu_rules, grad):
    check(convolutions, *convolution_arguments(torch.float64), grad=grad)


def test_convolutions_run_channels_last_without_their_bias(gpu_rules):
    arguments = convolution_arguments(torch.bfloat16)
    check(convolutions, *arguments)
    function = compiled(convolutions, contractions="library")
    function(*to_device(arguments))
    planar = [pair for pair in calls_of(function, "aten.convolution.default") if len(pair[0].results.shape) == 4]
    assert len(planar) == 2
    for call, program in planar:
        assert call.args[2] is None
        assert all(program.strides[each][1] == 1 for each in buffers_in((call.args, call.results)))


def network(x, first, bias, second, gain):
    y = F.max_pool2d((F.conv2d(x, first, bias, padding=1) * gain).relu(), 2, 1)
    z = F.conv_transpose2d(y, second, groups=2)
    return z + 1, (z * z).as_strided((3, 2), (5, 1)).square()


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_in_half_precision_stays_channels_last_from_the_forward_to_the_backward(gpu_rules, dynamic):
    arguments = [*convolution_arguments(torch.float16), whole_numbers(4, 1, 1, dtype=torch.float16)]
    check(network, *(x / 4 for x in arguments), grad=True, dynamic=dynamic)
    function = compiled(network, dynamic, contractions="library")
    function(*(x.requires_grad_() for x in to_device(arguments)))[0].sum().backward()
    (last, backward), _ = calls = calls_of(function, "aten.convolution_backward.default")
    assert all(backward.strides[each][1] == 1 for call, _ in calls for each in buffers_in((call.args, call.results)))
    assert last.args[1] in backward.inputs, "the saved image was copied"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("whole", [False, True], ids=["recorded", "served"])
def test_hooks_may_bring_saved_tensors_back_with_other_strides(gpu_rules, dynamic, whole):
    def fn(x, weight):
        return F.conv2d(x.mT * x[0, 0, 0, 0], weight).square()

    torch.compiler.reset()
    function = torch.compile(fn, backend="millihenry", dynamic=dynamic) if whole else compiled(fn, dynamic)
    for height in 4, 4, 5:
        args = [whole_numbers(*shape, dtype=torch.half) for shape in [(2, 3, height, 3), (2, 3, 2, 2)]]
        args = [x.requires_grad_() for x in to_device([x.sign() for x in args])]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
            got, want = (each(*args).sum() for each in (function, fn))
        torch.testing.assert_close(torch.autograd.grad(got, args), torch.autograd.grad(want, args), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_window_over_few_channels_is_folded_into_aligned_channels(gpu_rules, dynamic):
    first, second = to_device([whole_numbers(32, 3, *window, dtype=torch.bfloat16) for window in [(7, 7), (4, 5)]])

    def stems(x):
        return F.conv2d(x, first, stride=2, padding=3), F.conv2d(x, second, None, (1, 3), (0, 2), (2, 1))

    x = whole_numbers(2, 3, 9, 8, dtype=torch.bfloat16).to(DEVICE)
    function = compiled(stems, None)
    torch._dynamo.maybe_mark_dynamic(x, [0, 2, 3] * dynamic)
    torch.testing.assert_close(function(x), stems(x), rtol=0, atol=0)
    assert [call.args[0].shape[1] for call, _ in calls_of(function, "aten.convolution.default")] == [32, 32]


def test_a_bias_that_cancels_the_product_is_added_before_rounding(gpu_rules):
    def layers(x, weight, bias):
        image = x.view(1, 2, 4, 4).expand(2, -1, -1, -1).contiguous()
        return F.linear(x, weight, bias).tanh(), F.conv2d(image, weight.view(2, 1, 4, 4), bias, groups=2).tanh()

    x, weight = (torch.randn(2, 16) / 8 + 4).bfloat16(), (torch.rand(2, 16) + 4).bfloat16()
    bias = -(x.float() * weight).sum(1).bfloat16()
    check(layers, x, weight, bias, contractions="generated")
    report = check(layers, x, weight, bias, contractions="library")
    assert report.externs == ["aten.addmm.default", "aten.convolution.default"]


@pytest.fixture
def always_pad(monkeypatch):
    monkeypatch.setattr(matmul_padding, "is_worth_padding", lambda a, b: True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_padded_products_equal_eager(always_pad, dynamic):
    def products(x, w, bias):
        y = F.linear(x, w, bias)
        return y, y[1:].mT, (x @ w.t()).relu() @ w, torch.addmm(bias[:1], x[0].t(), x[1], beta=2)

    shapes = [(2, 3, 5), (11, 5), (11,)]
    check(products, *(whole_numbers(*shape, dtype=torch.float64) for shape in shapes), grad=True, dynamic=dynamic)


def test_a_misaligned_vocabulary_is_padded_without_copying_the_logits(always_pad):
    def loss(x, w, target):
        return F.cross_entropy(F.linear(x, w).float().view(-1, 203), target)

    arguments = torch.randn(4, 16, 8).bfloat16(), torch.randn(203, 8).bfloat16(), torch.randint(203, (64,))
    check(loss, *arguments, grad=True)
    x, w, target = to_device(arguments)
    function = compiled(loss, contractions="library")
    function(x.requires_grad_(), w.requires_grad_(), target).backward()
    products = calls_of(function, "aten.mm.default")
    assert len(products) == 3
    assert all(size % 8 == 0 for call, _ in products for operand in call.args for size in operand.shape)
    (logits, forward), *gradients = products
    assert [each for each in buffers_in(forward.outputs) if each.numel >= 64 * 203] == [logits.results]
    assert len({buffers_in(call.args)[0] for call, _ in gradients}) == 1


def masks(length):
    position = torch.arange(length, device=DEVICE)
    causal, same_text = position[:, None] >= position, (position.diff(prepend=position[:1] - 1) != 1).cumsum(0)
    return {
        "causal": causal & (same_text[:, None] == same_text),
        "additive": torch.where(causal, 0.0, -torch.inf),
        "empty": torch.ones_like(causal),
        "window": causal & (position[:, None] - position < 3),
        "slope": torch.where(causal, position / 8, -torch.inf),
    }


def test_a_constant_mask_that_is_causal_or_empty_is_dropped():
    def attend(q, k):
        attended = [F.scaled_dot_product_attention(q, k + n, k, mask) for n, mask in enumerate(masks(8).values())]
        return *attended, F.scaled_dot_product_attention(q[:, :, 5:], k, k, masks(8)["causal"][5:])

    arguments = [torch.randn(1, 2, 8, 8, requires_grad=True) for _ in range(2)]
    function = compiled(attend)
    results = []
    for run in (function, attend):
        outputs = run(*(inputs := to_device(arguments)))
        results.append((outputs, torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)
    for graph in function.graphs.values():
        calls = [s for s in graph.optimised.body if isinstance(s, Call) and "attention" in s.target]
        counts = sorted(len(buffers_in((call.args, call.kwargs))) for call in calls)
        assert counts == [counts[0]] * 3 + [counts[0] + 1] * 3


@pytest.mark.parametrize(("low", "is_dropped"), [(-65504.0, False), (-1e9, False), (torch.finfo().min, True)])
def test_a_finite_causal_mask_is_dropped_only_if_no_score_outweighs_it(low, is_dropped):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.full((8, 8), low, device=DEVICE).triu(1))

    rising = torch.arange(8.0).view(1, 1, 8, 1).repeat(1, 1, 1, 8) * 1e5
    args = to_device((torch.full_like(rising, 1e5), rising, torch.randn(1, 1, 8, 8)))
    function = compiled(attend)
    torch.testing.assert_close(function(*args), attend(*args))
    assert (not function.report().kernels) == is_dropped


def test_the_bias_that_cudnn_gets_for_a_boolean_mask_hides():
    for dtype in (torch.float16, torch.bfloat16):
        bias = torch.where(torch.tensor([True, False]), torch.zeros((), dtype=dtype), -65504.0)
        assert attention._hides(bias, for_cudnn=True).tolist() == [False, True]
        assert not attention._hides(bias, for_cudnn=False).any()


def test_a_mask_of_whole_rows_is_applied_after_the_attention():
    def attend(q, rows):
        return F.scaled_dot_product_attention(q, q * 2, q, attn_mask=rows[:, None].expand(-1, 4), scale=0.25)

    q, rows = to_device((torch.randn(1, 1, 4, 8), torch.tensor([True, False, True, True])))
    function = compiled(attend)
    torch.testing.assert_close(function(q, rows), attend(q, rows))
    ((call, _),) = calls_of(function, *function.report().externs)
    assert "attention" in call.target and len(buffers_in((call.args, call.kwargs))) == 3


def test_a_gradient_takes_the_place_of_the_saved_logits_unless_the_graph_is_kept():
    def loss(x, w, target):
        return F.cross_entropy(x @ w, target)

    x, w, target = to_device((torch.randn(16, 4), torch.randn(4, 50, requires_grad=True), torch.randint(50, (16,))))
    function = compiled(loss)
    result, (want,) = function(x, w, target), torch.autograd.grad(loss(x, w, target), w)
    for keep in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(result, w, retain_graph=keep)[0], want)
    _, backward = function.graphs.values()
    assert backward.temp_bytes < 16 * 50 * 4


def test_a_copy_between_library_calls_is_skipped_only_if_it_moves_nothing():
    def chain(x):
        product = x @ x
        return product.t().contiguous().t().contiguous().view(2, 8) @ x.view(8, 2), product.t().contiguous() @ x

    report = check(chain, whole_numbers(4, 4), contractions="library")
    assert sum(kernel.bytes_moved for kernel in report.kernels) == 2 * 4 * 4 * 4


def test_hooks_beside_a_checkpoint_that_saves_the_generator_state(gpu_rules):
    def noisy(y):
        return y * torch.randint_like(y, 1, 2) * y.flip(1)

    def fn(x, weight):
        return torch.utils.checkpoint.checkpoint(noisy, F.conv2d(-x, weight), use_reentrant=False)

    args = [whole_numbers(*shape, dtype=torch.half).sign() for shape in [(2, 3, 4, 3), (2, 3, 2, 2)]]
    args = [x.requires_grad_() for x in to_device(args)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        got, want = (each(*args).sum() for each in (compiled(fn, fallback="allow"), fn))
    torch.testing.assert_close(torch.autograd.grad(got, args), torch.autograd.grad(want, args), rtol=0, atol=0)
