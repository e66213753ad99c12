"""What a server needs of an artifact: new weights, several methods, prepared weights, CUDA graphs and its GPU."""

import copy
import dataclasses
import gc
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch.export import Dim
from torch.testing import assert_close

import millihenry
from millihenry import cli
from millihenry.runtime import method
from tests.driver.test_cuda_graphs import graphs  # noqa: F401
from tests.driver.test_export import TARGETS, Holder, agrees
from tests.support import DEVICE, ramp

STORED = Path(__file__).parent.parent / "stored"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(12, 8), torch.nn.Linear(8, 12)
        self.head.weight = self.embed.weight
        self.decay, self.gain, self.unused = (torch.nn.Parameter(torch.randn(8)) for _ in range(3))
        self.register_buffer("cache", torch.zeros(16, 8), persistent=False)
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))
        self.plain = torch.randn(8)

    def extend(self, tokens, literal):
        positions = self.length + torch.arange(tokens.size(0))
        self.cache.index_copy_(0, positions, self.embed(tokens % 12) * self.decay.softmax(0))
        self.length += tokens.size(0)
        return self.head(self.cache.sum(0) * self.gain + self.plain * torch.tensor([literal] * 8))

    @torch.no_grad()
    def prefill(self, tokens):
        self.length.zero_()
        self.cache.zero_()
        return self.extend(tokens, 1.0)

    def decode(self, token):
        return self.extend(token, 2.0)

    def forward(self, x):
        return x * self.cache.sum(0).exp()


