"""Turns `self.buffer = value` in a submodule into a write to the buffer. Tracing keeps only the root module's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from millihenry.compiler.frontend.torch_private import pytree


@contextlib.contextmanager
def keeping_assignments(root: torch.nn.Module) -> Iterator[None]:
    before: dict[str, torch.Tensor] = {}

    def note(*_: Any) -> None:
        before.update((name, x) for name, x in root.named_buffers(remove_duplicate=False) if "." in name)

    def write_back(_: Any, args: Any, result: Any) -> Any:
        after = dict(root.named_buffers(remove_duplicate=False))
        assigned = {name: x for name, x in before.items() if after.get(name) is not x}
        if not assigned:
            return result
        for name, old in assigned.items():
            if (new := after.get(name)) is None or (new.dtype, new.shape) != (old.dtype, old.shape):
                raise ValueError(f"the model gives the buffer {name} another shape or dtype, which an artifact cannot")
            if any(x is old and after.get(other) is not new for other, x in before.items()):
                raise ValueError(f"the model assigns to the buffer {name}, which also has another name: clone one")
        # Whatever shows an old value must not see the write.
        storages = {id(x.untyped_storage()) for x in assigned.values()}
        result, values = pytree.tree_map_only(
            torch.Tensor,
            lambda x: x.clone() if id(x.untyped_storage()) in storages else x,
            (result, [after[name] for name in assigned]),
        )
        for old, new in zip(assigned.values(), values, strict=True):
            old.copy_(new)
        return result

    with root.register_forward_pre_hook(note, prepend=True), root.register_forward_hook(write_back):
        yield
