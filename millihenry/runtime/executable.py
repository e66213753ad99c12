"""Makes an artifact callable on one device."""

from collections.abc import Callable
from typing import Any

import torch

from millihenry.runtime import torch_private
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.runtime.host import host_names
from millihenry.runtime.source import execute
from millihenry.runtime.torch_private import is_autocasting, set_grad_enabled


class Executable:
    """Call it with one list of arguments, which the host program clears so that it can free them early.

    A call records no autograd history and ignores autocast. `build` makes the binaries that the artifact lacks.
    """

    def __init__(
        self, artifact: Artifact, device: torch.device, build: Callable[[Build], Binary] | None = None
    ) -> None:
        self.artifact = artifact
        # Imported late: running on a GPU must not load Triton, nor running on a CPU need CUDA.
        if device.type == "cuda":
            from millihenry.runtime import cuda

            gpu = cuda.gpu(torch.cuda.current_device() if device.index is None else device.index)
            device = torch.device("cuda", gpu.index)
            launchers = [cuda.launcher(kernel, gpu, _binaries(artifact, build)) for kernel in artifact.kernels]
            self._enter = gpu.call
        elif device.type == "cpu":
            from millihenry.runtime import cpu

            launchers = [cpu.launcher(kernel) for kernel in artifact.kernels]
            self._enter = lambda run, args: run(args, 0)
        else:
            raise ValueError(f"millihenry runs on CUDA and CPU tensors, not on {device}")
        self.device = device
        names = {**artifact.constants, **host_names(device), **{f"k{n}": each for n, each in enumerate(launchers)}}
        self._run = execute(artifact.host, "host", names)["run"]

    def __call__(self, args: list[Any]) -> Any:
        if is_autocasting():
            with torch.no_grad(), torch_private.without_autocast():
                return self._enter(self._run, args)
        if not torch.is_grad_enabled():
            return self._enter(self._run, args)
        try:
            set_grad_enabled(False)
            return self._enter(self._run, args)
        finally:
            set_grad_enabled(True)


def _binaries(artifact: Artifact, build: Callable[[Build], Binary] | None) -> Callable[[Build], Binary]:
    def binary(wanted: Build) -> Binary:
        if wanted not in artifact.binaries:
            if build is None:
                held = sorted({f"sm_{each.capability}" for each in artifact.binaries})
                raise RuntimeError(
                    f"this artifact has no binary of {wanted.kernel.name} for sm_{wanted.capability}"
                    f"{'' if wanted.aligned else ' with unaligned arguments'} (it has {', '.join(held) or 'none'})"
                    f": compile it again with the target sm_{wanted.capability}"
                )
            artifact.binaries[wanted] = build(wanted)
        return artifact.binaries[wanted]

    return binary
