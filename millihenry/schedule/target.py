"""The GPU that a program is planned for."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from millihenry.ir.program import Program
from millihenry.runtime import versions

# For each architecture, its commonest GPU: SMs; shared KiB for a block; L2 in MiB; GB/s of a copy; the TFLOP/s of a
# large half-precision matmul; and 10^12 scalar instructions a second. The H100's copy and matmul are measured. Other
# rates are nine tenths of the maker's figure for memory, and seven tenths for arithmetic.
_GPUS = {
    80: (108, 163, 40, 1830, 220, 7),  # A100
    86: (84, 99, 6, 630, 105, 13),  # A40
    87: (16, 163, 4, 180, 30, 2),  # Jetson AGX Orin
    89: (142, 99, 96, 780, 250, 32),  # L40S
    90: (132, 227, 50, 3000, 720, 24),  # H100
    100: (148, 227, 126, 7200, 1570, 26),  # B200
    120: (170, 99, 96, 1610, 150, 37),  # RTX 5090
}


@dataclass(frozen=True)
class Target:
    """Any values give right results: small ones send small tensors down the schedules that are meant for large ones.

    A quantity that is left out is that of the architecture's usual GPU, scaled by `processors` and `block`.
    """

    processors: int = 132  # SMs
    block: int = 1024  # the least elements that are worth a program, or an iteration of its loop
    row: int = 32768  # the most float32 values that one program keeps in registers
    _: KW_ONLY
    capability: int = 90
    registers: int = 64 * 1024  # of an SM
    shared_bytes: int = 0  # the most that one program can have
    l2_bytes: int = 0
    bandwidth: float = 0  # bytes a second
    tensor_rate: float = 0  # half-precision FLOPs a second; TF32 has half of it, and 8-bit operands twice as much
    scalar_rate: float = 0  # instructions a second
    launch_seconds: float = 2e-6

    def __post_init__(self) -> None:
        if not all(type(number) is int and number > 0 for number in (self.processors, self.block, self.row)):
            raise ValueError(f"a target takes three positive integers, not {self.processors, self.block, self.row}")
        if not all(type(x) in (int, float) and x >= 0 for x in vars(self).values()) or self.capability < min(_GPUS):
            raise ValueError(f"a target's quantities are numbers from 0 on, and its capability at least 80: {self}")
        block = 1 << (self.block.bit_length() - 1)  # Triton's blocks are powers of two
        processors, shared, l2, bandwidth, tensor, scalar = _usual_gpu(self.capability)
        scale = self.processors * block / (processors * 1024)
        usual = {
            "shared_bytes": shared << 10,
            "l2_bytes": int(scale * (l2 << 20)),
            "bandwidth": scale * bandwidth * 1e9,
        }
        usual |= {"tensor_rate": scale * tensor * 1e12, "scalar_rate": scale * scalar * 1e12}
        vars(self).update({name: getattr(self, name) or value for name, value in usual.items()}, block=block)

    @staticmethod
    def of_architecture(capability: int) -> Target:
        return Target(_usual_gpu(capability)[0], capability=capability)

    @staticmethod
    def of_device(device: torch.device) -> Target:
        """Without a GPU, an H100."""
        if device.type != "cuda":
            return Target()
        capability = versions.capability(device)
        gpu: Any = torch.cuda.get_device_properties(device)
        usual = Target(gpu.multi_processor_count, capability=capability, registers=gpu.regs_per_multiprocessor)
        bandwidth = 0.9 * 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8  # two transfers a cycle
        return replace(
            usual, shared_bytes=gpu.shared_memory_per_block_optin, l2_bytes=gpu.L2_cache_size, bandwidth=bandwidth
        )


def target_of(program: Program) -> Target:
    return program.target or Target()


def _usual_gpu(capability: int) -> tuple[int, ...]:
    return _GPUS[max(known for known in _GPUS if known <= capability)]
