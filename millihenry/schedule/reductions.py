"""Whether a nest's reductions fill the GPU as they are, and how to split them if not."""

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
from millihenry.schedule.target import Target, target_of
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


def long_reductions(nest: Nest, program: Program) -> list[Fold]:
    long = [f for f in nest.folds if f.at is None and not varies(f.axis.extent) and f.axes <= set(nest.axes)]
    long = [fold for fold in long if not _is_padded(fold, nest)]
    columns = rows_per_program(nest, program) if long else 1
    return [fold for fold in long if estimate(fold.axis.extent) * columns > target_of(program).row // min(columns, 4)]


def needs_split(nest: Nest, program: Program) -> bool:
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


def prefers_online(fold: Fold, nest: Nest, program: Program) -> bool:
    """Whether a reduction that depends on another should run in the same pass, to read memory once."""
    is_rewritten = any({*store.axes} - {*parallel_axes(nest)} for store in nest.stores)
    on_chip = target_of(program).row // (1 if is_rewritten else 2)  # in registers, or for halves in the cache
    is_long = estimate(fold.axis.extent) * rows_per_program(nest, program) > on_chip
    return varies(fold.axis.extent) or is_long or needs_split(nest, program)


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


def choose_split(fold: Fold, nest: Nest, program: Program, shared: bool) -> Split:
    """With `shared`, another nest holds the rows that the fold runs across, and could take a chunk in each program."""
    columns = rows_per_program(nest, program)
    length = _chunk_length(estimate(fold.axis.extent), max(points(fold.axes), 1), columns, shared, target_of(program))
    if any(each.order for each in nest.folds):  # its chunks must be subtrees
        return Split(power_of_two(length))
    return Split(length, _interleave(fold, nest, program) if columns > 1 and not shared else 1)


def split_by_sample(nest: Nest, program: Program) -> tuple[Index, Split] | None:
    """For column sums over each sample's rows: the samples, and chunks that suit a kernel which holds those rows."""
    target, first = target_of(program), next(iter(nest.folds), None)
    if first is None or rows_per_program(nest, program) == 1 or any(varies(x.extent) for x in (first.axis, *nest.axes)):
        return None
    if any((fold.axis, fold.axes, fold.height, fold.order) != (first.axis, first.axes, 1, None) for fold in nest.folds):
        return None
    ordered = by_stride(
        [*(axis for axis in nest.axes if axis in first.axes), first.axis], [main_address(nest, program)]
    )
    samples, columns = ordered[: (place := ordered.index(first.axis))], ordered[place + 1 :]
    extent, rows = estimate(first.axis.extent), estimate(first.axis.extent) * points(samples)
    if points(samples) < 2 or bytes_moved(nest) / target.bandwidth < 4 * target.launch_seconds:
        return None
    chunks = max(extent // _chunk_length(rows, points(columns), COLUMN_BLOCK, True, target), 2)
    is_worth_it = extent >= chunks * max(target.block // 64, 2)  # or the partial results would rival the data
    return (prod(axis.extent for axis in samples), Split(-(-extent // chunks))) if is_worth_it else None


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


def _chunk_length(extent: int, rows: int, columns: int, shared: bool, target: Target) -> int:
    wanted, least = PROGRAMS_PER_SM * target.processors, max(4 * target.block // columns, 2)
    if not shared or columns == 1:
        # For each chunk. One program takes several chunks of a few columns.
        programs = rows if columns == 1 else 1 / 4 if rows < SHORT_RUN else math.ceil(rows / (4 * columns))
        return max(power_of_two(extent * programs / wanted), least)
    if rows <= target.block:
        return max(power_of_two(extent / wanted), least // 8, 2)
    # Wide programs are few to an SM, and their partial results are large. So make fewer, in whole waves.
    wanted //= min(power_of_two(rows / target.block), 4)
    return max(-(-extent // (4 * wanted)) * 4, least // 8)
