"""The arguments of a kernel with descriptors for TMA. The host passes each as `(tensor, shape, strides, offset)`."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from millihenry.runtime.artifact import Binary, Kernel

MOST_KEPT = 512  # sets of arguments, for each kernel: encoding a descriptor takes longer than a launch
_MAP_BYTES, _MAP_ALIGNMENT, _WORDS = 128, 64, "16Q"
_SMALL_BYTES = 128 * 1024

_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32"}  # a copy needs only the size


def is_descriptor(type: str) -> bool:
    return type.startswith("tensordesc")


class Arguments:
    """Tables of parameters for the driver. A table never changes, so threads may share it."""

    def __init__(self, kernel: Kernel, formats: Sequence[str], extra: int, checked: Callable[..., Any]) -> None:
        self.kernel, self.formats, self.extra, self.checked = kernel, formats, extra, checked
        self.kept: dict[tuple[Any, ...], tuple[int, Any]] = {}

    def table(self, values: tuple[Any, ...], binary: Binary) -> tuple[int, Any]:
        """Its address, and what keeps it alive. Tensors are addresses here, and a descriptor has its itemsize too."""
        if (found := self.kept.get(values)) is None:
            if len(self.kept) >= MOST_KEPT:
                self.kept = {}
            found = self.kept[values] = self._encoded(values, binary)
        return found

    def _encoded(self, values: tuple[Any, ...], binary: Binary) -> tuple[int, Any]:
        pieces, maps = list[bytes](), iter(binary.tensor_maps)
        for parameter, layout, value in zip(self.kernel.parameters, self.formats, values, strict=True):
            if is_descriptor(parameter.type):  # Triton passes the sizes and strides again, beside the map
                pieces += self._map(next(maps), *value), *(struct.pack("i", n) for n in value[2])
                pieces += (struct.pack("q", stride) for stride in value[3])
            else:
                pieces.append(struct.pack(layout, value))
        pieces += [bytes(8)] * self.extra
        memory = ctypes.create_string_buffer(_MAP_BYTES * (len(pieces) + 1))
        first = -(-ctypes.addressof(memory) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
        table = (ctypes.c_void_p * len(pieces))(*range(first, first + _MAP_BYTES * len(pieces), _MAP_BYTES))
        for address, piece in zip(table, pieces, strict=True):
            ctypes.memmove(address, piece, len(piece))
        return ctypes.addressof(table), (table, memory)

    def _map(
        self, layout: Sequence[int], address: int, size: int, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> bytes:
        swizzle, *box = layout
        made = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[size]}"),
            len(shape),
            address + offset * size,
            [driver.cuuint64_t(n) for n in reversed(shape)],
            [driver.cuuint64_t(stride * size) for stride in reversed(strides[:-1])],
            [driver.cuuint32_t(n) for n in reversed(box)],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle(swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        tensor_map = self.checked(f"describe a tensor to {self.kernel.name}", made)
        words = list(struct.unpack(_WORDS, ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES)))
        last_byte = size * sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if last_byte + 1 < _SMALL_BYTES and self.checked("read its version", driver.cuDriverGetVersion()) <= 13010:
            words[1] &= ~(1 << 21)  # these drivers set it wrongly for a small tensor; CUTLASS and Triton clear it too
        return struct.pack(_WORDS, *words)
