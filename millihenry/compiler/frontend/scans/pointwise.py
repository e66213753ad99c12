"""Scans with an elementwise function: one operator in the graph, whose gradient is a second scan, in reverse.

With `y[t] = f(y[t-1], x[t])`, the whole gradient of `y[t]` is `g[t] = dy[t] + J[t+1]' g[t+1]`, where J is f's Jacobian
in its first operand. Composing such affine maps is associative. Leaves that no gradient reaches, and entries of J
that are always zero, are left out: that saves work, and keeps an unused leaf's overflow from becoming NaN.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.scans.tree import Step, tree_scan
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.ir.ops import DTYPES

aten = torch.ops.aten
_UNTAGGED = """alias clone copy copy_ detach _to_copy fill fill_ zero_ empty_like full_like ones_like zeros_like
    floor_divide masked_fill masked_fill_ log_sigmoid_forward gelu hardswish leaky_relu"""
ELEMENTWISE = {getattr(aten, name) for name in _UNTAGGED.split()}
_SHAPED_AFRESH = (aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros)
Jacobian = dict[tuple[int, int], Tensor]  # (result, earlier operand)


class NotPointwise(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f'combine_mode="pointwise" does not fit, because {reason}: use "generic" or "auto"')


class _Mixes(NotPointwise):
    def __init__(self, operator: object) -> None:
        super().__init__(f"combine_fn uses {operator}, which is not elementwise")
        self.operator = operator


class _Inspection(torch_private.TorchDispatchMode):
    """Refuses any operator that mixes the elements of the operands, or of what is computed from them."""

    def __init__(self, operands: Iterable[Tensor]) -> None:
        super().__init__()
        self.derived = {id(x): x for x in operands}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(operator, "overloadpacket", operator)
        is_derived = any(id(x) in self.derived for x in pytree.tree_leaves((args, kwargs)))
        if not is_derived or name in _SHAPED_AFRESH or getattr(operator, "namespace", "") == "prim":
            return operator(*args, **kwargs)
        if name in ELEMENTWISE or torch.Tag.pointwise in getattr(operator, "tags", ()):
            result = operator(*args, **kwargs)
            self.derived |= {id(x): x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)}
            return result
        with self:  # in inference mode, composite operators arrive whole
            result = operator.decompose(*args, **kwargs) if hasattr(operator, "decompose") else NotImplemented
        if result is NotImplemented:
            raise _Mixes(name)
        return result


class _Naming(torch.overrides.TorchFunctionMode):
    """Gives the operator at fault the name that the user called it by, too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except _Mixes as mixes:
            raise _Mixes(f"{getattr(function, '__name__', '').strip('_')} ({mixes.operator})") from None


def refuse_unless_pointwise(step: Step, xs: Sequence[Tensor], extras: Sequence[Any]) -> torch.Size:
    """Returns the shape that the slices broadcast to."""
    slices = [torch.ones(x.shape[1:], dtype=x.dtype, device=x.device) for x in (*xs, *xs)]
    with torch.no_grad(), _Inspection(slices), _Naming():
        step(*slices, *extras)
    try:
        return torch.broadcast_shapes(*(x.shape for x in slices))
    except RuntimeError:
        raise NotPointwise(f"the leaves' slices {[list(x.shape[1:]) for x in xs]} do not broadcast") from None


def scan_leaves(step: Step, xs: Sequence[Tensor], extras: Sequence[Any], mode: str = "auto") -> list[Tensor]:
    """The scan along dimension 0, while a graph is traced. `extras` holds all else that `step` uses."""
    shape, length = None, xs[0].shape[0]
    if has_free_unbacked_symbols(length) and not statically_known_true(length > 1):
        # PyTorch's operator must know that there are elements. Two more, at the end, change nothing before them.
        longer = [torch.cat([x, x.new_ones(2, *x.shape[1:])]) for x in xs]
        return [aten.slice(y, 0, 0, length) for y in scan_leaves(step, longer, extras, mode)]
    if mode != "generic":
        try:
            shape = refuse_unless_pointwise(step, xs, extras)
        except NotPointwise:
            if mode == "pointwise":
                raise
    is_trivial = any(statically_known_true(size == 0) for x in xs for size in x.shape)
    has_kernel = all(x.dtype in DTYPES.values() for x in xs) and torch_private.active_transforms() <= {"Vmap"}
    if shape is None or is_trivial or not has_kernel:
        return tree_scan(lambda *slices: step(*slices, *extras), xs, traced=True)

    def widened(*args: Any) -> list[Tensor]:
        return [torch.zeros_like(x).copy_(y) for y, x in zip(step(*args), args, strict=False)]

    ranked = [x.unflatten(0, (-1, *[1] * (len(shape) + 1 - x.ndim))) if x.ndim <= len(shape) else x for x in xs]
    ys = FusedScan.apply(widened, len(xs), *(x.expand(-1, *shape) for x in ranked), *extras)
    return [_narrowed(y, x.shape) for y, x in zip(ys, xs, strict=True)]


def _narrowed(y: Tensor, shape: torch.Size) -> Tensor:
    """Undoes a broadcast."""
    while y.ndim > len(shape):
        y = y[:, 0]
    return y[tuple(slice(None if statically_known_true(n == m) else n) for n, m in zip(shape, y.shape, strict=True))]


