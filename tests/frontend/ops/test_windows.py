"""Depthwise and other small convolutions: their values, what fuses with them, and their kernels for an H100."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from millihenry import Target
from millihenry.codegen.build import inspect
from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.options import Options
from millihenry.compiler.frontend.lower.graph import lower
from millihenry.runtime.artifact import Build
from tests.support import TINY, check

bf16 = torch.bfloat16
SMALL = Target(processors=1, block=256, row=256, bandwidth=1e6)  # on which small images are unrolled and split


def whole(*shape, dtype=torch.float32, last=False):
    """Sums of their products are exact in any order. `last` puts the channels innermost."""
    x = torch.randint(-2, 3, shape).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def ours(fn, *args, **options):
    report = check(fn, *args, **options)
    assert not report.externs
    return report


CASES = {  # the image, the weights, the stride, the padding and the dilation
    "causal": ((2, 4, 9), (4, 1, 4), 1, 3, 1),
    "valid": ((2, 3, 6, 5), (3, 1, 3, 2), 1, 0, 1),
    "strided": ((2, 3, 8, 7), (3, 1, 3, 3), 2, 1, 1),
    "strides that skip": ((1, 2, 11), (2, 1, 2), 3, 0, 1),
    "strided and dilated": ((1, 2, 9, 8), (2, 1, 2, 3), (2, 3), (1, 4), (3, 2)),
    "groups of a few": ((2, 4, 7), (6, 2, 3), 1, 1, 2),
    "one channel": ((2, 1, 5, 4), (2, 1, 2, 2), 1, 1, 1),
    "volume": ((1, 2, 3, 4, 3), (2, 1, 2, 1, 2), 1, (1, 0, 0), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    image, window, *settings = CASES[name]
    convolve = getattr(F, f"conv{len(image) - 2}d")
    args = whole(*image, last="strid" in name), whole(*window), whole(window[0])
    ours(lambda *args: convolve(*args, *settings, image[1] // window[1]), *args, grad=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_transposed(stride):
    def upsample(x, w, b):
        return F.conv_transpose2d(x, w, b, stride, padding=(1, 0), output_padding=stride - 1, groups=2)

    ours(upsample, whole(2, 4, 3, 4), whole(4, 1, 3, 2), whole(2), grad=True)


def test_dynamic_sizes():
    weight, bias = whole(3, 1, 3), whole(3)
    for x in (weight, bias):
        torch._dynamo.mark_static(x)

    def convolve(x, w, b):
        return F.conv1d(x, w, b, padding=2, groups=3)

    more = [(whole(2, 3, n), weight, bias) for n in (7, 12)]
    ours(convolve, whole(4, 3, 9), weight, bias, grad=True, dynamic=True, also=more)


@pytest.mark.parametrize(
    ("channels", "window", "options"),
    [(2, (2, 2, 3, 3), {}), (1, (2, 1, 7, 7), {}), (1, (2, 1, 3, 3), {"contractions": "library"})],
    ids=["dense", "wide", "asked for"],
)
def test_the_others_stay_with_the_library(channels, window, options):
    report = check(lambda x, w: F.conv2d(x, w, groups=2 // channels), whole(1, 2, 8, 8), whole(*window), **options)
    assert report.externs == ["aten.convolution.default"]


def block(x, w, scale):
    return (F.conv2d(x, w, padding=1, groups=len(w)) * scale).relu()


@pytest.mark.parametrize("last", [False, True])
def test_a_thread_takes_several_rows_and_their_epilogue(last):
    args = whole(1, 16, 8, 16, dtype=bf16, last=last), whole(16, 1, 3, 3, dtype=bf16), whole(16, 1, 1, dtype=bf16)
    forward, backward = ours(block, *args, grad=True, target=SMALL).graphs
    *copies, kernel = forward.optimised.nests
    assert len(copies) <= last and len(kernel.stores) == 4 * len(kernel.writes) and len(kernel.loads) == 18 + 9 + 1
    assert any(len(nest.folds) >= 9 and len(nest.loads) >= 18 + 4 for nest in backward.optimised.nests)


def causal(x, w, b):
    return F.silu(F.conv1d(x.mT, w, b, padding=3, groups=len(w))[..., : x.shape[1]]).mT


def test_a_short_window_is_computed_again_and_its_gradients_share_a_sweep():
    args = whole(2, 32, 16, dtype=bf16) / 4, whole(16, 1, 4, dtype=bf16), whole(16, dtype=bf16)
    forward, backward = ours(causal, *args, grad=True).graphs
    assert len(forward.launches) == 1 and len(forward.optimised.nests[0].writes) == 1
    assert [len(nest.folds) for nest in backward.optimised.nests if nest.folds] == [5]


@pytest.mark.parametrize("target", [Target(processors=1, block=256), Target(processors=8, block=256, row=1024)])
def test_the_weights_gradient_shares_the_kernel_that_computes_a_window_again(target):
    """On the first target a thread takes several steps at once, and on the second the sums are split."""

    def fn(x, w, b):
        y = F.conv1d(x.mT, w, b, padding=3, groups=len(w))[..., : x.shape[1]]
        return y.square().mT.contiguous()

    args = whole(2, 256, 16), whole(16, 1, 4), whole(16)
    _, backward = ours(fn, *args, grad=True, target=target).graphs
    first, second = (each for each in backward.launches if each.bytes_moved > args[0].nbytes)
    assert len(first.nest.folds) == 5 and first.bytes_moved + second.bytes_moved < 5.5 * args[0].nbytes
    assert (len(first.nest.stores) > 6) == (target.processors == 1)


@pytest.mark.parametrize(("stride", "cut"), [(1, (2, -3)), (2, (1, None)), (3, (0, 2)), (1, (4, 4))])
def test_the_gradient_of_a_slice_of_the_result(stride, cut):
    def fn(x, w, b):
        return F.conv2d(x, w, b, stride, padding=(1, 2), groups=2)[..., slice(*cut)]

    ours(fn, whole(2, 2, 4, 9), whole(4, 1, 2, 3), whole(4), grad=True)


def test_padding_adds_nothing_to_a_fused_producer():
    def fn(x, w):
        return F.conv1d(x + 1, w, padding=2, groups=2)

    assert len(ours(fn, whole(1, 2, 5), whole(2, 1, 3)).kernels) == 1


def test_programs_of_one_element():
    ours(lambda x, w: F.conv1d(x, w, padding=1, groups=2), whole(1, 2, 5), whole(2, 1, 3), target=TINY)


def test_at_full_size_nothing_spills_and_halves_are_loaded_in_vectors():
    channels, size, taps = 144, 56, 3

    def both(x, w):
        settings = [1, 1], [taps // 2] * 2, [1, 1], False, [0, 0], channels
        y = torch.ops.aten.convolution(x, w, None, *settings)
        return torch.ops.aten.convolution_backward(y, x, w, None, *settings, [False, True, False])[1]

    with torch._subclasses.FakeTensorMode():
        x = torch.empty(64, channels, size, size, dtype=bf16, memory_format=torch.channels_last)
        module = make_fx(both, tracing_mode="fake")(x, torch.empty(channels, 1, taps, taps, dtype=bf16))
    graph = pipeline.compile_to_source(*lower(module, Options()), Target(), Options(), asserts=False)
    large = [each.kernel for each in graph.launches if each.bytes_moved > x.nbytes]
    assert len(large) == 2
    for built in (inspect(Build(kernel, 90, True)) for kernel in large):
        assert built.spill_bytes == 0 and "ld.global.b16" not in built.ptx


def test_a_product_is_not_computed_again_for_each_tap():
    def expand(x, wide, w):
        return F.conv1d((x @ wide).relu().mT, w, stride=2, groups=len(w))

    args = whole(1, 129, 16, dtype=bf16), whole(16, 160, dtype=bf16) / 4, whole(160, 1, 3, dtype=bf16)
    (graph,) = check(expand, *args, target=Target(bandwidth=1e6)).graphs
    assert sum(len(nest.folds) for nest in graph.optimised.nests) <= 1  # none, if the library takes it
