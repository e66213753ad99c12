"""Matrix products as folds: their values, what fuses into them, and what goes back to the library."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import millihenry
from millihenry import Target
from millihenry.codegen import kernel as K
from millihenry.codegen.build import build
from millihenry.compiler.driver import compile_cache, measured_plans
from millihenry.runtime.executable import Executable
from tests.support import DEVICE, TINY, assert_as_accurate, check, compiled, to_device

bf16 = torch.bfloat16
SMALL = Target(processors=2, block=128, row=4096)  # tiles of 16 and 32, so that small matrices have several


def whole(*shape, dtype=bf16):
    """Sums of their products are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def generated(fn, *args, target=SMALL, **options):
    report = check(fn, *args, contractions="generated", target=target, **options)
    assert not report.externs
    return report


def parts(kind, report):
    return [each for launch in report.kernels for each in K.walk(launch.function) if isinstance(each, kind)]


def with_tiling(**changes):
    return lambda outline, default: dataclasses.replace(default, **changes)


@pytest.mark.parametrize("dtype", [bf16, torch.float16, torch.float32])
@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)))
def test_odd_sizes_and_every_transposition(dtype, turned):
    a, b = (
        whole(*shape[::-1], dtype=dtype).t() if is_turned else whole(*shape, dtype=dtype)
        for shape, is_turned in zip([(37, 83), (83, 21)], turned, strict=True)
    )
    assert parts(K.Dot, generated(torch.mm, a, b, grad=turned[0] == turned[1]))


def test_every_operator():
    def products(a, b, c, v):
        batch = torch.stack([a, a * 2])
        return (
            torch.addmm(c[0], a, b, beta=0.5, alpha=2),
            torch.addmm(c * torch.nan, a, b, beta=0),
            torch.baddbmm(c, batch, b.expand(2, -1, -1)),
            torch.einsum("bik,bjk->bij", batch, batch[:, ::2]),
            F.linear(batch, b.t(), c[1]),
            a @ v,
            v @ b,
            v @ v,
            torch.addmv(c[:, 0], a, v),
        )

    generated(products, whole(20, 24), whole(24, 18), whole(20, 18), whole(24))


@pytest.mark.parametrize(
    "shape", [(0, 20, 20), (20, 0, 20), (20, 1, 20), (1, 40, 1), (2, 40, 3), (2, 40, 70), (40, 3, 40)]
)
def test_degenerate_sizes(shape):
    m, k, n = shape
    generated(torch.mm, whole(m, k), whole(k, n), grad=True)


def test_integers():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(24, 72), (40, 72)])
    assert parts(K.Dot, generated(lambda a, b: torch._int_mm(a, b.t()) >> 2, a, b))[0].left.dtype == torch.int8


@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_convolutions(stride):
    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, stride).relu()

    assert parts(K.Dot, generated(convolve, whole(2, 20, 5, 4), whole(24, 20, 1, 1), whole(24), grad=stride == 1))


def test_dynamic_sizes_have_a_kernel_for_each_class():
    weight = whole(32, 48)
    more = [(whole(rows, 48), weight) for rows in (2, 40, 1100)]
    x = whole(24, 48)
    torch._dynamo.mark_dynamic(x, 0)
    function = compiled(lambda x, w: F.linear(x, w).relu(), None, contractions="generated")
    for args in [(x.to(DEVICE), weight.to(DEVICE)), *map(to_device, more)]:
        torch._dynamo.maybe_mark_dynamic(args[0], 0)
        assert torch.equal(function(*args), F.linear(*args).relu())
    (graph,) = function.graphs.values()
    assert len(graph.artifact.kernels) >= 3


