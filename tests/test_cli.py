"""The command line, and the HTML report."""

import html.parser
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import millihenry
from millihenry.cli import main
from millihenry.codegen import cache
from millihenry.extend import parse, to_text
from millihenry.runtime.artifact import Artifact
from tests.driver.test_export import TARGETS
from tests.support import DEVICE, ramp

TEXT = """\
def program(x: f32[n, 4]):
    y = f32[n, 4]
    for i, j in loops(n, 4):
        y[i, j] = x[i, j] * 2.0  # caf\xe9
    z = f32[n]
    for i in loops(n):
        z[i] = reduce(add, [y[i, j] for j in range(4)])
    return z
"""


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x, shift):
        y = self.linear(x.relu())  # </code><script>alert(1)</script>
        return {"spread": y - y.sum(0), "total": (y + shift).sum(1)}


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Model(), (ramp(3, 4), ramp(4)))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, exported):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.export.save(exported, "model.pt2")
    (tmp_path / "program.ir").write_text(TEXT)

    def run(line, status=0):
        try:
            returned = main(line.split())
        except SystemExit as exit:
            returned = exit.code
        output = capsys.readouterr()
        assert returned == status, output.err
        return output

    return run


def test_compile_then_run(command, exported, tmp_path):
    assert "wrote model.mh" in command(f"compile model.pt2 --target {TARGETS[0]} --emit code").err
    inputs = {"x": torch.randn(3, 4), "shift": torch.randn(4)}
    save_file(inputs, "inputs.safetensors")
    command("run model.mh inputs.safetensors -o outputs.safetensors")
    want = {f"output.{key}": x for key, x in exported.module()(*inputs.values()).items()}
    torch.testing.assert_close(load_file("outputs.safetensors"), want)
    kernels, ptx = list(tmp_path.glob("code/k*.py")), list(tmp_path.glob("code/*.ptx"))
    assert len(kernels) == len(ptx) > 0 and all(".entry fused" in path.read_text() for path in ptx)
    assert all("@triton.jit" in path.read_text() and "millihenry" not in path.read_text() for path in kernels)


def test_ir_text_is_optimised_compiled_and_run(command, tmp_path):
    optimised = command("opt program.ir --passes inline,fuse").out
    assert "y =" not in optimised and "y =" in command("opt program.ir --passes=").out
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "saved.ir").write_bytes(TEXT.replace("    ", "\t").replace("\n", "\r\n").encode(encoding))
        assert command("opt saved.ir --passes inline,fuse").out == optimised
    command("opt program.ir -o better.ir")
    command(f"compile better.ir -o program.mh --target {TARGETS[0]}")
    save_file({"anything": ramp(2, 4)}, "inputs.safetensors")
    assert command("run program.mh inputs.safetensors").out == "output = tensor([20., 52.])\n"
    listed = [line.split()[0] for line in command("opt --list").out.splitlines()]
    assert sorted(listed) == sorted({step.__name__ for step in millihenry.default_passes()})


def test_opt_with_no_passes_changes_nothing(command, tmp_path):
    text = to_text(parse(TEXT.replace("    y = f32", "    w = constant(f32[4])\n    y = f32").replace("2.0", "w[j]")))
    (tmp_path / "constant.ir").write_text(text)
    assert command("opt constant.ir --passes=").out == text


def test_a_pass_in_a_script_is_found_again(command, tmp_path, capsys):
    (folder := tmp_path / "my études").mkdir()
    (folder / "some-passes.py").write_text("def fail(program):\n    return 1 / 0\n")
    assert main(["opt", "program.ir", "--passes", f"prune, {folder}/some-passes.py:fail"]) == 1
    _, *again = shlex.split(capsys.readouterr().err.partition("reproduce it with: ")[2])
    assert main(again) == 1 and "the pass fail failed: ZeroDivisionError" in capsys.readouterr().err


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_explain_as_a_table_as_json_and_as_a_page(command, tmp_path):
    report = json.loads(command("explain model.pt2 --contractions library --json --html report.html").out)
    assert report["externs"] == ["aten.addmm.default"] and report["kernels"][0]["bytes_moved"] == 96
    assert "aten.addmm.default" in command("explain model.pt2 --contractions library").out
    assert "aten.addmm.default" not in command("explain model.pt2 --contractions generated").out
    page = Page(tmp_path / "report.html")
    assert "svg" in page.tags and "script" not in page.tags and all(link.startswith("#") for link in page.links)
    wanted = ["</code><script>alert(1)</script>", " registers", "is left to its library", "plan_memory", " ms"]
    assert all(text in page.text for text in wanted + [kernel["source"] for kernel in report["kernels"]])
    assert ("times the floor" in page.text) == (DEVICE.type == "cuda")


