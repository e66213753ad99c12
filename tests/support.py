"""The harness: compile a function whole, with no fallback, and compare all that it does with eager."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from millihenry.compiler.driver.explain import Recorder
from millihenry.compiler.driver.options import Options
from millihenry.schedule.target import Target

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TINY = Target(processors=4, block=8, row=32)  # sends small tensors down the looped and split schedules


def ramp(*shape):
    """Distinct, exactly representable values, so that a misplaced element always shows."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


def to_device(tree, widen=False, wide=torch.float64):
    """Fresh copies on DEVICE that keep strides, offsets and shared storages. `widen` makes floats at least `wide`."""
    storages = {}

    def copy(x):
        if x.is_nested or x.layout != torch.strided:
            return x.detach().to(DEVICE).requires_grad_(x.requires_grad)
        dtype = wide if widen and x.is_floating_point() and x.itemsize < wide.itemsize else x.dtype
        key = (x.untyped_storage()._cdata, x.dtype)
        if key not in storages:
            storages[key] = x.detach().new_empty(0).set_(x.untyped_storage()).to(DEVICE, dtype, copy=True)
        whole = storages[key]
        fresh = whole.new_empty(0).set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return fresh.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, tree)


def compiled(fn, dynamic=False, fullgraph=True, **options):
    """`fn` compiled afresh. The result's `report()` covers the graphs that have run, and `graphs` holds them."""
    torch.compiler.reset()
    recorder = Recorder(Options.parse({"fallback": "error", **options}))
    function = torch.compile(fn, backend=recorder, fullgraph=fullgraph, dynamic=dynamic)
    function.report, function.graphs = recorder.report, recorder.graphs
    return function


def check(fn, *args, grad=False, dynamic=False, also=(), strides=True, recompiles=False, pooled=False, **options):
    """Asserts that compiled `fn` gives eager's values, dtypes, strides, aliasing and mutations. Returns the report.

    `grad` makes every floating-point argument require a gradient. Gradients are compared for those that do, and for a
    module's parameters. `also` holds more tuples of arguments, which the same compiled code must serve unless
    it `recompiles`. `pooled` judges all the gradients as one tensor: in a whole model some are just rounding noise.
    """
    if isinstance(fn, torch.nn.Module):
        fn.to(DEVICE)
    function = compiled(fn, dynamic, **options)
    graphs = None
    for arguments in (args, *also):
        got, want = _observe(function, fn, arguments, grad, pooled), _observe(fn, fn, arguments, grad, pooled)
        graphs = graphs or len(function.graphs)
        assert recompiles or len(function.graphs) == graphs, "it was compiled again for other arguments"
        assert got.keys() == want.keys()
        exact = None
        for name in want:
            if not _agree(got[name], want[name], name):
                exact = exact or _observe(fn, fn, arguments, grad, pooled, widen=True)
                assert_accurate(got[name], want[name], exact[name], name)
        visible = [name for name in want if not name.startswith(("gradient", "storage"))]
        got_layout, want_layout = _layout(got, visible, strides), _layout(want, visible, strides)
        assert got_layout == want_layout, f"(strides, alias) are {got_layout}, not {want_layout}"
    return function.report()


def assert_accurate(got, want, exact, name="result"):
    """The error against float64 is at most twice eager's own, plus twice the epsilon at the values' scale."""
    finite = want.isfinite()
    assert torch.equal(got.isfinite(), finite), f"{name} is finite in other places than eager's:\n{got}\n{want}"
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True, msg=f"{name}: {{}}".format)
    finite = finite & exact.isfinite()
    if finite.any():
        exact, info = exact[finite].to(torch.promote_types(want.dtype, torch.float64)), torch.finfo(want.dtype)
        error, allowed = (got[finite] - exact).abs().max(), 2 * (want[finite] - exact).abs().max()
        # Eager is its own reference in float64, so its error shows as zero there.
        allowed += (64 if info.bits == 64 else 2) * info.eps * exact.abs().max().clamp(min=info.tiny)
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed:\n{got}\n{want}"


def assert_as_accurate(got, want, exact, magnitudes, name="result"):
    """For sums of products: the RMS error is at most twice eager's, plus two ulps of the terms' total magnitude."""
    error, eagers, scale = (x.double().square().mean().sqrt() for x in (got - exact, want - exact, magnitudes))
    allowed = 2 * eagers + 2 * torch.finfo(torch.promote_types(want.dtype, torch.float32)).eps * scale
    assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _observe(function, fn, args, grad, pooled=False, widen=False):
    """Everything that one call does, by name."""
    args = to_device(args, widen)
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    for x in inputs:
        x.requires_grad_(x.requires_grad or grad and x.is_floating_point())
    state = {}
    torch.manual_seed(0)
    if isinstance(fn, torch.nn.Module):
        state = to_device(dict(fn.named_parameters()) | dict(fn.named_buffers()), widen)
        with torch.nn.utils.stateless._reparametrize_module(fn, state, tie_weights=True):
            outputs = tree_leaves(function(*args))
    else:
        outputs = tree_leaves(function(*args))
    seen = {f"input {n}": x for n, x in enumerate(inputs)} | {f"output {n}": x for n, x in enumerate(outputs)}
    seen |= {f"storage of {name}": x for name, x in state.items()}
    for n, x in enumerate(inputs):
        if not x.is_nested and x.layout == torch.strided:
            seen[f"storage of input {n}"] = x.detach().new_empty(0).set_(x.untyped_storage())
    roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = {name: x for name, x in [*enumerate(inputs), *state.items()] if x.requires_grad}
    if roots and leaves:
        # Exact in every dtype, and uneven, so that a misplaced gradient shows.
        weights = [(torch.arange(x.numel()) * 7 % 13 / 8 - 0.5).view(x.shape).to(x) for x in roots]
        gradients = torch.autograd.grad(roots, list(leaves.values()), weights, materialize_grads=True)
        if pooled:
            leaves, gradients = ["everything"], [torch.cat([x.flatten() for x in gradients])]
        seen |= {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in seen.items()}


def _agree(got, want, name):
    """False if floating-point values differ; any other difference fails."""
    if not isinstance(want, torch.Tensor):
        assert type(got) is type(want) and got == want, f"{name} is {got!r}, not {want!r}"
        return True
    assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device), f"{name}:\n{got}\n{want}"
    same = torch.equal(got, want)
    assert same or want.is_floating_point() or want.is_complex(), f"{name} is\n{got}, not\n{want}"
    return same


def _layout(seen, names, strides):
    """For each tensor, the strides that matter and the first tensor that shares its storage."""
    tensors = {name: seen[name] for name in names if isinstance(seen[name], torch.Tensor) and seen[name].numel()}
    first = {}
    return {
        name: (
            [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and strides],
            first.setdefault(x.untyped_storage().data_ptr(), name),
        )
        for name, x in tensors.items()
    }
