"""The cost function against recorded timings, and `millihenry calibrate`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from millihenry import Target
from millihenry.cli import main
from millihenry.compiler.driver.calibration import fit, records
from millihenry.compiler.driver.calibration.kernels import CASES, kernels_of
from millihenry.schedule import coefficients, streaming
from millihenry.schedule.choice import tilings
from millihenry.schedule.coefficients import COEFFICIENTS
from millihenry.schedule.tiling import assumptions
from tests.support import DEVICE, TINY

RECORDED = records.read(Path(__file__).parents[2] / "benchmarks" / "timings.jsonl")
HELD_OUT = [each for each in RECORDED if each.name.startswith("bench ")]  # kernels of the benchmarks and of real models


def test_the_choice_is_within_5_percent_of_the_best_for_kernels_that_were_not_fitted():
    assert len(HELD_OUT) > 150 and all(
        each.name.partition(" #")[0] in CASES for each in RECORDED if each not in HELD_OUT
    )
    assert fit.timings_by_kind(HELD_OUT, Target())["streaming"].regret(COEFFICIENTS["streaming"]) < 1.05


@pytest.mark.parametrize("target", [Target(), Target.of_architecture(86), TINY], ids=["H100", "A40", "tiny"])
def test_listed_tilings_are_legal_and_in_order(target):
    for record in HELD_OUT[::12]:
        outline = records.kernel(record.text, target)[1]
        assert all(assumptions(outline, each) == [] for each in tilings(outline, target))
        found = streaming.cheapest(outline, target, True, 5)
        times = [streaming.tiled_seconds(outline, each.tiling, target) for each in found]
        assert times == pytest.approx(sorted(each.seconds for each in found))


def test_a_case_gives_the_kernels_of_its_forward_and_its_backward():
    forward, backward = (records.kernel(text, Target())[1] for text in kernels_of("softmax 256 1024", Target()))
    assert (len(forward.nest.folds), len(backward.nest.folds)) == (2, 1)


def test_a_fit_learns_of_a_gpu_that_prefers_other_tilings(tmp_path, capsys):
    for record in HELD_OUT[:40]:
        slowed = {records.as_text(x): time * (1 + (x.stages > 1)) for x, time in record.timings.items()}
        records.append(tmp_path / "times", records.Record(record.name, record.text, record.bandwidth, slowed))
    assert main(["calibrate", str(tmp_path / "times"), "--fit-only", "-o", str(tmp_path / "own.json")]) == 0
    own, timings = (
        coefficients.read(tmp_path / "own.json"),
        fit.timings_by_kind(records.read(tmp_path / "times"), Target()),
    )
    assert timings["streaming"].regret(own["streaming"]) < timings["streaming"].regret(COEFFICIENTS["streaming"]) - 0.03
    assert own["dots"] == COEFFICIENTS["dots"] and "MILLIHENRY_CALIBRATION=" in capsys.readouterr().out
    script = "from millihenry.schedule.coefficients import COEFFICIENTS; print(COEFFICIENTS)"
    environment = os.environ | {"MILLIHENRY_CALIBRATION": str(tmp_path / "own.json")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == str(own)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", ["--fit-only"], "holds no timings"),
        ("a,b\n", ["--fit-only"], "line 1 is not a record"),
        ("", ["-k", "nothing"], "no case matches 'nothing'"),
        ("", ["--fit-only", "-o", "times"], "is an input"),
    ],
)
def test_bad_input_writes_nothing(text, flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "times").write_text(text)
    assert main(["calibrate", "times", *flags]) == 1 and message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"times": text}


@pytest.mark.parametrize("text", ["", "[]", '{"dots": {}}', json.dumps(COEFFICIENTS).replace(": 0.", ": -0.")])
def test_a_bad_file_of_coefficients_is_named(text, tmp_path):
    (tmp_path / "own.json").write_text(text)
    with pytest.raises(ValueError, match="own.json does not hold"):
        coefficients.read(tmp_path / "own.json")


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
def test_calibrating_times_kernels_and_the_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["calibrate", "times", "-k", "narrowed 16384,plain 256 256 256"]) == 0
    product, stream = records.read(tmp_path / "times")
    assert records.LIBRARY in product.microseconds and min(len(product.timings), len(stream.timings)) > 8
    assert coefficients.read(tmp_path / "calibration.json").keys() == COEFFICIENTS.keys()
