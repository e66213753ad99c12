"""Changing the compiler from outside, checking it, and what a fault in it leaves behind."""

import dataclasses
import re
import runpy
import shlex
import tempfile
from unittest import mock

import pytest
import torch

import millihenry
from millihenry.cli import main
from millihenry.compiler.frontend import capture
from millihenry.compiler.frontend.export import trace
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.extend import Apply, Nest, Tensor, Transform, apply, floordiv, mod, parse
from tests.support import DEVICE, TINY, check, compiled, ramp


@pytest.fixture(autouse=True)
def private_temporaries(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def normalise(x, rows):
    y = (x[rows % 3] * 2).sin()
    return y.softmax(-1) + y.mean(0)


def inputs():
    return torch.randn(3, 40), torch.tensor([5, 1, 0, 2])


def rewriting(program, rule):
    return program.with_body([s.rebuilt(Transform(rule)) if isinstance(s, Nest) else s for s in program.body])


def sine_to_cosine(program):
    return rewriting(program, lambda v: apply("cos", *v.operands) if isinstance(v, Apply) and v.op == "sin" else None)


def crash_on_sine(program):
    for nest in program.nests:
        if any(getattr(node, "op", "") == "sin" for node in nest.nodes):
            raise KeyError("planted")
    return program


def test_any_list_of_passes_gives_right_results():
    passes = millihenry.default_passes()
    alone, usual = (check(normalise, *inputs(), passes=each) for each in ([], passes))
    assert len(alone.kernels) > len(usual.kernels)
    check(normalise, *inputs(), passes=passes[::-1] + passes, target=TINY)


def test_a_users_pass_runs_and_no_cache_hides_it():
    x = ramp(4).to(DEVICE)
    for options, want in [({}, x.sin()), ({"passes": [*millihenry.default_passes(), sine_to_cosine]}, x.cos())] * 2:
        torch.testing.assert_close(torch.compile(lambda x: x.sin(), backend="millihenry", options=options)(x), want)


def test_the_fusion_score_and_the_tiling_can_be_replaced():
    def softmax(x):
        return x.softmax(-1)

    assert len(check(softmax, ramp(4, 8), fusion_score=lambda first, second: 0).kernels) > 1
    (kernel,) = check(softmax, ramp(4, 8), tiling=lambda outline, usual: dataclasses.replace(usual, warps=8)).kernels
    assert kernel.kernel.warps == 8
    with pytest.raises(Exception, match="takes a power of two"):
        check(softmax, ramp(4, 8), tiling=lambda outline, usual: dataclasses.replace(usual, blocks=(3, 3)))
    with pytest.raises(Exception, match="16 or 32 warps"):
        check(softmax, ramp(4, 8), tiling=lambda outline, usual: dataclasses.replace(usual, warps=3))
    with pytest.raises(Exception, match="must return a Tiling, not None"):
        check(softmax, ramp(4, 8), tiling=lambda outline, usual: None)


@torch.library.custom_op("mh_experiments::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


cube.register_fake(torch.empty_like)


@mock.patch.dict(LOWERINGS)
def test_a_lowering_makes_a_custom_operator_fuse():
    assert check(lambda x: cube(x + 1) - 1, ramp(4)).externs == ["mh_experiments.cube.default"]
    millihenry.lowers(cube)(lambda build, x: Tensor(x.shape, x.dtype, lambda at: x[at] * x[at] * x[at]))
    report = check(lambda x: cube(x + 1) - 1, ramp(4))
    assert (len(report.kernels), report.externs) == (1, [])
    with pytest.raises(TypeError, match="is for an operator"):
        millihenry.lowers(torch.sin)


@mock.patch.dict(LOWERINGS)
def test_a_lowering_may_divide_indices_and_compute_with_dynamic_sizes():
    @millihenry.lowers(cube)
    def lower(build, x):
        (n,) = x.shape
        return Tensor(x.shape, x.dtype, lambda at: abs(x[[floordiv(at[0], 2)]]) ** 2 / n + n * x[[mod(at[0] + 1, n)]])

    x = -ramp(5).to(DEVICE)
    want = x.repeat_interleave(2)[:5] ** 2 / 5 + 5 * x.roll(-1)
    torch.testing.assert_close(compiled(lambda x: cube(x), dynamic=True)(x), want)


@mock.patch.dict(LOWERINGS)
@pytest.mark.parametrize("lower", [lambda build, x: None, lambda build, x: torch.ones(4), lambda build, x: x[[0]]])
def test_a_lowering_that_gives_no_tensor_is_refused(lower):
    millihenry.lowers(cube)(lower)
    with pytest.raises(Exception, match="lowering failed on cube: TypeError: a lowering returns a"):
        compiled(lambda x: cube(x))(ramp(4).to(DEVICE))


@mock.patch.dict(LOWERINGS)
def test_a_lowering_of_a_packet_replaces_those_of_its_overloads():
    millihenry.lowers(torch.ops.aten.floor)(lambda build, x: Tensor(x.shape, x.dtype, lambda at: apply("ceil", x[at])))
    assert compiled(lambda x: x.floor())(torch.tensor([0.5], device=DEVICE)) == 1


def test_verify_passes_right_programs_and_changes_nothing():
    def step(x, total):
        total.add_(x.sum(0))
        centred = x - x.mean(1, keepdim=True)
        return centred.sum(1), torch.rand_like(x) + centred.softmax(1)  # the first is all rounding error

    x, results = torch.randn(2, 100, device=DEVICE), []
    for verify in (False, True):
        torch.manual_seed(1)
        total = torch.ones_like(x[0])
        results.append((compiled(step, verify=verify, target=TINY)(x, total), total, torch.rand(1, device=DEVICE)))
    torch.testing.assert_close(*results)


def test_verify_names_the_first_pass_that_changes_a_result():
    def drop_first(program):
        return program.with_body(program.body[1:])

    args, passes = [x.to(DEVICE) for x in inputs()], millihenry.default_passes()
    with pytest.raises(millihenry.CompilerError, match=r"the pass sine_to_cosine changes a result: output 0 has"):
        millihenry.explain(normalise, *args, verify=True, passes=[*passes[:2], sine_to_cosine, *passes[2:]])
    with pytest.raises(Exception, match="the pass drop_first failed"):
        millihenry.explain(normalise, *args, verify=True, passes=[drop_first])
    with pytest.raises(Exception, match="a pass must return a program, not None"):
        millihenry.explain(normalise, *args, passes=[lambda program: None])


def test_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("MILLIHENRY_DUMP", str(tmp_path / "dump"))
    torch.compile(normalise, backend="millihenry")(*(x.to(DEVICE) for x in inputs()))
    (folder,) = (tmp_path / "dump").iterdir()
    texts = sorted(folder.glob("*.ir"))
    assert [path.stem[3:] for path in texts] == ["lowered", *(step.__name__ for step in millihenry.default_passes())]
    assert len(parse(texts[0].read_text()).nests) > len(parse(texts[-1].read_text()).nests) > 0
    assert "aten.sin" in (folder / "fx_graph.py").read_text() and "def run" in (folder / "host.py").read_text()
    assert "@triton.jit" in next(folder.glob("k0_*.py")).read_text()
    assert "store(pointers=" in next(folder.glob("k0_*.kernel")).read_text()


def failure(*args, **options):
    """The message, and the words of the command in it."""
    with pytest.raises(Exception, match="reproduce it with: ") as caught:
        millihenry.explain(normalise, *(x.to(DEVICE) for x in inputs()), **options)
    message = str(caught.value)
    return message, shlex.split(message.partition("reproduce it with: ")[2].splitlines()[0])


def test_a_fault_in_a_pass_can_be_reproduced(capsys):
    message, command = failure(passes=[crash_on_sine], target=TINY)
    assert "the pass crash_on_sine failed on sin: KeyError: 'planted'" in message and ".sin()" in message
    assert command[-2:] == ["--machine", "4,8,32"]
    assert main(command[1:]) == 1 and "crash_on_sine failed on sin" in capsys.readouterr().err


def test_a_fault_in_code_generation_can_be_reproduced(capsys):
    with mock.patch("millihenry.codegen.host.kernel_name", side_effect=KeyError("planted")):
        message, command = failure()
        assert "code generation failed on " in message
        assert main(command[1:]) == 1 and "planted" in capsys.readouterr().err


def test_a_fault_in_a_lowering_can_be_reproduced():
    with mock.patch.dict(LOWERINGS, {torch.ops.aten.sin.default: lambda build, x: {}["planted"]}):
        message, (_, script) = failure(dynamic=True)
        assert "lowering failed on sin: KeyError: 'planted'" in message
        with pytest.raises(Exception, match="lowering failed on sin"):
            runpy.run_path(script)


@pytest.mark.parametrize("stage", ["REWRITES", "JOINT_REWRITES"])
@pytest.mark.parametrize("compile", [lambda fn, x: millihenry.explain(fn, x), lambda fn, x: millihenry.export(fn, [x])])
def test_a_fault_in_a_rewrite_can_be_reproduced(monkeypatch, stage, compile):
    def spoil_sine(module):
        for node in module.graph.nodes:
            if "sin" in node.name:
                node.args = ()
                raise KeyError("planted")

    for user in (capture, trace):
        monkeypatch.setattr(user, stage, [*getattr(user, stage), spoil_sine])
    named = "the rewrite spoil_sine failed on sin: KeyError: 'planted'"
    with pytest.raises(Exception, match=named) as caught:
        compile(lambda x: (x + 1).sin() * 2, ramp(4).to(DEVICE).requires_grad_())
    with pytest.raises(Exception, match=named):
        runpy.run_path(re.search(r"reproduce it with: python (.*)", str(caught.value))[1])
