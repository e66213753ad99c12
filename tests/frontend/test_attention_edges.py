"""Programs near attention, in which a rule's usual assumptions do not hold."""

import pytest
import torch

from millihenry import Target
from millihenry.ir.contraction import dots_in
from tests.frontend.test_attention import INF, LENGTH, bf16, largest, qkv, run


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
