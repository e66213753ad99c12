"""Branches and loops over compiled bodies. A body takes its arguments by position, and returns a tuple."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.runtime.layouts import conform

Body = Callable[..., tuple[Any, ...]]
Values = Sequence[Any]


def _like(values: Values, models: Values) -> list[Any]:
    """With the models' strides, which are the ones that the body was compiled for."""
    pairs = zip(values, models, strict=True)
    return [conform(x, model.stride()) if isinstance(x, torch.Tensor) else x for x, model in pairs]


def _fresh(values: Values) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in values]


def cond(predicate: Any, then: Body, otherwise: Body, operands: Values) -> tuple[Any, ...]:
    return (then if predicate else otherwise)(*operands)


def while_loop(test: Body, body: Body, initial: Values, extras: Values, stacked: bool) -> tuple[Any, ...]:
    """The last state. If `stacked`, the state after each step instead, or the initial one if there was no step."""
    state, history = initial, list[Values]()
    while test(*state, *extras)[0]:
        state = _like(body(*state, *extras), initial)
        if stacked:
            history.append(state)
    if stacked:
        return tuple(map(torch.stack, zip(*history or [initial], strict=True)))
    return tuple(_fresh(state) if state is initial else state)


def for_loop(body: Body, count: int, *arguments: Any) -> None:
    """The body takes the step's number first, and leaves its results in those of its arguments that it updates."""
    for number in range(count):
        body(number, *arguments)


def scan(body: Body, initial: Values, xs: Values, extras: Values, blanks: Values) -> tuple[Any, ...]:
    """The last state, and each of the body's other results stacked. `blanks` has the (shape, dtype) of those."""
    state, history = initial, []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        results = body(*state, *slices, *extras)
        state = _like(results[: len(initial)], initial)
        history.append(results[len(initial) :])
    if not history:
        return *_fresh(initial), *(blank and xs[0].new_empty(blank[0], dtype=blank[1]) for blank in blanks)
    return *state, *(None if column[0] is None else torch.stack(column) for column in zip(*history, strict=True))


def accumulate(combine: Body, xs: Values, extras: Values) -> tuple[Any, ...]:
    """An associative scan, one element at a time. The earlier and the later operands have the same strides."""
    history: list[Values] = []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        history.append(_like(combine(*history[-1], *slices, *extras), slices) if history else slices)
    return tuple(map(torch.stack, zip(*history, strict=True)) if history else _fresh(xs))


FUNCTIONS = {f"millihenry.{each.__name__}": each for each in (cond, while_loop, for_loop, scan, accumulate)}
