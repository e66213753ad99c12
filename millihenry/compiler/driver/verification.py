"""The `verify` option: runs the program as each pass left it in the reference interpreter, on real arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.compiler.driver.diagnostics import CompilerError
from millihenry.ir.interpreter import interpret
from millihenry.ir.program import Program, operands_in
from millihenry.ir.values import Buffer
from millihenry.runtime.host import operator
from millihenry.runtime.layouts import with_own_storage
from millihenry.runtime.torch_private import without_autocast

ULPS = 4  # passes reorder sums, which is allowed to matter as much as this many ulps in the inputs do

Results = dict[str, Any]


def private_copy(x: Any) -> Any:
    """With its own storage, in the same place within it."""
    return with_own_storage(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else x


def check_results(stages: Sequence[tuple[str, Program]], args: Sequence[Any], device: torch.device) -> None:
    """Raises for the first stage whose results are not the first's. Neither `args` nor the random state changes."""

    def run(program: Program, prepare: Callable[[Any], Any] = private_copy) -> Results:
        given = list(map(prepare, args))
        with torch.random.fork_rng([device] * (device.type == "cuda")), without_autocast():
            outputs = interpret(program, given, operator, device)
        results = {f"output {n}": x for n, x in enumerate(operands_in(tuple(outputs)))}
        pairs = zip(first.inputs, given, strict=True)
        return results | {f"the input {x.name}": after for x, after in pairs if isinstance(x, Buffer)}

    @functools.cache
    def jittered() -> Results:
        try:
            return run(first, _jitter)
        except IndexError:
            return expected

    first = before = stages[0][1]
    expected = run(first)
    for name, program in stages[1:]:
        if program is not before:
            try:
                results = run(before := program)
            except (ValueError, IndexError, TypeError) as error:
                raise CompilerError(f"the pass {name} changes a result: the program now fails with: {error}") from error
            for key in expected | results:
                got, want = results.get(key), expected.get(key)
                if (how := _difference(got, want, want)) and _difference(got, want, jittered().get(key)):
                    raise CompilerError(f"the pass {name} changes a result: {key} {how}")


def _jitter(x: Any) -> Any:
    x = private_copy(x)
    if isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided:
        whole = x.new_empty(0).set_(x.untyped_storage())
        signs = torch.randint(2, whole.shape, generator=torch.Generator().manual_seed(0)).to(x.device) * 2.0 - 1
        whole.copy_(whole.double() * (1 + signs.double() * torch.finfo(x.dtype).eps))
    return x


def _difference(got: Any, want: Any, nearby: Any) -> str | None:
    """`nearby` is what `want` becomes when the inputs move by one ulp."""
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        differs = isinstance(want, torch.Tensor | int | None) and (type(got) is not type(want) or got != want)
        return f"is {got!r:.80}, not {want!r:.80}" if differs else None
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{[*got.shape]}, not {want.dtype}{[*want.shape]}"
    if want.layout != torch.strided or not want.numel():
        return None
    wrong = got != want
    if want.is_floating_point() or want.is_complex():
        wide, epsilon = torch.complex128 if want.is_complex() else torch.float64, torch.finfo(want.dtype).eps
        got, want, nearby = (x.to(wide) for x in (got, want, nearby if nearby.shape == want.shape else want))
        noise = (epsilon * want.abs() + (nearby - want).abs()).nan_to_num(0, 0, 0).max()
        wrong &= ~((got - want).abs() <= ULPS * noise) & ~(got.isnan() & want.isnan())
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"has {got[at].item()} at {[*at]}, where it had {want[at].item()}"
