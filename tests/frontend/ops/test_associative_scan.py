"""`associative_scan`, ours and PyTorch's. A Python loop is the oracle, since eager PyTorch's gradient is wrong."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan as torch_scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import millihenry
from tests.support import DEVICE, TINY, check, compiled


def loop(combine, xs, dim, reverse=False, combine_mode=None):
    steps = range(tree_leaves(xs)[0].shape[dim])
    states = []
    for t in reversed(steps) if reverse else steps:
        element = tree_map(lambda x, t=t: x.select(dim, t), xs)
        states.append(combine(states[-1], element) if states else element)
    return tree_map(lambda *ys: torch.stack(ys[:: -1 if reverse else 1], dim), *states) if states else xs


def pytorchs(combine, xs, dim, reverse=False):
    """For a tuple. Where PyTorch's function refuses CPU tensors, the operator behind it."""
    if xs[0].is_cuda or torch.__version__ >= "2.14":
        return torch_scan(combine, xs, dim, reverse)
    leaves = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in xs]
    ys = associative_scan_op(lambda *args: list(combine(args[: len(xs)], args[len(xs) :])), leaves, ())
    return tuple((y.flip(0) if reverse else y).movedim(0, dim) for y in ys)


def rand(*shape, grad=True):
    return (torch.rand(shape, dtype=torch.float64, device=DEVICE) + 0.25).requires_grad_(grad)


