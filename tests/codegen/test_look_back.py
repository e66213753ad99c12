"""Scans of a few long rows pass totals between programs, and only a GPU can show a race there.

The values are integers, so every order of combining gives the same bits, and any stale or torn total shows.
"""

import pytest
import torch

import millihenry
from tests.support import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compose(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


SCANS = {
    "sum": lambda a, b: [b.cumsum(1, dtype=b.dtype)],
    "float sum": lambda a, b: [b.float().cumsum(1)],
    "maximum": lambda a, b: (b.cumsum(1) * a).cummax(1),
    "tuple": lambda a, b: millihenry.associative_scan(compose, (a, b), 1),
    "reversed tuple": lambda a, b: millihenry.associative_scan(compose, (a.long(), b.long()), 1, reverse=True),
}


def operands(shape):
    """Odd factors never wrap around to zero, so each result depends on every element before it, in order."""
    return [torch.randint(-3, 4, shape, dtype=torch.int32, device="cuda") | odd for odd in (1, 0)]


@pytest.mark.parametrize("shape", [(1, 5_000_011), (3, 1 << 20)])
@pytest.mark.parametrize("name", SCANS)
def test_repeated_runs_and_graph_replays(name, shape):
    fn, function = SCANS[name], compiled(SCANS[name])
    cases = [(args, fn(*args)) for args in (operands(shape) for _ in range(3))]
    for args, expected in cases * 40:
        assert all(map(torch.equal, function(*args), expected))

    inputs, graph = operands(shape), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*inputs)
    for args, expected in cases * 40:
        for target, source in zip(inputs, args, strict=True):
            target.copy_(source)
        graph.replay()
        assert all(map(torch.equal, outputs, expected))
