"""What the CUDA launcher asks of the driver, which a mock stands in for."""

import ctypes
import functools
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings.driver import CUfunction_attribute, CUresult
from handwritten import HOST, SCALE

from millihenry.runtime import cuda, torch_private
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
