import torch

from tests.support import DEVICE, check, ramp


def test_constants():
    def fn(x):
        like = torch.zeros_like(x), torch.ones_like(x, dtype=torch.bool), torch.full_like(x, 2.5), x.new_full((2,), -1)
        made = torch.full((2, 0), 3, device=DEVICE), torch.eye(3, 4, device=DEVICE), x.new_ones(()), x.new_zeros(3)
        return like, made, torch.empty_like(x).fill_(x[0, 1]), x.new_empty(4).zero_()

    check(fn, ramp(3, 4).t())


def test_sequences():
    def fn():
        ranges = [(5,), (2, 9), (9, -4, -3), (0.5, 3.1, 0.3), (0.0, 4.0), (3, 3), (2**40, 2**40 + 3)]
        spaces = [(0, 1, 7), (3, -2, 4), (2, 5, 1), (2, 5, 0)]
        return (
            [torch.arange(*bounds, device=DEVICE) for bounds in ranges],
            [torch.linspace(*space, device=DEVICE) for space in spaces],
            torch.arange(300, dtype=torch.bfloat16, device=DEVICE),
            torch.linspace(-4, 20, 9, dtype=torch.int32, device=DEVICE),
            torch.logspace(-1, 2, 5, base=3, device=DEVICE),
            torch.logspace(1.7, 4.3, 4, base=2, dtype=torch.int64, device=DEVICE),
        )

    check(fn)


def test_triangles():
    check(lambda x: [(x.tril(k), x.triu(k)) for k in (-9, -1, 0, 2)], ramp(2, 4, 5), grad=True)


def test_symbolic_sizes():
    def fn(x):
        n = x.shape[0]
        return torch.arange(1, 3 * n, 2, device=DEVICE), x.new_full((n, 2), n), x.new_ones(n, n).tril()

    check(fn, ramp(4), dynamic=True, also=[(ramp(7),)])
