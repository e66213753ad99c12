"""A new pass: a division by a constant becomes a multiplication by its reciprocal, which is cheaper."""

import torch

import millihenry
from millihenry.extend import Apply, Const, Nest, Transform


def reciprocal_rule(value):
    match value:
        case Apply("div", (dividend, Const() as divisor)) if 1e-30 < abs(divisor.value) < 1e30:
            return dividend * (1 / divisor.value)
    return None


def multiply_by_reciprocals(program):
    transform = Transform(reciprocal_rule)
    return program.with_body([s.rebuilt(transform) if isinstance(s, Nest) else s for s in program.body])


def scaled(x):
    return (x / torch.full_like(x, 3.0)).softmax(-1)


x = torch.randn(8, 64, device="cuda" if torch.cuda.is_available() else "cpu")
passes = [*millihenry.default_passes(), multiply_by_reciprocals]

# `verify` compares the results before and after every pass, the new one included.
report = millihenry.explain(scaled, x, passes=passes, verify=True)
print(report.ir)
assert "0.333" in report.ir and "0.333" not in millihenry.explain(scaled, x).ir

compiled = torch.compile(scaled, backend="millihenry", options={"passes": passes})
torch.testing.assert_close(compiled(x), scaled(x))
