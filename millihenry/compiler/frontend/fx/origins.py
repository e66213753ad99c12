"""Which of the user's operators and lines a node of an FX graph came from."""

import functools
import os
import re

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.rewrites import rng
from millihenry.ir.program import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n {4}(.*))?')
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, __file__.rpartition(f"compiler{os.sep}frontend")[0], "<")


def name_of(target: object) -> str:
    """Of an operator without its overload, or of a function or a method."""
    return getattr(target, "__name__", str(target)).partition(".")[0]


def origin_of(node: Node) -> Origin:
    target = node.target
    if isinstance(target, torch_private.OpOverload) or target is rng.seeded:
        target = node.meta.get("original_aten") or target  # what it was decomposed from
    return Origin(name_of(target), _user_line(node.meta.get("stack_trace") or ""))


def entry_of(module: GraphModule) -> str:
    """The user's line behind a graph's first operator: "model.py:41"."""
    lines = (origin_of(node).line for node in module.graph.nodes if node.op.startswith("call"))
    return next(filter(None, lines), "no source").partition(": ")[0]


@functools.lru_cache(maxsize=4096)
def _user_line(trace: str) -> str:
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)] or frames
    if not frames:
        return ""
    path, number, text = frames[-1]
    return f"{os.path.basename(path)}:{number}: {text.strip()}".rstrip(": ")
