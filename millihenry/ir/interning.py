"""Hash-consing: equal fields give the same object, so comparing and memoising cost one pointer."""

import functools
import threading
import weakref
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import sympy

Result = TypeVar("Result")

_LIVE: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()
_MEMOS: list[Any] = []
KEPT = 1 << 16  # results in one memo, and between compilations in all of them


def memoised(function: Callable[..., Result], typed: bool = False) -> "functools._lru_cache_wrapper[Result]":
    _MEMOS.append(memo := functools.lru_cache(KEPT, typed)(function))
    return memo


def trim_memos() -> None:
    """For the end of a compilation. A memo keeps its arguments alive, and those are whole nests."""
    if sum(memo.cache_info().currsize for memo in _MEMOS) > KEPT:
        for memo in _MEMOS:
            memo.cache_clear()


class Interning(type):
    """Metaclass. Instances take positional fields, and get a `key` that orders them alike in every process."""

    def __call__(cls, *fields: Any) -> Any:
        identity = (cls, *fields)
        found = _LIVE.get(identity)
        if found is None:
            made = cls.__new__(cls)  # type: ignore[call-overload]
            made.key = _fingerprint((cls.__name__, *fields))
            made.__init__(*fields)
            with _LOCK:
                found = _LIVE.setdefault(identity, made)
        return found


def _fingerprint(field: Any) -> int:
    kind = type(field)
    if isinstance(kind, Interning):
        return field.key
    if kind is int:
        return 2 * field  # Python hashes -1 and -2 alike
    if kind is tuple:
        return hash(tuple(map(_fingerprint, field)))
    return _spelled_fingerprint(field)


@functools.partial(memoised, typed=True)
def _spelled_fingerprint(field: Any) -> int:
    if isinstance(field, sympy.Basic) and field.args:
        return _fingerprint((type(field).__name__, *field.args))
    return zlib.crc32(str(field).encode(errors="surrogatepass"))
