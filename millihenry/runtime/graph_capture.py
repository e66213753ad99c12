"""Captures a call as a CUDA graph, in a pool of memory that graphs may share."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from millihenry.runtime import torch_private

is_capturing = torch.cuda.is_current_stream_capturing

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time
_SHARED: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()


def total_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def shared_pool(device: torch.device) -> Pool:
    with _CAPTURING:
        return _SHARED.get(device) or _SHARED.setdefault(device, Pool(device))


def _new_graph() -> Any:
    """While PyTorch before 2.12 captures, any other thread that draws a random number on the device gets an error."""
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")]  # not autograd's
    if torch.__version__ >= "2.12" or len(threads) == 1:
        return torch.cuda.CUDAGraph()
    from millihenry.runtime.cuda import BareGraph

    return BareGraph()


class Pool:
    """Its graphs reuse each other's memory. So replay one under `lock`, after `follow_stream`, and copy results out."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._handle = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream(device)  # memory is reused only on the stream that first had it
        self._first: torch.cuda.CUDAGraph | None = None  # a handle is void once all of its graphs are gone
        self._stream = torch.cuda.current_stream(device)
        self._raw_stream, self._current_raw_stream = self._stream.cuda_stream, torch_private.cuda_queries()[1]

    def follow_stream(self) -> None:
        """Has the current stream wait for the last replay, if that was on another."""
        if self._current_raw_stream(self.device.index) != self._raw_stream:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(self._stream)
            self._stream, self._raw_stream = current, current.cuda_stream

    def capture(self, run: Callable[[list[Any]], Any], args: list[Any]) -> tuple[Any, Any, int]:
        """The graph, its results, and the bytes by which the pool grew. Nothing runs on the device."""
        graph: Any = _new_graph()
        inference, collecting = torch.is_inference_mode_enabled(), gc.isenabled()
        capturing = torch.cuda.graph(graph, self._handle, self._side, capture_error_mode="thread_local")
        with (
            _CAPTURING,
            torch.cuda.device(self.device),
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails to begin or end would not restore it
            torch.inference_mode(False),  # the generator makes tensors as a capture begins, which each replay writes to
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            gc.disable()  # destroying some other graph would spoil the capture
            torch_private.drop_cublas_workspaces()  # so that the graph has one in the pool, which nothing else frees
            try:
                with capturing, torch.inference_mode(inference), torch.no_grad():
                    self._first, before = self._first or graph, torch.cuda.memory_reserved()
                    try:
                        results = run(args)
                    finally:
                        spoiled = self._mend_capture()
            finally:
                torch_private.drop_cublas_workspaces()
                if collecting:
                    gc.enable()
            if spoiled:
                raise RuntimeError("an operator did something that a CUDA graph cannot hold")
            return graph, results, torch.cuda.memory_reserved() - before

    def _mend_capture(self) -> bool:
        """Swaps a spoiled capture for an empty one. If PyTorch ended it, its generator and allocator would be stuck."""
        from cuda.bindings import driver

        stream = self._side.cuda_stream
        if driver.cuStreamIsCapturing(stream)[1] == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return False
        driver.cuStreamEndCapture(stream)
        driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        return True
