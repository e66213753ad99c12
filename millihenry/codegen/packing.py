"""Packs a tuple of integers into fewer words that sort as it does, by giving each member just the bits of its range."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from millihenry.ir.bounds import bounds
from millihenry.ir.index.ranges import interval
from millihenry.ir.values import IndexValue, Value, apply, cast


class _Field(NamedTuple):
    value: Value
    low: int
    high: int

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()

    def zero(self, leads: bool) -> int:
        """The number that is stored as 0. The leading field of a word is signed, and the others are not."""
        half = 2**self.bits // 2
        return self.low if not leads else 0 if -half <= self.low and self.high < half else self.low + half


class Packing:
    """Members share a word up to `width` bits. One that is wider has a word to itself."""

    def __init__(self, members: Sequence[Value], width: int, index_dtype: torch.dtype) -> None:
        self.groups: list[list[_Field]] = []
        for member in members:
            (low, high), limits = (
                bounds(member),
                torch.iinfo(index_dtype if type(member) is IndexValue else member.dtype),
            )
            field = _Field(member, int(max(interval(low)[0], limits.min)), int(min(interval(high)[1], limits.max)))
            if self.groups and _bits(self.groups[-1]) + field.bits <= width:
                self.groups[-1].append(field)
            else:
                self.groups.append([field])
        self.words = [_word(group) for group in self.groups]

    def unpacked(self, words: Sequence[Value]) -> list[Value]:
        members = []
        for word, group in zip(words, self.groups, strict=True):
            for number, field in enumerate(group):
                part = apply("shift_right", word, shift) if (shift := _bits(group[number + 1 :])) else word
                part = part & 2**field.bits - 1 if number else part
                members.append(cast(part, field.value.dtype) + field.zero(not number))
        return members


def _bits(group: Sequence[_Field]) -> int:
    return sum(field.bits for field in group)


def _word(group: Sequence[_Field]) -> Value:
    dtype = torch.int32 if _bits(group) <= 32 else torch.int64
    word, *rest = (cast(field.value, dtype) - field.zero(field is group[0]) for field in group)
    for part, field in zip(rest, group[1:], strict=True):
        word = apply("shift_left", word, field.bits) | part
    return word
