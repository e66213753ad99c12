"""What is supported: the versions of PyTorch and Triton whose private names we know, and NVIDIA's GPUs."""

import re

import torch

SUPPORTED = {"torch": ((2, 11), (2, 14)), "triton": ((3, 6), (3, 8))}
OLDEST_GPU = 80
TARGETS = {f"sm_{capability}": capability for capability in (80, 86, 87, 89, 90, 100, 120)}  # of an export


def check(library: str, version: str) -> None:
    oldest, newest = SUPPORTED[library]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        first, last = (f"{major}.{minor}" for major, minor in (oldest, newest))
        raise ImportError(
            f"millihenry works with {library} {first} to {last}, but {version} is installed: "
            f"pip install '{library}>={first},<{newest[0]}.{newest[1] + 1}'"
        )


def capability(gpu: torch.device | int) -> int:
    """90 for sm_90."""
    if torch.version.hip:  # which calls its devices "cuda" too
        raise RuntimeError("millihenry builds kernels only for NVIDIA's GPUs, and this PyTorch is built for ROCm")
    major, minor = torch.cuda.get_device_capability(gpu)
    if 10 * major + minor < OLDEST_GPU:
        raise RuntimeError(
            f"millihenry needs a GPU of sm_{OLDEST_GPU} (Ampere) or later, and this one is sm_{major}{minor}: "
            "use a newer GPU, or run the model in eager mode"
        )
    return 10 * major + minor
