"""Hash-consing: equal fields give the same object, so comparing and memoising cost one pointer."""

import functools
import threading
import weakref
import zlib
from typing import Any

import sympy

_LIVE: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()

memoised = functools.lru_cache(maxsize=1 << 16)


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


@functools.lru_cache(maxsize=1 << 16, typed=True)
def _spelled_fingerprint(field: Any) -> int:
    if isinstance(field, sympy.Basic) and field.args:
        return _fingerprint((type(field).__name__, *field.args))
    return zlib.crc32(str(field).encode(errors="surrogatepass"))
