"""Fuzzes chains of views and writes: `python -m tests.fuzz.aliases --seed 0 --count 1000`.

The main fuzzer's inputs are leaves with storages of their own. These are parts of two shared storages that need a
gradient, as a graph's inputs often are after a break. The numbers are small integers, so every result is exact.
"""

import argparse
import collections
import contextlib
import sys
from dataclasses import dataclass
from random import Random

import torch

from millihenry.compiler.frontend.fx.extents import overlaps_itself
from tests.support import DEVICE, compiled

INPUTS = [
    *("s", "s.view(6, 8)", "s[:24].view(3, 8)", "s[24:].view(4, 6)", "s[8:32].view(4, 6).t()"),
    *("s.view(6, 8)[:, ::2]", "s.view(6, 8)[:, 1::2]", "s.view(6, 8)[2:2]", "t", "t.view(6, 8)", "t[5:17]"),
]
READS = [
    *("{x} * 2", "{x} * {y}.sum()", "{x}.clone()", "{x}.contiguous()", "{x}.reshape(-1)", "{x}.detach()"),
    *("{x}[1:]", "{x}[:-1:2]", "{x}[..., 1:-1]", "{x}.select({dim}, 0)", "{x}.chunk(2)[-1]", "{x}.diagonal()"),
    *("{x}.transpose(0, -1)", "{x}.expand(2, *{x}.shape)", "{x}.unfold({dim}, 2, 3)", "{x}.view_as({x})"),
    *["{x}.as_strided({strided})"] * 3,
]
WRITES = [
    *("{x}.mul_(2)", "{x}.fill_(3)", "{x}.relu_()", "{x}.cumsum_({dim})", "{x}.add_({y}.sum())"),
    *("{x}.copy_({x}.flip(0))", "{x}.masked_fill_({x} > 0, 1)", "{x}.transpose_(0, -1)", "negate_without_grad({x})"),
]


def negate_without_grad(x):
    with torch.no_grad():
        return x.neg_()


@dataclass
class Case:
    inputs: list[str]
    source: str
    grad: bool
    dynamic: bool

    def program(self):
        names = {"negate_without_grad": negate_without_grad}
        exec(self.source, names)
        return names["program"]

    def observe(self, function):
        """The outputs, both storages, and the gradient of all of those."""
        leaf, storages, inputs = made(self.inputs, self.grad)
        seen = [*function(*inputs), *storages]
        terms = [(x * (torch.arange(x.numel()) % 3 + 1).view(x.shape).to(x)).sum() for x in seen if x.requires_grad]
        gradients = torch.autograd.grad(sum(terms), leaf) if terms else ()
        return [(x.shape, x.tolist(), x.requires_grad) for x in (*seen, *inputs, *gradients)]


def made(inputs, grad):
    leaf = (torch.arange(48, dtype=torch.float64, device=DEVICE) % 11 - 5).requires_grad_(grad)
    storages = {"s": leaf * 1, "t": leaf * 2}
    return leaf, list(storages.values()), [eval(each, dict(storages)) for each in inputs]


def drawn(seed):
    random = Random(seed)
    inputs, lines = random.choices(INPUTS, k=2), []
    values = dict(zip(["v0", "v1"], made(inputs, False)[2], strict=True))
    length = random.randint(3, 7)
    while len(lines) < length:
        x, y = f"v{max(random.choices(range(len(values)), k=2))}", random.choice(list(values))
        rank = random.randint(1, 2)
        strided = f"{random.choices([1, 2, 3], k=rank)}, {random.choices([1, 2, 3, 5, 8], k=rank)}"
        strided += f", {random.randint(0, 12)}" if random.random() < 0.3 else ""
        step = random.choice(READS if overlaps_itself(values[x]) else READS + WRITES)
        step = step.format(x=x, y=y, dim=random.randrange(max(values[x].ndim, 1)), strided=strided)
        with contextlib.suppress(IndexError, RuntimeError):
            name = f"v{len(values)}"
            values[name] = eval(step, values | {"negate_without_grad": negate_without_grad})
            lines.append(f"{name} = {step}")
    outputs = dict.fromkeys([*random.choices(list(values), k=2), list(values)[-1]])
    lines.append(f"return [{', '.join(name + random.choice(['', ' * 3']) for name in outputs)}]")
    source = "\n    ".join(["def program(v0, v1):", *lines])
    return Case(inputs, source, grad=random.random() < 0.6, dynamic=random.random() < 0.15)


def judge(case):
    """Raises if the case differs from eager. Otherwise it says whether it was compiled, or why not."""
    program = case.program()
    torch.compiler.reset()
    try:
        want = case.observe(program)
        assert case.observe(torch.compile(program, backend="eager", fullgraph=True, dynamic=case.dynamic)) == want
    except Exception:
        return "set aside because eager or Dynamo refused or changed them"
    function = compiled(program, case.dynamic, fallback="allow")
    assert case.observe(function) == want, case
    return "agreed when compiled" if function.graphs else "agreed when left to eager"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others count up from it")
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()
    counts = collections.Counter()
    for seed in range(args.seed, args.seed + args.count):
        case = drawn(seed)
        try:
            counts[judge(case)] += 1
        except Exception as fault:
            counts["failed"] += 1
            print(f"seed {seed}, inputs {case.inputs}:\n{case.source}\n{fault!r:.300}\n", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
