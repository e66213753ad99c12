"""A custom operator is a wall between kernels until it has a lowering. With one, it fuses like any other."""

import torch

import millihenry
from millihenry.extend import Axis, Tensor, apply, cast, reduce_by


@torch.library.custom_op("example::unit_rows", mutates_args=())
def unit_rows(x: torch.Tensor) -> torch.Tensor:
    return x / x.norm(dim=-1, keepdim=True)


unit_rows.register_fake(torch.empty_like)


def layer(x):
    return unit_rows(x + 1).relu()


x = torch.randn(16, 64, device="cuda" if torch.cuda.is_available() else "cpu")
print(millihenry.explain(layer, x), end="\n\n")


@millihenry.lowers(unit_rows)
def lower_unit_rows(build, x):
    def element(at):
        column = Axis("column", x.shape[-1])
        neighbour = cast(x[*at[:-1], column], torch.float32)
        return cast(x[at], torch.float32) * apply("rsqrt", reduce_by("add", column, neighbour * neighbour))

    return Tensor(x.shape, torch.float32, element)  # it is rounded to the dtype that eager gives


report = millihenry.explain(layer, x)
print(report)
assert len(report.kernels) == 1 and not report.externs
torch.testing.assert_close(torch.compile(layer, backend="millihenry")(x), layer(x))
