"""Programs near attention, in which a rule's usual assumptions do not hold."""

import pytest
import torch

from millihenry import Target, jagged
from millihenry.ir.contraction import dots_in
from millihenry.ir.folds import simple_op
from tests.frontend.test_attention import INF, LENGTH, SMALL, bf16, largest, positions, qkv, run
from tests.support import check


def test_a_mask_that_is_computed_before_the_cat_that_it_masks():
    def fn(q, k, v, more_k, more_v, tokens):
        is_padding = ~(tokens > 0)
        weights = torch.cat([q @ k.mT, q @ more_k.mT], -1).masked_fill(is_padding, -INF).softmax(-1)
        return weights[..., :LENGTH] @ v + weights[..., LENGTH:] @ more_v

    assert largest(run(fn, *qkv(), *qkv(140)[1:], torch.randint(3, (LENGTH + 140,)))) < LENGTH**2 / 4


@pytest.mark.parametrize("added", [False, True])
def test_a_finite_mask_stays_finite_in_an_entropy(added):
    def fn(q, k, keep):
        s, least = (q @ k.mT).float(), torch.finfo(torch.float32).min
        s = s + torch.where(keep, 0, least) if added else s.masked_fill(~keep, least)
        return (s.softmax(-1) * s.log_softmax(-1)).sum(-1)

    assert largest(run(fn, *qkv()[:2], torch.arange(LENGTH) < 70)) < LENGTH**2 / 4


@pytest.mark.parametrize(
    "attend", [lambda s, v, c: s.softmax(-1) @ (v / c[:, None]), lambda s, v, c: (s.softmax(-1) * s) @ v]
)
def test_split_keys_add_nothing_past_their_end(attend):
    args, target = (*qkv(4, 300), torch.rand(300).to(bf16) + 1), Target(processors=8, block=128, row=4096)
    (graph,) = run(lambda q, k, v, c: attend(q @ k.mT, v, c), *args, target=target)
    assert len(dots_in(graph.optimised.body[0])) > 1 and not dots_in(graph.optimised.body[-1])


@pytest.mark.parametrize(
    "use",
    [
        lambda s, x: s[:, 1:].amax(-1),
        lambda s, x: (s * 3)[:, 1:].argmax(-1),
        lambda s, x: [half > 1 for half in s.chunk(2, -1)],
        lambda s, x: s + x.neg() > 1,
    ],
)
def test_a_score_is_rounded_before_a_slice_or_a_residual_is_compared(use):
    q, k = torch.randint(-24, 25, (2, LENGTH, 16)).div(8).to(bf16).unbind()  # whose sums are exact in any order
    check(lambda q, k, x: use(q @ k.T, x), q, k, torch.randn(LENGTH, LENGTH).to(bf16), grad=True, target=SMALL)


def test_padded_queries_that_a_softmax_over_the_queries_mixes_in():
    def fn(q, k, v, offsets):
        weights = ((jagged.to_padded(q, offsets, 160) @ k.mT / 4).softmax(-2) * 30).softmax(-1)
        return jagged.from_padded(weights @ v, offsets, 190)

    q, (k, v) = torch.randn(190, 16).to(bf16), torch.randn(2, 2, 144, 16).to(bf16)
    check(fn, q, k, v, torch.tensor([0, 50, 190]), grad=True, target=SMALL)


def test_a_mean_of_scores_whose_first_keys_have_a_finite_mask():
    def fn(q, k, keep):
        s = (q @ k.mT).float().masked_fill(~keep, torch.finfo(torch.float32).min)
        weights = (s - s.amax(-1, keepdim=True)).exp()
        return (weights * s).sum(-1) / weights.sum(-1)

    assert largest(run(fn, *qkv()[:2], torch.arange(LENGTH) > 70)) < LENGTH**2 / 4


@pytest.mark.parametrize("extremum", [lambda s: s.view(LENGTH, -1, 30).amax(-1), torch.min])
def test_a_maximum_is_found_again_among_scores_that_are_computed_again(extremum):
    """Another kernel may round one of them the other way, and the gradient would then be shared among none."""
    q, k = torch.randn(2, LENGTH, 16).to(bf16).unbind()
    _, backward = run(lambda q, k: extremum(q @ k.T), q, k, grad=True)
    assert any(simple_op(fold.combine) in ("maximum", "minimum") for x in backward.optimised.nests for fold in x.folds)


def test_a_finite_mask_shows_again_what_an_earlier_one_hid():
    def fn(q, k, v, bias):
        i, j = positions(s := q @ k.mT)
        s = s - ((i - j).abs() / 32).to(s.dtype) + bias + torch.where(i == j, 0, -torch.inf).to(s.dtype)
        return s.masked_fill(j * 2 > i + 1, torch.finfo(s.dtype).min).softmax(-1) @ v

    check(fn, *qkv(160), torch.randn(160, 160).bfloat16(), target=SMALL)
