"""Random attention in plain PyTorch: `python -m tests.fuzz.attention --count 2000 --workers 16`.

Each program composes a layout, changes to the scores, masks and a normaliser, and runs under a random tiling.
"""

import argparse
import collections
import math
import multiprocessing
import operator
import os
import random
import sys
import time

import torch
import torch.nn.functional as F

from millihenry import Target
from millihenry.ir.contraction import dots_in
from millihenry.schedule.cost import ranked, shared_bytes
from millihenry.schedule.work import Counter
from tests.support import DEVICE, assert_as_accurate, compiled

# Small tiles keep the interpreter quick, and dear bytes make small problems fuse as large ones do.
TARGET = Target(bandwidth=1e9) if DEVICE.type == "cuda" else Target(processors=2, block=128, row=4096, bandwidth=1e8)
LAYOUTS = [
    ("q @ k.mT", "p @ v"),
    ("torch.einsum('bhid,bhjd->bhij', q, k)", "torch.einsum('bhij,bhjd->bihd', p, v)"),
    ("q.transpose(1, 2).contiguous().transpose(1, 2) @ k.mT", "(p @ v).transpose(1, 2).flatten(2)"),
    ("(k @ q.mT).mT", "(v.mT @ p.mT).mT"),
]
CHANGES = ["s * 0.5", "s / 3", "s.tanh() * 4", "s - ((i - j).abs() / 32).to(s.dtype)", "s + bias", "s + bias[0]"]
VISIBLE = ["j <= i", "j <= i + {n}", "j < i - {n}", "(j <= i) & (i - j < {n})", "j >= i - {n}", "j < {n}"]
VISIBLE += ["j < lengths", "j <= lengths", "lengths < j", "i < lengths"]
VISIBLE += ["keep", "keep[..., :1, :]", "keep & (j <= i)", "group[i] == group[j]"]
VISIBLE += ["i // {n} == j // {n}", "(j <= i) | (j < {n})", "j * 2 <= i + {n}"]
HIDDEN = ["-math.inf", "-math.inf", "torch.finfo(dtype).min", "-1e4"]
MASKS = [
    "s.masked_fill(~({visible}), {hidden})",
    "torch.where({visible}, s, {hidden})",
    "s + torch.where({visible}, 0, {hidden}).to(s.dtype)",
]
NORMALISERS = [
    "s.softmax(-1)",
    "s.softmax(-1)",
    "s.float().softmax(-1).to(s.dtype)",
    "torch.ops.aten._safe_softmax(s, -1)",
    "(e := (s - s.amax(-1, keepdim=True).detach()).exp()) / e.sum(-1, keepdim=True)",
    "s.log_softmax(-1).exp()",
    "s.sigmoid() / 32",
    "s.relu().square().tril() / 64",
    "s.softmax(-1).triu(-20)",
    "(s - s.max(-1, keepdim=True).values).softmax(-1)",
    "torch.cat([s, bias[:, :1].expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]",
]


def generate(draw):
    """The text of a function, and the shapes of q, of k and of v."""
    (scores, result), groups = draw.choice(LAYOUTS), draw.choice([1, 1, 2])
    lines = [f"k, v = k.repeat_interleave({groups}, 1), v.repeat_interleave({groups}, 1)"] * (groups > 1)
    lines += [f"s = {scores}", "i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])", "i = i[:, None]"]
    lines += (f"s = {change}" for change in draw.sample(CHANGES, draw.choice([0, 1, 1, 2])))
    for _ in range(draw.choice([0, 1, 1, 1, 2])):
        visible = draw.choice(VISIBLE).format(n=draw.choice([1, 16, 37, 64]))
        lines.append("s = " + draw.choice(MASKS).format(visible=visible, hidden=draw.choice(HIDDEN)))
    lines += [f"p = {draw.choice(NORMALISERS)}", f"return {result}"]
    width = draw.choice([16, 32, 40, 64, 64, 80, 96, 128, 256] if DEVICE.type == "cuda" else [8, 16, 16])
    lengths = [8 * width + draw.choice([0, 0, 1, 13, 32]) for _ in range(2)]
    if draw.random() < 0.15:  # decoding
        lengths = [draw.choice([1, 3, 4, 16]), draw.choice([300, 512, 700])]
    keys = (draw.choice([1, 1, 2]), 1 if DEVICE.type == "cpu" else 2, draw.choice([max(lengths), lengths[1]]), width)
    shapes = (keys[0], keys[1] * groups, lengths[0], width), keys, (*keys[:3], draw.choice([width, width, 16]))
    return "\n    ".join(["def program(q, k, v, bias, lengths, keep, group):", *lines]), shapes


