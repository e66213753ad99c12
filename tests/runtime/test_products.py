"""Small matrix products through cuBLASLt. Without a GPU, a stand-in follows its documentation on CPU memory."""

import ctypes
import gc
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F

from millihenry.runtime import products, recordings
from tests.support import DEVICE, check, compiled


class StandInLibrary:
    def __init__(self):
        self.objects, self.captured = [None], None
        self.cublasLtCreate = self.cublasLtMatmulPreferenceCreate = self.cublasLtMatmulDescCreate = self.create
        self.cublasLtMatrixLayoutCreate = self.create
        self.cublasLtMatmulPreferenceSetAttribute = self.cublasLtMatmulDescSetAttribute

    def __getattr__(self, destroy):
        return lambda *handles: 0

    def create(self, handle, *args):
        handle._obj.value = len(self.objects)
        self.objects.append({"args": [getattr(arg, "value", arg) for arg in args]})

    def cublasLtMatmulDescSetAttribute(self, handle, attribute, value, size):
        self.objects[handle.value][attribute] = value._obj.value

    def cublasLtMatmulAlgoGetHeuristic(self, *args):
        args[-1]._obj.value, args[-2]._obj.workspace_bytes = 1, 64

    def cublasLtMatmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        def matrix(address, kind, rows, columns, step):
            assert step >= rows
            memory = (ctypes.c_int16 * (step * (columns - 1) + rows)).from_address(address)
            dtype = {2: torch.float16, 14: torch.bfloat16}[kind]
            return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, step))

        pairs, settings = ((a, a_layout), (b, b_layout), (d, d_layout)), self.objects[operation.value]
        a, b, d = (matrix(at.value, *self.objects[layout.value]["args"]) for at, layout in pairs)
        bias = matrix(settings[8], self.objects[d_layout.value]["args"][0], len(d), 1, len(d)) if 7 in settings else 0
        a, b = a.t() if settings[3] else a, b.t() if settings[4] else b
        self.enqueue(lambda: d.copy_(a.float() @ b.float() + bias))

    def enqueue(self, work):
        work() if self.captured is None else self.captured.append(work)

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream, graph):
        graph._obj.value = len(self.objects)
        self.objects.append(self.captured)
        self.captured = None

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        runnable._obj.value = graph.value

    def cuGraphLaunch(self, runnable, stream):
        for work in self.objects[runnable.value]:
            work()


@pytest.fixture
def library(monkeypatch):
    if DEVICE.type == "cpu":
        stand_in = StandInLibrary()
        monkeypatch.setattr(products, "_library", lambda keeps_gil=False: stand_in)
        monkeypatch.setattr(recordings, "_driver", lambda keeps_gil: stand_in)
        monkeypatch.setattr(recordings, "is_capturing", lambda: False)
        monkeypatch.setattr(products, "_handle", lambda device: None)


def integers(*shape, dtype):
    return torch.randint(-1, 2, shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 64, 8), (24, 40, 16), (128, 768, 256), (8, 4096, 64)])
def test_every_layout(library, monkeypatch, dtype, m, k, n):
    def layouts(rows, columns):
        wide = integers(rows + 1, columns + 8, dtype=dtype)
        return [wide[1:, :columns], *[integers(columns, rows, dtype=dtype).t()] * (rows % 8 == 0)]

    monkeypatch.setattr(products.Product, "through_aten", lambda *args: pytest.fail("cuBLASLt refused"))
    for a, b, biased in itertools.product(layouts(m, k), layouts(k, n), (False, True)):
        views = [(tuple(x.shape), x.stride(), x.storage_offset()) for x in (a, b)]
        run = products.Product(a.device, dtype, *views, biased)._plan()
        for bias in [integers(n, dtype=dtype) for _ in range(2)] if biased else [None]:
            want = (a.double() @ b.double() + (bias if biased else 0)).to(dtype)
            assert torch.equal(run(0, a._base, b._base, bias), want)


