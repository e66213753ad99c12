"""The disk cache: artifacts by key, private to their user and bounded in size. Nothing depends on its working."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import sympy
import torch

from millihenry.runtime import archive
from millihenry.runtime.artifact import Artifact
from millihenry.schedule.coefficients import COEFFICIENTS

DEFAULT_MEGABYTES = 1024
_UNIT = 1024  # bytes of entries for each byte of the tally
_OURS = re.compile(r"[0-9a-f]{64}\.(mh|\w+\.partial)")  # the folder may hold the user's files too
_WARNED: set[Path] = set()


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "millihenry")
    return Path(os.path.expanduser(os.environ.get("MILLIHENRY_CACHE_DIR") or default))


def limit() -> int:
    """In bytes. 0 means that the cache is off."""
    text = os.environ.get("MILLIHENRY_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        raise ValueError(f"MILLIHENRY_CACHE_MB must be a number of megabytes, or 0 for no cache, not {text!r}")
    return 0 if torch.compiler.config.force_disable_caches else int(float(text) * 2**20)


@functools.cache
def _code() -> dict[str, str]:
    """Identifies our source, and the libraries that shape a kernel. Triton is not imported for it."""
    triton = Path(importlib.util.find_spec("triton").origin).parent  # type: ignore[union-attr,arg-type]
    ours = [_digest(path.read_bytes()) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    compilers = sorted((path.name, path.stat().st_size) for path in triton.glob("_C/*.so"))
    return {
        "millihenry": _digest(repr((ours, COEFFICIENTS)).encode()),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "triton": _digest(repr(((triton / "__init__.py").read_bytes(), compilers)).encode()),
        "sympy": sympy.__version__,
        "Python": platform.python_version(),
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key(text: str) -> str:
    settings = sorted(item for item in os.environ.items() if re.match("TRITON_(?!CACHE|HOME)|.*LLVM_OPT", item[0]))
    return _digest(f"{_code()}{settings}{text}".encode(errors="surrogatepass"))


def load(key: str) -> tuple[Artifact, Any] | None:
    """What `store` was given, unless it is missing, damaged, or could have been written by another user."""
    path = folder() / f"{key}.mh"
    if entry := limit() and _decoded(key, _read(path)):
        with contextlib.suppress(OSError):
            os.utime(path)
    return entry or None


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            return file.read()
    return b""


def _decoded(key: str, data: bytes) -> tuple[Artifact, Any] | None:
    try:
        artifact, (own_key, code, details) = archive.decode(data)
    except (ValueError, TypeError):
        return None
    return (artifact, details) if (own_key, code) == (key, _code()) else None


def store(entries: Mapping[str, tuple[Artifact, Any]]) -> None:
    """Keeps each artifact with its JSON details."""
    if not entries or not limit():
        return
    home, encoded = folder(), {}
    for key, (artifact, details) in entries.items():
        with contextlib.suppress(archive.ArtifactError):  # too large to keep
            encoded[key] = archive.encode(artifact, [key, _code(), details])
    try:
        _add(home, encoded)
    except OSError as error:
        if home not in _WARNED:
            _WARNED.add(home)
            advice = "set MILLIHENRY_CACHE_DIR to another folder"
            warnings.warn(f"millihenry cannot write to its cache in {home} ({error.strerror}): {advice}", stacklevel=1)


def packed() -> tuple[bytes, int]:
    """One file of the entries that these versions can use, for another machine, and how many they are."""
    found = ((path.stem, _read(path)) for path in sorted(folder().glob("*.mh")) if _OURS.fullmatch(path.name))
    usable = {key: torch.frombuffer(bytearray(data), dtype=torch.uint8) for key, data in found if _decoded(key, data)}
    if not usable:
        raise ValueError(f"{folder()} holds nothing that these versions compiled: run the model first")
    return archive.encode(Artifact("", (), usable), {"cache": _code()}), len(usable)


def unpack(file: BinaryIO) -> int:
    """Adds every entry of what `packed` gave, or else raises and adds none. Gives how many they are."""
    bundle, details = archive.decode(file)
    if not (isinstance(details, dict) and isinstance(details.get("cache"), dict)):
        raise ValueError("it is an artifact, and not a saved cache")
    if others := [name for name, version in _code().items() if details["cache"].get(name) != version]:
        raise ValueError(f"it was saved with another version of {' and '.join(others)}, so nothing in it would be used")
    entries = {key: x.numpy().tobytes() for key, x in bundle.constants.items()}
    if not all(_OURS.fullmatch(f"{key}.mh") and _decoded(key, data) for key, data in entries.items()):
        raise ValueError("one of its entries is damaged")
    if (size := sum(map(len, entries.values()))) > _room():
        raise ValueError(
            f"it does not fit the cache: set MILLIHENRY_CACHE_MB to at least {size * 10 // 9 // 2**20 + 1}"
        )
    _add(folder(), entries)
    return len(entries)


def _room() -> int:
    """What trimming leaves."""
    return limit() * 9 // 10


def _add(home: Path, entries: Mapping[str, bytes]) -> None:
    """Adds all or none, and then drops the least recently used entries past the limit.

    The length of a tally file says how much has been written, so that the folder is seldom scanned. Processes append
    to it with no lock, and each scan sets it right.
    """
    home.mkdir(0o700, parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(home / f"millihenry-{os.geteuid()}.tally", flags, 0o600), "ab", buffering=0) as tally:
        is_new = not tally.tell()
        tally.write(bytes(sum(len(data) // _UNIT + 1 for data in entries.values())))
        _write(home, entries)
        if is_new or tally.tell() * _UNIT > limit():
            tally.truncate(_trim(home, _room()) // _UNIT + 1)


def _write(home: Path, entries: Mapping[str, bytes]) -> None:
    with contextlib.ExitStack() as undo:
        partials = {}
        for key, data in entries.items():
            descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", home)  # for this user alone
            undo.callback(Path(partial).unlink, missing_ok=True)
            with open(descriptor, "wb") as file:
                file.write(data)
            partials[home / f"{key}.mh"] = partial
        for path, partial in partials.items():
            if not path.exists():
                undo.callback(path.unlink, missing_ok=True)
            with contextlib.suppress(FileNotFoundError):  # another process has trimmed it away
                os.replace(partial, path)
        undo.pop_all()


def _trim(home: Path, room: int) -> int:
    """Gives the bytes that are left."""
    files, kept = [], 0
    for entry in os.scandir(home):
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(entry.name) and (status := entry.stat()).st_uid == os.geteuid():
                files.append((status.st_mtime_ns, status.st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if kept + size <= room:
            kept += size
        else:
            Path(path).unlink(missing_ok=True)
    return kept
