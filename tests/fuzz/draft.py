"""A program under construction. Each line runs in eager as it is added, so only valid ones stay.

Results are compared bit for bit unless they are `rounded`: they come from a sum that is inexact, or from a function
such as `exp`. Only smooth operators may take those, since one ulp could turn an `argmax` or a comparison.
"""

import re
from dataclasses import dataclass

import torch

from tests.fuzz.case import HEADER, names_in

FLOATS = [torch.float32] * 8 + [torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64] * 3 + [torch.int32] * 2 + [torch.int16, torch.int8, torch.uint8]
DTYPES = {"f": FLOATS, "i": INTEGERS, "b": [torch.bool]}
LARGEST = 2000  # keeps float16 from overflowing, and the tolerance tight


class Rejected(Exception):
    """The step does not suit the tensors at hand."""


def require(condition):
    if not condition:
        raise Rejected


@dataclass(frozen=True, eq=False)
class Variable:
    """It has a tensor for each call of the program, so each of its sizes is a tuple with one number for each."""

    name: str
    tensors: tuple

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return list(zip(*(x.shape for x in self.tensors), strict=True))

    @property
    def ndim(self):
        return self.tensors[0].ndim

    @property
    def dtype(self):
        return self.tensors[0].dtype

    @property
    def kind(self):
        return "f" if self.dtype.is_floating_point else "b" if self.dtype == torch.bool else "i"

    @property
    def storage(self):
        return self.tensors[0].untyped_storage()._cdata

    @property
    def finite(self):
        return all(x.isfinite().all() for x in self.tensors)

    @property
    def sums_exactly(self):
        """In any order and in its own dtype."""
        if self.kind != "f":
            return True
        units = [x.detach().double().nan_to_num(0, 0, 0).abs() * 16 for x in self.tensors]
        return all(x.equal(x.round()) and x.sum() * torch.finfo(self.dtype).eps < 0.5 for x in units)


