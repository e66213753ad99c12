"""Gives strides to the buffers that nothing pins, so that each nest writes in the order in which it reads.

    a = f32[8, 4]; a[i, j] = x[j, i]
becomes
    a = f32[8, 4](strides=(1, 8)); a[i, j] = x[j, i]
"""

from dataclasses import replace

from millihenry.ir.access import access_bytes, address_of, by_stride, stride_along, windowed
from millihenry.ir.index.arithmetic import dense_strides
from millihenry.ir.index.atoms import axes_of, estimate
from millihenry.ir.program import Program


def assign_layouts(program: Program) -> Program:
    strides = dict(program.strides)
    laid_out = replace(program, strides=strides)
    for statement in reversed(program.body):  # a base laid out like its result can be updated in place
        strides.update({base: strides[new] for new, base in statement.bases if new in strides and base not in strides})
    for nest in program.nests:
        for store in nest.stores:
            if store.buffer in strides or len(store.index) < 2:
                continue
            if store.base is not None:  # in its order, but not with its strides: an input may overlap itself
                steps = [-estimate(stride) for stride in laid_out.strides_of(store.base)]
                order = sorted(range(len(steps)), key=steps.__getitem__)
                strides[store.buffer] = dense_strides(store.buffer.shape, order)
                continue
            moving = [axis for axis in store.axes if axis.extent != 1]
            shifted = windowed(nest)  # among equals, these are read the most
            for each in sorted(nest.loads, key=lambda x: (access_bytes(x), x.buffer in shifted), reverse=True):
                address = address_of(each, laid_out)
                if all(stride_along(address, axis) not in (0, None) for axis in moving):
                    rank = {axis: n for n, axis in enumerate(by_stride(moving, [address]))}
                    depths = [max((rank.get(a, -1) for a in axes_of(index)), default=-1) for index in store.index]
                    strides[store.buffer] = dense_strides(
                        store.buffer.shape, sorted(range(len(depths)), key=depths.__getitem__)
                    )
                    break
    return laid_out
