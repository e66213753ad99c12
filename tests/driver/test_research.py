"""Passes, rewrites, schedules and edited text, written with the public names alone."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import millihenry
from millihenry import extend
from millihenry.extend import Apply, Call, Fold, IRError, Load, Nest, Projection, Transform, apply, cast, where
from tests.driver.test_export import TARGETS
from tests.support import DEVICE, TINY, check, compiled, ramp


def with_rule(rule):
    def step(program):
        return program.with_body([s.rebuilt(Transform(rule)) if isinstance(s, Nest) else s for s in program.body])

    return [*millihenry.default_passes(), step]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pass_compares_the_indices_of_a_load_and_loads_elsewhere(dynamic):
    def rule(value):
        match value:
            case Load(buffer, (i, j)):
                is_kept = (j >= 1) & ~(i > j) | (i >= 0) & (j < 1) & (i < 1)
                beside = extend.load(buffer, (i, j + 1)) * cast((i <= 1) & (value > 2), value.dtype)
                return where(is_kept, value, beside) + where(apply("eq", i, j), value, 0)

    x = ramp(3, 4).to(DEVICE)
    i, j = torch.arange(3, device=DEVICE)[:, None], torch.arange(4, device=DEVICE)
    want = x.where(i <= j, F.pad(x, (-1, 1)) * ((i <= 1) & (x > 2))) + x * (i == j)
    assert torch.equal(compiled(lambda x: -x, dynamic, passes=with_rule(rule))(x), -want)


def test_a_pass_matches_folds_and_builds_others():
    def rule(value):
        match value:
            case Apply("log", (Projection(Fold(op="add", at=None, axis=k, operands=(Apply(_, (x,)),))),)):
                peak = extend.reduce_by("maximum", k, extend.substitute(x, {k: k.extent - 1 - k}))
                return peak + apply("log", extend.reduce_by(value.operands[0].fold.combine, k, apply("exp", x - peak)))

    x = 100 * ramp(3, 5).to(DEVICE)
    torch.testing.assert_close(compiled(lambda x: x.exp().sum(1).log(), passes=with_rule(rule))(x), x.logsumexp(1))
    with pytest.raises(Exception, match="a rule returns a value or None, not 0"):
        compiled(lambda x: -x, passes=with_rule(lambda value: 0))(x)
    with pytest.raises(Exception, match="the pass step failed .* it stores torch.float64"):
        compiled(lambda x: -x, passes=with_rule(lambda value: cast(value, torch.float64)))(x)


def test_a_pass_matches_calls():
    def transposed(statement):
        match statement:
            case Call("aten.nanmedian.dim", (x, 1)):
                return dataclasses.replace(statement, args=(x, 0))
        return statement

    passes, x = [lambda program: program.with_body([*map(transposed, program.body)])], ramp(3, 3).to(DEVICE)
    assert compiled(lambda x: x.nanmedian(1).values, passes=passes, fallback="allow")(x).tolist() == [4, 5, 6]


def cheaper_gelu(module):
    for node in module.graph.nodes:
        if node.target in (F.gelu, torch.ops.aten.gelu.default):
            with module.graph.inserting_before(node):
                gate = module.graph.call_function(torch.sigmoid, node.args[:1])
                node.replace_all_uses_with(module.graph.call_function(torch.mul, (node.args[0], gate)))
            module.graph.erase_node(node)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rewrite_is_differentiated_and_reaches_nested_graphs_and_no_cache_hides_it(dynamic):
    def model(x, activation=F.gelu):
        return activation(checkpoint(activation, x, use_reentrant=False))

    x = torch.randn(5, device=DEVICE, requires_grad=True)
    for options, activation in [({}, F.gelu), ({"rewrites": [cheaper_gelu]}, F.silu)]:
        got, want = (
            torch.compile(model, backend="millihenry", options=options, dynamic=dynamic)(x),
            model(x, activation),
        )
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (got, want)))


def test_a_rewrite_of_an_export_and_a_faulty_one():
    def break_shapes(module):
        (node,) = (node for node in module.graph.nodes if node.target is F.gelu)
        node.target, node.args = torch.mm, node.args * 2

    x = torch.randn(5, device=DEVICE)
    exported = millihenry.export(lambda x: F.gelu(x), (x,), targets=TARGETS, options={"rewrites": [cheaper_gelu]})
    torch.testing.assert_close(exported(x), F.silu(x))
    with pytest.raises(Exception, match="the rewrite break_shapes failed on mm"):
        millihenry.explain(lambda x: F.gelu(x), x, rewrites=[break_shapes])


def layer(a, b):
    return (a @ b).relu()


def factors(depth=64):
    return [torch.randint(-2, 3, shape).bfloat16() for shape in [(80, depth), (depth, 48)]]


@pytest.mark.parametrize("case", ["dots", "rows", "scan"])
def test_any_listed_tiling_is_right_and_has_an_estimate(case):
    fn, *args = {
        "dots": (layer, *factors()),
        "rows": (lambda x: x.softmax(1), torch.randn(6, 100)),
        "scan": (lambda x: x.cumsum(1), ramp(2, 200)),
    }[case]
    target, sources = millihenry.Target(2, 256, 32) if case == "dots" else TINY, set()
    for position in (0.3, 0.99):

        def choose(outline, default, position=position):
            listed = extend.tilings(outline, target)
            seconds = [extend.estimate_tiling(outline, each, target) for each in listed]
            assert default in listed and seconds == sorted(seconds) and seconds[0] > 0
            return listed[int(position * len(listed))]

        sources.add(check(fn, *args, tiling=choose, target=target, contractions="generated").kernels[0].kernel)
    assert len(sources) == 2


def test_the_estimate_of_a_tiling_that_loses_the_tensor_cores_and_of_an_illegal_one():
    def choose(outline, default):
        scalar = dataclasses.replace(default, blocks=tuple(min(n, 8) for n in default.blocks), descriptors=False)
        assert extend.estimate_tiling(outline, scalar) > 10 * extend.estimate_tiling(outline, default)
        with pytest.raises(ValueError, match="takes a power of two"):
            extend.estimate_tiling(outline, dataclasses.replace(default, blocks=(3, 3, 3)))
        raise KeyboardInterrupt  # nothing of this size is to run

    a = torch.empty(2048, 2048, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(KeyboardInterrupt):
        compiled(layer, tiling=choose, contractions="generated")(a, a)


def splitting(length):
    def split(program):
        split = extend.split_reduction(program, program.nests[0].folds[0], length)
        assert extend.estimate(split) > extend.estimate(program) > 0  # at this size, by a launch
        return split

    return [split if step.__name__ == "split_reductions" else step for step in millihenry.default_passes()]


@pytest.mark.parametrize("fn", [lambda x: x.softmax(1), lambda x: x.argmax(0), lambda x: torch.var_mean(x, 1)])
def test_a_reduction_is_split_as_asked(fn):
    assert len(check(fn, torch.randn(23, 50), passes=splitting(16), dynamic=True, also=[(ramp(5, 7),)]).kernels) == 2


def test_a_dot_is_split_as_asked():
    report = check(layer, *factors(160), passes=splitting(64), contractions="generated", split_k=False)
    assert ["tl.dot" in kernel.source for kernel in report.kernels] == [True, False] and "f32[3, 80, 48]" in report.ir
    with pytest.raises(Exception, match="a scan, a sort or a jagged reduction cannot"):
        check(lambda x: x.cumsum(0), ramp(9), passes=splitting(4))


def with_constants(x):
    y = x * torch.tensor([1.0, 2.0, 3.0], device=x.device) + 0.5
    return torch.cond(y.sum() > 0, lambda y: y.flip(0), lambda y: -y, (y,))


def test_edited_text_runs_with_its_constants():
    x = ramp(3).to(DEVICE)
    (program,) = millihenry.explain(with_constants, x).programs
    text, (name,) = extend.to_text(program).replace("0.5", "0.25"), (key.name for key in program.constants)
    want, edited = with_constants(x) - 0.25, extend.parse(text, program)
    assert torch.equal(extend.interpret(edited, [x])[0], want)
    assert torch.equal(millihenry.export(edited, targets=TARGETS, options={"passes": []})(x), want)
    assert torch.equal(extend.interpret(extend.parse(text, {name: x * 0}), [x])[0], x * 0 + 0.25)
    for attempt, message in [
        (lambda: extend.interpret(extend.parse(text), [x]), f"the constant {name} has no value.*constants=original"),
        (lambda: extend.parse(text, {"w": x}), f"no constant 'w': it has {name}"),
        (lambda: extend.parse(text, {name: x[:2]}), r"declared as torch.float32\[3\], but its value is .*\[2\]"),
        (lambda: extend.interpret(edited, [1.0]), "must be a tensor"),
    ]:
        with pytest.raises(IRError, match=message):
            attempt()


def test_a_pass_that_goes_through_text_keeps_the_constants_and_the_target():
    def edit(program):
        return extend.parse(extend.to_text(program).replace("0.5", "0.25"))

    x, function = ramp(3).to(DEVICE), compiled(with_constants, passes=[edit, *millihenry.default_passes()], target=TINY)
    assert torch.equal(function(x), with_constants(x) - 0.25) and function.report().programs[0].target == TINY


def test_a_rewrite_may_bring_a_tensor_of_its_own():
    def shift(module):
        module.register_buffer("shift", ramp(4).to(DEVICE))
        (node,) = (node for node in module.graph.nodes if node.name == "neg")
        with module.graph.inserting_before(node):
            node.args = (module.graph.call_function(torch.add, (node.args[0], module.graph.get_attr("shift"))),)

    x = torch.ones(4, device=DEVICE)
    exported = millihenry.export(lambda x: x.neg(), (x,), targets=TARGETS, options={"rewrites": [shift]})
    assert compiled(lambda x: x.neg(), rewrites=[shift])(x).tolist() == exported(x).tolist() == [-2, -3, -4, -5]