def observed(fn, args):
    """The results, and the gradients of an uneven sum of them."""
    outputs = tree_leaves(fn(*args))
    leaves = [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    terms = [
        (y.flatten() * torch.arange(y.numel(), device=DEVICE).cos()).sum().real for y in outputs if y.requires_grad
    ]
    return outputs, torch.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else ()


def agrees(model, *args, scan=millihenry.associative_scan, also=(), **options):
    """`model(scan, *args)` is as with the loop when compiled, and for our function in eager too."""
    function = compiled(lambda *args: model(scan, *args), **options)
    for arguments in (args, *also):
        want = observed(lambda *args: model(loop, *args), arguments)
        torch.testing.assert_close(observed(function, arguments), want)
        if scan is millihenry.associative_scan:
            torch.testing.assert_close(observed(lambda *args: model(scan, *args), arguments), want)
    return function


def recurrence(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def online_softmax(earlier, later):
    peak = torch.maximum(earlier[0], later[0])
    return peak, earlier[1] * (earlier[0] - peak).exp() + later[1] * (later[0] - peak).exp()


def two_by_two(a, b):
    return a[0] * b[0] + a[1] * b[2], a[0] * b[1] + a[1] * b[3], a[2] * b[0] + a[3] * b[2], a[2] * b[1] + a[3] * b[3]


BOTH = pytest.mark.parametrize("scan", [millihenry.associative_scan, pytorchs], ids=["ours", "pytorchs"])


@pytest.mark.parametrize(("scan", "target"), [(millihenry.associative_scan, TINY), (pytorchs, None)])
@pytest.mark.parametrize(("shape", "dim", "reverse"), [((2, 37, 3), 1, False), ((3, 70), 1, True), ((90,), 0, True)])
def test_linear_recurrence(shape, dim, reverse, scan, target):
    agrees(lambda scan, *xs: scan(recurrence, xs, dim, reverse), rand(*shape), rand(*shape), scan=scan, target=target)


@pytest.mark.parametrize(
    ("combine", "count", "scan"), [(online_softmax, 2, pytorchs), (two_by_two, 4, millihenry.associative_scan)]
)
def test_coupled_leaves(combine, count, scan):
    agrees(lambda scan, *xs: scan(combine, xs, 0)[1], *(rand(9, 3) for _ in range(count)), scan=scan)


@BOTH
def test_a_gated_rnn_is_two_kernels_and_saves_only_its_inputs_and_result(scan):
    def model(scan, gate, value):
        keep = gate.sigmoid()
        return scan(recurrence, (keep, (1 - keep) * value), 1)[1]

    gate, value = rand(2, 16, 8), rand(2, 16, 8)
    function = agrees(model, gate, value, scan=scan)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(gate, value)
    storages = [{x.untyped_storage().data_ptr() for x in tensors} for tensors in (saved, (gate, value, result))]
    assert storages[0] == storages[1]
    scans = [fold for graph in function.graphs.values() for nest in graph.lowered.nests for fold in nest.folds]
    assert [len(fold.operands) for fold in scans] == [2, 2]
    assert (len(function.report().kernels), function.report().temp_bytes) == (2, 0)


def test_an_unused_leaf_may_overflow():
    a, b = torch.full((256, 2), 1.5, device=DEVICE), torch.zeros(256, 2, device=DEVICE)
    b[-8:] = 1
    function = compiled(lambda a, b: pytorchs(recurrence, (a, b), 0)[1][-1].sum())
    (got,) = torch.autograd.grad(function(a.requires_grad_(), b), a)
    (want,) = torch.autograd.grad(loop(recurrence, (a, b), 0)[1][-1].sum(), a)
    torch.testing.assert_close(got[60:], want[60:])


@BOTH
def test_closed_over_tensors_stay_in_the_one_kernel(scan):
    def model(scan, x, w, c):
        return scan(lambda a, b: (a[0] + b[0] + w * c * a[0] * b[0],), (x,), 0, True)

    report = agrees(model, rand(11, 3, 4, grad=False), rand(4, grad=False), rand(grad=False), scan=scan).report()
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("length", "mode"), [(0, "auto"), (1, "pointwise"), (7, "auto"), (0, "generic"), (1, "generic"), (5, "generic")]
)
def test_pytrees_closed_over_parameters_and_any_length(length, mode):
    def model(scan, x, resets, counts, w):
        def combine(a, b):
            total = a["x"] + b["x"] + w.sigmoid()[1:] * a["x"] * b["x"]
            resets, counts = b["rest"]
            rest = [a["rest"][0] | resets, torch.where(resets, counts, a["rest"][1] + counts)]
            return {"x": torch.where(resets, b["x"], total), "rest": rest}

        return scan(combine, {"x": x, "rest": [resets, counts]}, -2, combine_mode=mode)

    x = rand(2, length, 3)
    agrees(model, x, torch.rand_like(x) < 0.3, (x * 9).int(), rand(4))


def test_leaves_that_broadcast_are_pointwise():
    def model(scan, a, b):
        return scan(recurrence, (a, b), 0, combine_mode="pointwise")

    agrees(model, rand(6, 1), rand(6, 2, 3))


def test_functions_that_return_an_operand_or_hold_constants():
    def model(scan, x, y):
        def combine(a, b):
            return a[0], b[1], a[2] + b[2] + torch.tensor(0.5, device=x.device) + x.shape[1]

        return scan(combine, (x, y, x), 0, combine_mode="pointwise")

    agrees(model, rand(5, 3), rand(5, 3), dynamic=True)


@pytest.mark.parametrize(("length", "grad"), [(5, True), (12, False)])
def test_generic_functions_and_leaves_of_different_shapes(length, grad):
    def model(scan, matrices, vectors):
        affine = scan(lambda a, b: (b[0] @ a[0], b[0] @ a[1] + b[1]), (matrices, vectors), 0, True)
        return affine, scan(torch.matmul, matrices, 0, combine_mode="generic")

    agrees(model, rand(length, 3, 3, grad=grad), rand(length, 3, grad=grad))


def test_generic_mode_has_logarithmic_depth_and_linear_work():
    rows = []

    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator.overloadpacket not in (torch.ops.aten.cat, torch.ops.aten.stack)
            rows.extend([len(args[0])] * (operator is torch.ops.aten.bmm.default))
            return operator(*args, **kwargs or {})

    x = rand(1000, 2, 2, grad=False)
    with Count():
        millihenry.associative_scan(torch.matmul, x, 0)
    assert len(rows) <= 2 * 10 and sum(rows) <= 2 * 1000


def test_the_gradient_of_pytorchs_generic_mode():
    check(lambda x: torch_scan(torch.matmul, x, 0, combine_mode="generic"), rand(7, 3, 3))


@pytest.mark.parametrize(
    ("scan", "lengths"),
    [(torch_scan, [21]), (millihenry.associative_scan, [22]), (millihenry.associative_scan, [17, 30])],
)
def test_matrix_products_are_written_straight_into_the_result(scan, lengths):
    def model(scan, x):
        return scan(lambda a, b: b @ a, x, 0, combine_mode="generic")

    first, *more = [(rand(n, 3, 3, grad=False) / 2,) for n in lengths]
    report = agrees(model, *first, also=more, scan=scan, dynamic=bool(more)).report()
    assert report.externs.count("aten.bmm.out") >= 2
    assert more or sum(kernel.bytes_moved for kernel in report.kernels) < first[0].nbytes


def test_complex_leaves_take_the_generic_path():
    a, b = (torch.randn(5, 2, dtype=torch.complex128, device=DEVICE, requires_grad=True) for _ in range(2))
    agrees(lambda scan, *xs: scan(recurrence, xs, 0), a, b, fallback="allow")


def test_a_function_without_a_lowering_is_a_listed_fallback():
    def model(scan, x):
        return scan(lambda a, b: a + b + 0 * torch.special.airy_ai(a), x, 0)

    assert "millihenry.accumulate" in agrees(model, rand(5, 2, grad=False), fallback="allow").report().fallbacks


def test_pointwise_mode_compiles_once_for_every_length():
    first, *more = [(rand(3, n, 4), rand(3, n, 4)) for n in (5, 2, 3, 8, 33)]
    function = agrees(lambda scan, *xs: scan(recurrence, xs, 1, True)[1], *first, also=more, dynamic=True)
    assert len(function.graphs) == 2  # with its backward


@pytest.mark.parametrize(("grad", "lengths"), [(False, (5, 4, 7, 2, 3, 8, 15, 10)), (True, (9, 8, 14, 15))])
def test_generic_mode_compiles_once_for_each_doubling(grad, lengths):
    first, *more = [(rand(n, 2, 2, grad=grad),) for n in lengths]
    function = agrees(lambda scan, x: scan(torch.matmul, x, 0), *first, also=more, dynamic=True)
    assert len(function.graphs) == 2  # two doublings, or one with its backward


def test_calls_that_are_the_same_at_every_step_leave_the_scan_fused():
    def model(scan, x, w, rate):
        return scan(lambda a, b: a + b + rate / 2 * (w @ w)[0] * a * b, x, 0, combine_mode="pointwise")

    x, w = rand(5, 2), rand(2, 2)
    agrees(model, x, w, 0.5, also=[(x, w, 0.25)], dynamic=True)


def test_a_length_that_the_data_decides():
    def model(scan, x):
        return scan(recurrence, (x[x > 0.7], x[x > 0.7].sin()), 0, True)[1]

    agrees(model, rand(9), also=[(rand(9) / 2,)])


def test_a_function_that_breaks_the_graph_runs_in_eager():
    def combine(a, b):
        torch._dynamo.graph_break()
        return a + b

    torch.compiler.reset()
    function, x = torch.compile(lambda x: millihenry.associative_scan(combine, x, 0), backend="millihenry"), rand(5)
    torch.testing.assert_close(function(x), x.cumsum(0))


def test_checkpointing():
    def model(scan, a, b):
        return checkpoint(lambda a, b: scan(recurrence, (a.sigmoid(), b), 0)[1].sin(), a, b, use_reentrant=False)

    agrees(model, rand(7, 2), rand(7, 2))


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_vmap(mode):
    def model(scan, xs, ws):
        def one(x, w):
            return scan(lambda a, b: a + b + w * a * b, x, 0, combine_mode=mode)

        return torch.vmap(one, (1, 0))(xs, ws), torch.vmap(one, (None, 0))(xs[:, 0], ws)

    agrees(model, rand(5, 3, 2), rand(3, 2))


def test_functional_transforms_and_second_derivatives():
    def model(scan, a, b):
        return torch.func.grad(lambda a: scan(recurrence, (a, b), 0)[1].square().sum())(a)

    agrees(model, rand(5, 2), rand(5, 2))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_back_ends(backend):
    args = rand(6, 2), rand(6, 2)
    torch.compiler.reset()
    function = torch.compile(
        lambda *xs: millihenry.associative_scan(recurrence, xs, 0), backend=backend, fullgraph=True
    )
    torch.testing.assert_close(observed(function, args), observed(lambda *xs: loop(recurrence, xs, 0), args))


def test_export_keeps_the_scan_whole():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return millihenry.associative_scan(lambda a, b: a + b + self.bias * a * b, x, 0)

    model, x = Model(3, 3).to(DEVICE, torch.float64), rand(9, 3, grad=False)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("length", min=2)},))
    assert any(node.target is associative_scan_op for node in program.run_decompositions({}).graph.nodes)
    with torch.no_grad():
        torch.testing.assert_close(program.module()(x[:6]), model(x[:6]))


