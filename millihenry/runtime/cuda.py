"""Loads and launches binaries through the CUDA driver. A launch is on every call's path, so its code is generated."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver
from cuda.bindings.driver import CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUresult

from millihenry.runtime import torch_private, versions
from millihenry.runtime.artifact import Binary, Build, Kernel
from millihenry.runtime.source import execute
from millihenry.runtime.tensor_maps import Arguments, is_descriptor

MAX_PROGRAMS = 2**31 - 1
_DEFAULT_SHARED_BYTES = 48 * 1024  # a function must ask for more than this
_SCRATCH_POINTERS = 2  # Triton appends these to every signature; ours are null
_SLOT_FORMATS = {"i32": "i4x", "u32": "I4x", "i64": "q", "u64": "Q", "fp32": "f4x", "fp64": "d"}

# The driver reads the slots with the GIL released, so a launch takes a buffer out of the pool until it returns.
_LAUNCHER = """
def bind(variants, pool, new_buffer, pack, launch_kernel, threads, refuse, success, fail):
    def launch(stream, programs, {arguments}):
        if not 0 < programs <= {limit}:
            return refuse(programs)
        {addresses}
        function, shared = variants[not ({assumed}) & 15]
        try:
            buffer = pool.pop()
        except IndexError:
            buffer = new_buffer()
        pack(buffer[0], 0, {values})
        (status,) = launch_kernel(function, programs, 1, 1, threads, 1, 1, shared, stream, buffer[1], 0)
        pool.append(buffer)
        if status is not success and status:  # an enum's truth is slow
            fail(status)
    return launch
"""


def _fail(action: str, status: Any) -> None:
    error = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    _, description = driver.cuGetErrorString(status)
    raise error(f"CUDA could not {action}: {(description or b'unknown error').decode()} ({status.name})")


def _checked(action: str, result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if result[0]:
        _fail(action, result[0])
    return result[-1]


class Gpu:
    """One device, with the functions that are loaded in its primary context."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._current_device, self._current_stream = torch_private.cuda_queries()
        self._thread = threading.local()
        self._functions: dict[Binary, Any] = {}
        self._loading = threading.Lock()

    @functools.cached_property
    def capability(self) -> int:
        return versions.capability(self.index)

    @functools.cached_property
    def _primary_context(self) -> Any:
        device = _checked("find the device", driver.cuDeviceGet(self.index))
        return _checked("open the device", driver.cuDevicePrimaryCtxRetain(device))

    def call(self, run: Callable[[list[Any], int], Any], args: list[Any]) -> Any:
        """`run(args, stream)` with this device current, on its current stream."""
        if self._current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.call(run, args)
        if not hasattr(self._thread, "has_context"):
            self._give_thread_a_context()
        return run(args, self._current_stream(self.index))

    def _give_thread_a_context(self) -> None:
        """PyTorch leaves this to a thread's first call of the CUDA runtime, which may come after our launch."""
        _checked("start", driver.cuInit(0))
        if not int(_checked("find the current context", driver.cuCtxGetCurrent())):
            _checked("make the device current", driver.cuCtxSetCurrent(self._primary_context))
        self._thread.has_context = True

    def function(self, name: str, binary: Binary) -> Any:
        """Modules are never unloaded: a queued launch or a CUDA graph may outlive every executable."""
        with self._loading:
            if binary not in self._functions:
                module = _checked(f"load {name}", driver.cuModuleLoadData(binary.cubin))
                function = _checked(f"find {name}", driver.cuModuleGetFunction(module, name.encode()))
                if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
                    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    action = f"give {name} {binary.shared_bytes} bytes of shared memory"
                    _checked(action, driver.cuFuncSetAttribute(function, limit, binary.shared_bytes))
                self._functions[binary] = function
            return self._functions[binary]


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


class _Variants(dict[bool, tuple[Any, int]]):
    """A kernel's function and shared bytes, by whether its arguments are aligned; loaded at first use."""

    def __init__(self, kernel: Kernel, gpu: Gpu, binary: Callable[[Build], Binary]) -> None:
        self.kernel, self.gpu, self.binary = kernel, gpu, binary

    def __missing__(self, aligned: bool) -> tuple[Any, int]:
        binary = self.binary(Build(self.kernel, self.gpu.capability, aligned))
        self[aligned] = self.gpu.function(self.kernel.name, binary), binary.shared_bytes
        return self[aligned]


@functools.cache
def _binder(signature: tuple[tuple[bool, bool], ...]) -> Callable[..., Callable[..., None]]:
    """`signature` says of each parameter whether it is a pointer, and whether it is assumed a multiple of 16."""
    values = [f"p{n}" if pointer else f"a{n}" for n, (pointer, _) in enumerate(signature)]
    source = _LAUNCHER.format(
        arguments=", ".join(f"a{n}" for n in range(len(signature))),
        limit=MAX_PROGRAMS,
        addresses="; ".join(f"p{n} = a{n}.data_ptr()" for n, (pointer, _) in enumerate(signature) if pointer),
        assumed=" | ".join(value for value, (_, assumed) in zip(values, signature, strict=True) if assumed) or 0,
        values=", ".join(values),
    )
    return execute(source, "launcher", {})["bind"]


