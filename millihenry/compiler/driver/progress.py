"""Tells a terminal what a long compile is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 10.0  # before the first line, and between lines

_current = threading.local()


def note(stage: str) -> None:
    """Says what this thread's compile does from now on."""
    if hasattr(_current, "stages"):
        _current.stages[:] = [stage]


@contextlib.contextmanager
def shown(title: str) -> Iterator[None]:
    """It prints whole lines, which leave a training script's own progress bar intact."""
    if hasattr(_current, "stages") or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    start, done, stages = time.perf_counter(), threading.Event(), ["tracing"]

    def tell() -> None:
        while not done.wait(QUIET_SECONDS):
            seconds = time.perf_counter() - start
            print(f"millihenry: {seconds:.0f} s into compiling {title}: {stages[0]}", file=sys.stderr, flush=True)

    teller = threading.Thread(target=tell, name="millihenry progress", daemon=True)
    teller.start()
    try:
        _current.stages = stages
        yield
    finally:
        done.set()
        teller.join()  # some CUDA graphs are recorded only while the process has one thread
        del _current.stages