METHODS = {
    "prefill": {"args": (torch.tensor([1, 2, 3]),), "dynamic_shapes": [{0: Dim("n", min=1, max=8)}]},
    "decode": {"args": (torch.tensor([1]),)},
    "forward": {"args": (ramp(8),)},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module, path = Decoder(), tmp_path_factory.mktemp("serving") / "decoder.mh"
    millihenry.export(module, methods=METHODS, targets=TARGETS, options={"fallback": "error"}).save(path)
    return module, path


@pytest.fixture
def pair(exported):
    return millihenry.load(exported[1]), copy.deepcopy(exported[0])


@pytest.fixture
def preparations():
    with mock.patch.object(method.Method, "_prepare", autospec=True, side_effect=method.Method._prepare) as spy:
        yield spy


def converse(model, eager, prompt=(3, 1, 4), steps=2):
    agrees(model.prefill, eager.prefill, torch.tensor(prompt))
    for token in range(steps):
        agrees(model.decode, eager.decode, torch.tensor([token]))


def test_methods_share_one_copy_of_the_weights_and_the_cache(exported, pair):
    model, eager = pair
    assert exported[0].length == 0 and not exported[0].cache.any()
    converse(model, eager)
    agrees(model, eager, ramp(8))  # only reads the cache, which must not count as a weight that is never written
    converse(model, eager, [5])
    agrees(model, eager, ramp(8))
    stored = safetensors.torch.load(zipfile.ZipFile(exported[1]).read("weights.safetensors"))
    assert sum(x.numel() for x in stored.values()) == 12 * 8 + 12 + 16 * 8 + 1 + 3 * 8 + 2 * 8
    used = {x.data_ptr() for bound in model._weights.bound.values() for x in bound.state}
    assert len(used) == len(stored) + len(model._weights.derived)
    assert len({*model.prefill.interface.derived} & {*model.decode.interface.derived}) == 1


def test_mistakes_with_methods_are_refused():
    module = Decoder()
    for methods, message in [
        ({}, "must map each name"),
        ({"embed": {}}, "no method 'embed'"),
        ({"state_dict": {}}, "keeps the name"),
        ({"decode": (ramp(1),)}, "must be a dictionary"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            millihenry.export(module, methods=methods)
    with pytest.raises(TypeError, match="its own args"):
        millihenry.export(module, (ramp(8),), methods=METHODS)

    class Overlapping(Holder):
        def bump(self):
            return self.whole.add_(1).sum()

    whole = ramp(8)
    module = Overlapping(lambda x, whole, part: x + part, whole=whole, part=whole[:4])
    with pytest.raises(ValueError, match="writes to model.whole, which shares memory with model.part"):
        millihenry.export(module, methods={"bump": {}, "forward": {"args": (ramp(4),)}})


def test_the_command_line_runs_a_method(exported, pair, tmp_path):
    safetensors.torch.save_file({"tokens": (tokens := torch.tensor([1, 2]))}, tmp_path / "in")
    cli.main(["run", str(exported[1]), str(tmp_path / "in"), "--method", "prefill", "-o", str(tmp_path / "out")])
    assert_close(safetensors.torch.load_file(tmp_path / "out")["output"], pair[1].prefill(tokens))


def test_new_weights_are_used_and_saved(pair, tmp_path):
    model, eager = pair
    converse(model, eager)
    eager.load_state_dict(Decoder().state_dict())
    eager.length.fill_(2)
    with torch.inference_mode():
        model.load_state_dict(eager.state_dict(keep_vars=True))  # with a tied and an unused key, and without the cache
    converse(model, eager)
    model.save(tmp_path / "new.mh")
    again = millihenry.load(tmp_path / "new.mh")
    assert again.state_dict()["length"] == 2 and not again.state_dict()["cache"].any()
    converse(again, eager)
    own = model.state_dict()
    model.load_state_dict({"gain": own["decay"], "decay": own["gain"]}, strict=False)
    eager.gain, eager.decay = eager.decay, eager.gain
    converse(model, eager)


def test_wrong_weights_change_nothing(pair):
    model, new = pair[0], Decoder().state_dict()
    before = copy.deepcopy(model.state_dict())
    for given, message in [
        (new | {"extra": ramp(8)}, "has no weight 'extra'"),
        ({key: x for key, x in new.items() if key != "gain"}, "'gain' is missing"),
        (new | {"head.bias": ramp(1)}, r"'head.bias' must have the shape \[12\], not \[1\]"),
        (new | {"head.bias": ramp(12).double()}, "dtype torch.float32, not torch.float64"),
        (new | {"head.bias": [0.0] * 12}, "dense tensor, not this list"),
        (new | {"head.bias": ramp(12).to_sparse()}, "dense tensor"),
        (new | {"head.bias": ramp(12).to("meta")}, "holds no data"),
        (new | {"head.weight": ramp(12, 8)}, "were one tensor at export"),
        (list(new.items()), "takes a mapping"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.load_state_dict(given)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_file_of_version_1_takes_new_weights_and_can_be_saved_again(tmp_path):
    model = millihenry.load(STORED / "version_1.mh", cuda_graphs=True)
    assert "version 1" in model.forward.obstacle
    model.load_state_dict({"weight": torch.eye(8).bfloat16(), "calls": torch.tensor(0)})
    model.save(tmp_path / "again.mh")
    result = millihenry.load(tmp_path / "again.mh")(
        torch.tensor([2]), {"negate": torch.tensor(True), "columns": torch.eye(8)[:2]}
    )
    assert_close(result["rows"].float(), -torch.eye(8)[2:3])


def test_weights_are_prepared_once_and_never_stale(pair, preparations):
    model, eager = pair
    early = model.state_dict()["decay"]  # follows the weight to its device
    converse(model, eager, steps=0)
    for write in (lambda x: x.mul_(2), lambda x: x.data[:3].zero_()):  # the second leaves no trace in the version
        write(early), write(eager.decay.data)
        converse(model, eager, steps=1)
    del early
    model.state_dict()["decay"].neg_(), eager.decay.data.neg_()
    preparations.reset_mock()
    converse(model, eager), converse(model, eager)
    assert preparations.call_count == 2  # once for each method


def nibbles(x, packed, scale):
    halves = torch.stack([packed & 15, packed >> 4 & 15], -1).flatten(1)
    return x @ ((halves.float() - 8) * scale.exp())


BYTES = torch.arange(32, dtype=torch.uint8).view(8, 4) * 7


@pytest.mark.parametrize(
    ("function", "weights", "sizes"),
    [
        (lambda x, w, a, b: x @ (w + a @ b).t(), [ramp(8, 8), ramp(8, 2), ramp(2, 8)], [8 * 8 * 4]),
        (lambda x, w: x @ torch.linalg.matrix_exp(w), [ramp(8, 8) / 64], [8 * 8 * 4]),  # by a call, not a kernel
        (lambda x, w: x + w + w.sum(), [ramp(8)], [4]),
        (nibbles, [BYTES, ramp(8) / 8], [8 * 4]),
        (lambda x, p: x[:, :4] * (p & 15).byte()[:2] + x[:, 4:] * (p >> 4)[:2], [BYTES], []),
        (lambda x, a, b: x @ (a @ b), [ramp(8, 1), ramp(1, 8)], []),
        (lambda x, w: x @ w.t().contiguous(), [ramp(8, 8)], []),
        (lambda x, w: (x * w.exp(), w[1:]), [ramp(8)], []),
        (lambda x, w: x * w.add_(1).cos(), [ramp(8)], []),
    ],
)
def test_only_what_is_constant_and_no_larger_than_its_sources_is_kept(function, weights, sizes):
    module = Holder(function, **{f"w{n}": x.clone() for n, x in enumerate(weights)})
    model = millihenry.export(module, (ramp(2, 8),), targets=TARGETS, options={"verify": True})
    for _ in range(2):
        agrees(model, module, ramp(2, 8))
    assert [x.nbytes for x in model._weights.derived.values()] == sizes


def test_random_numbers_and_results_are_made_afresh():
    module = Holder(lambda x, w: (x + torch.rand_like(w), x + torch.poisson(w + 999), w.exp()), w=ramp(8).abs())
    model, x = millihenry.export(module, (ramp(8),), targets=TARGETS), ramp(8).to(DEVICE)
    first = model(x)
    first[2].zero_()
    second = model(x)
    assert not first[0].equal(second[0]) and not first[1].equal(second[1]) and second[2].all()


def test_graphs_replay_across_methods_swaps_and_writes(exported, graphs, monkeypatch):  # noqa: F811
    monkeypatch.setattr(method, "_can_record", lambda device: True)
    model, eager = millihenry.load(exported[1], DEVICE, cuda_graphs=True), copy.deepcopy(exported[0])
    converse(model, eager, steps=4)
    assert graphs.replays == 3 and model.decode.obstacle is None
    tokens = [torch.tensor([n], device=DEVICE) for n in range(3)]
    kept = [model.decode(token) for token in tokens]
    assert_close(kept, [eager.decode(token.cpu()) for token in tokens], check_device=False, atol=1e-4, rtol=1e-4)
    eager.load_state_dict(Decoder().state_dict())
    model.load_state_dict(eager.state_dict())
    converse(model, eager, (1, 2))
    model.state_dict()["decay"].add_(ramp(8).to(DEVICE)), eager.decay.data.add_(ramp(8))
    converse(model, eager, (1, 2))
    assert graphs.replays == 3 + 3 + 2 + 3


def test_what_cannot_be_recorded_runs_without_a_graph(tmp_path):
    millihenry.export(lambda x: x[x > 0] * 2, (ramp(6),), targets=TARGETS).save(tmp_path / "model.mh")
    model = millihenry.load(tmp_path / "model.mh", cuda_graphs=True)
    for _ in range(3):
        agrees(model, lambda x: x[x > 0] * 2, torch.randn(6))
    assert "depends on data" in model.forward.obstacle


@needs_gpu
def test_a_callers_own_graph_sees_new_weights(pair):
    (model, eager), tokens, graph = pair, torch.tensor([1, 2], device="cuda"), torch.cuda.CUDAGraph()
    model.prefill(tokens)
    with torch.cuda.graph(graph):
        result = model.prefill(tokens)
    eager.load_state_dict(Decoder().state_dict())
    model.load_state_dict(eager.state_dict())
    graph.replay()
    assert_close(result.cpu(), eager.prefill(tokens.cpu()), atol=1e-4, rtol=1e-4)


@needs_gpu
def test_the_gpu_holds_each_tensor_once(exported):
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = millihenry.load(exported[1], "cuda")
    assert torch.cuda.memory_allocated() - before == 512 * len(model.state_dict())  # the allocator's least block


@needs_gpu
def test_replaying_needs_neither_the_compiler_nor_triton(exported):
    code = """
import sys, torch, millihenry
model, token = millihenry.load(sys.argv[1], "cuda", cuda_graphs=True), torch.tensor([1], device="cuda")
results = [step(token) for step in (model.prefill, model.decode, model.decode, model.decode)]
assert model.state_dict()["length"] == 4 and model.decode.obstacle is None
sys.exit(", ".join(name for name in ("triton", "millihenry.compiler") if name in sys.modules) or None)
"""
    subprocess.run([sys.executable, "-c", code, exported[1]], check=True)


def test_tilings_fit_a_gpu_with_little_shared_memory():
    x = torch.empty(2048, 2048, dtype=torch.bfloat16)
    options = {"contractions": "generated"}
    model = millihenry.export(lambda x, w: (x @ w).relu(), (x, x), targets=["sm_120"], options=options)
    needs = [binary.shared_bytes for binary in model.forward.code.artifact.binaries.values()]
    assert model.targets == ["sm_120"] and 0 < max(needs) <= 99 * 1024


class Assigning(Holder):
    def forward(self, x):
        old, self.a, self.b = self.a, self.b, self.function(self.a, x)
        return old[1:], self.b * 2

    def step(self, x):
        return self(x)


@pytest.mark.parametrize("name", ["forward", "step"])
def test_a_buffer_that_is_assigned_to_keeps_its_new_value(name):
    def made(function):
        module = Assigning(function, a=ramp(4), b=-ramp(4))
        return torch.nn.Sequential(module) if name == "forward" else module

    module, methods = made(torch.add), {name: {"args": (ramp(4),)}}
    model = millihenry.export(module, methods=methods, targets=TARGETS)
    assert_close(list(module.buffers()), [ramp(4), -ramp(4)])
    for _ in range(3):
        agrees(model.methods[name], getattr(module, name), ramp(4))
    with pytest.raises(ValueError, match="another shape or dtype"):
        millihenry.export(made(lambda *both: torch.cat(both)), methods=methods)


def test_a_persistent_product_takes_any_number_of_rows():
    x, w = (ramp(48, 32) > 0).bfloat16(), torch.eye(32).roll(1, 0).bfloat16()
    options = {"contractions": "generated", "target": millihenry.Target(2, 16, 64)}
    options["tiling"] = lambda outline, usual: dataclasses.replace(usual, persistent=True)
    shapes = [{0: Dim("rows")}, None]
    model = millihenry.export(lambda x, w: x @ w, (x, w), dynamic_shapes=shapes, targets=TARGETS, options=options)
    assert any("num_programs" in kernel.source for kernel in model.forward.code.artifact.kernels)
    for rows in (48, 37):
        assert model(x[:rows].to(DEVICE), w.to(DEVICE)).cpu().equal(x[:rows] @ w)
