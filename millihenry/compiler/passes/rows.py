"""How the rows of a nest with reductions would fill the GPU. Fusion and the schedules of reductions go by this."""

from __future__ import annotations

from millihenry.codegen.traffic import access_bytes, points, row_axes, step
from millihenry.ir.atoms import Index, Indirect, Mod, estimate, varies
from millihenry.ir.index import dot, linear, normal
from millihenry.ir.program import Nest, Program
from millihenry.ir.ranges import factor
from millihenry.ir.values import Fold

COLUMN_LANES = 32  # the rows that one program takes when they, and not the folded axis, are contiguous


def main_address(nest: Nest, program: Program) -> Index:
    largest = max(nest.loads, key=access_bytes, default=None)
    return 0 if largest is None else dot(largest.index, program.strides_of(largest.buffer))


def woven_run(fold: Fold, address: Index) -> int | None:
    """How many elements the fold reads in a run, if that is a few and the next row's follow: a group's channels."""
    for atoms, weight in linear(address).items():
        match atoms:
            case (Mod(left=left, right=int(run)),) if left is fold.axis and weight == 1 and run < 2 * COLUMN_LANES:
                is_woven = any(step(address, row) == run for row in fold.axes) and factor(fold.axis.extent) % run == 0
                return run if is_woven else None
    return None


def rows_per_program(nest: Nest, program: Program) -> int:
    address = main_address(nest, program)
    across = any(step(address, axis) == 1 for axis in row_axes(nest)) or any(woven_run(f, address) for f in nest.folds)
    return min(COLUMN_LANES, program.target.block // 4, max(points(row_axes(nest)), 1)) if across else 1


def _is_padded(fold: Fold, nest: Nest) -> bool:
    """Whether it sweeps one jagged row and its padding, which moves no bytes."""
    conditions = (condition for each in nest.loads for condition in each.guard)
    lengths = (normal(condition + fold.axis + 1) for condition in conditions)
    return any(isinstance(length, Indirect) and fold.axis not in length.axes for length in lengths)


def long_reductions(nest: Nest, program: Program) -> list[Fold]:
    long = [f for f in nest.folds if f.at is None and not varies(f.axis.extent) and f.axes <= set(nest.axes)]
    long = [fold for fold in long if not _is_padded(fold, nest)]
    lanes = rows_per_program(nest, program) if long else 1
    return [fold for fold in long if estimate(fold.axis.extent) * lanes > program.target.row // min(lanes, 4)]


def too_few_rows(nest: Nest, program: Program) -> bool:
    """Whether the nest has long reductions, and too few programs to work on them."""
    if not long_reductions(nest, program):
        return False
    lanes = rows_per_program(nest, program)
    return points(row_axes(nest)) // lanes < (4 if lanes > 1 else 2) * program.target.processors


def can_carry_columns(nest: Nest, program: Program) -> bool:
    """Whether it reduces rows that are short enough to keep accumulators for their columns beside them."""
    plain = all(fold.at is None and not varies(fold.axis.extent) for fold in nest.folds)
    return plain and 0 < max((4 * estimate(fold.axis.extent) for fold in nest.folds), default=0) <= program.target.row
