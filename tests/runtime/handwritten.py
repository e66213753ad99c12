"""Small hand-written kernels, and artifacts that launch one."""

import textwrap

import torch

from millihenry.codegen.build import build
from millihenry.runtime.artifact import Artifact, Kernel, Parameter
from millihenry.runtime.executable import Executable

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
HOST = """
def run(args, stream):
    k0(stream, *args)
    args.clear()
"""


def kernel(signature, body, helpers="", **fields):
    """`signature` reads "x:*fp32 n:i32!", where "!" marks a multiple of 16."""
    pairs = [each.split(":") for each in signature.split()]
    parameters = tuple(Parameter(name, kind.rstrip("!"), kind.endswith("!")) for name, kind in pairs)
    head = f"@triton.jit\ndef example({', '.join(name for name, _ in pairs)}):\n"
    source = f"{IMPORTS}{textwrap.dedent(helpers)}\n{head}{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    return Kernel("example", source, parameters, warps=4, **fields)


def launch(kernel, programs, *arguments, device=DEVICE):
    Executable(Artifact(HOST, (kernel,)), torch.device(device), build)([programs, *arguments])


SCALE = kernel(
    "x:*fp32! y:*fp32! n:i32! factor:fp32",
    """
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + i, tl.load(x + i, i < n, eviction_policy="evict_first") * factor, i < n)
    """,
)
