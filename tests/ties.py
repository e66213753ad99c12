"""Eager, with the ties that it leaves open settled as the manual says: as a stable sort would."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
TIED = (aten.sort.default, aten.sort.stable, aten.topk.default, aten.kthvalue.default, aten.median.dim)


def _ranked(x, dim, descending, start, count, like):
    """On the CPU, since CUDA's radix sort takes a NaN whose sign bit is set for the smallest value."""
    pair = torch.atleast_1d(x).cpu().sort(dim=dim, descending=descending, stable=True)
    return tuple(y.copy_(z.narrow(dim, start, count).view(y.shape)) for y, z in zip(like, pair, strict=True))


class StableTies(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator not in TIED:
            return result
        given = {each.name: each.default_value for each in operator._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        x, dim = given["self"], given["dim"]
        if x.numel() <= 1:
            return result
        if operator is aten.kthvalue.default:
            return _ranked(x, dim, False, given["k"] - 1, 1, result)
        if operator is aten.median.dim:
            middle = _ranked(x, dim, False, (x.shape[dim] - 1) // 2, 1, [y.clone() for y in result])
            first_nan = x.isnan().byte().argmax(dim).view(result[1].shape)
            return result[0], result[1].copy_(torch.where(result[0].isnan(), first_nan, middle[1]))
        return _ranked(x, dim, given.get("descending", given.get("largest")), 0, given.get("k", x.shape[dim]), result)