@pytest.fixture
def replays(monkeypatch):
    """Whether each product was a replay. The test runner's own threads never touch the GPU."""
    every, runners = threading.enumerate, {*threading.enumerate()}
    monkeypatch.setattr(threading, "enumerate", lambda: {*every()} - runners)
    log, replay = [], recordings.Recordings.replay
    monkeypatch.setattr(recordings.Recordings, "replay", lambda *args: log.append(replay(*args)) or log[-1])
    return log


def repeating(monkeypatch):
    """A checked product of fresh values. Its result always has one address, as in a model that has warmed up."""
    a, b, result, *biases = (integers(*shape, dtype=torch.half) for shape in [(16, 16)] * 3 + [(16,)] * 2)
    spare = torch.empty(products.MOST_WORKSPACE_BYTES, dtype=torch.uint8, device=DEVICE)
    monkeypatch.setitem(products.ALLOCATORS, DEVICE.type, lambda *kind: spare if torch.uint8 in kind else result)
    run = products.Product(a.device, a.dtype, *[((16, 16), (16, 1), 0)] * 2, True)._plan()

    def step(number):
        a.copy_(integers(16, 16, dtype=torch.half))
        stream = torch.cuda.current_stream().cuda_stream if DEVICE.type == "cuda" else 0
        assert torch.equal(run(stream, a, b, biases[number % 2]), torch.addmm(biases[number % 2], a, b))

    return step, lambda stream: run(stream, a, b, biases[0])


def test_a_launch_that_repeats_is_replayed_on_new_values(library, replays, monkeypatch):
    step, _ = repeating(monkeypatch)
    for number in range(10):
        step(number)
    assert replays == [False] * 6 + [True] * 4


def test_the_collector_rests_only_while_a_launch_is_recorded(library, monkeypatch):
    (step, _), collecting = repeating(monkeypatch), []
    monkeypatch.setattr(recordings, "_is_alone", lambda: collecting.append(gc.isenabled()))
    for _ in range(recordings.SIGHTINGS):
        step(0)
    assert collecting == [False] and gc.isenabled()


@pytest.mark.parametrize("daemon", [False, True])
def test_nothing_is_recorded_while_another_thread_may_wait_for_the_device(library, replays, monkeypatch, daemon):
    (step, _), started, done = repeating(monkeypatch), threading.Event(), threading.Lock()

    def synchronize():
        started.set()
        done.acquire()

    with done:
        threading.Thread(
            target=synchronize if daemon else lambda: started.set() or done.acquire(), daemon=daemon
        ).start()
        started.wait()
        for number in range(10):
            step(number)
    assert not any(replays)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
def test_a_recorded_product_can_join_a_capture(replays, monkeypatch):
    (step, launch), graph = repeating(monkeypatch), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            step(0)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = launch(torch.cuda.current_stream().cuda_stream)
    want = result.clone()
    result.zero_()
    graph.replay()
    assert torch.equal(result, want) and replays[-2:] == [True, False]


def test_unaligned_operands_go_through_pytorch(library):
    a, b = integers(65, dtype=torch.half)[1:].view(8, 8), integers(8, 8, dtype=torch.half)
    run = products.Product(a.device, a.dtype, *[((8, 8), (8, 1), 0)] * 2, False)._plan()
    assert torch.equal(run(0, a, b), a @ b)


def test_compiled_code_uses_it_where_rows_are_aligned():
    def fn(x, weight, bias):
        return (
            F.linear(x, weight, bias),
            x[0, 8:] @ weight.t(),
            x[0] @ weight[:5].t(),
            x[0].float() @ weight.float().t(),
        )

    args = [integers(*shape, dtype=torch.bfloat16) for shape in [(2, 16, 24), (8, 24), (8,)]]
    check(fn, *args, grad=True)
    function = compiled(fn)
    function(*args)
    (graph,) = function.graphs.values()
    assert graph.artifact.host.count(".run(stream") == 2
