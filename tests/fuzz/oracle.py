"""What a fuzzed script calls: makers of inputs, and the comparison of a compiled program with eager."""

import contextlib
import copy
import functools
import math
from dataclasses import replace
from random import Random

import torch
from functorch.compile import make_boxed_func
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from millihenry.codegen.build import build
from millihenry.codegen.host import generate
from millihenry.compiler.frontend.aot_private import aot_compile
from millihenry.compiler.frontend.mutation.writes import Writes
from millihenry.compiler.frontend.torch_private import hint
from millihenry.compiler.passes import default_passes
from millihenry.ir.index.atoms import estimate
from millihenry.ir.text.parser import parse
from millihenry.ir.text.printer import to_text
from millihenry.ir.verifier import verify
from millihenry.runtime.artifact import Build
from millihenry.schedule.tiling import assumptions, longest, power_of_two
from tests.support import DEVICE, assert_accurate, compiled, to_device

# A rounded result may differ by this share of the largest magnitude that eager met, going by the coarsest dtype.
TOLERANCE = {torch.float64: 2**-36, torch.float32: 2**-17, torch.float16: 2**-8, torch.bfloat16: 2**-5}
SCALES = [1 / 16, 1 / 4, 1 / 2, 1, 2, 4]


class Unusable(Exception):
    """The program gives nothing to compare."""


class Refused(Unusable):
    """Eager refuses it."""


class Mistraced(Unusable):
    """It fails just as well where ATen runs the graph that PyTorch traced."""


