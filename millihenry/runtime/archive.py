"""An artifact as bytes: an uncompressed zip file that ends in its own checksum. docs/offline.md has the format."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from millihenry.runtime.artifact import Artifact, Binary, Build, Kernel, Parameter
from millihenry.runtime.layouts import conform
from millihenry.runtime.migrations import migrated

FORMAT, VERSION = "millihenry", 2
MAX_MEMBERS = 200_000
MAX_MEMBER_BYTES = 64 * 2**20  # of each but the weights
MAX_NESTING = 100  # of the manifest

MANIFEST, HOST, WEIGHTS = "manifest.json", "host.py", "weights.safetensors"
_DTYPES = {  # by their names in safetensors, whose reader of bytes knows fewer than its writer does
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64, "F4": torch.float4_e2m1fn_x2},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
_DIGITS = 64  # the zip file's comment: SHA-256 of every byte before it, in hexadecimal
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)', re.DOTALL)


class ArtifactError(ValueError):
    """A file is not an artifact that this version can read, or a program cannot be stored as one."""


def encode(artifact: Artifact, details: Any = None) -> bytes:
    """`details` is JSON data that `decode` gives back. The constants must be tensors. Equal input gives equal bytes."""
    members, tensors = dict[str, bytes](), dict[str, torch.Tensor]()
    manifest = {"format": FORMAT, "version": VERSION, "details": details, **_entry(artifact, "", members, tensors)}
    manifest["parts"] = [_entry(part, _folder(n), members, tensors) for n, part in enumerate(artifact.parts)]
    members[MANIFEST] = json.dumps(manifest).encode()
    with refusing("safetensors cannot store the weights"):
        members[WEIGHTS] = safetensors.torch.save(tensors)
    del tensors
    _check_sizes({name: len(data) for name, data in members.items()})
    _check_nesting(members[MANIFEST])
    return pack(members)


def _folder(part: int) -> str:
    return f"parts/{part}/"


def _entry(artifact: Artifact, folder: str, members: dict[str, bytes], tensors: dict[str, Any]) -> dict[str, Any]:
    """Adds one program's files and tensors, and gives what the manifest says of them."""
    members[folder + HOST], kernels = artifact.host.encode(), dict[Kernel, Any]()
    for number, kernel in enumerate(artifact.kernels):
        file = f"{folder}kernels/{number}_{kernel.name}.py"
        members[file] = kernel.source.encode()
        kernels[kernel] = dataclasses.asdict(kernel) | {"source": file, "binaries": []}
    for build, binary in sorted(artifact.binaries.items(), key=lambda item: (item[0].capability, item[0].aligned)):
        if build.kernel in kernels:
            file = f"binaries/{hashlib.sha256(binary.cubin).hexdigest()[:16]}.cubin"
            members[file] = binary.cubin
            entry = {"capability": build.capability, "aligned": build.aligned, **vars(binary)}
            kernels[build.kernel]["binaries"].append(entry | {"cubin": file})
    constants = {}
    for name, x in artifact.constants.items():
        check_storable(name, x)
        constants[name] = {"strides": x.stride(), "complex": x.is_complex()}
        x = x.detach().cpu().resolve_conj().resolve_neg()
        x = torch.view_as_real(x) if x.is_complex() else x
        tensors[folder + name] = x.clone(memory_format=torch.contiguous_format)
    return {"constants": constants, "kernels": list(kernels.values())}


