"""The option `batch_invariant`. `python -m tests.fuzz.invariance` has many more programs, and batches up to 64."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

import millihenry
from millihenry import extend
from millihenry.codegen.build import inspect
from millihenry.ir.access import points
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.folds import reduce_by
from millihenry.ir.loops import per_nest, with_results
from millihenry.runtime.artifact import Build
from tests.fuzz import invariance
from tests.fuzz.invariance import compiled_apart, differing, with_a_gpus_freedom
from tests.support import DEVICE, TINY, check, compiled


def halves(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def test_heads_that_share_their_keys_are_the_rows_of_one_tile():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    args = (torch.randn(3, *shape, 16).bfloat16() for shape in [(8, 1), (2, 64), (2, 64)])
    rows = []

    def noted(outline, default):
        rows.extend(points(as_dot(fold).m) for fold in dots_in(outline.nest))
        return default

    check(attend, *args, batch_invariant=True, tiling=noted)
    assert {*rows} == {4}


def test_a_llama_has_the_same_logits_alone_and_in_a_batch():
    generate = invariance.generating(invariance.tiny_llama())
    with with_a_gpus_freedom():
        assert not differing(generate, invariance.prompts(17), [[*range(17)], [1]])


def test_without_the_option_a_row_does_depend_on_its_batch():
    def fn(x):
        return (x @ weight.T).softmax(-1)

    weight, x, picks = halves(24, 700).float() / 16, halves(9, 700).float(), [[*range(9)], [4]]
    with with_a_gpus_freedom():
        assert not differing(compiled_apart(fn), [x], picks)
        assert DEVICE.type == "cuda" or differing(compiled_apart(fn, batch_invariant=False), [x], picks)


@pytest.mark.parametrize(
    "options",
    [{}, {"target": TINY}]
    + [
        {"tiling": lambda _, usual, n=n: dataclasses.replace(usual, blocks=(2, n), modes=("grid", "loop"))}
        for n in (4, 64)
    ],
)
def test_a_sum_is_the_same_tree_held_split_or_looped(options):
    x = torch.randn(2, 301, device=DEVICE) * 10 ** torch.randn(301, device=DEVICE)
    tree = F.pad(x, (0, 512 - 301))
    while tree.size(1) > 1:
        tree = tree[:, ::2] + tree[:, 1::2]
    with with_a_gpus_freedom():
        assert torch.equal(compiled_apart(lambda x: x.sum(1, keepdim=True), **options)(x), tree)


def test_strides_that_differ_in_a_batch_of_one_change_nothing():
    weight, bias = halves(40, 32), halves(40)

    def fn(x):
        return F.linear(x[:, -2:], weight, bias), x.float().exp().mT.flatten(0, 1).view(-1, 32, 5).sum((1, 2))

    assert not differing(compiled_apart(fn), [halves(3, 5, 32)], [[0, 1, 2], [0], [1]])


def test_a_query_is_the_same_in_a_prefill_and_decoded_from_a_longer_cache():
    q, k, v = halves(1, 2, 150, 16), halves(1, 1, 200, 16), halves(1, 1, 200, 16)
    attend = compiled_apart(lambda *args: F.scaled_dot_product_attention(*args, 0.0, args[3] is None, enable_gqa=True))
    with with_a_gpus_freedom():
        whole = attend(q, k[:, :, :150], v[:, :, :150], None)
        assert torch.equal(
            attend(q[:, :, 140:141], k, v, torch.arange(200, device=DEVICE)[None] <= 140), whole[:, :, 140:141]
        )


def test_attention_and_its_gradients_match_eager():
    mask = torch.rand(2, 1, 5, 20) > 0.5
    mask[0, 0, 3] = False
    inputs = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 20, 8), torch.randn(2, 2, 20, 8), mask
    check(lambda *args: F.scaled_dot_product_attention(*args), *inputs, grad=True, batch_invariant=True)


def test_an_export_serves_every_batch():
    def fn(x, codes, bias):
        y = F.linear(x, codes.to(x.dtype), bias)
        return F.scaled_dot_product_attention(*[y.view(-1, 1, 2, 16)] * 3)

    x, *shared = halves(40, 48).cpu() / 8, torch.randint(-4, 4, (32, 48), dtype=torch.int8), halves(32).cpu()
    shapes = [{0: torch.export.Dim("batch", min=1, max=64)}, None, None]
    model = millihenry.export(fn, (x[:4], *shared), dynamic_shapes=shapes, options={"batch_invariant": True})
    with with_a_gpus_freedom():
        assert not differing(
            lambda x: model(x, *(y.to(DEVICE) for y in shared)), [x.to(DEVICE)], [[*range(40)], [7], [9, 7]]
        )


@pytest.mark.parametrize("rows", [1, 200])
def test_a_product_takes_one_instruction_and_adds_its_bias_last(rows):
    inputs = halves(rows, 64), halves(24, 64), halves(24)
    (launch,) = check(F.linear, *inputs, batch_invariant=True).kernels
    ptx = inspect(Build(launch.kernel, 90, True)).ptx
    assert set(re.findall(r"\b(\w*mma)[\w.]*\.m\d+n\d+(k\d+)", ptx)) == {("wgmma", "k16")}
    assert re.search(r"add\.rn\.f32\s+%\w+, %\w+, %\w+;", ptx), "Triton started the dot from the bias"


@pytest.mark.parametrize(
    "name, fn",
    [
        ("cumsum", lambda x: x.cumsum(-1)),
        ("index_add", lambda x: x.index_add(1, x[0, :, 0].gt(0).long(), x)),
        ("rand_like", torch.rand_like),
        ("convolution", lambda x: F.conv1d(x, x)),
        ("bmm", lambda x: x.double() @ x.double().mT),
    ],
)
def test_an_operator_without_a_fixed_order_is_refused_by_name(name, fn):
    with pytest.raises(RuntimeError, match=f"batch_invariant cannot be kept for {name}"):
        compiled(fn, batch_invariant=True, fallback="allow")(torch.randn(2, 4, 8, device=DEVICE))


def test_nothing_else_may_undo_the_promise():
    def loosened(program):
        def loose(nest):
            return with_results(nest, {f: [reduce_by("add", f.axis, *f.operands)] for f in nest.folds})

        return per_nest(program, loose)

    def split(program):
        return extend.split_reduction(program, program.nests[0].folds[0], 24)

    def small(outline, tiling):
        return dataclasses.replace(tiling, blocks=tuple(min(block, 32) for block in tiling.blocks))

    for fn, options, message in [
        (lambda x: x.sum(1), {"passes": [loosened]}, "left the order of a sum open"),
        (lambda x: x.sum(1), {"passes": [split]}, "cannot be taken in these parts"),
        (lambda x: x[:, :32] @ x[:, :32].T, {"tiling": small}, "needs a dot of 64 rows"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            compiled(fn, batch_invariant=True, **options)(halves(4, 100))
    with pytest.raises(ValueError, match="rules out"):
        millihenry.Options(batch_invariant=True, contractions="library")
