"""mode="reduce-overhead". Without a GPU, a stand-in replays the host program on the addresses that it recorded."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import millihenry
from millihenry.compiler.driver import capture_safety, compile_cache
from millihenry.runtime import cuda_graphs, graph_capture
from tests.support import DEVICE

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def memory_of(x):
    """A tensor's whole storage as bytes, without keeping it alive or counting as a use of it."""
    storage = x.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes())
    return torch.empty(0, dtype=torch.uint8).set_(raw)


def at_address(x):
    return x.new_empty(0).set_(memory_of(x).untyped_storage(), x.storage_offset(), x.shape, x.stride())


class StandInPool:
    def __init__(self, device):
        self.lock, self.follow_stream = threading.Lock(), lambda: None

    def capture(self, run, args):
        baked = tree_map_only(torch.Tensor, at_address, args)
        inputs = [(memory_of(x), memory_of(x).clone()) for x in args if isinstance(x, torch.Tensor)]
        with torch.random.fork_rng():
            results = run(args)
        for memory, before in inputs:
            memory.copy_(before)
        given = {memory.data_ptr() for memory, _ in inputs}
        made = {n: memory_of(x) for n, x in enumerate(results) if isinstance(x, torch.Tensor)}
        made = {n: memory.fill_(255) for n, memory in made.items() if memory.data_ptr() not in given}

        def again():
            fresh = run(list(baked))
            for n, memory in made.items():
                memory.copy_(memory_of(fresh[n]))

        return SimpleNamespace(replay=again), results, 0


