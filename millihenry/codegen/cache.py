"""The disk cache: artifacts by key, private to their user and bounded in size. Nothing depends on its working."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy
import torch

from millihenry.runtime import archive
from millihenry.runtime.artifact import Artifact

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
def _code() -> str:
    """A digest of our source, and of the libraries that shape a kernel. Triton is not imported for it."""
    triton = Path(importlib.util.find_spec("triton").origin).parent  # type: ignore[union-attr,arg-type]
    sources = [*sorted(Path(__file__).parents[1].rglob("*.py")), triton / "__init__.py"]
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources]
    compilers = sorted((path.name, path.stat().st_size) for path in triton.glob("_C/*.so"))
    return repr((digests, compilers, torch.__version__, torch.version.git_version, sympy.__version__, sys.version))


def key(text: str) -> str:
    settings = sorted(item for item in os.environ.items() if re.match("TRITON_(?!CACHE|HOME)|.*LLVM_OPT", item[0]))
    return hashlib.sha256(f"{_code()}{settings}{text}".encode(errors="surrogatepass")).hexdigest()


def load(key: str) -> tuple[Artifact, Any] | None:
    """What `store` was given, unless it is missing, damaged, or could have been written by another user."""
    path = folder() / f"{key}.mh"
    if not limit():
        return None
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            artifact, (own_key, details) = archive.decode(file)
    except (OSError, ValueError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return (artifact, details) if own_key == key else None


def store(entries: Mapping[str, tuple[Artifact, Any]]) -> None:
    """Keeps each artifact with its JSON details, and then drops the least recently used ones past the limit.

    The length of a tally file says how much has been written, so that the folder is seldom scanned. Processes append
    to it with no lock, and each scan sets it right.
    """
    home = folder()
    if not entries or not limit():
        return
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(home / f"millihenry-{os.geteuid()}.tally", flags, 0o600), "ab", buffering=0) as tally:
            is_new = not tally.tell()
            for key, (artifact, details) in entries.items():
                with contextlib.suppress(archive.ArtifactError):  # too large to keep
                    data = archive.encode(artifact, [key, details])
                    tally.write(bytes(len(data) // _UNIT + 1))
                    _write(home, key, data)
            if is_new or tally.tell() * _UNIT > limit():
                tally.truncate(_trim(home, limit() * 9 // 10) // _UNIT + 1)
    except OSError as error:
        if home not in _WARNED:
            _WARNED.add(home)
            advice = "set MILLIHENRY_CACHE_DIR to another folder"
            warnings.warn(f"millihenry cannot write to its cache in {home} ({error.strerror}): {advice}", stacklevel=1)


def _write(home: Path, key: str, data: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", home)  # for this user alone
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):  # another process has trimmed it away
            os.replace(partial, home / f"{key}.mh")
    finally:
        Path(partial).unlink(missing_ok=True)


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