def int4(x, packed, scales):
    weights = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 64)
    return F.linear(x, ((weights.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def codes(*shape, high=256, dtype=torch.uint8):
    return torch.randint(high, shape, dtype=dtype)


FUSED = {
    "epilogue": (lambda x, w, b: F.gelu(F.linear(x, w, b)) + x, (64, 64), (64, 64), (64,)),
    "two that meet": (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), (64, 48), (64, 48), (64, 48)),
    "two halves": (lambda x, w: torch.mul(*F.linear(x, w).chunk(2, -1)), (64, 48), (64, 48)),
    "row minimum": (lambda x, c: (c[:, 0] - x @ c.t()).float().min(1).values, (100, 32), (150, 32)),
    "row position": (lambda x, c: (x @ c.t()).argmax(1), (100, 32), (150, 32)),
    "column sum": (lambda x, c: (x @ c.t()).relu().sum(0), (150, 32), (100, 32)),
    "chain": (lambda x, a, b: x + F.linear(F.linear(x, a).relu(), b), (250, 16), (100, 16), (16, 100)),
    "norm": (lambda x, a, b: F.linear(F.linear(F.layer_norm(x, [16]), a).relu(), b), (500, 16), (64, 16), (16, 64)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_product_is_never_stored(name):
    fn, *shapes = FUSED[name]
    report = generated(fn, *(whole(*shape) for shape in shapes))
    assert (len(report.kernels), report.temp_bytes) == (1, 0) and parts(K.Dot, report)


PROLOGUES = {
    "int8": (lambda x, w, s: F.linear(x, w.to(bf16)) * s, codes(96, 128, high=100, dtype=torch.int8) - 50, whole(96)),
    "int4": (int4, codes(96, 64), whole(96, 2)),
    "table": (lambda x, w, table: F.linear(x, table[w.long()]), codes(96, 128, high=16), whole(16)),
    "gathered": (lambda x, rows, w: F.linear(x, w[rows]), codes(96, high=200, dtype=torch.int64), whole(200, 128)),
}


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", PROLOGUES)
def test_weights_are_never_expanded(name, rows):
    fn, *others = PROLOGUES[name]
    report = generated(fn, whole(rows, 128), *others)
    assert report.temp_bytes < 96 * 128 and bool(parts(K.Dot, report)) == (rows > 1)


def test_a_gathered_row_is_still_checked():
    function = compiled(lambda x, rows, w: x[rows] @ w, contractions="generated", bounds="raise", target=SMALL)
    with pytest.raises(IndexError, match="index 40 is out of bounds"):
        function(*to_device((whole(40, 32), torch.arange(9, 41), whole(32, 32))))


@pytest.mark.parametrize("persistent", [False, True])
def test_descriptors(persistent):
    def layer(x, w):
        return F.linear(x[:, 1:, 8:], w).relu(), x @ x.mT

    tiling = with_tiling(descriptors=True, persistent=persistent)
    report = generated(layer, whole(2, 72, 48), whole(56, 40), tiling=tiling)
    assert parts(K.TileLoad, report) and parts(K.TileStore, report)


def test_a_misaligned_tensor_is_read_by_pointers():
    x, w = whole(64 * 64 + 8), whole(64, 64)
    shifted = [(x[start : start + 64 * 64].view(64, 64), w) for start in (8, 1)]
    generated(lambda x, w: x @ w, *shifted[0], also=shifted[1:], tiling=with_tiling(descriptors=True))


def test_few_tiles_split_the_sum_unless_pytorch_forbids_it():
    args, flags = (whole(16, 4100), whole(4100, 16)), torch.backends.cuda.matmul
    assert len(generated(torch.mm, *args, target=None).kernels) == 2
    flags.allow_bf16_reduced_precision_reduction = False, False
    try:
        function = compiled(torch.mm, contractions="generated")
        assert torch.equal(function(*to_device(args)).cpu(), (args[0].float() @ args[1].float()).to(bf16))
        assert len(function.report().kernels) == 1
    finally:
        flags.allow_bf16_reduced_precision_reduction = True


def test_float32_takes_tensor_cores_only_if_pytorch_allows_it():
    def is_tf32():
        a, b = to_device((torch.randn(64, 256), torch.randn(256, 64)))
        function = compiled(torch.mm, contractions="generated", target=SMALL)
        assert_as_accurate(function(a, b), a @ b, a.double() @ b.double(), a.abs() @ b.abs())
        return parts(K.Dot, function.report())[0].is_tf32

    assert not is_tf32()
    torch.set_float32_matmul_precision("high")
    try:
        assert is_tf32() == (DEVICE.type == "cuda")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_library_gets_what_eager_gives_it():
    def products(x, w, bias):
        return F.linear(x, w, bias), torch.baddbmm(bias, x, w.t().expand(2, -1, -1), beta=2, alpha=3), x[0].t() @ x[1]

    slow = dataclasses.replace(TINY, shared_bytes=1)  # nothing of ours fits
    args = whole(2, 20, 24), whole(16, 24), whole(16)
    externs = [check(products, *args, **options).externs for options in ({"target": slow}, {"contractions": "library"})]
    assert externs == [["aten.addmm.default", "aten.baddbmm.default", "aten.mm.default"]] * 2


def test_verifying_a_real_layer():
    x, w = to_device((torch.randn(512, 1024).to(bf16), torch.randn(1024, 1024).to(bf16)))
    assert millihenry.explain(lambda x, w: F.linear(x, w).relu(), x, w, verify=True, contractions="generated").kernels


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_conversions_are_eagers_bit_for_bit(dtype, capability):
    every = torch.arange(-(2**15), 2**15, 3).to(torch.int16).view(bf16)
    between = torch.arange(256).to(torch.uint8).view(dtype).float().sort().values
    x = torch.cat([every.float(), between, (between[1:] + between[:-1]) / 2, between.nextafter(between * 2)]).to(DEVICE)

    def there_and_back(x, codes):
        return x.to(dtype)[None].t(), codes.view(dtype).float(), codes.view(dtype).to(bf16)

    args = x, torch.arange(256, device=DEVICE).to(torch.uint8)
    function = compiled(there_and_back, target=Target(capability=capability))
    for got, want in zip(function(*args), there_and_back(*args), strict=True):
        torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.float().signbit()[want.float() == 0], want.float().signbit()[want.float() == 0])


def test_quantisation_is_one_kernel():
    def quantised(x):
        scale = x.abs().amax(-1, keepdim=True).float() / 448
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scale

    assert len(check(quantised, torch.randn(8, 64).to(bf16)).kernels) == 1


def test_the_report_gives_flops_estimates_and_the_reason():
    def fn(x, w):
        return (x @ w).relu()

    args = whole(32, 64), whole(64, 48)
    (fused,) = generated(fn, *args).contractions
    assert fused.startswith("generated, since it is fused") and "196,608 FLOPs; estimated generated" in fused
    report = generated(torch.mm, *args)
    assert "since the option asks" in report.contractions[0] and ", library " in str(report)


def measuring_only_plans(monkeypatch):
    monkeypatch.setattr(compile_cache, "_can_measure", lambda device: True)
    monkeypatch.setattr(compile_cache, "Tuning", lambda on, tuner, write, keep: Executable(write().artifact, on, build))


@pytest.mark.parametrize("winner", ["library", "generated"])
def test_max_autotune_goes_by_measurements(winner, monkeypatch):
    def seconds(measurer, program):
        return 1e-3 if bool(program.nests) == (winner == "generated") else 1.0

    monkeypatch.setattr(measured_plans.Measurer, "_seconds", seconds)
    measuring_only_plans(monkeypatch)
    report = check(torch.mm, whole(32, 64), whole(64, 48), target=Target(), autotune=True)
    assert bool(report.externs) == (winner == "library") and "measured" in report.contractions[0]


def test_a_plan_is_measured_alone_and_leaves_the_random_state(monkeypatch):
    def fn(x, rows, w):
        return F.linear(x[rows], w).relu()

    if DEVICE.type == "cpu":  # it has no stopwatch, but a plan can still run
        monkeypatch.setattr(measured_plans, "seconds_of", lambda run, device: run() and 1e-6)
        measuring_only_plans(monkeypatch)
    args, function = (
        to_device((whole(8, 64), torch.arange(32) % 8, whole(48, 64))),
        compiled(fn, target=Target(), autotune=True),
    )
    torch.manual_seed(0)
    assert function(*args).equal(fn(*args)) and "measured" in function.report().contractions[0]
    drawn = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    assert drawn.equal(torch.rand(4, device=DEVICE))


def test_fp8_casts_export_for_a_gpu_that_has_no_fp8():
    def fn(x, codes):
        return x.to(codes.dtype).view(torch.uint8), codes.t().float() * 2

    args = whole(8, 16), whole(8, 16).to(torch.float8_e4m3fn)
    model = millihenry.export(fn, args, targets=["sm_80"], options={"fallback": "error"})
    torch.testing.assert_close(model(*args), fn(*args), rtol=0, atol=0)


def test_a_written_out_product_is_a_dot_and_is_not_stored_by_default():
    f32 = torch.float32
    report = check(lambda a, b: (a[:, None] * b).sum(-1).amax(1), whole(40, 32, dtype=f32), whole(48, 32, dtype=f32))
    assert (len(report.kernels), report.temp_bytes) == (1, 0) and parts(K.Dot, report)
    assert not parts(K.TileLoad, report)


def test_a_norm_is_no_matrix_product():
    report = check(lambda x, w: F.rms_norm(x, [64], w), whole(32, 64), whole(64), grad=True)
    assert not report.contractions and not parts(K.Dot, report)


def test_a_persistent_program_builds_with_a_factor_outside_its_loop():
    args = whole(256, 64), whole(512, 64)
    tiling = lambda outline, default: dataclasses.replace(  # noqa: E731
        default, blocks=(64, 64, 64), modes=("grid", "loop", "held"), stages=2, descriptors=True, persistent=True
    )
    options = {"contractions": "generated", "split_k": False, "tiling": tiling}
    model = millihenry.export(lambda x, c: (x @ c.t()).amin(1), args, targets=["sm_90"], options=options)
    assert torch.equal(model(*args), (args[0] @ args[1].t()).amin(1))
