"""Attention in plain PyTorch. No rule knows any of these: they follow from fusion, repair, masks and recomputation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import millihenry
from millihenry import Target, jagged
from millihenry.codegen import kernel as K
from millihenry.codegen import online
from millihenry.codegen.skipping import Skipping
from millihenry.compiler.frontend.products.recompute import recompute_large_products
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.atoms import estimate
from millihenry.ir.program import Nest
from millihenry.schedule.flatten import addressed, outline
from millihenry.schedule.masks import wanted_rows
from tests.support import DEVICE, check, compiled, to_device

bf16, INF = torch.bfloat16, math.inf
SMALL = Target(processors=2, block=128, row=4096, bandwidth=1e8)  # tiles of 16 and 32, and every byte is dear
LENGTH = 150


def qkv(length=LENGTH, keys=None, width=16, heads=1, dtype=bf16):
    return [torch.randn(1, heads, n, width).to(dtype) for n in (length, keys or length, keys or length)]


def positions(s):
    return torch.arange(s.shape[-2], device=s.device)[:, None], torch.arange(s.shape[-1], device=s.device)


def causal(s, hidden=-INF):
    i, j = positions(s)
    return s.masked_fill(j > i, hidden)


def window(s):
    i, j = positions(s)
    return s + torch.where((j <= i) & (i - j < 40), s.new_zeros(()), torch.finfo(s.dtype).min)


def written_out(s):
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def alibi(s):
    i, j = positions(s)
    return s - ((i - j).abs() / 64).to(s.dtype)


WEIGHTS = {  # and whether a mask bounds the loop
    "plain": (lambda s: s.softmax(-1), False),
    "causal": (lambda s: causal(s).softmax(-1), True),
    "capped window": (lambda s: window(s.tanh() * 3).softmax(-1, dtype=torch.float32).to(s.dtype), True),
    "added triangle": (lambda s: (s + torch.full_like(s[0, 0], -INF).triu(1)).softmax(-1), True),
    "written out": (lambda s: written_out(causal(s)), True),
    "alibi": (lambda s: alibi(s).softmax(-1), False),
    "no softmax": (lambda s: F.silu(s).tril(), True),
    "triangle before a softmax": (lambda s: s.tril().softmax(-1), False),
    "a mask that is not the least": (lambda s: causal(s, -4.0).softmax(-1), False),
    "two softmaxes": (lambda s: s.softmax(-1) - (s * 0.5).softmax(-1) * 0.25, False),
}


def attention(weights):
    return lambda q, k, v: weights(q @ k.mT * 0.25) @ v


def run(fn, *args, **options):
    """Checks it, and gives the compiled graphs."""
    options = {"target": SMALL} | options
    check(fn, *args, **options)
    grad = options.pop("grad", False)
    function = compiled(fn, **options)
    result = function(*(x.requires_grad_(grad and x.is_floating_point()) for x in to_device(args)))
    if grad:
        result.sum().backward()
    return list(function.graphs.values())


def largest(graphs):
    return max(estimate(x.numel) for graph in graphs for each in graph.optimised.body for x in each.writes)


def loops(graph):
    return [each for launch in graph.launches for each in K.walk(launch.function) if isinstance(each, K.For)]


def is_bounded(loop):
    return isinstance(loop.stop, K.Var) or isinstance(loop.start, K.Var)


@pytest.mark.parametrize("name", WEIGHTS)
def test_nothing_quadratic_is_stored(name):
    weights, has_mask = WEIGHTS[name]
    graphs = run(attention(weights), *qkv(), grad=True)
    assert largest(graphs) < LENGTH**2 / 4
    assert all(isinstance(each, Nest) for graph in graphs for each in graph.optimised.body)
    assert any(map(is_bounded, loops(graphs[0]))) == has_mask


def test_the_forward_is_one_loop_and_the_backward_two():
    target = Target(processors=8, block=128, row=4096, bandwidth=1e10)  # too many SMs for one program to do it all
    forward, backward = run(attention(WEIGHTS["causal"][0]), *qkv(160), grad=True, target=target)
    assert [[is_bounded(loop) for loop in loops(graph)] for graph in (forward, backward)] == [[True], [True, True]]
    assert [each.kernel.source.count("= to_bfloat16(") for each in backward.launches] == [2, 4]  # factors and results
    assert not atomics(backward)


@pytest.mark.parametrize("bias", [(140,), (130, 140)])
def test_grouped_heads_in_another_layout_with_a_learned_bias(bias):
    def fn(q, k, v, bias):
        k, v = k.repeat_interleave(2, 2), v[:, :, :, None].expand(-1, -1, -1, 2, -1).flatten(2, 3)
        return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) + bias).softmax(-1), v)

    args = (torch.randn(1, n, heads, 16).to(bf16) for n, heads in [(130, 2), (140, 1), (140, 1)])
    assert largest(run(fn, *args, torch.randn(bias).to(bf16), grad=True)) < 2 * 130 * 140


def atomics(graph):
    return [each for launch in graph.launches for each in K.walk(launch.function) if isinstance(each, K.Atomic)]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_shared_bias_gets_its_gradient_by_atomics_unless_results_must_repeat(deterministic):
    args = [*(torch.randn(3, n, 16).to(bf16) / 2 for n in (136, 152, 152)), torch.randn(136, 152).to(bf16)]
    target = Target(processors=3, block=128, row=4096, bandwidth=1e10, l2_bytes=2**20)
    torch.use_deterministic_algorithms(deterministic)
    try:
        backward = run(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, *args, grad=True, target=target)[-1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(atomics(backward)) == (not deterministic)


def test_repeated_heads_are_not_saved_for_the_backward():
    def fn(q, k, v, keep):
        k, v = ((x @ x[0, 0, :16])[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, keep)

    q, k, v = (torch.randn(1, heads, 144, 16).to(bf16) / 2 for heads in (8, 2, 2))
    backward = run(fn, q, k, v, torch.rand(144, 144) < 0.7, grad=True)[-1].lowered
    assert sum(x.numel == q.numel() for x in backward.inputs) <= 3  # the queries, the result and its gradient


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
def test_a_head_that_is_no_power_of_two(dtype):
    assert largest(run(attention(WEIGHTS["causal"][0]), *qkv(200, width=24, dtype=dtype))) == 200 * 24


def test_dynamic_lengths():
    fn, shapes = attention(WEIGHTS["causal"][0]), [qkv(140, 150), qkv(33, 70), qkv(70, 20)]
    function = compiled(fn, None, target=SMALL)
    for args in map(to_device, shapes):
        for x in args:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        torch.testing.assert_close(function(*args), fn(*args), atol=0.02, rtol=0.02)
    (graph,) = function.graphs.values()
    assert largest([graph]) < 140 * 150 / 4


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("hidden", [-INF, -1e4, "least"])
@pytest.mark.parametrize("by", ["index", "tensor"])
def test_wholly_masked_rows_give_what_eager_gives(by, hidden, dtype):
    hidden = torch.finfo(dtype).min if hidden == "least" else hidden

    def fn(q, k, v, padding):
        s = q @ k.mT
        i, j = positions(s)
        s = s.masked_fill(j > i - 40, hidden) if by == "index" else causal(s + padding, hidden)
        return s.softmax(-1) @ v

    check(fn, *qkv(dtype=dtype), torch.where(torch.arange(LENGTH) < 40, hidden, 0).to(dtype), target=SMALL)


@pytest.mark.parametrize("kind", ["by the row", "by the element", "safe"])
def test_masked_rows_that_are_zeroed_afterwards(kind):
    def fn(q, k, v):
        s = q @ k.mT
        i, j = positions(s)
        s = s.masked_fill(j > i - 40, -INF)
        if kind == "safe":
            return torch.ops.aten._safe_softmax(s, -1) @ v
        return s.softmax(-1).masked_fill(i < 40 if kind == "by the row" else j > i - 40, 0) @ v

    assert largest(run(fn, *qkv())) < LENGTH**2 / 4


def test_scores_that_are_not_finite():
    q, k, v = qkv()
    q[0, 0, 3], q[0, 0, 77, 0], k[0, 0, :40, 1], q[0, 0, :, 1] = math.nan, INF, -INF, 1
    check(attention(WEIGHTS["plain"][0]), q, k, v, target=SMALL)


def test_dropout_draws_its_mask_again_in_the_backward():
    q, k, v = (x.requires_grad_() for x in to_device(qkv(144)))
    function = compiled(attention(lambda s: F.dropout(s.softmax(-1), 0.25)), target=SMALL)

    def drawn(v):
        torch.manual_seed(0)
        return function(q, k, v)

    columns = torch.eye(144, dtype=bf16, device=DEVICE)[None, None].split(16, -1)
    is_kept = torch.cat([drawn(each.contiguous().requires_grad_()) for each in columns], -1) != 0
    results = drawn(v), attention(lambda s: s.softmax(-1) * is_kept / 0.75)(q.double(), k.double(), v.double())
    for got, want in zip(*([y, *torch.autograd.grad(y, (q, k, v), v.to(y))] for y in results), strict=True):
        assert (got - want).norm() <= 0.01 * want.norm()
    assert 0.7 < is_kept.float().mean() < 0.8 and largest(function.graphs.values()) < 144**2 / 4


@pytest.mark.parametrize("peak", ["softmax's own", "written out"])
def test_sinks_also_where_they_take_all_the_weight(peak):
    def fn(q, k, v, sinks):
        s = q @ k.mT * 0.25
        i, j = positions(s)
        s = torch.cat([s.masked_fill(j > i - 3, -INF), sinks.view(1, -1, 1, 1).expand(*s.shape[:-1], 1)], -1)
        return (s if peak == "softmax's own" else s - s.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    assert largest(run(fn, *qkv(), torch.tensor([1.5], dtype=bf16), grad=True)) < LENGTH**2 / 4


def test_one_softmax_over_two_sets_of_keys():
    def fn(q, k, v, earlier_k, earlier_v):
        weights = torch.cat([q @ earlier_k.mT, causal(q @ k.mT)], -1).softmax(-1)
        return weights[..., : earlier_k.shape[2]] @ earlier_v + weights[..., earlier_k.shape[2] :] @ v

    assert largest(run(fn, *qkv(), *qkv(140)[1:])) < LENGTH**2 / 4


def test_scores_are_rounded_only_where_that_shows():
    def roundings(weights):
        (graph,) = run(attention(weights), *qkv())
        return graph.artifact.kernels[-1].source.count("= to_bfloat16(")

    assert roundings(lambda s: s.softmax(-1)) == 2  # the weights, and the result
    assert roundings(lambda s: s.float().to(s.dtype).softmax(-1)) == 3
    assert roundings(lambda s: torch.where(s > 0.5, s, -s).softmax(-1)) == 3


@pytest.mark.parametrize("queries", [1, 4])
def test_a_page_table(queries):
    def fn(q, keys, values, pages, lengths):
        k, v = keys[pages].flatten(1, 2), values[pages].flatten(1, 2)
        s = torch.einsum("bgd,bjd->bgj", q, k)
        return s.masked_fill(positions(s)[1] >= lengths[:, None, None], -INF).softmax(-1) @ v

    q, (keys, values) = torch.randn(2, queries, 16).to(bf16), torch.randn(2, 40, 8, 16).to(bf16)
    for lengths in [7, 150], [0, 2**63 - 1], [-5, 160]:
        (graph,) = run(fn, q, keys, values, torch.randperm(40).view(2, 20), torch.tensor(lengths))
        cache = [x for nest in graph.optimised.nests for x in nest.loads if x.buffer.shape == keys.shape]
        assert largest([graph]) < 160 * 16
        assert all(x.guard for x in cache) if queries == 1 else is_bounded(loops(graph)[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_decoding_splits_the_keys(dynamic):
    def fn(q, k, v, length):
        s = q @ k.mT
        return s.masked_fill(positions(s)[1] >= length, -INF).softmax(-1) @ v

    function = compiled(fn, None, target=Target(processors=8, block=128, row=4096))
    for keys, length in [(300, 300), (300, 70), (300, 0), *[(37, 20)] * dynamic]:
        args = to_device([*qkv(4, keys), torch.tensor(length)])
        for x in args[1:3] * dynamic:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        torch.testing.assert_close(function(*args), fn(*args), atol=0.02, rtol=0.02, equal_nan=True)
    ((first, total),) = (graph.optimised.body for graph in function.graphs.values())
    assert len(dots_in(first)) > 1 and not dots_in(total) and estimate(first.writes[0].shape[0]) > 1


@pytest.mark.parametrize("has_softmax", [False, True])
def test_a_jagged_batch_never_visits_its_padding(has_softmax):
    offsets = torch.tensor([0, 3, 3, 140, 190])

    def fn(q, k, v, offsets):
        q, k, v = (jagged.to_padded(x, offsets, 160) for x in (q, k, v))
        s = q @ k.mT / 4
        return jagged.from_padded((causal(alibi(s)).softmax(-1) if has_softmax else F.silu(s).tril()) @ v, offsets, 190)

    graphs = run(fn, *(x[0, 0] for x in qkv(190)), offsets, grad=True)
    launches = [each for graph in graphs for each in graph.launches if "tl.dot" in each.kernel.source]
    outlines = (outline(Nest(addressed(each.nest, each.program)[0]), SMALL) for each in launches)
    assert largest(graphs) == 190 * 16 and all(wanted_rows(each.nest) for each in outlines)
    assert all(is_bounded(x) for each in launches for x in K.walk(each.function) if isinstance(x, K.For))


def test_rows_of_padding_still_have_a_maximum():
    def fn(q, k, v, length):
        s = torch.where(positions(s := q @ k.mT)[0] < length, s, -1e4)
        return (s - s.max(-1, keepdim=True).values).softmax(-1) @ v

    run(fn, *qkv(), torch.tensor(70), grad=True)


def test_a_contrastive_loss_stores_no_logits():
    def loss(a, b):
        logits, labels = (a @ b.T).float(), torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    assert largest(run(loss, *torch.randn(2, LENGTH, 16).to(bf16).unbind(), grad=True)) < LENGTH**2 / 4


@pytest.mark.parametrize(
    ("reason", "fn", "args", "options"),
    [
        (None, attention(written_out), {}, {}),
        ("the options", attention(written_out), {}, {"contractions": "library"}),
        ("dtype", attention(written_out), {"dtype": torch.float32}, {}),
        ("returned", lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p), {}, {}),
        ("cholesky_solve", attention(lambda s: s.float().cholesky_solve(s.float().exp()).to(s.dtype) + s), {}, {}),
    ],
)
def test_the_report_says_why_scores_are_stored(reason, fn, args, options):
    function = compiled(fn, target=SMALL, fallback="allow", **options)
    function(*to_device(qkv(**args)))
    lines = [line for line in function.report().contractions if "are stored" in line]
    assert (largest(function.graphs.values()) == LENGTH**2) == len(lines) == bool(reason)
    assert all(reason in line and "test_attention.py" in line for line in lines)


@pytest.mark.parametrize("fault", ["a lost rescale", "a loop one tile short"])
def test_planted_faults_are_caught(fault, monkeypatch):
    def short(self, begin, stop, whole=Skipping.range):
        begin, stop = whole(self, begin, stop)
        return begin, stop - self.block

    if fault == "a lost rescale":
        monkeypatch.setattr(online.Repairs, "repaired", lambda self, fold, total, scope: total)
    else:
        monkeypatch.setattr(Skipping, "range", short)
    with pytest.raises(AssertionError, match="off by|finite"):
        check(attention(WEIGHTS["causal"][0]), *qkv(), target=SMALL, tiling=lambda outline, default: default)


def test_in_a_checkpoint():
    fn = attention(WEIGHTS["capped window"][0])
    assert largest(run(lambda *args: checkpoint(fn, *args, use_reentrant=False), *qkv(), grad=True)) < LENGTH**2 / 4


def test_the_passes_verify():
    keep = torch.rand(LENGTH, LENGTH, device=DEVICE) < torch.arange(LENGTH, device=DEVICE) / 64 - 1
    run(attention(lambda s: s.masked_fill(~keep, -INF).softmax(-1)), *qkv(), grad=True, verify=True)


def test_it_exports():
    fn, args = attention(WEIGHTS["causal"][0]), [x.repeat(1, 8, 1, 1) for x in qkv(512, width=32)]
    model = millihenry.export(fn, tuple(args), targets=["sm_80", "sm_90"], options={"fallback": "error"})
    assert len(model.forward.code.artifact.kernels) == 1


def test_a_low_rank_update_does_not_have_the_residual_stream_computed_again():
    def fn(x, down, up, weight):
        for _ in range(3):
            x = x + (x @ down) @ up
            x = x + x.tanh() @ weight
        return x

    args = (torch.zeros(shape, dtype=bf16) for shape in [(128, 96), (96, 8), (8, 96), (96, 96)])
    module = make_fx(fn, tracing_mode="fake")(*args)
    recompute_large_products(module)
    recomputed = [node.target for node in module.graph.nodes if "recompute" in node.meta]
    assert torch.ops.aten.mm.default in recomputed and recomputed.count(torch.ops.aten.tanh.default) <= 1


@pytest.mark.parametrize(("dtype", "exchanges"), [(torch.float16, True), (torch.float8_e4m3fn, False)])
def test_sums_are_not_exchanged_across_a_quantisation(dtype, exchanges):
    def fn(q, k, v, grad):
        weights = (q @ k.t()).exp()
        return weights.to(dtype).to(bf16) @ v, weights - (weights * (grad @ v.t())).sum([-1], True)

    module = make_fx(fn, tracing_mode="fake")(*(torch.zeros(LENGTH, 16, dtype=bf16) for _ in range(4)))
    total = module.graph.output_node().all_input_nodes[1].args[1]
    total.meta["partitioner_tag"] = "is_backward"
    recompute_large_products(module)
    assert (not total.users) == exchanges
