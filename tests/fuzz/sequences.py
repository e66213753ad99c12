"""Calls one program again and again, as its floats, sizes, aliases and PyTorch's flags change, with the cache on."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

from millihenry.compiler.driver import compile_cache
from tests import audit
from tests.fuzz import oracle
from tests.fuzz.oracle import Refused
from tests.support import DEVICE

FLOATS = [2.5, 1.5, 7.75, 4.25, 0.5, -1.5, 0.0, 1.0]  # products with them are exact


@contextlib.contextmanager
def _deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def _doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


FLAGS = {
    "": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "deterministic": _deterministic,
    "doubles": _doubles,
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x.clone(), lambda x: x),
}


@dataclass(frozen=True)
class Call:
    sizes: int  # which of the program's sets of arguments
    scale: float
    flag: str = ""
    shared: dict = field(default_factory=dict)  # an argument, and another whose storage it takes
    restart: bool = False  # as in a new process, which has only the cache

    def among(self, names):
        shared = {names.index(x): names.index(y) for x, y in self.shared.items() if {x, y} <= {*names}}
        return replace(self, shared=shared)


def random_calls(random, sizes, pairs):
    """`pairs` are the arguments that could share a storage."""
    calls, flags = [], ["", "", *random.sample(sorted(FLAGS), 2)]
    for _ in range(random.randint(3, 5)):
        shared = dict(random.sample(pairs, 1)) if pairs and random.random() < 0.4 else {}
        settings = random.randrange(sizes), random.choice(FLOATS), random.choice(flags), shared, random.random() < 0.4
        calls.append(Call(*settings))
    return calls


def compare_sequence(program, arguments, calls, rounded=(), grad=False, dynamic=None, **options):
    """Asserts that each of the `calls` does what eager does. The program's last parameter is the float."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MILLIHENRY_CACHE_DIR=folder, MILLIHENRY_CACHE_MB="100"),
        mock.patch.object(compile_cache, "compile_graph", audit.audited),
    ):
        expected = [_expected(program, arguments, call, grad) for call in calls if arguments]
        if not any(expected):
            raise Refused

        def agrees(backend):
            torch.compiler.reset()
            function = torch.compile(program, backend=backend, fullgraph=True, dynamic=dynamic, options=options or None)
            for call, want in zip(calls, expected, strict=True):
                if call.restart:
                    torch.compiler.reset()
                if want:
                    oracle.assert_same(
                        oracle.observe(_bound(function, call), arguments[call.sizes], grad), *want, rounded
                    )

        try:
            agrees("millihenry")
        except Exception as fault:
            options = {}
            oracle.blame(fault, agrees)


def _expected(program, arguments, call, grad):
    """None if eager refuses the call, or if shared memory leaves its result undefined."""
    function, args = _bound(program, call), arguments[call.sizes]
    try:
        if DEVICE.type == "cuda":  # a bad index would end the context
            function(*oracle.prepared(args, False, "cpu"))
        with _NoOverlaps() if call.shared else contextlib.nullcontext():
            return oracle.expectation(function, args, grad)
    except Exception:
        return None


def _bound(function, call):
    def run(*args):
        args = list(args)
        for position, other in call.shared.items():
            args[position] = _inside(args[other], args[position])
        with FLAGS[call.flag]():
            return function(*args, call.scale)

    return run


def _inside(host, guest):
    """A tensor like `guest` that lies in the storage of `host`."""
    return host.as_strided(guest.shape, guest.stride(), guest.storage_offset())


class _NoOverlaps(oracle.TorchDispatchMode):
    """Eager does not always notice that an operator writes what it reads."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [x for x in oracle.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if operator._schema.is_mutable and len({x.untyped_storage() for x in tensors}) < len(tensors):
            raise Refused
        return operator(*args, **kwargs or {})
