"""Tensors as lowerings see them: a shape, and a function from an index to the value there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from millihenry.compiler.frontend.lower.strided import reshaper
from millihenry.ir.index.arithmetic import Guard, dense_strides, loops, minimum, normal, prod
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.index.ranges import at_most
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import Buffer, Value, cast, const, holds, index_value, load, needed, where

At: TypeAlias = tuple[Index, ...]
# A Python number, an index (for a SymInt) or a 0-d Tensor (for a SymFloat or SymBool).
Scalar: TypeAlias = Any


@dataclass(frozen=True)
class Meta:
    """What eager makes of a tensor. `place` is as for a `Buffer`."""

    shape: At
    dtype: torch.dtype
    strides: At
    place: str = ""

    @staticmethod
    def dense(shape: Sequence[Index], dtype: torch.dtype, order: Sequence[int] | None = None) -> Meta:
        return Meta(tuple(shape), dtype, dense_strides(shape, order))

    @staticmethod
    def number(dtype: torch.dtype) -> Meta:
        """A Python float or bool."""
        return Meta((), dtype, (), "python")


@dataclass(frozen=True, eq=False)
class Tensor:
    """Lazy: nothing is computed until a builder stores it. A lowering's arguments are buffers or views of them."""

    shape: At
    dtype: torch.dtype
    element: Callable[[At], Value]
    buffer: Buffer | None = None  # if each element is just a load, the buffer that it is loaded from
    whole: bool = False  # it is that buffer, dimension for dimension
    strides: At | None = None  # eager's, if the tensor is in the graph
    aliases: bool = False  # in eager, too, it shares the buffer's storage

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(normal, self.shape)))

    @staticmethod
    def of(buffer: Buffer, strides: At | None = None) -> Tensor:
        return Tensor(buffer.shape, buffer.dtype, lambda at: load(buffer, at), buffer, True, strides, True)

    @staticmethod
    def over(axes: Sequence[Axis], value: Value) -> Tensor:
        """With a dimension for each of these axes of the value."""
        shape = tuple(axis.extent for axis in axes)
        return Tensor(shape, value.dtype, lambda at: substitute(value, dict(zip(axes, at, strict=True))))

    @staticmethod
    def full(shape: Sequence[Index], value: Scalar | Value, dtype: torch.dtype) -> Tensor:
        element = scalar(value, dtype)
        return Tensor(tuple(shape), dtype, lambda at: element)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return prod(self.shape)

    @property
    def is_number(self) -> bool:
        """Whether it stands for a Python float or bool that is known only at run time."""
        return self.buffer is not None and self.buffer.place == "python"

    @property
    def order(self) -> list[int]:
        """The dimensions, outermost in eager's memory first. It rests on hints, so use it only for speed."""
        return sorted(range(self.ndim), key=lambda dim: -estimate(self.strides[dim]) if self.strides else dim)

    def dim(self, dim: int) -> int:
        """A dimension that may count from the end."""
        return dim % max(self.ndim, 1)

    def __getitem__(self, at: Sequence[Index]) -> Value:
        return self.element(tuple(at))

    def guarded(self, at: Sequence[Index], conditions: Guard, otherwise: Scalar | Value | None = None) -> Value:
        """The element where the guard holds, and only there need `at` be in range. Elsewhere it is `otherwise`."""
        if self.whole and self.buffer is not None:
            at = tuple(map(normal, at))
            inside = load(self.buffer, at, needed(conditions, self.buffer, at))
        else:
            axes = loops(self.shape, "g")
            inside = substitute(self[axes], dict(zip(axes, at, strict=True)), conditions)
        return inside if otherwise is None else where(holds(conditions), inside, scalar(otherwise, self.dtype))

    def reindex(self, shape: Sequence[Index], source: Callable[[At], Sequence[Index]]) -> Tensor:
        """The tensor whose element at `at` is this one's at `source(at)`."""
        return Tensor(tuple(shape), self.dtype, lambda at: self[source(at)], self.buffer)

    def broadcast(self, shape: Sequence[Index]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        new = len(shape) - self.ndim

        def source(position: Index, own: Index, wanted: Index) -> Index:
            if own == 1:
                return 0
            # A size such as (n + 2) // 3 may be 1 as the program runs.
            return position if own == wanted or at_most(2, own) else minimum(position, own - 1)

        return self.reindex(shape, lambda at: [*map(source, at[new:], self.shape, shape[new:])])

    def fitted(self, shape: Sequence[Index]) -> Tensor:
        """As for an assignment: broadcast, after dropping any leading dimensions of size 1 that the shape lacks."""
        return self.reshape(self.shape[max(self.ndim - len(shape), 0) :]).broadcast(shape)

    def permute(self, dims: Sequence[int]) -> Tensor:
        dims = [self.dim(dim) for dim in dims]
        inverse = [dims.index(dim) for dim in range(self.ndim)]
        return self.reindex([self.shape[dim] for dim in dims], lambda at: [at[dim] for dim in inverse])

    def reshape(self, shape: Sequence[Index]) -> Tensor:
        return self if tuple(shape) == self.shape else self.reindex(shape, reshaper(tuple(shape), self.shape))

    def map(self, function: Callable[[Value], Value], dtype: torch.dtype | None = None) -> Tensor:
        """`function` of each element, cast to `dtype`, or else to this tensor's."""
        result = dtype or self.dtype
        return Tensor(self.shape, result, lambda at: cast(function(self.element(at)), result))

    def evaluated(self) -> Tensor:
        """The same tensor, whose element function no longer calls those that it was made from."""
        axes = loops(self.shape, "e")
        return replace(self, element=Tensor.over(axes, self[axes]).element)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self if dtype == self.dtype else self.map(lambda value: value, dtype)


def scalar(number: Scalar | Value, dtype: torch.dtype) -> Value:
    if isinstance(number, bool | int | float):
        return const(number, dtype)
    if isinstance(number, Tensor):
        return cast(number[(0,) * number.ndim], dtype)
    return cast(number if isinstance(number, Value) else index_value(number), dtype)


def with_item(items: Sequence[Index], position: int, item: Index) -> At:
    """An index or a shape with one entry replaced."""
    return (*items[:position], item, *items[position + 1 :])


def without_item(items: Sequence[Index], position: int) -> At:
    return (*items[:position], *items[position + 1 :])
