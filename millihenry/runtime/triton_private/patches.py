"""Replacing parts of Triton, as it does itself in order to interpret.

A replacement holds for the whole process. So one lock covers both the interpreter and the compiler's Python front end,
and every replacement is undone before the lock is released.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic

Patch = tuple[Any, str, Any]  # an owner, the name of its attribute, and the value to put there

LOCK = threading.RLock()
_ABSENT = object()


@contextlib.contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    with LOCK:
        saved = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
        try:
            for patch in patches:
                setattr(*patch)
            yield
        finally:
            for owner, name, value in saved:
                if value is not _ABSENT:
                    setattr(owner, name, value)
                elif name in vars(owner):
                    delattr(owner, name)


# Signed zeros, for the compiler and the interpreter alike: Triton reads -0.0 as 0.0, and 3.6 reads -x as 0 - x.


def _minus(semantic: Any, x: Any, usual: Any = TritonSemantic.minus) -> Any:
    return semantic.mul(x, -1.0, False) if x.dtype.is_floating() else usual(semantic, x)


def _constant(semantic: Any, value: Any, dtype: Any, usual: Any = TritonSemantic.scalar_constant) -> Any:
    if isinstance(value, float) and value == 0 and math.copysign(1, value) < 0 and dtype.is_standard_floating():
        return tl.tensor(getattr(semantic.builder, f"get_{dtype.name}")(value), dtype)
    return usual(semantic, value, dtype)


SIGNED_ZEROS: list[Patch] = [(TritonSemantic, "minus", _minus), (TritonSemantic, "scalar_constant", _constant)]
