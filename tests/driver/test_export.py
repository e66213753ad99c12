"""Exporting, saving, loading and calling a model."""

import collections
import dataclasses
import itertools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import millihenry
from millihenry.compiler.driver import pipeline
from millihenry.runtime.artifact import Build
from millihenry.runtime.method import binaries_for
from tests.support import DEVICE, ramp, to_device

TARGETS = ["sm_{}{}".format(*torch.cuda.get_device_capability())] if DEVICE.type == "cuda" else ["sm_90"]
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Stats:
    total: torch.Tensor
    count: int


torch.export.register_dataclass(Stats, serialized_type_name="tests.Stats")


@pytest.fixture
def reloaded(tmp_path):
    def export_and_load(*args, **kwargs):
        millihenry.export(*args, **{"targets": TARGETS, **kwargs}).save(tmp_path / "model.mh")
        return millihenry.load(tmp_path / "model.mh")

    return export_and_load


def agrees(model, eager, *args, **kwargs):
    """The model is given copies on the tests' device. Results and mutated arguments must be eager's on the CPU."""
    ours = to_device((args, kwargs))
    got = model(*ours[0], **ours[1])
    with torch.no_grad():
        want = eager(*args, **kwargs)
    leaves, structure = torch.utils._pytree.tree_flatten((got, ours))
    wanted, wanted_structure = torch.utils._pytree.tree_flatten((want, (args, kwargs)))
    assert structure == wanted_structure
    torch.testing.assert_close(leaves, wanted, check_device=False, atol=1e-4, rtol=1e-4)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.unused = torch.nn.Parameter(torch.ones(3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
        self.plain = torch.randn(8)

    def forward(self, x, extra, *, scale=1.0):
        self.calls += 1
        y = self.tied(self.first(x)) * scale + extra["shift"] + self.plain * self.calls + torch.arange(8)
        extra["log"][0].add_(1)
        return {"y": y, "ends": Pair(y[:, 0], None), "rest": [Stats(y.sum(), x.size(0))]}


def arguments(rows):
    return torch.randn(rows, 8), {"shift": torch.randn(rows, 1), "log": [ramp(2, 3)]}


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    module, path, rows = Counter(), tmp_path_factory.mktemp("export") / "counter.mh", Dim("rows", max=40)
    shapes = {"x": {0: rows}, "extra": {"shift": {0: rows}, "log": [None]}, "scale": None}
    millihenry.export(module, arguments(4), {"scale": 0.5}, dynamic_shapes=shapes, targets=TARGETS).save(path)
    return module, path


def test_the_calling_convention_dynamic_sizes_and_mutation_are_kept(counter):
    module, path = counter
    model = millihenry.load(path)
    assert module.calls == 0
    for rows in (4, 1, 0, 37):
        agrees(model, module, *arguments(rows), scale=0.5)
    x, extra = arguments(3)
    agrees(model, module, scale=0.5, extra=dict(reversed(extra.items())), x=x)
    with torch.inference_mode():
        agrees(model, module, x, extra, scale=0.5)
    assert model.state_dict()["calls"] == 6 and millihenry.load(path).state_dict()["calls"] == 0
    assert sum(x.numel() for x in model.state_dict().values()) == 64 + 8 + 8 + 1 + 8
    module.calls.zero_()


def test_unusual_strides_and_alignment(counter):
    module, path = counter
    model = millihenry.load(path)
    for x in (torch.randn(8, 4).t(), torch.randn(33)[1:].view(4, 8), torch.randn(8).expand(4, 8)):
        for log in (ramp(2, 6)[:, ::2], ramp(7)[1:].view(2, 3)):
            agrees(model, module, x, {"shift": torch.randn(4, 3)[:, 1:2], "log": [log]}, scale=0.5)
    module.calls.zero_()


def test_a_wrong_call_names_its_cause_and_changes_nothing(counter):
    model = millihenry.load(counter[1])
    x, extra = to_device(arguments(4))
    for args, message in [
        ((x[:, :7], extra), r"x must have the shape \[4, 8\], not \[4, 7\]"),
        ((x[0], extra), "x must have 2 dimensions"),
        ((x[:3], extra), r"extra.shift must have the shape \[3, 1\]"),
        ((x.double(), extra), "dtype torch.float32, not .* torch.float64"),
        ((x, extra | {"shift": extra["shift"].to("meta")}), "extra.shift is on the device meta"),
        (to_device(arguments(41)), "dimension 0 of x is 41, out of its exported range of 0 to 40"),
        ((x.tolist(), extra), "x must be a dense tensor"),
        ((x, {"shift": x}), r"extra must be a dict with exactly the members \['shift', 'log'\]"),
        ((x,), r"arguments \(x, extra, scale\)"),
        ((x, extra | {"log": [x.view(-1)[:6].view(2, 3)]}), "writes to extra.log.0, which shares memory with x"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model(*args, scale=0.5)
    with pytest.raises(ValueError, match="scale was fixed as 0.5"):
        model(x, extra, scale=2.0)
    assert model.state_dict()["calls"] == 0 and extra["log"][0][0, 0] == 1


def test_loading_needs_neither_the_compiler_nor_triton(counter):
    code = f"""
import sys, torch, millihenry
model = millihenry.load({str(counter[1])!r})
if torch.cuda.is_available():
    with torch.device("cuda"):
        result = model(torch.ones(2, 8), dict(shift=torch.ones(2, 1), log=[torch.ones(2, 3)]), scale=0.5)
    assert result["ends"].high is None and result["rest"][0].count == 2
heavy = ("triton", "millihenry.compiler", "millihenry.codegen", "millihenry.ir")
sys.exit(", ".join(name for name in heavy if name in sys.modules) or None)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_classes_that_are_not_imported_get_stand_ins(counter):
    with mock.patch.dict(sys.modules, {__name__: None}):
        result = millihenry.load(counter[1])(*to_device(arguments(2)), scale=0.5)
    assert result["ends"]._fields == Pair._fields and result["rest"][0].count == result["rest"][0]["count"] == 2


def test_the_same_input_gives_the_same_bytes_with_no_gpu_and_no_c_compiler(tmp_path):
    code = """
import sys, torch, millihenry
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
shapes = [{0: torch.export.Dim("rows")}]
millihenry.export(model, (torch.tensor([1, 2]),), dynamic_shapes=shapes, targets=["sm_100", "sm_80"]).save(sys.argv[1])
"""
    bare = os.environ | {"PATH": "", "CC": "false", "CUDA_VISIBLE_DEVICES": "", "MILLIHENRY_CACHE_MB": "0"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.mh"], check=True, env=bare | {"PYTHONHASHSEED": "1"})
    with mock.patch.object(sys, "argv", ["", tmp_path / "b.mh"]):
        exec(code, {})
    millihenry.load(tmp_path / "b.mh").save(tmp_path / "c.mh")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    model = millihenry.load(tmp_path / "a.mh")
    assert model.targets == ["sm_80", "sm_100"]
    with mock.patch("torch.cuda.get_device_capability", return_value=(8, 6)):
        usable = binaries_for(model.forward.code.artifact, torch.device("cuda"))
    assert {(b.kernel, b.capability, b.aligned) for b in usable} == {
        (kernel, 86, aligned) for kernel in model.forward.code.artifact.kernels for aligned in (False, True)
    }
    message = "no binary for this GPU, which is sm_90, only for sm_80, sm_100"
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        pytest.raises(RuntimeError, match=message),
    ):
        binaries_for(model.forward.code.artifact, torch.device("cuda"))


@pytest.mark.parametrize(
    ("gpu", "message"), [(87, "with the target sm_87"), (75, "sm_80 .* or later, .* is sm_75"), (121, "no such target")]
)
def test_a_gpu_that_no_binary_suits_is_refused(counter, gpu, message):
    model = millihenry.load(counter[1])
    model.forward.code.artifact.binaries = {
        Build(model.forward.code.artifact.kernels[0], each, True): each for each in (80, 86, 100)
    }
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(gpu, 10)),
        pytest.raises(RuntimeError, match=message),
    ):
        model.forward._bind(torch.device("cuda", 0))


def test_compiling_for_a_gpu_that_is_too_old_is_refused_before_any_work():
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 0)),
        pytest.raises(RuntimeError, match="^millihenry needs a GPU of sm_80 .* is sm_70"),
    ):
        pipeline.compile_program(None, torch.device("cuda", 0), millihenry.Options())


@pytest.mark.parametrize(("gpu", "held", "chosen"), [(89, [80, 87], 80), (89, [80, 86], 86), (87, [80, 87], 87)])
def test_the_newest_binary_that_the_gpu_can_run_is_chosen(counter, gpu, held, chosen):
    model = millihenry.load(counter[1])
    model.forward.code.artifact.binaries = {
        Build(model.forward.code.artifact.kernels[0], each, True): each for each in held
    }
    with mock.patch("torch.cuda.get_device_capability", return_value=divmod(gpu, 10)):
        assert list(binaries_for(model.forward.code.artifact, torch.device("cuda")).values()) == [chosen]


def attend(q, k, mask):
    masked = F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)
    return masked.transpose(1, 2).reshape(2, 5, -1) + 1, F.scaled_dot_product_attention(q, q, q, is_causal=True)


def test_every_kind_of_input_gives_attention_that_runs_anywhere(reloaded, tmp_path):
    args = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.ones(5, 5, dtype=torch.bool).tril()
    graph = make_fx(attend)(*args)
    torch.export.save(torch.export.export(graph, args), tmp_path / "attend.pt2")
    for given in [(attend, args), (graph.graph, args), (torch.export.load(tmp_path / "attend.pt2"),)]:
        model = reloaded(*given)
        assert model.forward.interface.operators == ["aten.scaled_dot_product_attention.default"]
        agrees(model, attend, *args)


def test_the_example_leaves_no_trace(reloaded):
    def function(x, y):
        return x.reshape(-1) - y.flip(0).reshape(-1) * torch.tensor([1.0, 2, 3, 4, 5, 6])

    repeated = torch.ones(3).expand(2, 3)
    agrees(reloaded(function, (repeated, repeated)), function, ramp(2, 3), -ramp(2, 3))


def test_derived_sizes_integers_and_assumptions(reloaded):
    def pairs(x, n):
        return x.view(-1, 2).sum(1) * n

    model = reloaded(pairs, (ramp(8), 3), dynamic_shapes=({0: 2 * Dim("half", min=2, max=9)}, Dim.DYNAMIC))
    agrees(model, pairs, ramp(14), 7)
    for length in (7, 2, 20):
        with pytest.raises(ValueError, match="range of 4 to 18, in steps of 2"):
            model(ramp(length).to(DEVICE), 3)

    def branch(x):
        return x + 1 if x.size(0) % 3 else x - 1

    model = reloaded(branch, (ramp(4),), dynamic_shapes=({0: Dim.AUTO},))
    agrees(model, branch, ramp(1))
    with pytest.raises(ValueError, match="exported for shapes with .*% 3.* 6 from dimension 0 of x"):
        model(ramp(6).to(DEVICE))


def test_control_flow_data_dependent_sizes_and_fallbacks(reloaded):
    def function(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,))
        return chosen[chosen > 3] + 1, torch.linspace(0, 1, 5).to(torch.complex64).exp() + torch.ones(
            5, dtype=torch.cfloat
        )

    model = reloaded(function, (ramp(6),))
    agrees(model, function, ramp(6))
    agrees(model, function, -ramp(6))


def test_a_missing_custom_operator_is_named(reloaded, tmp_path):
    with torch.library._scoped_library("mh_export", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        agrees(reloaded(lambda x: torch.ops.mh_export.twice(x), (ramp(3),)), lambda x: x * 2, ramp(3))
    with pytest.raises(LookupError, match="mh_export.twice.default is not registered"):
        millihenry.load(tmp_path / "model.mh")


def test_a_bad_index_raises_if_asked(reloaded):
    model = reloaded(lambda x, i: x[i], (ramp(4), torch.tensor([1])), options={"bounds": "raise", "verify": True})
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        model(*to_device((ramp(4), torch.tensor([7]))))


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="one of sm_80"):
        millihenry.export(torch.nn.ReLU(), (ramp(2),), targets=["sm_70"])
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        millihenry.export(torch.nn.ReLU(), ramp(2))
    with pytest.raises(TypeError, match="takes a module"):
        millihenry.export("model.pt2")


def test_gpt2(reloaded):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, n_positions=16, use_cache=False)
    module, shapes = transformers.GPT2LMHeadModel(config).eval(), {"input_ids": {0: Dim("b"), 1: Dim("t", max=16)}}
    model = reloaded(module, (torch.randint(50, (2, 6)),), dynamic_shapes=shapes, options={"fallback": "error"})
    for shape in [(3, 9), (1, 1)]:
        agrees(model, module, input_ids=torch.randint(50, shape))


def test_convolutions_and_running_statistics(reloaded, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2), torch.nn.Flatten()
    module = torch.nn.Sequential(*layers)
    shapes = [{0: Dim("batch", min=1)}]
    model = reloaded(module, (torch.randn(2, 3, 6, 6),), dynamic_shapes=shapes, options={"fallback": "error"})
    for batch in (2, 17):
        agrees(model, module, torch.randn(batch, 3, 6, 6))
    torch.testing.assert_close(model.state_dict(), dict(module.state_dict()), check_device=False)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_lstm(reloaded):
    module, x = torch.nn.LSTM(4, 4), torch.randn(2, 3, 4)
    agrees(reloaded(module, (x,)), module, x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_the_gpu_gives_an_artifact_for_either_device(reloaded):
    module, x = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().cuda(), torch.randn(2, 5, 16)
    model = reloaded(module, (x.cuda(),), dynamic_shapes=[{1: Dim("length", max=64)}])
    agrees(model, module.cpu(), torch.randn(2, 9, 16))
    torch.testing.assert_close(model(x), module(x), atol=1e-4, rtol=1e-4)


def test_giving_a_default_is_the_same_as_leaving_it_out(reloaded):
    def scaled(x, scale=2.0, bias=None, *, negate=False):
        return -x if negate else x * scale

    model = reloaded(scaled, (ramp(4), 2.0))
    agrees(model, scaled, ramp(4))
    agrees(model, scaled, ramp(4), 2.0, None, negate=False)
    with pytest.raises(TypeError, match="negate by name"):
        model(ramp(4).to(DEVICE), negate=True)


def test_a_native_function(reloaded):
    agrees(reloaded(torch.sin, (ramp(4),)), torch.sin, ramp(4))


@pytest.mark.parametrize("wrap", [lambda m: m.forward, lambda m: lambda x: m(x)], ids=["method", "closure"])
def test_exporting_a_function_leaves_the_buffers_of_its_module_alone(wrap, reloaded):
    norm = torch.nn.BatchNorm1d(3)
    model = reloaded(wrap(norm), (ramp(4, 3),))
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    agrees(model, norm, ramp(4, 3))
    (mean,) = (x for name, x in model.state_dict().items() if name.endswith(".running_mean"))
    torch.testing.assert_close(mean.cpu(), norm.running_mean)


def test_the_names_of_weights_stay_text(reloaded):
    names = ["class", 'a")\n\\']

    class Named(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in names})

        def forward(self, x):
            return sum(part(x) for part in self.parts.values())

    model = reloaded(eager := Named(), (ramp(2, 3),))
    agrees(model, eager, ramp(2, 3))
    assert model.state_dict().keys() == eager.state_dict().keys()


@pytest.mark.parametrize("text", ["it's", 'a "b"\n\\', "{0} %s é", "class", ""])
def test_keys_keywords_and_string_arguments_stay_text(reloaded, text):
    def function(batch, mode, **named):
        return {text: batch[text] * len(mode) + named[text], None: mode}

    model = reloaded(function, ({text: ramp(4)}, text), {text: ramp(4)})
    batch = to_device({text: -ramp(4)})
    got, want = model(batch, text, **batch), function(batch, text, **batch)
    assert got.keys() == want.keys() and torch.equal(got[text], want[text]) and got[None] == text

    def branch(batch, *rest):
        return batch[text] + rest[0].sum() if batch[text].size(0) % 3 and rest[0].size(0) % 2 else -batch[text]

    model = reloaded(branch, ({text: ramp(4)}, ramp(3)), dynamic_shapes=({text: {0: Dim.AUTO}}, ({0: Dim.AUTO},)))
    agrees(model, branch, {text: ramp(5)}, ramp(7))
    for first, second in [(6, 3), (4, 4)]:
        with pytest.raises(ValueError, match="exported for shapes with"):
            model(*to_device(({text: ramp(first)}, ramp(second))))


class Holder(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, x in buffers.items():
            self.register_buffer(name, x)

    def forward(self, x):
        return self.function(x, *self._buffers.values())


def test_weights_of_unusual_kinds_are_stored_rightly(reloaded):
    z = torch.complex(ramp(4), ramp(4).flip(0))
    buffers = {"z": z, "conjugate": z.conj(), "part": z.imag, "negated": z.conj().imag, "wide": ramp(1).expand(4)}
    module = Holder(lambda x, *all: [x * each for each in all], **buffers)
    agrees(reloaded(module, (ramp(4),)), module, ramp(4))
    module = Holder(lambda x, scale: x * scale.float(), scale=ramp(4).exp2().to(torch.float8_e8m0fnu))
    agrees(reloaded(module, (ramp(4),)), module, ramp(4))


def test_weights_that_a_copy_cannot_stand_for_are_refused():
    whole = ramp(8)
    for function, buffers, message in [
        (lambda x, a, b: a.add_(1)[0] + b + x, {"a": whole, "b": whole[:4]}, "writes to model.a, which shares memory"),
        (lambda x, a: a.as_strided((4,), (1,)) + x, {"a": whole[::2]}, "as_strided reads model.a"),
        (lambda x, a: a.to_dense() + x, {"a": ramp(4).to_sparse()}, "only dense tensors, and model.a"),
        (lambda x, a: a.view(torch.uint8) + x, {"a": ramp(4).byte().view(torch.bits8)}, "dtype is torch.bits8"),
    ]:
        with pytest.raises(ValueError, match=message):
            millihenry.export(Holder(function, **buffers), (ramp(4),))


def test_an_argument_that_as_strided_reads_is_not_copied_into_another_layout(reloaded):
    def function(x, y):
        return (x + 1)[0].as_strided((2, 2), (1, 2)) * y

    model = reloaded(function, (ramp(1, 2, 3), ramp(2, 2)))
    agrees(model, function, ramp(6).as_strided((1, 2, 3), (1, 3, 1)), ramp(2, 2).t())
    with pytest.raises(ValueError, match="stride 1 of x is 1, and the model reads it through as_strided"):
        model(*to_device((ramp(1, 3, 2).mT, ramp(2, 2))))


@pytest.mark.parametrize(
    ("function", "refused", "is_python"),
    [
        (lambda x: x * 2 if x.size(0) == 1 else x * 3, {1}, True),
        (lambda x: x.sum() if x.numel() else x.new_ones(()), {0}, True),
        (lambda x: x.squeeze(), {1}, False),
        (lambda x: x[:2].sum(0), {0, 1}, False),
        (lambda x: x[-1] + 1, {0}, False),
        (lambda x: F.interpolate(x.t()[None], x.size(0), mode="linear", align_corners=True), {0, 1}, True),
        (lambda x: x[:, 1:].t().contiguous().float() * max(x.size(0), 2), set(), False),
        (lambda x: torch.cond(x.sum() > 0, lambda x: x + x.size(0), lambda x: -x, (x,)), set(), False),
    ],
)
def test_sizes_0_and_1_are_right_or_refused(function, refused, is_python):
    module, shapes = Holder(function), [{0: Dim("rows")}]
    program = torch.export.export(module, (ramp(4, 3),), dynamic_shapes=shapes)
    models = [millihenry.export(module, (ramp(4, 3),), dynamic_shapes=shapes, targets=TARGETS)]
    models += [millihenry.export(program, targets=TARGETS) for _ in range(0 if is_python else 2)]
    for model, rows in itertools.product(models, range(3)):
        if rows in refused:
            with pytest.raises(ValueError, match=f"!= {rows}, but got .* export it again"):
                model(ramp(rows, 3).to(DEVICE))
        else:
            agrees(model, function, ramp(rows, 3))


def test_a_dictionary_must_keep_its_order_if_the_model_goes_by_it(reloaded):
    def joined(parts):
        return torch.cat(list(parts.values()))

    model = reloaded(joined, (parts := {"a": ramp(2), "b": -ramp(2)},))
    agrees(model, joined, parts)
    with pytest.raises(ValueError, match=r"order of the keys of parts: give them as \['a', 'b'\]"):
        model(to_device(dict(reversed(parts.items()))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_see_no_key_are_as_in_eager_on_the_same_device(reloaded, dtype):
    def attend(q, mask):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            chosen = F.scaled_dot_product_attention(q, q, q, attn_mask=mask)
        inside = mask[..., -1:].expand_as(mask)
        return chosen, F.scaled_dot_product_attention(q, q, q, inside)

    def plain(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    q, real = torch.randn(2, 2, 16, 64).to(dtype), torch.arange(16) >= torch.tensor([[0], [5]])
    padded, rows = real[:, None, None] & torch.ones(16, 16).bool().tril(), real[:, None, :, None].expand(2, 1, 16, 16)
    for function in (attend, plain):
        model = reloaded(function, (q, padded))
        for args in to_device([(q, padded), (q, rows)]):
            torch.testing.assert_close(model(*args), function(*args), atol=4 * torch.finfo(dtype).eps + 1e-5, rtol=0.02)
    spy = mock.Mock(wraps=F.scaled_dot_product_attention)
    with mock.patch("millihenry.runtime.torch_private.find_operator", return_value=spy):
        reloaded(plain, (q, padded))(*args)
    assert (spy.call_args.args[3].dtype, spy.call_args.args[3].stride()) == (torch.bool, rows.stride())


@pytest.mark.parametrize(("diagonal", "is_dropped"), [(0, True), (9, True), (1, False)])
def test_a_constant_mask_that_is_causal_or_empty_is_dropped(diagonal, is_dropped, reloaded):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, torch.ones(5, 5, dtype=torch.bool).tril(diagonal))

    model = reloaded(attend, (q := torch.randn(2, 2, 5, 8),))
    assert (f"None, 0.0, {diagonal == 0}" in model.forward.code.artifact.host) == is_dropped
    agrees(model, attend, q)


def test_operators_with_effects_keep_their_order(reloaded):
    seen = []

    @torch.library.custom_op("exported::note", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.item())

    note.register_fake(lambda x: None)
    note.register_effect(torch._library.effects.EffectType.ORDERED)

    def noisy(x):
        note(x + 2)
        note(x + 1)
        return x * 5

    assert reloaded(noisy, (torch.ones(1),))(torch.ones(1, device=DEVICE)) == 5 and seen == [3, 2]
