"""Threads, running out of memory, Ctrl-C and long runs: the usual outcome, and the next call works."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from millihenry.compiler.driver import pipeline
from millihenry.runtime import cpu, versions
from tests.support import DEVICE

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fn(x, y):
    return ((x + y).softmax(1) @ y.t()).tanh().sum(0)


def fresh(function=fn, fullgraph=True, **keywords):
    torch.compiler.reset()
    return torch.compile(function, backend="millihenry", fullgraph=fullgraph, **keywords)


def arguments():
    return torch.randn(2, 4, 8, device=DEVICE).unbind()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch._dynamo.config.patch(force_compile_during_fx_trace=True)  # torch 2.11 keeps whether FX is tracing in a global
def test_threads_on_different_streams_from_the_first_call(mode):
    function = fresh(mode=mode, fullgraph=False)  # and that flag too, so threads race for both
    parts = [[arguments() for _ in range(200 if DEVICE.type == "cuda" else 3)] for _ in range(4)]
    want = [[fn(*args) for args in part] for part in parts]

    def work(part):
        if DEVICE.type == "cpu":
            return [function(*args) for args in part]
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = [function(*args) for args in part]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, parts)), want)
    with torch.compiler.set_stance("fail_on_recompile"):  # so it was compiled
        assert_close(function(*parts[0][0]), want[0][0])


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_compile_or_a_call_that_is_cut_short(monkeypatch, error):
    def cut_short(*args, **keywords):
        raise error

    function, args = fresh(), arguments()
    with monkeypatch.context() as patch, pytest.raises(BaseException) as caught:
        patch.setattr(pipeline, "generate", cut_short)
        function(*args)
    assert isinstance(getattr(caught.value, "inner_exception", caught.value), error)
    assert_close(function(*args), fn(*args))
    if DEVICE.type == "cpu":  # in the middle of a kernel
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(cpu, "_check_access", cut_short)
            function(*args)
        assert torch.is_grad_enabled()
        assert_close(function(*args), fn(*args))


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_running_out_of_gpu_memory(mode):
    function, small = fresh(lambda x: x[:, None] * x, dynamic=True, mode=mode), torch.randn(9, device=DEVICE)
    huge = torch.randn(2**19, device=DEVICE)
    for _ in range(3):
        assert_close(function(small), small[:, None] * small)
        with pytest.raises(torch.OutOfMemoryError):
            function(huge)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_memory_does_not_grow(mode):
    def held():
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated()

    function, (x, y) = fresh(lambda x, y: (x + y).relu() @ y.t(), mode=mode), arguments()
    calls = 100_000 if DEVICE.type == "cuda" else 400
    for count in (calls // 10, calls):
        before = held()
        for _ in range(count):
            function(x, y)
    objects, device_bytes = held()
    assert objects - before[0] < 200 + calls // 100  # Python's own free lists fill up
    assert device_bytes == before[1]


@pytest.mark.parametrize(("library", "version"), [("torch", "2.10.0+cu128"), ("torch", "3.0.0a0"), ("triton", "3.5.1")])
def test_an_unsupported_version_is_named(library, version):
    with pytest.raises(ImportError, match=f"works with {library} .* is installed") as caught:
        versions.check(library, version)
    assert version in str(caught.value)


def test_a_gpu_of_another_maker_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(RuntimeError, match="only for NVIDIA"):
        versions.capability(0)