class FusedScan(torch.autograd.Function):
    """`apply(step, count, *leaves, *extras)`, for `count` leaves of one shape."""

    @staticmethod
    def forward(step: Step, count: int, *args: Any) -> tuple[Tensor, ...]:
        return torch_private.scan_without_gradient(step, args[:count], args[count:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], ys: tuple[Tensor, ...]) -> None:
        ctx.step, ctx.count, *args = inputs
        ctx.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*ys, *(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], step: Step, count: int, *args: Any) -> tuple[Any, Any]:
        xs = [
            x.unsqueeze(1).expand(-1, info.batch_size, *x.shape[1:]) if dim is None else x.movedim(dim, 1)
            for x, dim in zip(args[:count], dims[2:], strict=False)
        ]
        batched = torch.vmap(step, (0,) * 2 * count + dims[2 + count :])
        return FusedScan.apply(batched, count, *xs, *args[count:]), (1,) * count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        count, saved, wanted = ctx.count, ctx.saved_tensors, ctx.needs_input_grad[2:]
        # Made from a tangent, so that nothing that is shifted by it can be computed by the forward, and saved.
        origin = next(tangent for tangent in tangents if tangent is not None).new_zeros((), dtype=torch.int64)
        steps = origin + torch.arange(saved[0].shape[0], device=saved[0].device)
        first = (steps == 0).view(-1, *[1] * (saved[0].ndim - 1))
        earlier = [y[(steps - 1).clamp(min=0)].detach().requires_grad_(y.is_floating_point()) for y in saved[:count]]
        args = [
            number if x is None else x.detach().requires_grad_(needed)
            for x, number, needed in zip(saved[count:], ctx.numbers, wanted, strict=True)
        ]
        with torch.enable_grad():
            results = torch.vmap(lambda *slices: ctx.step(*slices, *args[count:]))(*earlier, *args[:count])

        jacobian: Jacobian = {}
        reached = [slot for slot, tangent in enumerate(tangents) if tangent is not None]
        for j in reached:  # which grows
            for i, entry in enumerate(_gradients([(results[j], torch.ones_like(results[j]))], earlier)):
                if entry is not None:
                    jacobian[j, i] = entry[(steps + 1).clamp(max=steps.shape[0] - 1)]
                    reached += [] if i in reached else [i]
        totals = _solve(
            jacobian, {j: torch.zeros_like(results[j]) if tangents[j] is None else tangents[j] for j in reached}
        )

        # The first result is the first element itself, so the function plays no part there.
        own = _gradients([(results[j], total) for j, total in totals.items()], args[:count])
        shared = _gradients([(results[j], torch.where(first, 0, total)) for j, total in totals.items()], args[count:])
        for i, grad in enumerate(own):
            if wanted[i] and (grad is not None or i in totals):
                own[i] = torch.where(first, totals.get(i, 0), 0 if grad is None else grad)
        return None, None, *own, *shared


def _gradients(seeded: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Any]) -> list[Tensor | None]:
    """None for an input that the results do not depend on."""
    seeded = [pair for pair in seeded if pair[0].requires_grad]
    slots = [slot for slot, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
    found: dict[int, Tensor] = {}
    if seeded and slots:
        results, seeds = zip(*seeded, strict=True)
        grads = torch.autograd.grad(
            results, [inputs[slot] for slot in slots], seeds, retain_graph=True, allow_unused=True
        )
        found = dict(zip(slots, grads, strict=True))
    return [found.get(slot) for slot in range(len(inputs))]


def _solve(jacobian: Jacobian, tangents: dict[int, Any]) -> dict[int, Tensor]:
    """`g[t][i] = tangents[i][t] + sum(jacobian[j, i][t] * g[t + 1][j] for j)`, from the last step to the first."""
    if not jacobian:
        return tangents
    entries = list(jacobian)  # those that some product of Jacobians has
    for k, j, i in itertools.product(tangents, repeat=3):
        if (j, k) in entries and (k, i) in entries and (j, i) not in entries:
            entries.append((j, i))

    def compose(*args: Tensor) -> list[Tensor]:
        keys = [*entries, *tangents]
        a, b = dict(zip(keys, args, strict=False)), dict(zip(keys, args[len(keys) :], strict=True))

        def chained(start: Tensor | None, terms: Iterable[tuple[Any, Any]]) -> Tensor:
            for left, right in terms:
                if left in a and right in b:
                    start = a[left] * b[right] if start is None else torch.addcmul(start, a[left], b[right])
            return torch.zeros_like(args[0]) if start is None else start.clone()

        products = [chained(None, (((j, k), (k, i)) for k in tangents)) for j, i in entries]
        return products + [chained(b[i], ((j, (j, i)) for j in tangents)) for i in tangents]

    zeros = torch.zeros_like(next(iter(tangents.values())))
    leaves = [*(jacobian.get(entry, zeros) for entry in entries), *tangents.values()]
    dtype = torch.float64 if any(leaf.dtype == torch.float64 for leaf in leaves) else torch.float32
    totals = torch_private.scan_without_gradient(compose, [leaf.to(dtype).flip(0) for leaf in leaves], ())
    return {i: total.flip(0).to(tangents[i].dtype) for i, total in zip(tangents, totals[len(entries) :], strict=True)}
