"""Runs a kernel in Triton's interpreter, mended so that it computes what a GPU would."""

import ast
import contextlib
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from millihenry.runtime import emulation
from millihenry.runtime.artifact import Kernel
from millihenry.runtime.source import execute
from millihenry.runtime.triton_private.patches import LOCK, SIGNED_ZEROS, Patch, patched

CheckAccess = Callable[[str, np.ndarray, int], None]  # an action, its addresses, and the bytes at each

_SCALAR_TYPES = map(tl.dtype, tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES)
_NUMPY_TYPES = {dtype.name: interpreter._get_np_dtype(dtype) for dtype in _SCALAR_TYPES}
_ADDRESS = np.dtype(np.uint64)
_RESULT_TYPES = {"bool": tl.int1, "int32": tl.int32, "float32": tl.float32, "float64": tl.float64}


def _numpy_type(dtype: Any) -> np.dtype:
    return _NUMPY_TYPES.get(dtype.scalar.name, _ADDRESS)


def _tensor(data: Any, dtype: Any) -> Any:
    """The interpreter holds a scalar as an array of one element."""
    data = np.asarray(data, _numpy_type(dtype))
    if not data.shape:
        return tl.tensor(TensorHandle(data.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _numbers(handle: Any) -> np.ndarray:
    return emulation.widen_bfloat16(handle.data) if handle.dtype.scalar.is_bf16() else handle.data


def _handle(numbers: np.ndarray, dtype: Any) -> Any:
    if dtype.is_bf16():
        return TensorHandle(emulation.round_to_bfloat16(numbers.astype(np.float32)), dtype)
    return TensorHandle(numbers.astype(_numpy_type(dtype), copy=False), dtype)


def _dense(handle: Any) -> Any:
    """The interpreter's C++ reads some operands without regard to their strides."""
    return TensorHandle(handle.data.copy(), handle.dtype)


class _Builder(interpreter.InterpreterBuilder):
    """Gives bfloat16, booleans, NaN and fma their meaning on a GPU, and checks each access to memory."""

    check_access: CheckAccess

    def get_bf16(self, value: float) -> Any:
        return _handle(np.array([value]), tl.bfloat16)

    def get_all_ones_value(self, type: Any) -> Any:
        return TensorHandle(~np.zeros(1, _numpy_type(type)), type.scalar)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return _handle(_numbers(source), dtype.scalar)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.data.dtype == bool and operation in (np.add, np.subtract):
            operation = np.bitwise_xor
        result = operation(_numbers(left), _numbers(right))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, left.dtype.scalar)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return _handle(emulation.fma(_numbers(x), _numbers(y), _numbers(z)), z.dtype.scalar)

    def create_dot(self, left: Any, right: Any, total: Any, precision: Any, *limits: Any) -> Any:
        a, b = _numbers(left), _numbers(right)
        if precision.name == "TF32" and a.dtype == np.float32 and not left.dtype.scalar.is_bf16():
            a, b = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (a, b))
        return _handle(emulation.dot(a, b, total.data), total.dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            raise IndexError(message)

    def _check(self, action: str, pointers: Any, mask: Any = None) -> None:
        addresses = pointers.data if mask is None else pointers.data[mask.data]
        self.check_access(action, addresses, _numpy_type(pointers.get_element_ty()).itemsize)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        self._check("loads", pointers, mask)
        if other is None:  # a GPU leaves these lanes undefined, so make any use of them show
            dtype = pointers.get_element_ty()
            poison = np.nan if dtype.is_floating() else 0x5A5A5A5A
            # The interpreter takes a single zero for no value at all.
            other = _handle(np.full(mask.data.shape, poison if mask.data.size > 1 else 0), dtype)
        return super().create_masked_load(pointers, mask, other, *hints)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> Any:
        self._check("stores", pointers, mask)
        return super().create_masked_store(pointers, _dense(value), mask, *hints)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        self._check("updates", pointers, mask)
        return super().create_atomic_rmw(operation, _dense(pointers), _dense(value), _dense(mask), *order)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *order: Any) -> Any:
        self._check("updates", pointers)
        return super().create_atomic_cas(_dense(pointers), _dense(expected), _dense(value), *order)


_BUILDER = _Builder()
_SEMANTIC = TritonSemantic(_BUILDER)