@pytest.fixture
def graphs(monkeypatch):
    """`graphs(fn)` compiles. `graphs.replays` counts, and `graphs.all` holds each graph's `GraphRunner`."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graph_capture, "Pool", StandInPool)
        monkeypatch.setattr(graph_capture, "shared_pool", StandInPool)
        monkeypatch.setattr(graph_capture, "is_capturing", lambda: False)
        monkeypatch.setattr(graph_capture, "total_bytes", lambda device: 2**30)
        monkeypatch.setattr(
            compile_cache, "usage_of", lambda p, _, raises: capture_safety.usage_of(p, torch.device("cuda"), raises)
        )

    def compile(fn, fullgraph=True, **keywords):
        return torch.compile(fn, backend="millihenry", mode="reduce-overhead", fullgraph=fullgraph, **keywords)

    def counting(self, *args, usual=cuda_graphs._CapturedGraph.replay):
        results = usual(self, *args)
        compile.replays += results is not None
        return results

    def noting(self, *args, usual=cuda_graphs.GraphRunner.__init__):
        usual(self, *args)
        compile.all.append(self)

    def expect(replays, recordings):
        found = compile.replays, [len(recordings_of(each)) for each in compile.all]
        assert found == (replays, recordings), [each.obstacle for each in compile.all]

    compile.replays, compile.all, compile.expect = 0, [], expect
    compile.threads = [threading.current_thread()]  # the test runner may have more, beside which 2.11 records no draws
    seen = SimpleNamespace(enumerate=lambda: compile.threads, Lock=threading.Lock)
    monkeypatch.setattr(graph_capture, "threading", seen)
    monkeypatch.setattr(cuda_graphs._CapturedGraph, "replay", counting)
    monkeypatch.setattr(cuda_graphs.GraphRunner, "__init__", noting)
    torch.compiler.reset()
    return compile


def recordings_of(graph_runner):
    return [each for group in graph_runner.recordings.values() for each in group]


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)).to(DEVICE)


@pytest.mark.parametrize("threads", [1, 2])
def test_outputs_last_and_only_moving_inputs_are_copied(graphs, threads):
    graphs.threads *= threads
    model, xs = mlp().requires_grad_(False), [randn(4, 8) for _ in range(5)]
    function = graphs(model)
    with torch.inference_mode():
        outputs = list(map(function, xs))
    assert_close(outputs, list(map(model, xs)))
    graphs.expect(4, [1])
    assert [x.numel() for x in recordings_of(graphs.all[0])[0].staged] == [32]
    model[0].weight.mul_(2)
    model[2].weight.data = randn(8, 16)
    with torch.inference_mode():
        assert_close(list(map(function, xs)), list(map(model, xs)))
    graphs.expect(8, [2])


def test_outputs_keep_their_strides_and_aliases(graphs):
    def fn(x, wide, nothing, *many):
        y = (x + wide).t()
        return y, y[1:], x[2], nothing + 1, (x > 0).sum(), *(each * 2 for each in many)

    function = graphs(fn)
    calls = [(randn(4, 13)[:, 1::2], randn(6).expand(4, 6), randn(0), *(randn(3) for _ in range(9))) for _ in range(4)]
    for args, got in [(args, function(*args)) for args in calls]:
        assert_close(got, fn(*args), check_stride=True)
        assert got[1].data_ptr() == got[0][1:].data_ptr() and got[2].data_ptr() == args[0][2].data_ptr()
    graphs.expect(3, [1])


def test_random_numbers_differ_between_replays_and_follow_the_seed(graphs):
    function, x = graphs(lambda x: (F.dropout(x), torch.randn_like(x))), torch.ones(256, device=DEVICE)
    runs = []
    for _ in range(3):
        torch.manual_seed(1)
        runs.append([torch.cat(function(x)) for _ in range(3)])
    assert len({tuple(each.tolist()) for each in runs[1]}) == 3
    assert_close(runs[1], runs[2], rtol=0, atol=0)
    graphs.expect(8, [1])


def test_a_cache_is_updated_in_place(graphs):
    def step(cache, position, new):
        cache.index_copy_(0, position, new)
        position += 1
        return cache.sum(0)

    function, news = graphs(step), [randn(1, 4) for _ in range(4)]
    states = [(randn(6, 4), torch.zeros(1, dtype=torch.int64, device=DEVICE)) for _ in range(2)]
    for state in states:
        twin = [x.clone() for x in state]
        for new in news:
            assert_close((function(*state, new), *state), (step(*twin, new), *twin))
    graphs.expect(6, [2])
    assert all([x.numel() for x in each.staged] == [4] for each in recordings_of(graphs.all[0]))


def test_layers_that_share_a_graph_keep_their_parameters_in_place(graphs):
    layers = [mlp().requires_grad_(False) for _ in range(3)]
    function, xs = graphs(lambda layer, x: layer(x)), [randn(4, 8) for _ in range(3)]
    for x in xs:
        assert_close([function(layer, x) for layer in layers], [layer(x) for layer in layers])
    graphs.expect(6, [3])
    assert all(len(each.staged) == 1 for each in recordings_of(graphs.all[0]))


def test_training_lends_its_activations(graphs):
    model, twin = mlp(), mlp()
    twin.load_state_dict(model.state_dict())
    function, xs = graphs(lambda x: model(x).square().mean()), [randn(64, 8) for _ in range(6)]

    def train(net, loss_of):
        optimiser, losses = torch.optim.SGD(net.parameters(), 0.1), []
        for n, x in enumerate(xs):
            losses.append(loss_of(x))
            losses[-1].backward()
            if n % 2:  # the gradients of two steps add up
                optimiser.step()
                optimiser.zero_grad()
        return losses, list(net.parameters())

    assert_close(train(model, function), train(twin, lambda x: twin(x).square().mean()))
    graphs.expect(5 + 4, [1, 1])
    forward, backward = (recordings_of(each)[0] for each in graphs.all)
    assert forward.lent and len(forward.owned) == 1
    assert sum(x.numel() for x in backward.staged) <= 64 * 8 + 1  # the input and the loss's gradient

    # Three forwards before any backward, and each backward twice.
    for got, x in [(function(x), x) for x in xs[:3]]:
        want = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        for _ in range(2):
            assert_close(torch.autograd.grad(got, list(model.parameters()), retain_graph=True), want)
    assert len(recordings_of(graphs.all[0])) == 3


def test_dynamic_sizes_and_floats_are_recorded_up_to_a_limit(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 3)

    def fn(x, scale):
        return x.sum(0) * scale / x.shape[0]

    function = graphs(fn, dynamic=True)
    for x, scale in [(randn(n, 7), scale) for n, scale in [(2, 0.5), (3, 0.5), (4, 1.5), (5, 0.5)] * 3]:
        assert_close(function(x, scale), fn(x, scale))
    graphs.expect(6, [3])
    assert "as many recordings" in graphs.all[0].obstacle
    assert_close(function(x := randn(3, 7), 2.5), fn(x, 2.5))


def test_an_input_that_starts_to_move_replaces_the_recording(graphs):
    function, xs = graphs(lambda x: x.exp()), [randn(4) for _ in range(3)]
    assert_close([function(x) for x in xs[:1] * 2 + xs], [x.exp() for x in xs[:1] * 2 + xs])
    graphs.expect(4, [1])


def test_recordings_for_inputs_that_are_gone_make_room(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 1)
    function, states = graphs(lambda x: x.add_(1).sum()), [torch.zeros(4, device=DEVICE) for _ in range(3)]
    while states:
        assert [function(states[-1]).item() for _ in range(3)] == [4, 8, 12]
        states.pop()
        gc.collect()
    graphs.expect(6, [1])


def test_a_view_beyond_an_input_is_not_copied(graphs):
    def fn(x):
        return x.as_strided((3,), (1,), 1) * 2

    function, xs = graphs(fn), [randn(12)[4:8] for _ in range(2)]
    assert_close([function(x) for x in xs * 3], [fn(x) for x in xs * 3])
    graphs.expect(4, [2])


def test_threads_on_their_own_streams(graphs):
    model = mlp().requires_grad_(False)
    function = graphs(model, fullgraph=False)  # torch 2.11 keeps that flag in a global, for which threads race
    xs = [randn(4, 8) for _ in range(400 if DEVICE.type == "cuda" else 16)]
    want = list(map(model, xs))
    assert_close(list(map(function, xs[:2])), want[:2])

    def work(part):
        if DEVICE.type == "cpu":
            return list(map(function, part))
        with torch.cuda.stream(torch.cuda.Stream()):
            results = list(map(function, part))
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, [xs[n::4] for n in range(4)])), [want[n::4] for n in range(4)])
    graphs.expect(1 + len(xs), [1])


@pytest.mark.parametrize(
    ("fn", "options", "why"),
    [
        (lambda x: x[x > 0] * 2, {}, "depends on data"),
        (lambda x: x + x.sum().long().item(), {}, "depends on data"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), {}, "branches on data"),
        (lambda x: x[x.tanh().long()], {"bounds": "raise"}, 'bounds="raise"'),
        pytest.param(lambda x: x.cpu().flip(0).cuda() + 1, {}, "on the CPU", marks=needs_gpu),
    ],
)
def test_the_report_says_why_a_graph_is_not_captured(fn, options, why):
    report = millihenry.explain(fn, randn(5), mode="reduce-overhead", **options)
    assert why in report.cuda_graphs[0] and why in str(report)


def test_the_report_says_what_is_captured():
    expected = "captured" if DEVICE.type == "cuda" else "not captured: it runs on the CPU"
    assert millihenry.explain(mlp(), randn(4, 8), mode="reduce-overhead").cuda_graphs == [expected] * 2


@torch.library.custom_op("graph_tests::waits", mutates_args=())
def waits(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


waits.register_fake(torch.empty_like)


@needs_gpu
def test_a_failed_capture_leaves_everything_working(graphs):
    function, xs = graphs(lambda x: waits(x + 1) + 1), [randn(8) for _ in range(4)]
    assert_close(list(map(function, xs)), [waits(x + 1) + 1 for x in xs])
    assert "capturing it failed" in graphs.all[0].obstacle
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and not torch.equal(randn(8), randn(8))
    other = graphs(lambda x: x.sin())
    assert_close(list(map(other, xs)), [x.sin() for x in xs])
    graphs.expect(3, [0, 1])


@needs_gpu
def test_inside_the_users_own_capture(graphs):
    function, x, graph = graphs(lambda x: x.cos() + 1), randn(8), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph):
        y = function(x)
    x.normal_()
    graph.replay()
    assert_close(y, x.cos() + 1)


@needs_gpu
def test_a_transformer_layer_trains_with_dropout_in_bounded_memory(graphs):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=DEVICE, dtype=torch.bfloat16)
    function, x = graphs(lambda x: layer(x).float().tanh().sum()), randn(4, 32, 64).bfloat16()
    losses, reserved = [], []
    for _ in range(40):
        loss = function(x)
        assert all(each.isfinite().all() for each in torch.autograd.grad(loss, list(layer.parameters())))
        losses.append(loss.item())
        reserved.append(torch.cuda.memory_reserved())
    assert len(set(losses)) > 35 and reserved[-1] == reserved[10]
    assert graphs.replays >= 70, [each.obstacle for each in graphs.all]
