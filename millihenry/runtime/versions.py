"""The versions of PyTorch and Triton whose private names are known to be as we use them."""

import re

SUPPORTED = {"torch": ((2, 11), (2, 14)), "triton": ((3, 6), (3, 8))}


def check(library: str, version: str) -> None:
    oldest, newest = SUPPORTED[library]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        first, last = (f"{major}.{minor}" for major, minor in (oldest, newest))
        raise ImportError(
            f"millihenry works with {library} {first} to {last}, but {version} is installed: "
            f"pip install '{library}>={first},<{newest[0]}.{newest[1] + 1}'"
        )