def test_a_report_with_a_backward_becomes_a_page(tmp_path):
    x = ramp(3, 4).to(DEVICE).requires_grad_()
    millihenry.explain(lambda x: x.softmax(0).softmax(1), x, timed=True).save_html(tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "Graph 2 of 2" in text and ("times the floor" in text) == (DEVICE.type == "cuda")


def test_doctor(command):
    output = command("doctor").out
    assert all(word in output for word in ("triton", "GPU", "cache", "agrees with eager"))


def test_a_mistake_is_one_line(command, tmp_path):
    command(f"compile program.ir --target {TARGETS[0]}")
    (tmp_path / "bad.ir").write_text(TEXT.replace("* 2.0", "* __import__('os')"))
    (tmp_path / "short.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:500])
    save_file({"x": ramp(2, 5)}, "wide.safetensors")
    save_file({"a": ramp(1), "b": ramp(1)}, "other.safetensors")
    for line, message in [
        ("compile missing.pt2", "missing.pt2: No such file"),
        ("compile short.pt2", "short.pt2 cannot be read"),
        ("compile program.mh -o again.mh", "is an artifact"),
        ("compile model.pt2 --target sm_50", "one of sm_80"),
        ("compile model.pt2 -o nowhere/model.mh", "cannot write"),
        ("compile model.pt2 -o model.pt2", "is an input"),
        ("compile model.pt2 --import absent_module", "absent_module"),
        ("opt bad.ir", "bad.ir: line 4, column 29"),
        ("opt program.ir --passes inlin", "one of prune, "),
        ("opt program.ir --machine 4", "three positive numbers"),
        ("opt", "needs a file"),
        ("run model.pt2 wide.safetensors", "not a millihenry artifact"),
        ("run program.mh program.ir", "not a safetensors file"),
        ("run program.mh wide.safetensors", "must have the shape [2, 4]"),
        ("run program.mh other.safetensors", "lacks the inputs ['x']"),
    ]:
        (error,) = command(line, status=1).err.splitlines()
        assert message in error


def test_no_output_replaces_an_input(command, tmp_path, monkeypatch):
    command(f"compile program.ir --target {TARGETS[0]}")
    command("opt program.ir --dump dump")
    (dumped,) = tmp_path.glob("dump/*/00_lowered.ir")
    dumped.write_text(dumped.read_text() + "# a note\n")
    (tmp_path / "soft.ir").symlink_to("program.ir")
    (tmp_path / "hard.ir").hardlink_to("program.ir")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/host.py").hardlink_to("program.ir")
    (tmp_path / "kept_pass.py").write_text("def same(program):\n    return program\n")
    save_file({"x": ramp(2, 4)}, "x.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with open("program.ir") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        for line in [
            *(f"opt program.ir -o {name}" for name in ("program.ir", "soft.ir", "hard.ir", "code/../program.ir")),
            "opt - -o program.ir",
            f"opt {dumped} --dump dump",
            "opt program.ir --passes kept_pass.py:same -o kept_pass.py",
            "opt program.ir --import kept_pass -o kept_pass.py",
            "explain soft.ir --html program.ir",
            "compile program.ir -o other.mh --emit code",
            "run program.mh x.safetensors -o x.safetensors",
            "run program.mh x.safetensors -o program.mh",
        ]:
            assert "is an input" in command(line, status=1).err
    assert all(path.read_bytes() == data for path, data in before.items())
    command("opt model.pt2 -o program.ir")  # each command has its own inputs


def test_run_keeps_apart_what_is_spelled_alike(command):
    def step(output, scales):
        return output.add_(1) * scales["a.b"].float() - scales["a"]["b"]

    x, power = ramp(2), ramp(2).to(torch.float8_e8m0fnu)
    millihenry.export(step, (x, {"a.b": power, "a": {"b": x}}), targets=TARGETS).save("step.mh")
    save_file({"output": x, "scales.a.b": power, "scales.a.b'": x * 10}, "in.safetensors")
    command("run step.mh in.safetensors -o out.safetensors")
    assert {name: x.tolist() for name, x in load_file("out.safetensors").items()} == {
        "output": [-8, -14],
        "output'": [2, 3],
    }


def test_wrong_usage_is_one_line_and_imports_no_pytorch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", "from millihenry.cli import main; exit(main())", "bake"],
        capture_output=True,
    )
    (error,) = (line for line in result.stderr.splitlines() if not line.startswith(b"import time"))
    assert result.returncode == 2 and b"invalid choice" in error and b"torch" not in result.stderr


def test_a_cache_is_carried_whole_or_not_at_all(command, tmp_path, monkeypatch, caplog):
    def compiles():
        torch.compiler.reset()
        with caplog.at_level("INFO", "millihenry"):
            torch.compile(lambda x: x.sin(), backend="millihenry")(ramp(3).to(DEVICE))
        return "came from the cache" not in next(line for line in caplog.messages[::-1] if line.startswith("graph"))

    def refused(name, reason):
        assert reason in command(f"cache load {name}", status=1).err
        assert not [*tmp_path.glob("other/*.mh"), *tmp_path.glob("other/*.partial")]

    assert "run the model first" in command("cache save warm", status=1).err
    with mock.patch.object(cache, "_code", lambda code=cache._code(): code | {"torch": "1.0"}):  # noqa: B008
        cache.store({cache.key("old"): (Artifact("", ()), None)})
        command("cache save old")
    assert compiles()
    count = len([*cache.folder().glob("*.mh")]) - 1
    assert f"saved {count} entries" in command("cache save warm").out
    monkeypatch.setenv("MILLIHENRY_CACHE_DIR", str(tmp_path / "other"))
    (tmp_path / "short").write_bytes((tmp_path / "warm").read_bytes()[:-100])
    (tmp_path / "altered").write_bytes((tmp_path / "warm").read_bytes().replace(b"tl.store", b"tl.stork"))
    refused("short", "altered")
    refused("altered", "altered")
    refused("old", "another version of torch")
    refused(Path(__file__).parent / "stored/version_2.mh", "not a saved cache")
    with mock.patch.dict(os.environ, MILLIHENRY_CACHE_MB="0.001"):
        refused("warm", "set MILLIHENRY_CACHE_MB to at least 1")
    with mock.patch.object(os, "replace", wraps=os.replace, side_effect=[mock.DEFAULT, OSError(28, "No space left")]):
        refused("warm", "No space left")
    assert f"loaded {count} entries" in command("cache load warm").out and not compiles()