class _Descriptor:
    """What TMA does, by masked accesses."""

    def __init__(self, type: Any, address: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.block, self.address, self.shape, self.strides = type.block_type, address, shape, strides
        self.itemsize = _numpy_type(self.block).itemsize
        if any(n % 16 for n in (address, *(stride * self.itemsize for stride in strides[:-1]))) or min(shape) < 1:
            raise ValueError("a descriptor needs a tensor that is not empty, with rows at multiples of 16 bytes")

    def _addresses(self, starts: Sequence[Any]) -> tuple[Any, Any]:
        ranges = (
            operator.index(start) + np.arange(operator.index(size))
            for start, size in zip(starts, self.block.shape, strict=True)
        )
        at = np.meshgrid(*ranges, indexing="ij")
        offsets = sum(i * stride for i, stride in zip(at, self.strides, strict=True))
        inside = np.all([i < size for i, size in zip(at, self.shape, strict=True)], axis=0)
        return _tensor(self.address + offsets * self.itemsize, tl.pointer_type(self.block.scalar)), _tensor(
            inside, tl.int1
        )

    def load(self, starts: Sequence[Any]) -> Any:
        return tl.load(*self._addresses(starts), other=0)

    def store(self, starts: Sequence[Any], value: Any) -> None:
        pointers, inside = self._addresses(starts)
        tl.store(pointers, value, inside)


def _library_function(name: str) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        tensors = [_SEMANTIC.to_tensor(operand) for operand in operands]
        if {x.dtype.name for x in tensors} - {"int32"} not in ({"fp32"}, {"fp64"}):
            raise TypeError(f"libdevice has no {name}({', '.join(x.dtype.name for x in tensors)})")
        result = emulation.LIBDEVICE[name](*(x.handle.data for x in tensors))
        return _tensor(result if any(x.shape for x in tensors) else result[0], _RESULT_TYPES[result.dtype.name])

    return call


def _inline_assembly(asm: str, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int) -> Any:
    result = emulation.ASSEMBLY[asm.partition(" //")[0]](*(x.handle.data for x in args)).view(_numpy_type(dtype))
    return _tensor(result if any(x.shape for x in args) else result[0], dtype)


_NUMPY_COMBINES = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


def _over_blocks(input: Any, combine_fn: Any, apply: Callable[..., list[np.ndarray]]) -> Any:
    """`apply(combine, arrays)`, with a `combine` that takes whole arrays; the interpreter's takes one element."""
    tensors = [input] if isinstance(input, tl.tensor) else list(input)
    dtypes = [x.dtype for x in tensors]

    def combine(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
        if (quick := _NUMPY_COMBINES.get(getattr(combine_fn, "fn", None))) and not dtypes[0].is_bf16():
            return [quick(*left, *right)]
        results = combine_fn(*map(_tensor, left + right, dtypes * 2))
        results = [results] if isinstance(results, tl.tensor) else results
        if [x.dtype for x in results] != dtypes:
            raise TypeError(f"{combine_fn.__name__} must return the types that it takes: {dtypes}")
        return [np.broadcast_to(x.handle.data, left[0].shape) for x in results]

    results = tuple(map(_tensor, apply(combine, [x.handle.data for x in tensors]), dtypes))
    return results[0] if isinstance(input, tl.tensor) else results


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    axis = tl.core._unwrap_if_constexpr(axis)

    def apply(combine: emulation.Combiner, xs: list[np.ndarray]) -> list[np.ndarray]:
        results = emulation.reduce(combine, [x.ravel() if axis is None else np.moveaxis(x, axis, 0) for x in xs])
        reduced = tuple(range(xs[0].ndim)) if axis is None else axis
        return [np.expand_dims(x, reduced) for x in results] if keep_dims else results

    return _over_blocks(input, combine_fn, apply)


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: bool = False) -> Any:
    axis, step = tl.core._unwrap_if_constexpr(axis), -1 if reverse else 1

    def apply(combine: emulation.Combiner, xs: list[np.ndarray]) -> list[np.ndarray]:
        results = emulation.scan(combine, [x.swapaxes(0, axis)[::step] for x in xs])
        return [x[::step].swapaxes(0, axis) for x in results]

    return _over_blocks(input, combine_fn, apply)


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Counts in tensors of the bounds' widest type, as compiled code does; the interpreter counts in Python ints."""
    tensors = [_SEMANTIC.to_tensor(bound) for bound in bounds]
    dtype = functools.reduce(_SEMANTIC.integer_promote_impl, [x.dtype for x in tensors])
    return (_tensor(n, dtype) for n in range(*tensors))


# Most of the interpreter's time goes to describing the same few types and shapes again for each value.
_FIELDS: dict[Any, dict[str, Any]] = {}


def _init_block_type(self: Any, element_ty: Any, shape: Any, usual: Any = tl.block_type.__init__) -> None:
    key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
    if key not in _FIELDS:
        usual(self, element_ty, shape)
        _FIELDS[key] = dict(vars(self))
    self.__dict__ = _FIELDS[key].copy()


def _init_tensor(self: Any, handle: Any, type: Any, usual: Any = tl.tensor.__init__) -> None:
    if type.name not in _FIELDS:
        usual(self, None, type)
        _FIELDS[type.name] = dict(vars(self))
    self.__dict__ = {**_FIELDS[type.name], "handle": handle}


def _broadcast(semantic: Any, x: Any, y: Any) -> tuple[Any, ...]:
    if x.type.is_block() == y.type.is_block() and x.handle.data.shape == y.handle.data.shape:
        return x, y
    shape = np.broadcast(x.handle.data, y.handle.data).shape
    return tuple(
        z if z.type.is_block() and z.handle.data.shape == shape else _tensor(np.full(shape, z.handle.data), z.dtype)
        for z in (x, y)
    )


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    function = getattr(builtin, "__wrapped__", builtin)
    return lambda *args, _semantic=None, **keywords: function(*args, _semantic=_SEMANTIC, **keywords)


_as_python = functools.cache(lambda function: interpreter.FunctionRewriter(function).rewrite_ast())


@functools.cache
def _interpreter_patches() -> list[Patch]:
    """Triton's own replacements, which are slow to find and so found once, and then ours."""
    patches: dict[tuple[Any, str], Any] = {}
    with LOCK:
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        for owner, name, original in reversed(scope._changes):
            patches[owner, name] = _with_semantic(original) if tl.core.is_builtin(original) else getattr(owner, name)
        kept = {"static_assert", "static_print", "multiple_of", "max_contiguous", "max_constancy"}
        patches |= {(owner, name): getattr(owner, name) for owner, name in patches if name in kept}
        scope.restore()
    ours: dict[tuple[Any, str], Any] = {
        (triton.JITFunction, "__call__"): lambda jit, *args, **keywords: _as_python(jit.fn)(*args, **keywords),
        (tl.tensor, "__index__"): lambda x: int(x.handle.data.item()),
        (tl, "range"): _range,
        (tl, "inline_asm_elementwise"): _inline_assembly,
        **{(language, "reduce"): _reduce for language in (tl, tl.core)},
        **{(language, "associative_scan"): _scan for language in (tl, tl.core)},
        **{(libdevice, name): _library_function(name) for name in emulation.LIBDEVICE},
        (interpreter, "_get_np_dtype"): _numpy_type,
        (tl.block_type, "__init__"): _init_block_type,
        (tl.tensor, "__init__"): _init_tensor,
        (TensorHandle, "__post_init__"): lambda handle: None,
        (TritonSemantic, "broadcast_impl_value"): _broadcast,
    }
    return [(owner, name, value) for (owner, name), value in (patches | ours).items()] + SIGNED_ZEROS


@functools.lru_cache(maxsize=1024)
def _load(kernel: Kernel) -> tuple[Callable[..., None], list[Any]]:
    """The kernel as a Python function, and the types of its parameters."""
    # What `_as_python` does, without reading and parsing each function's source several times over.
    tree = interpreter.ASTTransformer().visit(ast.parse(kernel.source.replace("\n@triton.jit\n", "\n\n")))
    with LOCK:
        namespace = execute(kernel.source, "kernel", {"range": _range, "interpreter_semantic": _SEMANTIC}, tree)
    return namespace[kernel.name], [tl.str_to_ty(parameter.type, None) for parameter in kernel.parameters]


@contextlib.contextmanager
def _interpreting(grid: Sequence[int], asserts: bool, check_access: CheckAccess) -> Iterator[None]:
    with patched(_interpreter_patches()), np.errstate(all="ignore"):
        _BUILDER.options = dataclasses.replace(_BUILDER.options, debug=asserts, sanitize_overflow=False)
        _BUILDER.check_access = check_access
        _BUILDER.set_grid_dim(*grid)
        yield


def interpret(kernel: Kernel, values: Sequence[Any], order: Sequence[int], check_access: CheckAccess) -> None:
    """Runs the programs numbered in `order`, one after another. The value of a pointer is its address."""
    function, dtypes = _load(kernel)
    with _interpreting((len(order), 1, 1), kernel.asserts, check_access):
        arguments = [
            _Descriptor(t, *x) if isinstance(x, tuple) else _tensor(x, t) for x, t in zip(values, dtypes, strict=True)
        ]
        for program in order:
            _BUILDER.set_grid_idx(program, 0, 0)
            function(*arguments)


def interpret_users_kernel(kernel: Any, arguments: dict[str, Any], grid: Sequence[int]) -> None:
    def converted(parameter: Any) -> Any:
        value = arguments.get(parameter.name, parameter.default)
        if parameter.is_constexpr or value is None:
            return value
        if hasattr(value, "data_ptr"):
            return _tensor(value.data_ptr(), tl.str_to_ty(triton.runtime.jit.mangle_type(value), None))
        return _SEMANTIC.to_tensor(value)

    with _interpreting(grid, True, lambda *access: None):
        values = list(map(converted, kernel.params))
        for program in itertools.product(*map(range, grid)):
            _BUILDER.set_grid_idx(*program)
            _as_python(kernel.fn)(*values)
