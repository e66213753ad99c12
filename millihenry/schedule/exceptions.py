"""Tilings that were measured to be slower than the cost function makes them. Each names a case in `timings.jsonl`."""

import math

from millihenry.ir.index.atoms import estimate
from millihenry.schedule.candidates import Array, Tilings
from millihenry.schedule.space import VECTOR_BYTES, Outline
from millihenry.schedule.streams import streams
from millihenry.schedule.tiling import longest, power_of_two
from millihenry.schedule.work import LINE

HELD_SCAN, HELD_HALVES = 4096, 20480  # elements of a row
LEAST_PROGRAMS = 256


def is_overrated(outline: Outline, tilings: Tilings) -> Array:
    # Staged tiles are read back in the layout of a transposed load of scalars, with conflicts between banks. That took
    # three times as long: `bench swin_train_1 #103`.
    loads = [each for each in streams(outline) if each.is_large and each.is_load and each.strides]
    staged = {each.along for each in loads if each.is_aligned}
    is_turned = any(not each.is_aligned and staged - {next(iter(each.strides))} for each in loads)
    found = (tilings.stages > 1) & is_turned
    columns = next((dim for dim in outline.dims if dim.spread and dim.contiguous), None)
    line = outline.vector * LINE // VECTOR_BYTES  # in elements
    rows = math.prod(estimate(dim.axis.extent) for dim in outline.dims if dim.spread)
    for dim, mode in zip(outline.dims, tilings.modes, strict=True):
        length = estimate(longest(dim))
        if mode == "loop" and outline.scans(dim) and columns and rows >= LEAST_PROGRAMS * line:
            # With less than a cache line for each warp, a scan took a fifth longer: `recurrent 6 6144 2560`.
            found |= tilings.blocks[columns.axis] < min(line, estimate(columns.axis.extent)) * tilings.warps
        if mode == "loop" and outline.scans(dim) and dim.contiguous:
            # A loop over a row that nearly fills a block took up to 1.9 times as long: `recurrent 20000 2048 1 True`.
            found |= power_of_two(length) <= min(HELD_SCAN, length * 4 / 3)
        if mode == "held" and outline.vector > 4 and not outline.scans(dim):
            # Widened, such a row leaves room for one program on an SM, which took a third longer: `softmax 3000 24576`.
            found |= length > HELD_HALVES
    return found
