"""Brings an older artifact up to the current version, as it is read."""

import ast
import re
from typing import Any

_PRODUCT = re.compile(r"^(\w+) = product\(torch\.\w+, (.*)\)$", re.MULTILINE)


def migrated(manifest: dict[str, Any], host: str) -> str:
    """Changes the manifest in place, and returns the host program."""
    if manifest["version"] == 1:
        host = _without_products(host)
        for kernel in manifest["kernels"]:
            kernel["generic"] = kernel.pop("rare")
            for binary in kernel["binaries"]:
                binary.update(tensor_maps=[], spill_bytes=0)
        interface = manifest["details"]
        obstacle = "a file of version 1 does not say whether recording is safe: export the model again"
        usage = {"obstacle": obstacle, "tensors": [], "varying": [], "in_place": []}
        manifest["parts"], manifest["details"] = (
            [],
            {
                "methods": {"forward": interface | {"usage": usage, "derived": [], "sources": []}},
                "keys": {name.partition(".")[2]: name for name in interface["state"]},
            },
        )
    return host


def _without_products(host: str) -> str:
    """Version 1 had a host function of its own for small matmuls: `product(dtype, left, right, biased)`."""
    for found in _PRODUCT.finditer(host):
        name, (left, right, biased) = found[1], ast.literal_eval(found[2])
        multiply = f"operator('aten.{'addmm' if biased else 'mm'}.default')"
        function = f"lambda a, b, *bias, multiply={multiply}: multiply(*bias, view(a, *{left}), view(b, *{right}))"
        host = host.replace(found[0], f"{name} = {function}", 1)
        host = re.sub(rf"^( +\w+ = {name})\.run\(stream, ", r"\1(", host, flags=re.MULTILINE)
    return host
