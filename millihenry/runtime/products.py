"""Small matrix products, straight through cuBLASLt.

PyTorch describes the matrices and chooses an algorithm at every call, which takes the host longer than such a product
takes the GPU. Here that is done once, and launches that repeat are recorded.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from millihenry.runtime.recordings import Recordings
from millihenry.runtime.torch_private import ALLOCATORS, reinterpret

Matrix = tuple[tuple[int, int], tuple[int, int], int]  # the shape, strides and offset of a view

MOST_WORKSPACE_BYTES = 32 << 20
ALIGNMENT = 16  # bytes

# From library_types.h and cublasLt.h.
_TYPES = {torch.float16: 2, torch.bfloat16: 14}
_FLOAT, _COMPUTE_IN_FLOAT, _ADD_BIAS, _REDUCE_IN_COMPUTE_TYPE = 0, 68, 4, 2
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)


class _Heuristic(ctypes.Structure):
    _fields_ = [("algorithm", c_int64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6)]


@functools.cache
def _library(keeps_gil: bool = False) -> Any:
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"  # PyTorch has loaded it
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(name)


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


@functools.cache
def _handle(device: torch.device) -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class Product:
    """`run(stream, a, b, bias=None)` multiplies views of `a` and `b`, and gives a row-major result."""

    def __init__(self, device: torch.device, dtype: torch.dtype, left: Matrix, right: Matrix, biased: bool) -> None:
        self.device, self.dtype, self.left, self.right, self.biased = device, dtype, left, right, biased

    def through_aten(self, stream: int, a: torch.Tensor, b: torch.Tensor, bias: Any = None) -> torch.Tensor:
        a, b = reinterpret(a, *self.left), reinterpret(b, *self.right)
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)

    @functools.cached_property
    def run(self) -> Callable[..., torch.Tensor]:
        try:
            return self._plan() if self.device.type == "cuda" else self.through_aten
        except (OSError, RuntimeError):  # cuBLASLt has no algorithm for it, or is linked into PyTorch statically
            return self.through_aten

    def _create(self, kind: str, *args: Any) -> c_void_p:
        _call(f"{kind}Create", byref(made := c_void_p()), *args)
        weakref.finalize(self, _call, f"{kind}Destroy", made).atexit = False
        return made

    def _layout(self, shape: tuple[int, int], strides: tuple[int, int]) -> tuple[c_void_p, c_int]:
        """cuBLAS is column-major, so it is asked for the transposes: a row-major matrix already is one."""
        transposed = strides[1] != 1 or strides[0] < shape[1]
        rows, columns, step = (*shape, strides[1]) if transposed else (*shape[::-1], strides[0])
        return self._create("MatrixLayout", _TYPES[self.dtype], *map(c_int64, (rows, columns, step))), c_int(transposed)

    def _plan(self) -> Callable[..., torch.Tensor]:
        shape, dtype = (self.left[0][0], self.right[0][1]), self.dtype
        strides, handle = (shape[1], 1), _handle(self.device)
        (left, left_turned), (right, right_turned) = self._layout(*self.left[:2]), self._layout(*self.right[:2])
        layout, _ = self._layout(shape, strides)
        operation, wishes = self._create("MatmulDesc", _COMPUTE_IN_FLOAT, _FLOAT), self._create("MatmulPreference")
        a_at, b_at, result_at, workspace_at, on_stream, bias_at = (c_void_p() for _ in range(6))
        bias_at.value = ALIGNMENT  # the choice of algorithm looks only at its alignment
        settings: dict[int, Any] = {_TRANSPOSE_A: right_turned, _TRANSPOSE_B: left_turned}
        settings |= {_EPILOGUE: c_int(_ADD_BIAS), _BIAS_POINTER: bias_at} if self.biased else {}
        limits: dict[int, Any] = dict.fromkeys(_MIN_ALIGNMENTS, c_int(ALIGNMENT))
        limits |= {_MAX_WORKSPACE: c_size_t(MOST_WORKSPACE_BYTES), _REDUCTION_SCHEMES: c_int(_REDUCE_IN_COMPUTE_TYPE)}
        for kind, owner, attributes in ("MatmulDesc", operation, settings), ("MatmulPreference", wishes, limits):
            for attribute, value in attributes.items():
                _call(f"{kind}SetAttribute", owner, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
        found, count = _Heuristic(), c_int()
        layouts = right, left, layout, layout
        _call("MatmulAlgoGetHeuristic", handle, operation, *layouts, wishes, 1, byref(found), byref(count))
        if not count:
            return self.through_aten

        multiply, describe = _library().cublasLtMatmul, _library().cublasLtMatmulDescSetAttribute
        workspace_bytes, empty, lock = found.workspace_bytes, ALLOCATORS[self.device.type], threading.Lock()
        a_offset, b_offset = self.left[2] * dtype.itemsize, self.right[2] * dtype.itemsize
        new_bias = operation, _BIAS_POINTER, byref(bias_at), c_size_t(ctypes.sizeof(bias_at))
        arguments = (
            *(handle, operation, byref(c_float(1)), b_at, right, a_at, left, byref(c_float(0))),
            *(result_at, layout, result_at, layout, byref(found), workspace_at, c_size_t(workspace_bytes), on_stream),
        )
        recordings = Recordings(functools.partial(_library(keeps_gil=True).cublasLtMatmul, *arguments), on_stream)

        def run(stream: int, a: torch.Tensor, b: torch.Tensor, bias: Any = None) -> torch.Tensor:
            x, y, z = a.data_ptr() + a_offset, b.data_ptr() + b_offset, 0 if bias is None else bias.data_ptr()
            if (x | y | z) % ALIGNMENT:
                return self.through_aten(stream, a, b, bias)
            result = empty(shape, strides, dtype)
            workspace = empty((workspace_bytes,), (1,), torch.uint8) if workspace_bytes else result
            addresses = x, y, z, result.data_ptr(), workspace.data_ptr()
            if recordings.replay(addresses, stream):
                return result
            with lock:
                a_at.value, b_at.value, bias_at.value, result_at.value, workspace_at.value = addresses
                on_stream.value = stream
                if not (failed := (z and describe(*new_bias)) or multiply(*arguments)):
                    recordings.count(addresses)
            return self.through_aten(stream, a, b, bias) if failed else result  # which then raises, or does better

        return run
