"""The steps between a graph of PyTorch's and a program, which compiling and exporting share."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.fx import GraphModule

from millihenry.compiler.frontend import ops, products, torch_private  # noqa: F401  (`ops` registers the lowerings)
from millihenry.compiler.frontend.autograd.recomputation import recompute_padded
from millihenry.compiler.frontend.decompositions import early_private, invariant
from millihenry.compiler.frontend.decompositions.registry import EARLY
from millihenry.compiler.frontend.lower.graph import lower
from millihenry.compiler.frontend.lower.settings import Settings
from millihenry.compiler.frontend.lower.symbols import bound_narrow_ranges
from millihenry.compiler.frontend.mutation.writes import restore_scatters
from millihenry.compiler.frontend.products.convolutions import mark_small_convolutions
from millihenry.compiler.frontend.products.flex import write_out_flex
from millihenry.compiler.frontend.products.masked_attention import (
    UNFUSED,
    chooses_a_kernel,
    unfused_attention,
    write_out_masked_attention,
)
from millihenry.compiler.frontend.products.pieces import split_joined_products
from millihenry.compiler.frontend.products.recompute import recompute_large_products
from millihenry.compiler.frontend.products.rounding import mark_needless_roundings
from millihenry.compiler.frontend.rewrites.attention import drop_plain_masks, move_row_masks
from millihenry.compiler.frontend.rewrites.cats import flatten_cats
from millihenry.compiler.frontend.rewrites.complex_pairs import split_complex
from millihenry.compiler.frontend.rewrites.matmul_padding import pad_matmuls
from millihenry.compiler.frontend.rewrites.permutations import gather_permuted_rows
from millihenry.compiler.frontend.rewrites.rng import seed_recomputed_rng
from millihenry.compiler.frontend.rewrites.unused_checks import keep_unused_checks
from millihenry.compiler.frontend.scans.rewrites import replace_scans
from millihenry.ir.program import Program

Rewrite = Callable[[GraphModule], None]

# Of Dynamo's graph, before it is differentiated.
REWRITES: list[Rewrite] = [write_out_flex, keep_unused_checks, replace_scans, move_row_masks, bound_narrow_ranges]
# Of the ATen graph, before it is split into a forward and a backward.
JOINT_REWRITES: list[Rewrite] = [
    restore_scatters,
    split_complex,
    flatten_cats,
    drop_plain_masks,
    gather_permuted_rows,
    write_out_masked_attention,
    split_joined_products,
    recompute_large_products,
    mark_needless_roundings,
    mark_small_convolutions,
    pad_matmuls,
    recompute_padded,
    seed_recomputed_rng,
]


class Stages:
    """For a module and the graphs that are traced from it. The driver's subclass explains a failure, and dumps."""

    def __init__(self, module: GraphModule, settings: Settings) -> None:
        self.original, self.settings = torch_private.copy_of(module), settings  # rewrites change the module itself

    def stage(self, name: str, module: GraphModule) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def before_autograd(self) -> contextlib.AbstractContextManager[None]:
        """A context in which tracing uses the early decompositions."""
        table = EARLY | (invariant.EARLY if self.settings.batch_invariant else {})
        table |= {UNFUSED: unfused_attention} if self._applies(unfused_attention) else {}
        return early_private.replacing(table)

    def rewritten(self, module: GraphModule, rewrites: Sequence[Rewrite]) -> GraphModule:
        for rewrite in filter(self._applies, rewrites):
            with self.stage(f"the rewrite {rewrite.__name__}", module):
                rewrite(module)
        return module

    def _applies(self, rewrite: Callable[..., object]) -> bool:
        if rewrite in (write_out_masked_attention, unfused_attention) and chooses_a_kernel(self.original):
            return False
        if self.settings.batch_invariant and rewrite in (split_joined_products, mark_needless_roundings):
            return False  # by the sizes, they change what is rounded
        return self.settings.generates_products or not rewrite.__module__.startswith(products.__name__)

    def lowered(self, module: GraphModule, inference: bool, backward: bool = False) -> tuple[Program, torch.device]:
        """A backward sums over the batch, so nothing is promised of its rows."""
        settings = replace(self.settings, batch_invariant=False) if backward else self.settings
        with torch_private.real_tensors():
            return lower(module, settings, inference)
