"""What compilation ends in: kernels, their binaries, and the host program that launches them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as Triton spells it: "*fp32", "*i1", "i32", "i64", "fp32", "fp64", "tensordesc<bf16[128,64]>"
    multiple_of_16: bool = False  # assumed of the address or value; checked at each launch


@dataclass(frozen=True)
class Kernel:
    """A Triton module that defines the function `name`, launched on a one-dimensional grid."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    warps: int
    asserts: bool = False  # holds device asserts, which Triton keeps only in a debug build
    generic: bool = False  # serves only unusual sizes, so its binary can wait until it is first launched
    overlaps: bool = False  # may start before the earlier kernels end, and waits for them itself


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    shared_bytes: int
    tensor_maps: tuple[tuple[int, ...], ...] = ()  # for each descriptor: its swizzle, then the box that one copy moves
    spill_bytes: int = 0


@dataclass(frozen=True)
class Build:
    """Names one binary of a kernel."""

    kernel: Kernel
    capability: int  # 90 for sm_90
    aligned: bool  # built to rely on each parameter's `multiple_of_16`


@dataclass
class Artifact:
    """`host` is Python source that defines `run(args, stream)`; it launches `kernels[n]` by the name `k<n>`."""

    host: str
    kernels: tuple[Kernel, ...]
    constants: dict[str, Any] = field(default_factory=dict)  # tensors and opaque objects that `host` names
    binaries: dict[Build, Binary] = field(default_factory=dict)
    parts: tuple["Artifact", ...] = ()  # further programs, which are stored in the same file
