"""What a real run shows of its compiles: to `observe`, to the log and to a terminal."""

import io
import re
import sys
import threading

import pytest
import torch

import millihenry
from millihenry.compiler.driver import progress
from tests.support import DEVICE, ramp


def broken(x):
    y = x.softmax(0)
    print(end="")
    return y.mode().values.exp()


def step(**settings):
    torch.compiler.reset()
    x = ramp(5).to(DEVICE).requires_grad_()
    loss = torch.compile(broken, backend="millihenry", **settings)(x)
    backward = threading.Thread(target=loss.backward)  # as autograd has for a GPU
    backward.start()
    backward.join()
    torch.testing.assert_close(x.grad, torch.autograd.grad(broken(x), x)[0])


def test_the_report_and_the_log_are_alike_from_a_cold_cache_and_a_warm_one(caplog):
    caplog.set_level("INFO", "millihenry")
    with millihenry.observe() as both:
        with millihenry.observe() as cold:
            step()
            assert len(cold.programs) == 4  # it can be read as it grows
        with millihenry.observe() as warm:
            step()
    step(dynamic=True)
    assert cold.to_json() == warm.to_json() and len(both.kernels) == 2 * len(cold.kernels) > 0
    assert cold.fallbacks == ["aten.mode.default"]
    (reason,) = cold.graph_breaks
    assert f"test_observe.py:{broken.__code__.co_firstlineno + 2}: " in reason
    pattern = r"(the backward of )?graph \d+ \(test_observe.py:\d+\) (.*) in [\d.]+ s; kernels: (\d+); fallbacks: (.*)"
    lines = [found.groups() for line in caplog.messages if (found := re.fullmatch(pattern, line))][:8]
    backward, how, kernels, fallbacks = zip(*lines, strict=True)
    assert [*map(bool, backward)] == [False, False, True, True] * 2
    assert how == ("compiled",) * 4 + ("came from the cache",) * 4
    assert (
        sum(map(int, kernels)) == len(both.kernels) and fallbacks == ("none", "aten.mode.default", "none", "none") * 2
    )
    assert not any("@triton.jit" in line for line in caplog.messages)


def test_the_code_is_logged_on_request_and_an_error_ends_the_observation(caplog):
    caplog.set_level("DEBUG", "millihenry.code")
    function, x = torch.compile(lambda x: x.exp(), backend="millihenry", mode="reduce-overhead"), ramp(3).to(DEVICE)
    with pytest.raises(ZeroDivisionError), millihenry.observe() as report:
        function(x), function(x), 1 / 0
    assert report.kernels[0].source in caplog.text and "def run(" in caplog.text
    assert report.cuda_graphs == ["captured" if DEVICE.type == "cuda" else "not captured: it runs on the CPU"]
    with millihenry.observe() as later:
        function(x)
        millihenry.explain(broken, x)
    function(x.double())
    assert "Nothing was compiled" in str(later) and not later.graph_breaks and len(report.kernels) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    told = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            if "the pass slow" in text:
                told.set()
            return super().write(text)

    def slow(program):
        told.wait(30 if is_terminal else 0.1)
        return program

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    torch.compile(lambda x: x.exp(), backend="millihenry", options={"passes": [slow]})(ramp(3).to(DEVICE))
    line = re.search(
        r"millihenry: \d+ s into compiling graph \d+ \(test_observe.py:\d+\): the pass slow\n", screen.getvalue()
    )
    assert bool(line) == is_terminal and not any("progress" in each.name for each in threading.enumerate())
