"""What an exported program expects of its caller. An artifact stores it as JSON data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from millihenry.runtime import trees

Formula = str  # a Python expression over the sizes' names


@dataclass(frozen=True)
class Input:
    """A tensor, or else an integer, which has no dtype and its value as its one dimension."""

    name: str
    dtype: str | None
    shape: list[Formula]
    strides: list[Formula]


@dataclass(frozen=True)
class Dimension:
    """A dynamic size. `scale * size + offset` is a dimension or a stride of the input at `position`."""

    name: str
    position: int
    is_stride: bool
    dim: int
    scale: Formula
    offset: Formula
    low: int | None
    high: int | None


@dataclass(frozen=True)
class Interface:
    positional: list[str]  # the names that positional arguments take, in order
    arguments: dict[str, trees.Tree]
    result: trees.Tree
    inputs: list[Input]  # the arguments' leaves
    state: list[str]  # the weights and buffers that the host program takes after those
    mutated: list[int]  # positions among both
    on_host: list[str]  # the inputs and constants that stay on the CPU
    dimensions: list[Dimension]
    conditions: list[Formula]  # that tracing assumed
    operators: list[str]
    defaults: dict[str, Any]  # of the model's parameters, where they are plain constants
    usage: dict[str, Any]  # the fields of a `cuda_graphs.Usage`
    derived: list[str]  # what the host program takes last: tensors that are computed from weights alone
    sources: list[str]  # those weights

    @property
    def written_state(self) -> list[str]:
        return [self.state[position - len(self.inputs)] for position in self.mutated if position >= len(self.inputs)]

    @staticmethod
    def from_json(data: dict[str, Any]) -> Interface:
        inputs, dimensions = [Input(**x) for x in data["inputs"]], [Dimension(**x) for x in data["dimensions"]]
        return replace(Interface(**data), inputs=inputs, dimensions=dimensions)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.positional, args, strict=False)) | kwargs
        is_bound = len(given) == len(args) + len(kwargs)
        if given.keys() != self.arguments.keys():
            given = self._with_defaults(given)
        if not is_bound or given.keys() != self.arguments.keys():
            got = f"{len(args)} by position" + (f" and {', '.join(kwargs)} by name" if kwargs else "")
            raise TypeError(f"the model was exported with the arguments ({', '.join(self.arguments)}), but got {got}")
        leaves: list[Any] = []
        for name, tree in self.arguments.items():
            trees.gather(tree, given[name], name, leaves)
        return leaves

    def _with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Giving a default is the same as leaving it out, whichever was done at export."""
        return {
            name: x
            for name, x in (self.defaults | given).items()
            if name in self.arguments or name not in self.defaults or repr(x) != repr(self.defaults[name])
        }

    def strides(self, seen: Sequence[tuple[str | None, Sequence[int], Sequence[int]]]) -> list[tuple[int, ...]]:
        """Checks each input's dtype, shape and strides, and gives the strides that the program needs of it."""
        sizes: dict[str, Any] = {"math": math, "torch": torch}

        def value(formula: Formula) -> Any:
            return eval(formula, sizes)

        def label(size: Dimension) -> str:
            source = self.inputs[size.position]
            return f"{'stride' if size.is_stride else 'dimension'} {size.dim} of " * bool(source.dtype) + source.name

        for wanted, (dtype, shape, _) in zip(self.inputs, seen, strict=True):
            if dtype != wanted.dtype:
                raise ValueError(f"{wanted.name} must be {_kind(wanted.dtype)}, not {_kind(dtype)}")
            if len(shape) != len(wanted.shape):
                raise ValueError(f"{wanted.name} must have {len(wanted.shape)} dimensions, not the shape {[*shape]}")
        for size in self.dimensions:
            _, shape, strides = seen[size.position]
            found, scale, offset = (
                (strides if size.is_stride else shape)[size.dim],
                value(size.scale),
                value(size.offset),
            )
            if size.is_stride and size.low == size.high == 0:
                if found != offset and shape[size.dim] > 1 and 0 not in shape:
                    wrong = f"{label(size)} is {found}, and the model reads it through as_strided"
                    raise ValueError(f"{wrong}, which was compiled for {offset}: give a copy with that layout")
                continue
            ends = (-math.inf if size.low is None else size.low, math.inf if size.high is None else size.high)
            low, high = sorted(scale * end + offset for end in ends)
            if not low <= found <= high or (found - offset) % scale:
                steps = f", in steps of {abs(scale)}" * (abs(scale) != 1)
                raise ValueError(f"{label(size)} is {found}, out of its exported range of {low} to {high}{steps}")
            sizes[size.name] = (found - offset) // scale
        for wanted, (_, shape, _) in zip(self.inputs, seen, strict=True):
            if (expected := [*map(value, wanted.shape)]) != [*shape]:
                raise ValueError(f"{wanted.name} must have the shape {expected}, not {[*shape]}")
        for condition in self.conditions:
            if not value(condition):
                lengths = (size for size in self.dimensions if not size.is_stride)
                where = ", ".join(f"{size.name} = {sizes[size.name]} from {label(size)}" for size in lengths)
                raise ValueError(
                    f"the model was exported for shapes with {condition}, but got {where}. It does something else for "
                    "those, so export it again with an example that has them, as static sizes"
                )
        return [tuple(map(value, wanted.strides)) for wanted in self.inputs]


def _kind(dtype: str | None) -> str:
    return "an integer" if dtype is None else f"a tensor of dtype {dtype}"