def check_storable(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise ArtifactError(f"an artifact holds only tensors, and the constant {name} is a {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise ArtifactError(f"an artifact holds only dense tensors, and {name} is not one: store it densely")
    if x.dtype not in (*_DTYPES.values(), torch.complex32, torch.complex128):
        raise ArtifactError(f"an artifact cannot hold {name}, whose dtype is {x.dtype}: store a view of it as integers")


def read_tensors(data: bytes) -> dict[str, torch.Tensor]:
    """Those of a safetensors file."""
    tensors = {}
    for name, entry in safetensors.deserialize(data):
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if dtype == torch.float4_e2m1fn_x2 and shape:  # PyTorch counts pairs
            shape[-1] //= 2
        flat = (
            torch.frombuffer(entry["data"], dtype=dtype) if entry["data"] else torch.empty(0, dtype=dtype, device="cpu")
        )
        tensors[name] = flat.view(shape)
    return tensors


def pack(members: dict[str, bytes]) -> bytes:
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.comment = bytes(_DIGITS)
        for name in sorted(members, key=lambda name: (name != MANIFEST, name)):
            archive.writestr(zipfile.ZipInfo(name), members[name])  # dated 1980
    checksum = _checksum(output)
    output.write(checksum)
    return output.getvalue()


def decode(data: bytes | BinaryIO) -> tuple[Artifact, Any]:
    """The artifact, with its constants on the CPU, and its details. Nothing in it is executed."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    start = file.read(30 + len(MANIFEST))  # a zip file's first header, and the name that follows it
    if not b"PK\3\4".startswith(start[:4]) or not MANIFEST.encode().startswith(start[30:]):
        raise ArtifactError("this is not a millihenry artifact, or its start has been altered")
    with refusing("the artifact is truncated or altered"):
        archive = zipfile.ZipFile(file)
        manifest = _manifest(archive)
        _check_sizes({member.filename: member.file_size for member in archive.infolist()})
        packed = any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
        if packed or sum(member.compress_size for member in archive.infolist()) > file.seek(0, os.SEEK_END):
            raise ArtifactError("the artifact has been altered: its members are compressed or overlap")
        if _checksum(file) != file.read():
            raise ArtifactError("the artifact is corrupt or has been altered: its checksum does not match")
    with refusing("the artifact is malformed"):
        return _artifact(manifest, archive), manifest["details"]


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Read before all else, since a later version may have other limits, members and checksums."""
    member = archive.getinfo(MANIFEST)
    _check_sizes({MANIFEST: member.file_size})
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
        raise ArtifactError("the artifact has been altered: its manifest is compressed")
    with archive.open(member) as file:
        _check_nesting(text := file.read(member.file_size))
    manifest = json.loads(text)
    if manifest["format"] != FORMAT:
        raise ArtifactError("this is not a millihenry artifact")
    if manifest["version"] > VERSION:
        newer = f"the artifact is of version {manifest['version']}, newer than the {VERSION} that this one reads"
        raise ArtifactError(f"{newer}: upgrade millihenry")
    return manifest


def _artifact(manifest: dict[str, Any], archive: zipfile.ZipFile) -> Artifact:
    members = {name: archive.read(name) for name in set(archive.namelist())}
    tensors = read_tensors(members.pop(WEIGHTS))
    texts = {name: data.decode() for name, data in members.items() if name.endswith(".py")}
    texts[HOST] = migrated(manifest, texts[HOST])
    parts = tuple(_program(part, _folder(n), texts, members, tensors) for n, part in enumerate(manifest["parts"]))
    return dataclasses.replace(_program(manifest, "", texts, members, tensors), parts=parts)


def _program(
    manifest: dict[str, Any], folder: str, texts: dict[str, str], members: dict[str, bytes], tensors: dict[str, Any]
) -> Artifact:
    constants, kernels, binaries = {}, [], {}
    for name, entry in manifest["constants"].items():
        x = torch.view_as_complex(tensors[folder + name]) if entry["complex"] else tensors[folder + name]
        constants[name] = conform(x, tuple(entry["strides"]))
    for entry in manifest["kernels"]:
        held, entry["source"] = entry.pop("binaries"), texts[entry["source"]]
        entry["parameters"] = tuple(Parameter(**parameter) for parameter in entry["parameters"])
        kernels.append(Kernel(**entry))
        for each in held:
            build = Build(kernels[-1], int(each["capability"]), bool(each["aligned"]))
            maps = tuple(tuple(map(int, numbers)) for numbers in each["tensor_maps"])
            binaries[build] = Binary(members[each["cubin"]], int(each["shared_bytes"]), maps, int(each["spill_bytes"]))
    return Artifact(texts[folder + HOST], tuple(kernels), constants, binaries)


@contextlib.contextmanager
def refusing(fault: str) -> Iterator[None]:
    """Bad bytes fail in a different way in each library that reads them."""
    try:
        yield
    except (ArtifactError, MemoryError):
        raise
    except Exception as error:
        raise ArtifactError(f"{fault} ({type(error).__name__}: {str(error)[:200]})") from error


def _checksum(file: BinaryIO) -> bytes:
    """Of all but the file's last digits, at which it leaves the position."""
    digest, length = hashlib.sha256(), file.seek(0, os.SEEK_END) - _DIGITS
    file.seek(0)
    for start in range(0, length, 2**20):
        digest.update(file.read(min(2**20, length - start)))
    return digest.hexdigest().encode()


def _check_sizes(sizes: dict[str, int]) -> None:
    if len(sizes) > MAX_MEMBERS:
        raise ArtifactError(f"the artifact has more members than the limit of {MAX_MEMBERS}")
    for name, size in sizes.items():
        if size > MAX_MEMBER_BYTES and name != WEIGHTS:
            raise ArtifactError(f"the artifact's {name!r} is larger than the limit of {MAX_MEMBER_BYTES} bytes")


def _check_nesting(text: bytes) -> None:
    brackets = re.finditer(rb"[][{}]", _JSON_STRING.sub(b"", text))
    depths = itertools.accumulate(1 if bracket[0] in b"[{" else -1 for bracket in brackets)
    if any(depth > MAX_NESTING for depth in depths):
        raise ArtifactError(f"the artifact's manifest nests deeper than the limit of {MAX_NESTING}")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Whatever happens, the file holds either what it held or all of `data`."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device, such as /dev/null, must not be replaced
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
