"""What the CUDA launcher asks of the driver, which a mock stands in for."""

import ctypes
import dataclasses
import functools
import re
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings.driver import CUfunction_attribute, CUresult
from handwritten import HOST, SCALE

import millihenry
from millihenry.codegen.build import inspect
from millihenry.codegen.host import generate
from millihenry.extend import parse
from millihenry.runtime import cuda, tensor_maps, torch_private
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.runtime.executable import Executable

OK = CUresult.CUDA_SUCCESS


class Driver:
    CUfunction_attribute = CUfunction_attribute

    def __init__(self):
        self.thread, self.modules, self.attributes, self.launches = threading.local(), [], [], []
        self.status, self.during_launch = OK, lambda: None
        self.cuInit = lambda flags: (OK,)
        self.cuDeviceGet = lambda index: (OK, index)
        self.cuDevicePrimaryCtxRetain = lambda device: (OK, 77)
        self.cuCtxGetCurrent = lambda: (OK, getattr(self.thread, "context", 0))
        self.cuCtxSetCurrent = lambda context: (setattr(self.thread, "context", context) or OK,)
        self.cuModuleLoadData = lambda cubin: (self.modules.append(cubin) or OK, cubin)
        self.cuModuleGetFunction = lambda module, name: (OK, module)
        self.cuFuncSetAttribute = lambda *call: (self.attributes.append(call) or OK,)
        self.cuGetErrorString = lambda status: (OK, b"it went wrong")

    def cuLaunchKernel(self, *call):
        assert self.thread.context == 77
        self.during_launch()
        *launch, table, extra = call
        slots = b"".join(ctypes.string_at(slot, 8) for slot in (ctypes.c_void_p * 6).from_address(table))
        self.launches.append((*launch, extra, struct.unpack("QQi4xf4xQQ", slots)))
        return (self.status,)

    def cuLaunchKernelEx(self, config, function, table, extra):
        self.allowed = [(each.id.name, each.value.programmaticStreamSerializationAllowed) for each in config.attrs]
        sizes = (getattr(config, f"{level}Dim{side}") for level in ("grid", "block") for side in "XYZ")
        assert config.numAttrs == len(self.allowed)
        return self.cuLaunchKernel(function, *sizes, config.sharedMemBytes, int(config.hStream), table, extra)


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(cuda, "driver", Driver())
    monkeypatch.setattr(cuda, "gpu", functools.cache(cuda.Gpu))
    monkeypatch.setattr(torch_private, "cuda_queries", lambda: (lambda: 0, lambda index: 1234))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    return cuda.driver


def executable(build=lambda wanted: Binary(b"aligned", 65536) if wanted.aligned else Binary(b"unaligned", 8)):
    return Executable(Artifact(HOST, (SCALE,)), torch.device("cuda", 0), build)


x, y = torch.zeros(64), torch.zeros(64)


def test_a_launch(driver):
    executable()([3, x, y, 32, 0.5])
    assert driver.launches == [
        (b"aligned", 3, 1, 1, 128, 1, 1, 65536, 1234, 0, (x.data_ptr(), y.data_ptr(), 32, 0.5, 0, 0))
    ]
    limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert driver.attributes == [(b"aligned", limit, 65536)]


def test_a_launch_that_overlaps(driver):
    for kernel in SCALE, dataclasses.replace(SCALE, overlaps=True):
        Executable(Artifact(HOST, (kernel,)), torch.device("cuda", 0), lambda _: Binary(b"", 8))([3, x, y, 32, 0.5])
    assert driver.launches[0] == driver.launches[1]
    assert driver.allowed == [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)]


def test_alignment_picks_the_binary_and_each_loads_once(driver):
    for run in executable(), executable():
        for arguments in (x, y, 16), (x, y[1:], 16), (x, y, 17):
            run([1, *arguments, 1.0])
        assert list(run.artifact.binaries) == [Build(SCALE, 90, True), Build(SCALE, 90, False)]
    assert [launch[0] for launch in driver.launches] == [b"aligned", b"unaligned", b"unaligned"] * 2
    assert driver.modules == [b"aligned", b"unaligned"]