BAD = [
    (recurrence, lambda x: (x, x[1:]), {}, r"xs\[1\] has length 3 along dim=0, but xs\[0\] has length 4"),
    (recurrence, lambda x: (x, x[0]), {"dim": 1}, r"dim=1 is out of range for xs\[1\]"),
    (recurrence, lambda x: (x, 3), {}, r"xs\[1\] must be a tensor"),
    (lambda a, b: a[0], lambda x: (x, x), {}, r"keep the structure of xs, whose leaves are xs\[0\], xs\[1\]"),
    (
        lambda a, b: {"h": a["h"].sum()},
        lambda x: {"h": x},
        {},
        r"shape of a slice of xs\[.*h.*\], but turns \[4\] into \[\]",
    ),
    (lambda a, b: a > b, lambda x: x, {}, "keep the dtype of xs, but turns torch.float64 into torch.bool"),
    (
        lambda a, b: a + b.flip(0),
        lambda x: x,
        {"combine_mode": "pointwise"},
        r"flip \(aten.flip\), which is not elementwise",
    ),
    (torch.add, lambda x: x, {"combine_mode": "fast"}, "combine_mode must be one of"),
]


@pytest.mark.parametrize(("combine", "leaves", "keywords", "message"), BAD)
def test_bad_input_names_the_leaf_and_the_reason(combine, leaves, keywords, message):
    def fn(x):
        return millihenry.associative_scan(combine, leaves(x), **{"dim": 0, **keywords})

    with pytest.raises((TypeError, ValueError), match=message):
        fn(rand(4, 4))
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(fn, backend="millihenry")(rand(4, 4))
