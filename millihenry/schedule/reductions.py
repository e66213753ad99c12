"""Whether a nest's reductions fill the GPU as they are, and the splits of them that are worth pricing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from millihenry.ir.access import access_bytes, address_of, by_stride, bytes_moved, points, stride_along, windowed
from millihenry.ir.index.arithmetic import ceildiv, extreme, floordiv, linear, maximum, minimum, normal, prod
from millihenry.ir.index.atoms import Axis, Index, Indirect, Mod, axes_of, estimate, varies
from millihenry.ir.index.ranges import factor
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Fold, Load, walk
from millihenry.schedule.space import SHORT_RUN, large_accesses, parallel_axes, vector_length
from millihenry.schedule.target import target_of
from millihenry.schedule.tiling import power_of_two

COLUMN_BLOCK = 32  # the results that one program computes in an outer reduction, where they are contiguous
PROGRAMS_PER_SM = 8
MOST_WASTED = 1 / 12  # of a kernel's time, on looking for long rows where there may be none


def main_address(nest: Nest, program: Program) -> Index:
    largest = max(nest.loads, key=access_bytes, default=None)
    return 0 if largest is None else address_of(largest, program)


def inner_run(fold: Fold, address: Index) -> int | None:
    """How many elements the fold reads in a run, if that is a few and the next row's follow: a group's channels."""
    for atoms, weight in linear(address).items():
        match atoms:
            case (Mod(left=left, right=int(run)),) if left is fold.axis and weight == 1 and run < 2 * COLUMN_BLOCK:
                is_interleaved = (
                    any(stride_along(address, row) == run for row in fold.axes) and factor(fold.axis.extent) % run == 0
                )
                return run if is_interleaved else None
    return None


def rows_per_program(nest: Nest, program: Program) -> int:
    address = main_address(nest, program)
    tiled = [address_of(each, program) for each in large_accesses(nest)] if windowed(nest) else [address]
    is_outer = any(stride_along(each, axis) == 1 for each in tiled for axis in parallel_axes(nest)) or any(
        inner_run(f, address) for f in nest.folds
    )
    return min(COLUMN_BLOCK, target_of(program).block // 4, max(points(parallel_axes(nest)), 1)) if is_outer else 1


def _is_padded(fold: Fold, nest: Nest) -> bool:
    """Whether it runs along one jagged row and its padding, which moves no bytes."""
    conditions = (condition for each in nest.loads for condition in each.guard)
    lengths = (normal(condition + fold.axis + 1) for condition in conditions)
    return any(isinstance(length, Indirect) and fold.axis not in length.axes for length in lengths)


def may_be_long(fold: Fold, nest: Nest, program: Program) -> bool:
    """Whether a program might not keep its terms in registers, beside the other values of a usual kernel."""
    length = estimate(fold.axis.extent) * rows_per_program(nest, program)
    return varies(fold.axis.extent) or length > target_of(program).row // 4


def long_reductions(nest: Nest, program: Program) -> list[Fold]:
    plain = (f for f in nest.folds if f.at is None and not varies(f.axis.extent) and f.axes <= set(nest.axes))
    return [fold for fold in plain if may_be_long(fold, nest, program) and not _is_padded(fold, nest)]


def is_underfilled(nest: Nest, program: Program) -> bool:
    """Whether the nest has long reductions, and too few programs to work on them."""
    if not long_reductions(nest, program):
        return False
    columns = rows_per_program(nest, program)
    return points(parallel_axes(nest)) // columns < (4 if columns > 1 else 2) * target_of(program).processors


def can_host_column_sums(nest: Nest, program: Program) -> bool:
    """Whether it reduces rows that are short enough to keep accumulators for their columns beside them."""
    plain = all(fold.at is None and not varies(fold.axis.extent) for fold in nest.folds)
    return (
        plain and 0 < max((4 * estimate(fold.axis.extent) for fold in nest.folds), default=0) <= target_of(program).row
    )


@dataclass(frozen=True)
class Split:
    """Each chunk takes up to `length` positions, `interleave` apart. That divides the extent which is split."""

    length: int
    interleave: int = 1

    def counts(self, extent: Index) -> tuple[Index, ...]:
        """The extents of the axes that pick a chunk."""
        return ceildiv(extent, self.length * self.interleave), *[self.interleave] * (self.interleave > 1)

    def within(self, extent: Index, outer: Sequence[Axis], name: str) -> tuple[Axis, Index]:
        """An axis through one chunk, and the position that it stands for. The last chunks may be short."""
        chunk, *offset = outer
        inner = Axis(name, minimum(self.length, floordiv(extent, self.interleave) - chunk * self.length))
        return inner, normal((chunk * self.length + inner) * self.interleave + sum(offset))


def splits(fold: Fold, nest: Nest, program: Program) -> list[Split]:
    """The first gives each SM several programs. The second has fewer partial results."""
    target, columns, rows = target_of(program), rows_per_program(nest, program), max(points(fold.axes), 1)
    # For each chunk. One program takes several chunks of a few columns.
    programs = rows if columns == 1 else 1 / 4 if rows < SHORT_RUN else math.ceil(rows / (4 * columns))
    extent, least = estimate(fold.axis.extent), max(4 * target.block // columns, 2)
    length = power_of_two(max(extent * programs / (PROGRAMS_PER_SM * target.processors), least))
    is_free = columns > 1 and not any(each.order for each in nest.folds)  # the chunks of a fixed order are subtrees
    interleave = _interleave(fold, nest, program) if is_free else 1
    return [Split(each, interleave) for each in (length, 4 * length) if each < extent]


def splits_for_a_host(nest: Nest, program: Program) -> list[Split]:
    """Of column sums, over all rows or over each sample's: chunks that suit a kernel which holds those rows."""
    target, first = target_of(program), nest.folds[0]
    if rows_per_program(nest, program) == 1 or any(varies(axis.extent) for axis in (first.axis, *nest.axes)):
        return []
    if any((x.axis, x.axes, x.height, x.at, x.order) != (first.axis, first.axes, 1, None, None) for x in nest.folds):
        return []
    own = [*(axis for axis in nest.axes if axis in first.axes), first.axis]
    ordered = by_stride(own, [main_address(nest, program)])
    samples, width = points(ordered[: (place := ordered.index(first.axis))]), points(ordered[place + 1 :])
    extent, least = estimate(first.axis.extent), max(target.block // 64, 2)
    # Wide programs are few to an SM, and their partial results are large. So make fewer, in whole waves.
    share = extent * samples * min(power_of_two(width / target.block), 4) / (PROGRAMS_PER_SM * target.processors)
    length = max(power_of_two(share) if width <= target.block else 4 * math.ceil(share / 4), least)
    lengths = (each if samples == 1 else -(-extent // max(extent // each, 2)) for each in (length, 2 * length))
    return [Split(each) for each in dict.fromkeys(lengths) if least <= each < extent]


def chunks_of_long_rows(fold: Fold, nest: Nest, program: Program) -> tuple[int, Index] | None:
    """The length and the number of chunks for jagged rows, if one row could take far longer than all of them should."""
    target, most = target_of(program), extreme(fold.axis.extent, True)
    along = [each for each in walk(fold.operands) if isinstance(each, Load) and fold.axis in each.axes]
    counting = 2 * target.launch_seconds * target.bandwidth + 32 * points(axes_of(fold.axis.extent))  # as bytes
    if not along or counting > MOST_WASTED * bytes_moved(nest):
        return None
    largest, row = max(along, key=access_bytes), {fold.axis, *axes_of(fold.axis.extent)}
    steps = access_bytes(largest) // (largest.dtype.itemsize * max(points(largest.axes - row), 1))
    sharing = max(points(fold.axes - row) // rows_per_program(nest, program), 1)  # the programs that one row gets
    if estimate(most) * target.processors < 2 * steps * sharing:
        return None
    least = max(4 * target.block // rows_per_program(nest, program), 2)
    length = max(power_of_two(steps * sharing / (PROGRAMS_PER_SM * target.processors)), least)
    return (length, maximum(ceildiv(most, length), -(-steps // length))) if estimate(most) > 2 * length else None


def _interleave(fold: Fold, nest: Nest, program: Program) -> int:
    """How many of the fold's positions to take side by side, so that with the rows they make whole vectors."""
    address, vector = main_address(nest, program), vector_length(nest)
    if run := inner_run(fold, address):
        return run
    stride = stride_along(address, fold.axis)
    inner = [axis for axis in fold.axes if 0 < estimate(stride_along(address, axis) or 0) < estimate(stride or 0)]
    if type(stride) is not int or stride != prod(axis.extent for axis in inner):
        return 1
    unit = COLUMN_BLOCK if stride < SHORT_RUN and points(fold.axes) > stride else vector
    return math.gcd(unit // math.gcd(stride, unit), factor(fold.axis.extent))
