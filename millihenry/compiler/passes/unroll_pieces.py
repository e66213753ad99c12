"""Where guards cut an axis into a few equal pieces, as `cat` does, computes the pieces side by side.

    for j in loops(128): y[j] = where(holds(j < 64), -load(x[j + 64], when=j < 64), load(x[j - 64], when=j >= 64))
becomes
    for j in loops(64): y[j] = -x[j + 64]; y[j + 64] = x[j]

Each element then costs one branch and not all of them, and the pieces share what they have in common.
"""

from millihenry.compiler.passes.fusion.fuse import MOST_NODES
from millihenry.ir.access import address_of, stride_along
from millihenry.ir.index.arithmetic import exact_quotient, linear, normal
from millihenry.ir.index.atoms import Axis, Index, estimate, varies
from millihenry.ir.loops import moved, per_nest
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Predicate

MOST_PIECES = 4
LEAST_RUN = 64  # contiguous bytes that a piece must keep


def unroll_pieces(program: Program) -> Program:
    return per_nest(program, lambda nest: nest if nest.bases else side_by_side(nest, program))


def side_by_side(nest: Nest, program: Program, least_run: int = LEAST_RUN) -> Nest:
    if nest.folds or any(varies(axis.extent) for axis in nest.axes):
        return nest
    for axis in nest.axes:
        length = _piece_length(nest, axis)
        count = exact_quotient(axis.extent, length)
        if type(count) is not int or not 1 < count <= MOST_PIECES:
            continue
        for store in nest.stores:
            stride = stride_along(address_of(store, program), axis)
            if stride is None or abs(estimate(stride * length)) * store.buffer.dtype.itemsize < least_run:
                return nest
        within = Axis(axis.name, length)
        pieces = (moved(nest, {axis: n * length + within}, {axis: (within,)}) for n in range(count))
        unrolled = Nest(tuple(dict.fromkeys(effect for piece in pieces for effect in piece.effects)), nest.origins)
        return unrolled if len(unrolled.nodes) <= max(MOST_NODES, len(nest.nodes)) else nest
    return nest


def _piece_length(nest: Nest, axis: Axis) -> Index:
    """The first place at which a guard on this axis alone changes."""
    cuts = []
    for condition in (condition for node in nest.nodes if isinstance(node, Predicate) for condition in node.guard):
        sign = linear(condition).get((axis,))
        if sign in (1, -1) and not varies(cut := normal(axis - condition if sign == 1 else condition + axis + 1)):
            cuts.append(cut)
    return min(cuts, key=estimate, default=axis.extent)