class Draft:
    def __init__(self, random, sizes, most, grad, special):
        self.random, self.sizes, self.most, self.grad, self.special = random, sizes, most, grad, special
        self.calls = len(sizes[0])
        self.variables, self.inputs, self.lines, self.rounded = {}, {}, [], set()
        self.scope = {}
        exec(HEADER, self.scope)

    def attempt(self, step):
        """Whether the step could be added. If not, the draft is as it was, so a step mutates only as its last act."""
        before = dict(self.variables), dict(self.inputs), list(self.lines)
        try:
            step(self)
        except (Rejected, RuntimeError):  # eager may also refuse what a step asks about a tensor
            self.variables, self.inputs, self.lines = before
            return False
        return True

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def dim(self, x):
        return self.choice(x.ndim - 1, self.random.randrange(x.ndim))

    def fixed(self, number):
        return (number,) * self.calls

    def size(self):
        return self.random.choice(self.sizes)

    def is_rounded(self, x):
        return x.kind == "f" and x.storage in self.rounded

    def run(self, texts, mode=eval):
        try:
            return tuple(
                mode(text, self.scope, {name: self.variables[name].tensors[call] for name in names_in(text)})
                for call, text in enumerate(texts)
            )
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise Rejected from error

    def input(self, maker, *args, **options):
        """A new input. An argument that is a tuple, or a list of tuples, has a member for each call."""

        def spelled(argument, call):
            if isinstance(argument, list):
                return [size[call] for size in argument]
            return argument[call] if isinstance(argument, tuple) else argument

        keywords = "".join(f", {name}={value}" for name, value in options.items() if value)
        for call in range(self.calls):
            require(not isinstance(args[0], list) or torch.Size(spelled(args[0], call)).numel() <= self.most)
        seed = self.random.randrange(1000)
        texts = [
            f"{maker}({', '.join(str(spelled(each, call)) for each in args)}, seed={seed}{keywords})"
            for call in range(self.calls)
        ]
        made = Variable(f"x{len(self.inputs)}", self.run(texts))
        for x in made.tensors:
            x.requires_grad_(self.grad and made.kind == "f")
        self.inputs[made.name], self.variables[made.name] = texts, made
        self.rounded.discard(made.storage)
        return made

    def fresh(self, shape, dtype):
        odd = self.chance(0.4)
        return self.input(
            "data",
            list(shape),
            dtype,
            order=odd and len(shape) > 1 and self.random.sample(range(len(shape)), len(shape)),
            step=odd and self.choice(0, 0, 2, 3),
            offset=odd and self.choice(0, 1, 3, 4),
            tied=shape and self.chance(0.08) and (self.random.randrange(len(shape)), self.choice(0, 0, 1)),
            special=self.special and dtype.is_floating_point and self.chance(0.6),
        )

    def pick(self, kinds="fffi", ndim=1, exact=False):
        """Usually the latest variable that suits, so that programs are chains with a few branches."""
        suitable = [
            x
            for x in self.variables.values()
            if x.kind in kinds and x.ndim >= ndim and not (exact and self.is_rounded(x))
            if x.name not in self.inputs or self.inputs[x.name][0].startswith("data")
        ]
        if suitable and self.chance(0.95):
            return suitable[-1] if self.chance(0.6) else self.random.choice(suitable)
        shape = [self.size() for _ in range(max(ndim, self.choice(1, 2, 2, 2, 3, 3, 4)))]
        return self.fresh(shape, self.choice(*DTYPES[self.choice(*kinds)]))

    def like(self, shape, dtype=None, exact=False, broadcast=False):
        """A variable of this shape, or with `broadcast` maybe of one that broadcasts to it."""

        def fits(x):
            pairs = zip(x.shape[::-1], shape[::-1], strict=False)
            return (
                x.shape == shape or broadcast and x.ndim <= len(shape) and all(a == b or max(a) == 1 for a, b in pairs)
            )

        suitable = [
            x
            for x in self.variables.values()
            if fits(x) and dtype in (None, x.dtype) and not (exact and self.is_rounded(x))
        ]
        if suitable and self.chance(0.7):
            return self.random.choice(suitable)
        if broadcast and self.chance(0.5):
            shape = [self.choice(size, size, self.fixed(1)) for size in shape][self.random.randint(0, len(shape)) :]
        return self.fresh(shape, dtype or self.choice(*FLOATS, *INTEGERS[::3]))

    def let(self, text, rounded=False):
        made = Variable(f"v{len(self.lines)}", self.run([text] * self.calls))
        operands = [self.variables[name] for name in names_in(re.sub(r"\w+\.(size|stride|shape|device)", "", text))]
        require(all(x.numel() <= self.most and x.ndim <= 5 for x in made.tensors))
        require(all(min(size) >= 0 for size in made.shape))  # an empty `as_strided` lets a negative one by
        if made.kind == "f":
            require(made.finite or not self.grad)
            require(all((x.detach().nan_to_num(0, 0, 0).abs() <= LARGEST).all() for x in made.tensors))
        if made.storage not in [x.storage for x in operands]:
            self.rounded.discard(made.storage)  # a rejected tensor may have had this address
        if rounded or any(map(self.is_rounded, operands)):
            require(made.kind == "f")
            self.rounded.add(made.storage)
        self.variables[made.name] = made
        self.lines.append(f"{made} = {text}")
        return made

    def mutate(self, target, text, rounded=False):
        """`text` writes to `target`, which must neither overlap itself nor share a storage with what else is read."""
        others = [self.variables[name] for name in names_in(text) if name != target.name]
        require(target.storage not in [x.storage for x in others])
        for x in target.tensors:
            addresses = torch.arange(x.untyped_storage().nbytes() + 1).as_strided(x.shape, x.stride())
            require(len(addresses.unique()) == x.numel())
        for call, x in enumerate(target.tensors):  # a rehearsal, so that a refusal changes nothing
            require(not (x.requires_grad and (x if x._base is None else x._base).is_leaf))
            copies = {other.name: other.tensors[call].detach() for other in others} | {target.name: x.detach().clone()}
            try:
                exec(text, self.scope, copies)
            except (RuntimeError, IndexError) as error:
                raise Rejected from error
            require(target.kind != "f" or (copies[target.name].nan_to_num(0, 0, 0).abs() <= LARGEST).all())
        if rounded or any(map(self.is_rounded, others)):
            require(target.kind == "f")
            self.rounded.add(target.storage)
        self.run([text] * self.calls, exec)
        self.lines.append(text)