def data(shape, dtype, seed, order=None, step=1, offset=0, tied=None, special=False):
    """Small multiples of a quarter, so that most sums are exact.

    `order` lists dimensions from the outermost. `tied` is a dimension and a stride for it, 0 or 1, so that it overlaps.
    """
    strides, span, random = [0] * len(shape), step, torch.Generator().manual_seed(seed)
    for dim in reversed(order or range(len(shape))):
        strides[dim], span = span, span * max(shape[dim], 1) + step - 1
    numbers = torch.randint(-12, 13, [offset + span], generator=random)
    storage = (numbers / 4 if dtype.is_floating_point else numbers > 0 if dtype == torch.bool else numbers).to(dtype)
    if tied:
        strides[tied[0]] = tied[1]
    if special:
        where = torch.randint(len(storage), [len(storage) // 40 + 1], generator=random)
        storage[where] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)[numbers[where] % 3]
    return storage.as_strided(shape, strides, offset)


def indices(shape, low, high, seed, dtype=torch.int64, runs=False, first=None):
    found = torch.randint(low, max(high, low + 1), [math.prod(shape)], generator=torch.Generator().manual_seed(seed))
    found = found.sort().values if runs else found
    if first is not None:
        found[:1] = first
    return found.view(shape).to(dtype)


def distinct(shape, dim, high, seed):
    """Indices that do not repeat along `dim`."""
    keys = torch.rand([*shape[:dim], high, *shape[dim + 1 :]], generator=torch.Generator().manual_seed(seed))
    return keys.argsort(dim).narrow(dim, 0, shape[dim]).contiguous()


def offsets(rows, total, longest, seed, dtype=torch.int64):
    """Of rows that hold `total` elements between them."""
    random = torch.Generator().manual_seed(seed)
    room = torch.rand(rows, 1, generator=random) + torch.rand(rows, longest, generator=random) / 2
    lengths = torch.bincount(room.flatten().argsort()[:total] // max(longest, 1), minlength=rows)
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(dtype)


def recurrence(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def any_tiling(seed):
    """A tiling hook that changes blocks, modes and warps at random, among those that are allowed."""

    def choose(outline, usual):
        random = Random(seed)
        for _ in range(20):
            modes = [random.choice([mode, "loop", "held", "chain"]) if mode != "grid" else mode for mode in usual.modes]
            blocks = [
                power_of_two(estimate(longest(dim))) if mode == "held" else max(int(block * random.choice(SCALES)), 1)
                for dim, block, mode in zip(outline.dims, usual.blocks, modes, strict=True)
            ]
            tiling = replace(usual, blocks=tuple(blocks), modes=tuple(modes), warps=random.choice([1, 2, 4, 8]))
            with contextlib.suppress(ValueError):
                assumptions(outline, tiling)
                if math.prod(usual.blocks) / 8 <= math.prod(blocks) <= 8192:
                    return tiling
        return usual

    return choose


def compare(program, calls, rounded=(), bad=None, grad=False, dynamic=False, passes=None, audit=False, **options):
    """Asserts that the compiled program does what eager does, for each tuple of arguments in `calls`.

    `rounded` names the results that may differ by rounding; gradients always may. `bad` is arguments that may hold a
    bad index. `passes` names those to run. `audit` verifies the IR after every pass, reads its text back, and on CPU
    builds the kernels for sm_90, whose compiler refuses things that Triton's interpreter lets by.
    """
    try:
        for args in calls if DEVICE.type == "cuda" else ():  # shrinking can make a bad index, which ends a context
            program(*copy.deepcopy(args))
        expected = [expectation(program, args, grad) for args in calls]
        if DEVICE.type == "cuda":  # eager has faults too: the gradient of an embedding of width 0 reads address 0
            torch.cuda.synchronize()
    except Exception as error:
        raise Refused(error) from error
    bad = bad if bad is not None and _refuses(program, copy.deepcopy(bad)) else None

    def agrees(function, bad_device):
        for args, want in zip(calls, expected, strict=True):
            assert_same(observe(function, args, grad), *want, rounded)
        if bad is not None and (device := bad_device()):
            assert _refuses(function, prepared(bad, grad, device)), "a bad index went unreported"

    if passes is not None:
        options["passes"] = [{step.__name__: step for step in default_passes()}[name] for name in passes.split()]
    if audit:
        steps = options.get("passes", default_passes())
        options["passes"] = [round_trip, *(each for step in steps for each in (step, round_trip))]
    if audit and DEVICE.type == "cpu":
        options["passes"].append(functools.partial(builds, tiling=options.get("tiling")))
    if bad is not None:
        options["bounds"] = "raise"
    function = compiled(program, dynamic, fallback="allow", **options)
    try:
        # On a GPU, ATen's own assert ends the context. So its operators never meet the bad index there.
        agrees(function, lambda: None if DEVICE.type == "cuda" and function.report().fallbacks else DEVICE)
    except Exception as fault:
        compile = functools.partial(torch.compile, program, fullgraph=True, dynamic=dynamic)
        blame(fault, lambda backend: agrees(compile(backend=backend), lambda: "cpu"))


def blame(fault, agrees):
    """Raises the fault, unless `agrees(backend)` fails too with Dynamo's own graph.

    An error, though not a wrong result, is also excused if one comes where ATen runs what AOTAutograd traced.
    """
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()  # raises if our kernel has ended the context

    def failure(backend):
        torch.compiler.reset()
        try:
            agrees(backend)
        except Exception as error:
            return error

    reason = failure("eager")
    if reason is None and type(fault) is not AssertionError:
        reason = failure(_as_traced) and failure(functools.partial(_as_traced, mend=True))
    if reason is None:
        raise fault
    raise Mistraced(reason) from None


def expectation(program, args, grad):
    """What eager gives, and functions for how far off a result may be, and for what it is in float64."""
    lazy = (functools.cache(functools.partial(each, program, args, grad)) for each in (_tolerance, _exact))
    return observe(program, args, grad), *lazy


def round_trip(program):
    """A pass that changes nothing. It fails unless the program is well formed and its text reads back."""
    verify(program)
    text = to_text(program)
    again = parse(text)
    assert to_text(again) == text, f"this text prints otherwise once it is parsed:\n{text}\n{to_text(again)}"
    assert [nest.effects for nest in again.nests] == [nest.effects for nest in program.nests], f"misread:\n{text}"
    return program


def builds(program, tiling):
    """A pass that changes nothing. It fails unless every kernel compiles, the rarely launched ones too."""
    for kernel in generate(program, True, tiling).artifact.kernels:
        build(Build(kernel, 90, aligned=True))
    return program


class _TracedStrides(torch.fx.Interpreter):
    """Runs ATen's own operators, and gives each new tensor the strides that tracing promised."""

    def run_node(self, node):
        result = super().run_node(node)
        for real, traced in zip(tree_leaves(result), tree_leaves(node.meta.get("val")), strict=False):
            if isinstance(real, torch.Tensor) and real.numel() and real._base is None and node.op == "call_function":
                order = [hint(stride) for stride in traced.stride()]
                pairs = sorted((a, b) for a, b, n in zip(order, real.stride(), real.shape, strict=True) if n > 1)
                if pairs != sorted(pairs, key=lambda pair: pair[1]):
                    dims = sorted(range(real.ndim), key=lambda dim: -order[dim])
                    real.set_(torch.empty_permuted(real.shape, dims, dtype=real.dtype, device=real.device).copy_(real))
        return result


def _as_traced(module, example_inputs, mend=False):
    def run(graph, _):
        return make_boxed_func(_TracedStrides(graph).run)

    if mend:
        Writes().watch(module)
    return aot_compile(module, example_inputs, fw_compiler=run, keep_inference_input_mutations=True)


def prepared(args, grad, device=DEVICE):
    copies = copy.deepcopy(args) if device == "cpu" else to_device(args)
    return [x.requires_grad_(grad and x.is_floating_point()) for x in copies]


def _refuses(function, args):
    try:
        function(*args)
    except (IndexError, RuntimeError, ValueError) as error:
        if "outside its arguments" in str(error):
            raise
        return True
    return False


def observe(function, args, grad):
    """By name: the inputs afterwards, with their whole storages; the outputs; the gradients."""
    args = prepared(args, grad)
    outputs = function(*args)
    seen = {f"input {n}": x for n, x in enumerate(args)} | {f"output {n}": x for n, x in enumerate(outputs)}
    seen |= {f"input {n} storage": x.detach().new_empty(0).set_(x.untyped_storage()) for n, x in enumerate(args)}
    roots, leaves = [x for x in outputs if x.requires_grad], {n: x for n, x in enumerate(args) if x.requires_grad}
    if roots:
        weights = [(torch.arange(x.numel()) * 7 % 13 / 8 - 0.5).view(x.shape).to(x) for x in roots]
        gradients = torch.autograd.grad(roots, list(leaves.values()), weights, materialize_grads=True)
        seen |= {f"gradient {n}": x for n, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in seen.items()}


class _WideCasts(TorchFunctionMode):
    """A cast still rounds, but gives float64, so that what follows it is exact too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_cast = function in (torch.Tensor.to, torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
        return result.double() if is_cast and result.is_floating_point() else result


def _exact(program, args, grad):
    """What eager gives in float64, or else in float32. Nothing, if the program can run in neither."""

    def with_wide_casts(*args):
        with _WideCasts():
            return program(*args)

    for function, wide in (with_wide_casts, torch.float64), (program, torch.float32):
        with contextlib.suppress(IndexError, RuntimeError):
            return observe(function, to_device(args, True, wide), grad)
    return {}


def assert_same(got, want, tolerance, exact, rounded):
    """A result that may round is near eager's, or else about as near to `exact()` as eager's is."""
    assert got.keys() == want.keys(), f"there are {list(got)}, not {list(want)}"
    for name, x in want.items():
        assert (got[name].dtype, got[name].shape) == (x.dtype, x.shape), f"{name} is\n{got[name]}, not\n{x}"
        if torch.equal(got[name], x):
            continue
        may_round = name.startswith("gradient") or name.removesuffix(" storage") in rounded
        allowed = tolerance() if may_round else 0
        try:
            torch.testing.assert_close(got[name], x, rtol=0, atol=allowed, equal_nan=True, msg=f"{name}: {{}}".format)
        except AssertionError:
            if not (may_round and x.is_floating_point() and name in exact() and exact()[name].shape == x.shape):
                raise
            assert_accurate(got[name], x, exact()[name], name)
    assert _layouts(got) == _layouts(want), f"the strides and aliases are {_layouts(got)}, not {_layouts(want)}"


def _layouts(seen):
    """Of each output: the strides that matter, the first tensor in its storage, and how far it lies from that one."""
    firsts, layouts = {}, {}
    for name, x in seen.items():
        if x.numel() and not name.startswith("gradient"):
            first = firsts.setdefault(x.untyped_storage().data_ptr(), name)
            strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
            layouts[name] = strides, first, x.data_ptr() - seen[first].data_ptr()
    return {name: layout for name, layout in layouts.items() if name.startswith("output")}


class _Magnitudes(TorchDispatchMode):
    largest, share = 1.0, 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.dtype in TOLERANCE and x.numel() and "empty" not in str(operator):
                self.largest = max(self.largest, x.double().nan_to_num(0, 0, 0).abs().max().item())
                self.share = max(self.share, TOLERANCE[x.dtype])
        return result


def _tolerance(program, args, grad):
    with _Magnitudes() as met:
        observe(program, args, grad)
    return met.largest * met.share
