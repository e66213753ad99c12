"""The optimisations. Each is a function from program to program, and any of them may be left out."""

import dataclasses
from collections.abc import Callable

from millihenry.compiler.passes.atomic_sums import atomic_sums
from millihenry.compiler.passes.balance_rows import balance_rows
from millihenry.compiler.passes.batch_alike import batch_alike
from millihenry.compiler.passes.chunk_products import chunk_products
from millihenry.compiler.passes.combine_runs import combine_runs
from millihenry.compiler.passes.compress_padding import compress_padding
from millihenry.compiler.passes.free_early import free_early
from millihenry.compiler.passes.fusion.fuse import fuse
from millihenry.compiler.passes.fusion.fuse_contractions import fuse_contractions
from millihenry.compiler.passes.fusion.fuse_vectors import fuse_vectors
from millihenry.compiler.passes.gather_scalars import gather_scalars
from millihenry.compiler.passes.inline import inline
from millihenry.compiler.passes.invert_scatters import invert_scatters
from millihenry.compiler.passes.layouts import assign_layouts
from millihenry.compiler.passes.memory import plan_memory
from millihenry.compiler.passes.merge_reductions import merge_reductions
from millihenry.compiler.passes.narrow_folds import narrow_folds
from millihenry.compiler.passes.narrow_ranges import narrow_ranges
from millihenry.compiler.passes.order_folds import order_folds
from millihenry.compiler.passes.postpone_calls import postpone_calls
from millihenry.compiler.passes.propagate_indices import propagate_indices
from millihenry.compiler.passes.prove_bounds import prove_bounds
from millihenry.compiler.passes.prune import prune
from millihenry.compiler.passes.skip_copies import skip_copies
from millihenry.compiler.passes.skip_hidden_loads import skip_hidden_loads
from millihenry.compiler.passes.split_axes import split_axes
from millihenry.compiler.passes.split_reductions import split_reductions
from millihenry.compiler.passes.split_sorts import split_sorts
from millihenry.compiler.passes.spread_scatters import spread_scatters
from millihenry.compiler.passes.summarise_masks import summarise_masks
from millihenry.compiler.passes.unroll_folds import unroll_folds
from millihenry.compiler.passes.unroll_pieces import unroll_pieces
from millihenry.compiler.passes.unroll_windows import unroll_windows
from millihenry.ir.program import Call, Operand, Program

Pass = Callable[[Program], Program]


def default_passes() -> list[Pass]:
    return [
        prune,
        split_sorts,
        inline,
        propagate_indices,
        split_axes,
        propagate_indices,  # plain strides prove ranges that the digits of a dynamic size hid
        invert_scatters,
        unroll_folds,
        inline,  # inverted scatters and unrolled folds are producers like any other
        compress_padding,
        narrow_ranges,
        inline,  # and so are reductions that narrowed to one element
        prove_bounds,
        split_axes,
        assign_layouts,
        order_folds,
        fuse,
        inline,  # readers that now share a nest count once
        prove_bounds,  # checks that now share a nest can merge
        chunk_products,
        fuse_contractions,
        atomic_sums,
        gather_scalars,
        fuse_vectors,
        summarise_masks,
        skip_copies,
        unroll_windows,
        narrow_folds,
        merge_reductions,
        split_reductions,
        balance_rows,
        skip_hidden_loads,
        combine_runs,
        spread_scatters,
        unroll_pieces,
        batch_alike,
        free_early,
        postpone_calls,
        plan_memory,
    ]


def everywhere(step: Pass, program: Program) -> Program:
    """Applies a pass to a program and to those nested in it."""

    def operand(given: Operand) -> Operand:
        if isinstance(given, Program):
            return everywhere(step, given)
        return tuple(map(operand, given)) if isinstance(given, tuple) else given

    def holds_program(call: Call) -> bool:
        return any(isinstance(each, Program) for each in call.args)

    nested = {call: operand(call.args) for call in program.body if isinstance(call, Call) and holds_program(call)}
    if nested:
        program = program.with_body(
            [dataclasses.replace(s, args=nested[s]) if s in nested else s for s in program.body]
        )
    if not isinstance(result := step(program), Program):
        raise TypeError(f"a pass must return a program, not {result!r:.80}")
    # A memory plan holds only for the statements that it was made for.
    return plan_memory(result) if program.homes and result.body != program.body else result
