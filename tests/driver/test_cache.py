"""The disk cache: what it serves, what it never serves, and what it survives."""

import errno
import functools
import multiprocessing
import os
import signal
import stat
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import millihenry
from millihenry.codegen import build, cache
from millihenry.compiler.driver import compile_cache, pipeline
from millihenry.compiler.frontend.lower import registry
from millihenry.compiler.passes import default_passes
from millihenry.runtime.artifact import Artifact, Build
from tests.runtime.handwritten import SCALE
from tests.support import DEVICE, TINY


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MILLIHENRY_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    """`compiles(fn, *args)` checks a fresh `torch.compile` against eager, and gives how many graphs missed."""
    calls, usual = [], pipeline.compile_program
    monkeypatch.setattr(pipeline, "compile_program", lambda *args, **named: calls.append(1) or usual(*args, **named))

    def run(fn, *args, dynamic=False, **options):
        torch.compiler.reset()
        calls.clear()
        got, want = torch.compile(fn, backend="millihenry", options=options, dynamic=dynamic)(*args), fn(*args)
        assert_close(got, want, check_stride=True)
        if want.requires_grad:
            assert_close(torch.autograd.grad(got.sum(), args), torch.autograd.grad(want.sum(), args))
        return len(calls)

    return run


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).view(shape) / 8


def scaled(factor):
    return lambda x: x * factor + torch.tensor([factor, 1.0, 2.0], device=DEVICE)


def test_a_nested_tensor_compiles_and_is_served(compiles):
    def pooled(rows):
        return rows.exp().sum(1)

    def nested(*offsets):
        return torch.nested.nested_tensor_from_jagged(ramp(8, 3), torch.tensor(offsets, device=DEVICE))

    assert [compiles(pooled, rows) for rows in (nested(0, 2, 2, 8), nested(0, 1, 5, 8))] == [1, 0]


def test_a_second_compile_is_served(compiles):
    def fn(x):
        return (x.sin() @ x.t()).softmax(1).square()

    x = ramp(4, 3).requires_grad_()
    assert [compiles(fn, x), compiles(fn, x)] == [2, 0]
    assert [compiles(fn, x, dynamic=True), compiles(fn, x, dynamic=True)] == [2, 0]


@pytest.fixture
def again(folder, monkeypatch):
    """`again(use)` calls `use(compile)` cold and then warm. It gives both results, and whether warm was traced."""
    calls, usual = [], compile_cache.capture
    monkeypatch.setattr(compile_cache, "capture", lambda *args: calls.append(1) or usual(*args))

    def once(use):
        torch.compiler.reset()
        torch.manual_seed(0)
        calls.clear()
        return use(functools.partial(torch.compile, backend="millihenry", fullgraph=True))

    return lambda use: (once(use), once(use), bool(calls))