def test_grid_limits(driver):
    executable()([0, x, y, 0, 1.0])
    with pytest.raises(ValueError, match="needs 2147483648 programs"):
        executable()([2**31, x, y, 16, 1.0])
    assert not driver.launches


def test_errors_name_their_cause(driver):
    with pytest.raises(RuntimeError, match="no binary of example for sm_90"):
        executable(None)([1, x, y, 16, 1.0])
    driver.status = CUresult.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(RuntimeError, match=r"launch example: it went wrong \(CUDA_ERROR_INVALID_VALUE\)"):
        executable()([1, x, y, 16, 1.0])


def test_overlapping_launches_keep_their_own_arguments(driver):
    run, driver.during_launch = executable(), threading.Barrier(4, timeout=60).wait
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: run([n, x, y, n, 1.0]), range(1, 9)))
    assert sorted((launch[1], launch[-1][2]) for launch in driver.launches) == [(n, n) for n in range(1, 9)]


def test_running_on_cuda_imports_no_compiler():
    script = "import sys, millihenry.runtime.executable, millihenry.runtime.cuda; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"triton", "millihenry.compiler", "millihenry.codegen", "millihenry.ir"} & set(modules)


def test_descriptors_are_passed_as_the_binary_declares_them(driver, monkeypatch):
    a, b = torch.zeros(64, 96, dtype=torch.bfloat16), torch.zeros(96, 32, dtype=torch.bfloat16)
    options = {"contractions": "generated", "tiling": lambda _, usual: dataclasses.replace(usual, descriptors=True)}
    kernel = millihenry.explain(torch.mm, a, b, **options).kernels[0].kernel
    built, encoded, passed = inspect(Build(kernel, 90, True)), [], []
    declared = re.findall(r"^\s*\.param (?:\.align 64 \.b8 \w+\[(128)\]|\.[a-z](\d+) )", built.ptx, re.MULTILINE)
    sizes = [int(array or int(bits) // 8) for array, bits in declared]

    def encode(kind, rank, address, shape, strides, box, *_):
        encoded.append((address, *([int(n) for n in each] for each in (shape, strides, box))))
        made = tensor_maps.driver.CUtensorMap()
        ctypes.memset(made.getPtr(), 32 + len(encoded), 128)
        return OK, made

    def launch(*call):
        slots = (ctypes.c_void_p * len(sizes)).from_address(call[-2])
        assert all(slot % 64 == 0 for slot in slots)
        passed.append([ctypes.string_at(slot, size) for slot, size in zip(slots, sizes, strict=True)])
        return (OK,)

    monkeypatch.setattr(tensor_maps.driver, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(tensor_maps.driver, "cuDriverGetVersion", lambda: (OK, 13000))
    driver.cuLaunchKernel, tensors = launch, (a, b, torch.zeros(64, 32, dtype=torch.bfloat16))
    run = cuda.launcher(kernel, cuda.gpu(0), lambda wanted: built.binary)
    for _ in range(2):
        run(0, 8, *tensors, *((each, tuple(each.shape), each.stride(), 0) for each in tensors))
    expected = [struct.pack("Q", each.data_ptr()) for each in tensors]
    for number, each in enumerate(tensors, 1):
        mended = bytes(32 * (place != 10) + number for place in range(128))  # less a bit that this driver gets wrong
        expected += [mended, *(struct.pack("i", n) for n in each.shape)]
        expected += [struct.pack("q", stride) for stride in each.stride()]
    assert passed == [[*expected, bytes(8), bytes(8)]] * 2
    assert [each[:3] for each in encoded] == [(t.data_ptr(), [*t.shape][::-1], [2 * t.stride(0)]) for t in tensors]


def test_a_kernel_without_arguments(driver):
    text = "def program():\n    for i in loops(8):\n        check(index(2 * i), below=9)\n    return ()"
    artifact = generate(parse(text), asserts=True).artifact
    driver.cuLaunchKernel = lambda *call: (driver.launches.append(call) or OK,)
    Executable(artifact, torch.device("cuda", 0), lambda wanted: inspect(wanted).binary)([])
    assert not artifact.kernels[0].parameters and len(driver.launches) == 1