def _blocky(shape, draw):
    """A mask with blocks that are empty, full and mixed."""
    side = draw.choice([32, 50, 128])
    kinds = torch.randint(3, (*shape[:2], *(-(-n // side) for n in shape[2:])), device=DEVICE)
    kinds = kinds.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., : shape[2], : shape[3]]
    return torch.rand(shape, device=DEVICE) * 2 < kinds


def compare(seed):
    draw = random.Random(seed)
    (text, shapes), dtype, grad = generate(draw), draw.choice([torch.bfloat16] * 2 + [torch.half]), draw.random() < 0.5
    exec(text, scope := {"torch": torch, "F": F, "math": math, "dtype": dtype})
    torch.manual_seed(seed)
    tensors = [torch.randn(shape, device=DEVICE).to(dtype) / 2 for shape in (*shapes, (shapes[0][2], shapes[1][2]))]
    lengths, fused = torch.randint(shapes[1][2], (shapes[0][0], 1, 1, 1), device=DEVICE), []
    group = (torch.rand(max(shapes[0][2], shapes[1][2]), device=DEVICE) < 0.02).cumsum(0)
    keep = _blocky((shapes[0][0], 1, shapes[0][2], shapes[1][2]), draw)

    def tiling(outline, usual):
        """The usual one, or one of the best that is so much smaller that it is sure to fit."""
        fused.append(len(dots := dots_in(outline.nest)) > 1)
        choices = [each.tiling for each in ranked(outline, TARGET, True)][:30] if dots else []
        smaller = [x for x in choices if x.stages <= usual.stages and all(map(operator.le, x.blocks, usual.blocks))]
        smaller = [x for x in smaller if shared_bytes(Counter(outline).work(x), x) < TARGET.shared_bytes * 2 / 3]
        return random.Random(seed).choice([usual, *smaller]) if usual in choices else usual

    def results(function, dtype):
        args = [x.to(dtype, copy=True).requires_grad_(grad) for x in tensors]
        y = function(*args, lengths, keep, group)
        weights = (torch.arange(y.numel(), device=DEVICE) * 7 % 13 / 8 - 0.5).view(y.shape).to(y)
        is_defined = grad and y.isfinite().all()
        return [y, *(torch.autograd.grad(y, args, weights, materialize_grads=True) if is_defined else ())]

    # On some processors, oneDNN's bfloat16 product over an odd length lets a row of NaN into the row before it.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        want, exact = results(scope["program"], dtype), results(scope["program"], torch.float64)
        got = results(compiled(scope["program"], target=TARGET, tiling=tiling), dtype)
    for number, (ours, eagers, best) in enumerate(zip(got, want, exact, strict=False)):
        name, finite = f"seed {seed}, result {number} of {dtype} {shapes}\n{text}\n", eagers.isfinite()
        assert torch.equal(ours.isfinite(), finite), f"{name}is finite in other places than eager's"
        if number and not eagers.any():  # where a row has one weight, terms of about 1 cancel
            assert ours.float().square().mean().sqrt() <= 2 * torch.finfo(dtype).eps, name
            continue
        # Where a finite mask hides a whole row, eager's answer comes from its rounding, and float64 gives another.
        close = finite & ((eagers - best).abs() <= 0.05 * eagers[finite].abs().max()) if finite.any() else finite
        if close.any():
            assert_as_accurate(ours[close], eagers[close], best[close], best[close].abs(), name)
        if (finite & ~close).any():
            assert (ours - eagers)[finite & ~close].abs().max() <= 0.05 * eagers[finite].abs().max(), name
    return any(fused)


def _outcome(seed):
    try:
        return "fused" if compare(seed) else "stored"
    except Exception as error:
        print(f"seed {seed}: {type(error).__name__}: {error}"[:1500], flush=True)
        return "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    args, outcomes, start = parser.parse_args(), collections.Counter(), time.monotonic()
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        for outcome in pool.imap_unordered(_outcome, range(args.seed, args.seed + args.count)):
            outcomes[outcome] += 1
            is_late = time.monotonic() - start > args.seconds
            if is_late or outcomes.total() % 50 == 0 or outcomes.total() == args.count:
                print(", ".join(f"{outcomes[name]} {name}" for name in ("fused", "stored", "failed")), flush=True)
            if is_late:
                break
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
