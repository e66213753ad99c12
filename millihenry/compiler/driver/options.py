"""The compiler's options."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch

from millihenry.compiler.frontend.autograd.partition_private import default_memory_budget
from millihenry.compiler.frontend.lower.settings import Layout, Settings
from millihenry.ir.program import Nest, Program
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling

MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """What `torch.compile(..., options={...})` and `explain` accept.

    fallback: "allow" runs an operator that has no lowering through ATen; "error" refuses and names it.
    bounds: what a bad index does on the GPU: "assert" is a device assert, "raise" an IndexError.
    triton_kernel_layout: the strides that a user's Triton kernel gets: a `Layout` or its name.
    custom_op_layout: the same for a custom operator that has no layout tag of its own.
    contractions: who computes matrix products: the "library", our "generated" kernels, or by "auto" the faster.
    split_k: whether their sums may be split. None follows PyTorch's flags.
    atomics: whether a sum over tiles of scores may be taken by atomics, in any order. Off in deterministic mode.
    batch_invariant: a row's result is the same, bit for bit, in any batch. Refuses what cannot promise that.
    chunks: whether to save memory by computing large products in chunks. None follows PyTorch's memory budget.
    target: the machine that the cost models plan for. None means the one in use.
    rewrites: functions that change the FX graph in place, before it is differentiated.
    passes: functions from program to program, to run in place of the default ones.
    fusion_score: a function of two nests that ranks their fusion; they stay apart unless it is positive.
    tiling: a function from a kernel's outline and its default tiling to the tiling to use.
    verify: checks the program after every pass, and names the first pass that changes a result.
    dump: a folder for the FX graph, the IR after each pass, the kernels and the host program.
    cuda_graphs: replays each graph as a CUDA graph.
    overlap: on sm_90 and later, a short kernel starts while the one before it still runs.
    autotune: measures each kernel's likeliest tilings and the ways to compute a product, and keeps the fastest.
    """

    bounds: Literal["assert", "raise"] = "assert"
    atomics: bool = True
    chunks: bool | None = None
    target: Target | None = None
    rewrites: Sequence[Callable[[torch.fx.GraphModule], object]] | None = None
    passes: Sequence[Callable[[Program], Program]] | None = None
    fusion_score: Callable[[Nest, Nest], float] | None = None
    tiling: Callable[[Outline, Tiling], Tiling] | None = None
    verify: bool = False
    dump: str | os.PathLike[str] | None = None
    cuda_graphs: bool = False
    overlap: bool = True
    autotune: bool = False

    def __post_init__(self) -> None:
        allowed = {"fallback": ("allow", "error"), "bounds": ("assert", "raise")}
        for name, choices in (allowed | {"contractions": ("auto", "library", "generated")}).items():
            if getattr(self, name) not in choices:
                self._refuse(name, _one_of(choices))
        for name in ("triton_kernel_layout", "custom_op_layout"):
            if getattr(self, name) not in (*Layout, *Layout.__members__):
                self._refuse(name, f"a millihenry.Layout or {_one_of(list(Layout.__members__))}")
            object.__setattr__(self, name, Layout(getattr(self, name)))
        for name in ("verify", "cuda_graphs", "overlap", "autotune", "atomics", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "True or False")
        for name in ("split_k", "chunks"):
            if not isinstance(getattr(self, name), bool | None):
                self._refuse(name, "True, False or None")
        if not isinstance(self.target, Target | None):
            self._refuse("target", "a millihenry.Target or None")
        if not isinstance(self.dump, str | os.PathLike | None) or self.dump == "":
            self._refuse("dump", "a folder's path or None")
        if self.batch_invariant and self.contractions == "library":
            raise ValueError(
                'the library\'s products depend on the batch: batch_invariant rules out contractions="library"'
            )
        if self.verify and (self.cuda_graphs or self.autotune):
            raise ValueError(
                "the option verify runs every call in the reference interpreter: turn off cuda_graphs and autotune"
            )
        for name in ("fusion_score", "tiling"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                self._refuse(name, "a function or None")
        for name, kind in [("rewrites", "that change an FX graph"), ("passes", "from program to program")]:
            if (functions := getattr(self, name)) is not None:
                if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
                    self._refuse(name, f"a list of functions {kind}, or None")
                object.__setattr__(self, name, tuple(functions))

    @property
    def experimental(self) -> bool:
        """Whether the passes must really run, so that no cached result will do."""
        hooks = self.rewrites, self.passes, self.fusion_score, self.tiling, self.dump
        return self.verify or any(each is not None for each in hooks)

    def _refuse(self, name: str, valid: str) -> NoReturn:
        raise ValueError(f"the option {name} cannot be {getattr(self, name)!r}: it takes {valid}")

    @classmethod
    def check_name(cls, name: str, advice: str = "") -> None:
        if name not in (names := [field.name for field in dataclasses.fields(cls)]):
            raise ValueError(f"unknown option {name!r}: it must be {_one_of(names)}{advice}")

    @classmethod
    def parse(cls, options: Options | Mapping[str, Any] | None = None, mode: str | None = None, **more: Any) -> Options:
        """The options that a mode and MILLIHENRY_DUMP stand for, overridden by those that are given."""
        if isinstance(options, Options):
            options = {name: x for name, x in vars(options).items() if x != getattr(cls, name)}
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dictionary or a millihenry.Options, not {options!r:.80}")
        options = {**(options or {}), **more}
        if mode not in (None, *MODES):
            raise ValueError(f"unknown mode {mode!r}: it must be {_one_of(list(MODES))}")
        for name in options:
            cls.check_name(name)
        defaults: dict[str, Any] = {"dump": os.environ.get("MILLIHENRY_DUMP") or None, **MODES[mode or "default"]}
        flags = (f"allow_{kind}_reduced_precision_reduction_split_k" for kind in ("fp16", "bf16"))
        if options.get("split_k") is None and not all(getattr(torch.backends.cuda.matmul, flag) for flag in flags):
            options["split_k"] = False
        if options.get("chunks") is None and default_memory_budget() < 1:
            options["chunks"] = True
        chosen = cls(**{**defaults, **options})
        if torch.are_deterministic_algorithms_enabled():  # timings differ from run to run, and so tilings' orders do
            return dataclasses.replace(chosen, atomics=False, autotune=False)
        return chosen


def _one_of(choices: Sequence[str]) -> str:
    return "one of " + ", ".join(map(repr, choices))
