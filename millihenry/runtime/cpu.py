"""Runs kernels on CPU tensors through Triton's interpreter, in a way that shows races and stray accesses."""

import functools
import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from millihenry.runtime.artifact import Kernel
from millihenry.runtime.triton_private.interpreting import interpret


@functools.cache
def _give_notice() -> None:
    logging.getLogger("millihenry").warning(
        "millihenry runs kernels on CPU tensors through Triton's interpreter, which is for checking, not for speed."
    )


def _check_access(name: str, spans: list[tuple[int, int]], action: str, addresses: np.ndarray, width: int) -> None:
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max()) + width
    if any(start <= low and high <= end for start, end in spans):
        return
    for address in addresses.ravel().tolist():  # the lanes may be in several storages
        if not any(start <= address <= end - width for start, end in spans):
            start, end = min(spans, key=lambda span: max(span[0] - address, address - span[1]))
            raise RuntimeError(
                f"{name} {action} outside its arguments: at byte {address - start} of a storage of {end - start} bytes"
            )


def launcher(kernel: Kernel) -> Callable[..., None]:
    """The function `launch(stream, programs, *arguments)`."""

    def launch(stream: int, programs: int, *arguments: Any) -> None:
        if programs == 0:
            return
        _give_notice()
        values, spans = [], []
        for parameter, value in zip(kernel.parameters, arguments, strict=True):
            if isinstance(value, torch.Tensor):
                if not value.is_cpu:
                    raise ValueError(f"{kernel.name} runs on the CPU, but {parameter.name} is on {value.device}")
                storage = value.untyped_storage()
                spans.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
                value = value.data_ptr()
            elif isinstance(value, tuple):  # a descriptor, whose tensor is an argument too
                tensor, shape, strides, offset = value
                value = tensor.data_ptr() + offset * tensor.itemsize, shape, strides
            values.append(value)
        order = random.Random(programs).sample(range(programs), programs)
        interpret(kernel, values, order, functools.partial(_check_access, kernel.name, spans))

    return launch