def _new_buffer(parameters: int) -> tuple[Any, int, Any]:
    """An 8-byte slot for each parameter, the address of a table that points to each slot, and that table."""
    count = parameters + _SCRATCH_POINTERS
    slots = (ctypes.c_uint64 * count)()
    table = (ctypes.c_void_p * count)(*(ctypes.addressof(slots) + 8 * n for n in range(count)))
    return memoryview(slots).cast("B"), ctypes.addressof(table), table


def _launch_function(kernel: Kernel) -> Callable[..., Any]:
    """`cuLaunchKernel`, or one that takes the same arguments and lets the kernel start before the earlier ones end."""
    if not kernel.overlaps:
        return driver.cuLaunchKernel

    @functools.lru_cache(maxsize=16)  # threads may share one, since it never changes
    def config(*layout: int) -> Any:
        made, early = CUlaunchConfig(), CUlaunchAttribute()
        early.id = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        made.gridDimX, made.gridDimY, made.gridDimZ, made.blockDimX, made.blockDimY, made.blockDimZ = layout[:6]
        made.sharedMemBytes, made.hStream, made.attrs, made.numAttrs = *layout[6:], [early], 1
        return made

    return lambda function, *rest: driver.cuLaunchKernelEx(config(*rest[:-2]), function, *rest[-2:])


def launcher(kernel: Kernel, gpu: Gpu, binary: Callable[[Build], Binary]) -> Callable[..., None]:
    """The function `launch(stream, programs, *arguments)`, to be called within `gpu.call`."""

    def refuse(programs: int) -> None:
        if programs:
            raise ValueError(f"{kernel.name} needs {programs} programs; CUDA launches from 1 to {MAX_PROGRAMS}")

    parameters = kernel.parameters
    if any(is_descriptor(parameter.type) for parameter in parameters):
        return _launcher_with_descriptors(kernel, gpu, binary, refuse)
    layout = struct.Struct("".join("Q" if p.type[0] == "*" else _SLOT_FORMATS[p.type] for p in parameters))
    return _binder(tuple((p.type[0] == "*", p.multiple_of_16) for p in parameters))(
        variants=_Variants(kernel, gpu, binary),
        pool=[],
        new_buffer=functools.partial(_new_buffer, len(parameters)),
        pack=layout.pack_into,
        launch_kernel=_launch_function(kernel),
        threads=32 * kernel.warps,
        refuse=refuse,
        success=CUresult.CUDA_SUCCESS,
        fail=functools.partial(_fail, f"launch {kernel.name}"),
    )


def _launcher_with_descriptors(
    kernel: Kernel, gpu: Gpu, binary: Callable[[Build], Binary], refuse: Callable[[int], None]
) -> Callable[..., None]:
    parameters, variants, threads = kernel.parameters, _Variants(kernel, gpu, binary), 32 * kernel.warps
    formats = [_SLOT_FORMATS.get(each.type, "Q") for each in parameters]
    tables = {aligned: Arguments(kernel, formats, _SCRATCH_POINTERS, _checked) for aligned in (False, True)}
    binaries = functools.cache(lambda aligned: binary(Build(kernel, gpu.capability, aligned)))
    assumed = [n for n, parameter in enumerate(parameters) if parameter.multiple_of_16]
    pointers = [n for n, parameter in enumerate(parameters) if parameter.type[0] == "*"]
    views = [n for n, parameter in enumerate(parameters) if is_descriptor(parameter.type)]

    action, launch_kernel = f"launch {kernel.name}", _launch_function(kernel)

    def launch(stream: int, programs: int, *arguments: Any) -> None:
        if not 0 < programs <= MAX_PROGRAMS:
            return refuse(programs)
        values = list(arguments)
        for n in pointers:
            values[n] = values[n].data_ptr()
        for n in views:
            tensor, *layout = values[n]
            values[n] = tensor.data_ptr(), tensor.itemsize, *layout
        aligned = not any(values[n] & 15 for n in assumed)
        (function, shared), table = variants[aligned], tables[aligned].table(tuple(values), binaries(aligned))
        _checked(action, launch_kernel(function, programs, 1, 1, threads, 1, 1, shared, stream, table[0], 0))

    return launch


class BareGraph:
    """A `torch.cuda.CUDAGraph` that leaves the generator alone. A random draw makes its capture fail."""

    def capture_begin(self, pool: tuple[int, int], capture_error_mode: str) -> None:
        self._gpu, self._stream = gpu(torch.cuda.current_device()), torch.cuda.current_stream().cuda_stream
        self._place = self._gpu.index, pool
        mode = getattr(driver.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{capture_error_mode.upper()}")
        _checked("begin a capture", driver.cuStreamBeginCapture(self._stream, mode))
        torch_private.begin_allocating(*self._place)
        weakref.finalize(self, torch_private.release_pool, *self._place).atexit = False

    def capture_end(self) -> None:
        ended = driver.cuStreamEndCapture(self._stream)
        torch_private.end_allocating(*self._place)
        graph = _checked("end a capture", ended)
        made = driver.cuGraphInstantiate(graph, 0)
        driver.cuGraphDestroy(graph)
        self._executable = _checked("instantiate a graph", made)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def replay(self) -> None:
        _checked("launch a graph", self._gpu.call(lambda _, stream: driver.cuGraphLaunch(self._executable, stream), []))
