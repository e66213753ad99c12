"""What orders work without any data passing: streams, events, and operators with effects."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from millihenry.ir.program import Call
from tests.support import DEVICE, compiled, ramp, to_device

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
DELAY = 100_000_000  # cycles
KEPT = []


def kept(stream_or_event):
    """PyTorch 2.11 does not clear Dynamo's weak references to one that it frees, and may then crash."""
    KEPT.append(stream_or_event)
    return stream_or_event


@torch.library.custom_op("millihenry_streams::mark", mutates_args=())
def mark(x: torch.Tensor) -> None:
    pass


mark.register_fake(lambda x: None)
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.millihenry_streams.mark.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


def test_no_kernel_moves_across_an_effect():
    def timed(x, token):
        before = x.sin() + 1
        mark(token)
        between = before * 2 + x.sum()
        mark(token)
        return between.cos()

    function, args = compiled(timed), to_device((ramp(8), ramp(1)))
    assert_close(function(*args), timed(*args))
    (graph,) = function.graphs.values()
    steps = [
        "|" if isinstance(each, Call) else " ".join(origin.op for origin in each.origins)
        for each in graph.optimised.body
    ]
    before, between, after = map(str.split, " ".join(steps).split("|"))
    assert (before, {*between}, after) == (["sin", "add"], {"mul", "sum", "add"}, ["cos"])


def in_a_block(x, late, side, event):
    with torch.cuda.stream(side):
        return x.sin() + late


def after_an_event(x, late, side, event):
    y = x.sin()
    torch.cuda.current_stream().wait_event(event)
    return y + late


def after_the_events_own_wait(x, late, side, event):
    y = x.sin()
    event.wait()
    return y + late


def after_a_stream(x, late, side, event):
    y = x.sin()
    torch.cuda.current_stream().wait_stream(side)
    return y + late


@needs_gpu
@pytest.mark.parametrize("fn", [in_a_block, after_an_event, after_the_events_own_wait, after_a_stream])
def test_an_input_that_another_stream_is_still_writing(fn):
    function, side, event = (
        compiled(fn, fullgraph=False, fallback="allow"),
        kept(torch.cuda.Stream()),
        kept(torch.cuda.Event()),
    )
    for _ in range(3):
        x, late = torch.zeros(2, 64, device=DEVICE)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            late.fill_(1)
            event.record()
        result = function(x, late, side, event)
        torch.cuda.synchronize()
        assert result.eq(1).all()


@needs_gpu
def test_an_event_that_is_recorded_inside():
    def fn(x, event):
        y = x.sin()
        event.record()
        return y + 1

    function, x = compiled(fn, fullgraph=False, fallback="allow"), torch.zeros(64, device=DEVICE)
    function(x, kept(torch.cuda.Event()))
    torch.cuda._sleep(10 * DELAY)
    function(x, event := kept(torch.cuda.Event()))
    assert not event.query()


@needs_gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_saved_tensors_that_a_side_stream_copies_out(cuda_graphs):
    side, weight = kept(torch.cuda.Stream()), torch.nn.Parameter(torch.randn(64, 64, device=DEVICE) / 8)

    def pack(x):
        copy = torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY // 20)
            copy.copy_(x)
        x.record_stream(side)
        return copy

    def loss(x):
        return ((x @ weight).tanh() @ weight).square().mean()

    torch.compiler.reset()
    function = torch.compile(loss, backend="millihenry", options={"cuda_graphs": cuda_graphs})
    for batches in torch.randn(4, 2, 32, 64, device=DEVICE):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: side.synchronize() or x):
            total = sum(map(function, batches))
        assert_close(torch.autograd.grad(total, weight), torch.autograd.grad(sum(map(loss, batches)), weight))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_keeps_its_dropout_mask_under_cuda_graphs(dtype):
    torch.compiler.reset()
    attend = torch.compile(
        lambda q, v: F.scaled_dot_product_attention(q * 2, q, v * 2, dropout_p=0.3),
        backend="millihenry",
        mode="reduce-overhead",
    )
    q, v = (torch.nn.Parameter(torch.randn(2, 2, 64, 32, device=DEVICE, dtype=dtype) / 4) for _ in range(2))
    for _ in range(5):
        y = attend(q, v)
        (gradient,) = torch.autograd.grad(y, v, y.detach())
        assert_close((v.double() * gradient).sum(), y.double().square().sum(), rtol=0.02, atol=0)  # it is linear in v


@needs_gpu
def test_another_thread_draws_while_graphs_are_recorded():
    stop, errors = threading.Event(), []

    def draw():
        with torch.cuda.stream(kept(torch.cuda.Stream())):
            while not stop.is_set():
                try:
                    torch.randn(64, device=DEVICE)
                except RuntimeError as error:
                    errors.append(error)

    def layer(x, weight):
        return (x @ weight).tanh() @ weight

    torch.compiler.reset()
    function = torch.compile(layer, backend="millihenry", mode="reduce-overhead")
    dropout = torch.compile(lambda x, weight: F.dropout(x @ weight), backend="millihenry", mode="reduce-overhead")
    x, *weights = (torch.nn.Parameter(each, False) for each in torch.randn(9, 16, 16, device=DEVICE))
    function(x, x.clone()), dropout(x, x.clone())
    (thread := threading.Thread(target=draw)).start()
    try:
        for weight in weights * 3:
            assert_close(function(x, weight), layer(x, weight))
            assert not torch.equal(dropout(x, weight), dropout(x, weight))
    finally:
        stop.set()
        thread.join()
    assert not errors
