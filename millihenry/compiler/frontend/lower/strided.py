"""Between index maps and strides."""

from collections.abc import Callable

from millihenry.ir.index.arithmetic import dense_strides, linearise, prod, unflatten
from millihenry.ir.index.atoms import Index
from millihenry.ir.interning import memoised

Shape = tuple[Index, ...]


@memoised
def reshaper(new: Shape, old: Shape) -> Callable[[Shape], list[Index]]:
    """Maps an index of shape `new` to the one of shape `old` at the same row-major position.

    Runs of dimensions with provably equal products are mapped apart, which keeps the indices small. A dimension
    of size 1 is left out of them, or two reads of one element would not look alike.
    """
    if 0 in new or 0 in old:
        return lambda at: [0] * len(old)
    ends = {prod(old[:end]): end for end in range(len(old) + 1)}
    cuts = [(0, 0)]
    for end in range(1, len(new)):
        if ends.get(prod(new[:end]), 0) > cuts[-1][1]:
            cuts.append((end, ends[prod(new[:end])]))
    runs = [
        (slice(a, c), [0 if n == 1 else s for n, s in zip(new[a:c], dense_strides(new[a:c]), strict=True)], old[b:d])
        for (a, b), (c, d) in zip(cuts, [*cuts[1:], (len(new), len(old))], strict=True)
    ]

    def source(at: Shape) -> list[Index]:
        index: list[Index] = []
        for dims, steps, sizes in runs:
            index += at[dims] if new[dims] == sizes else unflatten(linearise(at[dims], steps), sizes)
        return index

    return source


def same_addresses(shape: Shape, first: Shape, second: Shape) -> bool:
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def dense_order(shape: Shape, strides: Shape) -> list[int] | None:
    """The dimensions from outermost to innermost, if the strides provably leave no gap and no overlap."""
    pending = [dim for dim, size in enumerate(shape) if size != 1]
    order: list[int] = []
    while pending:
        step = prod(shape[dim] for dim in order)
        inner = next((dim for dim in reversed(pending) if strides[dim] == step), None)
        if inner is None:
            return None
        pending.remove(inner)
        order.insert(0, inner)
    return [dim for dim, size in enumerate(shape) if size == 1] + order