def test_a_plain_graph_is_not_even_traced_and_behaves_alike(again):
    def fn(x, weight, unused):
        with torch.no_grad():
            scale = unused.sum() * torch.tensor([1.0, 2.0], device=DEVICE)
        y = F.linear(F.dropout(x)[..., 1:], weight).exp() * scale
        return y.t(), x.argmax(), x.sum(), scale

    def use(compile):
        x, weight, leaf = (each.requires_grad_() for each in (ramp(4, 3), ramp(2, 2), ramp(2)))
        (unused := leaf * 2).register_hook(lambda gradient: pytest.fail("the backward went where no gradient goes"))
        outputs = compile(fn)(x, weight, unused)
        first = torch.autograd.grad(outputs[0], (x, weight), ramp(4)[None].expand(2, 4), retain_graph=True)
        second = torch.autograd.grad(outputs[2], x, ramp(3).sum().requires_grad_(), create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            second[0].sum().backward()
        outputs[2].backward()
        with pytest.raises(RuntimeError, match="a second time"):
            outputs[2].backward()
        return outputs, [each.requires_grad for each in outputs], first, second, x.grad, weight.grad, leaf.grad

    cold, warm, traced = again(use)
    assert not traced
    assert_close(warm, cold, rtol=0, atol=0, check_stride=True)


def test_what_steers_tracing_is_in_the_key(again):
    def run(fn, context):
        def use(compile):
            with context():
                return compile(fn)(ramp(2, 2)), fn(ramp(2, 2))

        cold, warm, traced = again(use)
        assert_close((cold[0], warm[0]), (cold[1], warm[1]))
        assert not traced

    def square(x):
        return x @ x

    run(square, torch.no_grad)
    run(square, lambda: torch.autocast(DEVICE.type))
    for index in [(0, 1), [0, 1]]:
        run(lambda x, index=index: x[index] + 1, torch.no_grad)


@pytest.mark.parametrize("fn", [lambda x: x.add_(1) * 2, lambda x: (x[0], x + 1), lambda x: torch.ops.aten.sin(x)])
def test_other_graphs_are_traced(again, fn):
    cold, warm, traced = again(lambda compile: (compile(fn)(x := ramp(2, 2)), x))
    assert traced
    assert_close(warm, cold)


def test_data_dependent_sizes_are_served(compiles):
    def fn(x):
        return x[x > 0.5] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert [compiles(fn, ramp(9)), compiles(fn, ramp(9) * 2)] == [1, 0]


def test_the_key_is_the_lowered_program(compiles, monkeypatch):
    x, fn = ramp(2, 3), scaled(2.0)
    assert [compiles(fn, x), compiles(fn, x + 1)] == [1, 0]
    assert compiles(scaled(3.0), x) == compiles(scaled(0.0), x) == compiles(scaled(-0.0), x) == 1
    assert compiles(fn, ramp(4, 3)) == compiles(fn, x.double()) == compiles(fn, ramp(3, 2).t()) == 1
    assert compiles(fn, x, target=TINY) == compiles(fn, x, bounds="raise") == 1
    assert compiles(fn, x) == 0
    monkeypatch.setattr(cache, "_code", lambda: "another version")
    assert compiles(fn, x) == 1


def test_hooks_neither_read_nor_fill_the_cache(compiles):
    def fn(x):
        return x.flip(0) + 1

    x = ramp(4)
    assert [compiles(fn, x, passes=default_passes()) for _ in range(2)] == [1, 1]
    assert compiles(fn, x) == compiles(fn, x, tiling=lambda outline, default: default) == 1


def test_a_users_lowering_is_run_at_every_compile(compiles, monkeypatch):
    def fn(x):
        return x.flip(0) + 1

    usual, runs = registry.lowering_for(torch.ops.aten.flip.default), []
    assert compiles(fn, ramp(4)) == 1
    monkeypatch.setitem(registry.LOWERINGS, torch.ops.aten.flip.default, lambda *args: runs.append(1) or usual(*args))
    assert [compiles(fn, ramp(4)), compiles(fn, ramp(4)), len(runs)] == [0, 0, 2]


@pytest.mark.parametrize("damage", ["truncated", "altered", "emptied", "writable by others"])
def test_a_damaged_entry_is_rebuilt(compiles, folder, damage):
    fn, x = scaled(2.0), ramp(2, 3)
    compiles(fn, x)
    for path in folder.iterdir():
        data = path.read_bytes()
        changed = {"truncated": data[:-9], "altered": data.replace(b"tl.store", b"tl.stork"), "emptied": b""}
        path.write_bytes(changed.get(damage, data))
        path.chmod(0o600 if damage in changed else 0o666)
    assert [compiles(fn, x), compiles(fn, x)] == [1, 0]


def test_an_entry_under_another_name_is_not_served(folder):
    first, second = cache.key("first"), cache.key("second")
    cache.store({first: (Artifact("", ()), 1)})
    (folder / f"{first}.mh").rename(folder / f"{second}.mh")
    assert cache.load(second) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_warns_once(compiles, folder, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.os, "replace", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert compiles(scaled(2.0), ramp(3)) == compiles(scaled(3.0), ramp(3)) == 1
    ours = [str(each.message) for each in caught if "millihenry cannot write" in str(each.message)]
    assert len(ours) == 1 and os.strerror(code) in ours[0] and {path.suffix for path in folder.iterdir()} <= {".tally"}


def forked(target, count=1):
    processes = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def test_a_process_killed_while_writing(folder):
    key, entry = cache.key("killed"), (Artifact("host", ()), None)

    def die():
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        cache.store({key: entry})

    assert forked(die) == [-signal.SIGKILL] and list(folder.glob("*.partial")) and cache.load(key) is None
    cache.store({key: entry})
    assert cache.load(key) == entry


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a process that has used CUDA cannot fork")
def test_eight_processes_share_one_cache(compiles, folder):
    compiles(scaled(1.0), ramp(3))  # so that each process has the compiler loaded
    assert forked(lambda: compiles(scaled(2.0), ramp(2, 3)), 8) == [0] * 8
    assert compiles(scaled(2.0), ramp(2, 3)) == 0 and len(list(folder.glob("*.mh"))) == 4


def test_it_is_private_and_drops_the_least_recently_used(folder, monkeypatch):
    monkeypatch.setenv("MILLIHENRY_CACHE_MB", "0.25")
    keys, entry = [cache.key(name) for name in "abc"], (Artifact("#" * 100_000, ()), None)
    for age, key in enumerate(keys[:2]):
        cache.store({key: entry})
        os.utime(folder / f"{key}.mh", (age, age))
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}
    (folder / "notes.mh").write_bytes(bytes(10**6))
    assert cache.load(keys[0]) == entry
    cache.store({keys[2]: entry})
    assert [cache.load(key) for key in keys] == [entry, None, entry] and (folder / "notes.mh").exists()


def test_it_keeps_its_limit_with_few_scans(folder, monkeypatch):
    monkeypatch.setenv("MILLIHENRY_CACHE_MB", "1")
    with mock.patch.object(cache, "_trim", wraps=cache._trim) as scan:
        for number in range(200):
            cache.store({cache.key(str(number)): (Artifact("#" * 10_000, ()), None)})
            assert sum(path.stat().st_size for path in folder.glob("*.mh")) <= 2**20
    assert scan.call_count < 15


def test_it_can_be_switched_off(compiles, folder, monkeypatch):
    monkeypatch.setenv("MILLIHENRY_CACHE_MB", "0")
    assert compiles(scaled(2.0), ramp(3)) == 1 and not folder.exists()
    monkeypatch.setenv("MILLIHENRY_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="MILLIHENRY_CACHE_MB must be a number"):
        cache.limit()


def test_binaries_are_kept_by_kernel(folder, monkeypatch):
    wanted = Build(SCALE, 90, True)
    binary = build.build(wanted)
    monkeypatch.setattr(build, "inspect", lambda wanted: pytest.fail("it was built again"))
    assert build.build(wanted) == binary


def test_explain_always_compiles(compiles):
    compiles(scaled(2.0), ramp(3))
    assert len(millihenry.explain(scaled(2.0), ramp(3)).kernels) == 1


def test_a_float_that_tracing_bakes_in_is_followed(folder):
    def step(weight, gradient, rate):
        return weight.add(gradient, alpha=-rate).clamp(max=rate) * rate

    for rates in [(2.5, 1.5, 7.75, 4.25), (1.5, 4.25, 0.5)]:
        torch.compiler.reset()
        function = torch.compile(step, backend="millihenry")
        for rate in rates:
            assert_close(function(ramp(4), -ramp(4), rate), step(ramp(4), -ramp(4), rate))


def test_a_function_that_dynamo_does_not_read_is_traced_again(compiles):
    for factor in (2, 3):

        @torch.compiler.allow_in_graph
        @functools.wraps(torch.sin)
        def wrapper(x, factor=factor):
            return x * factor

        assert compiles(lambda x, wrapper=wrapper: wrapper(x), ramp(3)) == 1


def test_a_patched_function_of_pytorchs_is_traced_again(compiles, monkeypatch):
    def fn(x):
        return F.normalize(x, dim=0)

    assert compiles(fn, ramp(3)) == 1
    monkeypatch.setattr(torch.Tensor, "norm", lambda x, *args, **named: x.abs().amax())
    assert compiles(fn, ramp(3)) == 1


def test_hooks_that_were_traced_into_a_graph_stay_with_it(compiles):
    def fn(x):
        return (x @ x).sin()

    pack, unpack = map(torch.fx.symbolic_trace, (lambda x: x.to(torch.bfloat16), lambda x: x.to(torch.float32)))
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        torch.compile(fn, backend="millihenry")((ramp(3, 3) + 1 / 3).requires_grad_()).sum().backward()
    assert compiles(fn, (ramp(3, 3) + 1 / 3).requires_grad_()) == 2


def test_flags_at_the_backward_do_not_reach_the_entry_of_another_mode(folder):
    def atomics(forward, backward, **warn):
        torch.compiler.reset()
        x, index = ramp(64).requires_grad_(), torch.arange(64, device=DEVICE) % 3
        try:
            torch.use_deterministic_algorithms(forward, **warn)
            y = torch.compile(lambda x: x[index], backend="millihenry")(x)
            torch.use_deterministic_algorithms(backward, **warn)
            with torch.profiler.profile() as profile:
                y.sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
        return not any(event.name == "aten::index_put" for event in profile.events())

    assert [atomics(True, False), atomics(True, True), atomics(False, False)] == [False, False, True]


@pytest.mark.parametrize(
    "setting",
    [
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", (False, False)),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
        (torch.backends.cudnn, "enabled", False),
    ],
)
def test_a_changed_flag_is_traced_again(setting, again):
    def use(compile):
        compile(lambda x: x @ x)(ramp(2, 2))
        setattr(*setting)

    before = getattr(*setting[:2])
    try:
        assert again(use)[2]
    finally:
        setattr(*setting[:2], before)
