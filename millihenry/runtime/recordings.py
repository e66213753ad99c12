"""Remembers, as a CUDA graph, what a library launches for one set of addresses.

A replay takes a fifth of the host time. PyTorch's allocator hands a model the same addresses call after call, so a few
recordings serve it for good.
"""

import ctypes
import functools
import gc
import operator
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any

from millihenry.runtime.graph_capture import is_capturing

MOST_KEYS = 1024  # that are counted at a time, and that are ever recorded
SIGHTINGS = 3  # before a key is worth recording

_NON_BLOCKING, _RELAXED = 1, 2  # from cuda.h
_unused: list[c_void_p] = []  # graphs to destroy later: the collector may run during a capture, which that would end


@functools.cache
def _driver(keeps_gil: bool) -> Any:
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")


def _is_alone() -> bool:
    """CUDA refuses to synchronise a device while any of its streams captures, so no other thread may be about to."""
    others = {*threading.enumerate()} - {threading.current_thread()}
    return all(thread.daemon for thread in others) and not any(
        frame.f_code.co_name == "synchronize" for frame in sys._current_frames().values()
    )


class Recordings:
    """`launch()` is a foreign call that keeps the GIL, puts its work on the stream in `stream`, and returns 0."""

    def __init__(self, launch: Callable[[], int], stream: c_void_p) -> None:
        self.launch, self.stream, self.launch_graph = launch, stream, _driver(False).cuGraphLaunch
        self.graphs: dict[Hashable, c_void_p] = {}
        self.seen = Counter[Hashable]()

    def replay(self, key: Hashable, stream: int) -> bool:
        """Whether it could. A graph cannot be launched into a capture, which the default stream never is in."""
        graph = self.graphs.get(key)
        return graph is not None and not (stream and is_capturing()) and not self.launch_graph(graph, c_void_p(stream))

    def count(self, key: Hashable) -> None:
        """Records the launch once it is a habit. Its arguments must still be in place."""
        if len(self.seen) == MOST_KEYS:
            self.seen.clear()
        self.seen[key] += 1
        is_due = self.seen[key] % SIGHTINGS == 0 and key not in self.graphs and len(self.graphs) < MOST_KEYS
        if not is_due or is_capturing():
            return
        collecting = gc.isenabled()
        gc.disable()  # it would run finalisers in the capture, and can deadlock `_current_frames` before Python 3.11.9
        try:
            if _is_alone():
                self._record(key)
        finally:
            if collecting:
                gc.enable()

    def _record(self, key: Hashable) -> None:
        driver, captured, graph = _driver(True), c_void_p(), c_void_p()
        while _unused:
            driver.cuGraphExecDestroy(_unused.pop())
        if driver.cuStreamCreate(byref(self.stream), _NON_BLOCKING):
            return
        begin = functools.partial(driver.cuStreamBeginCapture_v2, self.stream, _RELAXED)
        end = functools.partial(driver.cuStreamEndCapture, self.stream, byref(captured))
        calls: list[Callable[[], int]] = [begin, self.launch, end]
        # No Python runs between the three, so neither another thread nor Ctrl-C can come between them.
        statuses = [*map(operator.call, calls)]
        if not any(statuses) and not driver.cuGraphInstantiateWithFlags(byref(graph), captured, c_ulonglong(0)):
            self.graphs[key] = graph
            weakref.finalize(self, _unused.append, graph)
        driver.cuGraphDestroy(captured)
        driver.cuStreamDestroy_v2(self.stream)
