"""What every later release must keep: the public names, and the files in `stored/`. Add files there; never edit one."""

import dataclasses
import re
from pathlib import Path

import torch
from torch.testing import assert_close

import millihenry
from millihenry import extend, jagged
from millihenry.ir.ops import OPS

STORED, DOCS = Path(__file__).parent / "stored", Path(__file__).parent.parent / "docs"


def listed(heading):
    """The names in the first column of the manual's tables that have this heading."""
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return sorted(name for cell in cells for name in re.findall(r"`(\w+)[^`]*`", cell))


def test_the_manual_lists_each_public_name_once():
    for module in (millihenry, extend):
        assert listed(f"in `{module.__name__}`") == sorted(module.__all__)
    assert all(f"| `{name}(" in (DOCS / "jagged.md").read_text() for name in jagged.__all__)
    assert listed("option") == sorted(field.name for field in dataclasses.fields(millihenry.Options))


def test_every_released_name_is_kept():
    options = (f"option {field.name}" for field in dataclasses.fields(millihenry.Options))
    names = (f"{module.__name__}.{name}" for module in (millihenry, extend, jagged) for name in module.__all__)
    released = {line for path in STORED.glob("names_*.txt") for line in path.read_text().splitlines()}
    assert released == {*names, *options}


def test_the_manual_lists_each_scalar_operation_once():
    assert listed("operations") == sorted(OPS)


def test_the_manual_and_the_examples_use_only_public_modules():
    for path in [*DOCS.glob("*.md"), *DOCS.parent.glob("examples/*.py")]:
        assert set(re.findall(r"(?:from|import) millihenry\.(\w+)", path.read_text())) <= {"extend", "jagged"}, path


def test_text_of_version_1():
    program = extend.parse((STORED / "version_1.ir").read_text())
    a, b = torch.tensor([0.625, 0.125, 0.875, 0.3]), torch.tensor([-3, 2, 1, 2])
    *stores, floats, integers = extend.interpret(program, [a, b, -5])
    middle = torch.tensor([torch.nan, a[0], a[1], -5])
    scaled, least = a * torch.tensor([2, 2, 4, 1]), torch.stack([-a[0], -a[2], -a[3], a[3]])
    assert_close(stores, [a.sum(), scaled, least, middle, a.argmin()], equal_nan=True)
    two = torch.tensor(2.0)
    columns = [
        a.exp() + a.exp2() + a.expm1() + a.log() + a.log2() + a.log10() + a.log1p(),
        a.sin() + a.cos() + a.tan() + a.asin() + a.acos() + a.atan(),
        a.sinh() + a.cosh() + a.tanh() + a.asinh() + (a + 1).acosh() + a.atanh(),
        a.erf() + (2 * a).erfc() + a.erfinv() + torch.special.erfcx(a) + a.lgamma() + a.i0() + torch.special.i1(a),
        (5 * a).floor() + (7 * a).ceil() + (-9 * a).trunc() + (4 * a).round() + a + a.sqrt() + a.rsqrt(),
        a**3 + a.atan2(two) + a.hypot(two) + a.nextafter(two) - a + a.fmod(0.25),
        2 * a + 3 + a.clamp(min=0.5) + a.clamp(max=0.25) + a / 3 + a.exp() + a.tanh(),
        (2 - a) * 5 / 7,
    ]
    assert_close(floats, torch.stack(columns, 1))
    arithmetic = [n // 2 + n % 3 + int(n / 2) + (n << 3) + (n >> 1) + (n & 6 | 8 ^ ~n) for n in b.tolist()]
    assert integers.t().tolist() == [arithmetic, [19, 12, 10, 12], [0xE220A839 - 2**32] * 4]


class Stored(torch.nn.Module):
    """version_1.mh is its export for sm_90, with `bounds="raise"` and 1 to 9 `tokens`. It calls each host function."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", (torch.arange(64).view(8, 8) % 5).bfloat16())
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens, extra, *, scale=2):
        self.calls += scale
        table = self.weight @ self.weight.t()
        rows = torch.cond(extra["negate"], lambda x: -x, lambda x: x + 1, (table[tokens],))
        return {"rows": rows, "more": (rows.float() @ extra["columns"].t(), tokens.size(0))}


def test_an_artifact_of_version_1():
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    model, eager = millihenry.load(STORED / "version_1.mh", device), Stored().to(device)
    for tokens, negate in [([7, -8, 3], True), ([2], False)]:
        with torch.device(device):
            args = torch.tensor(tokens), {"negate": torch.tensor(negate), "columns": torch.eye(8)[:2]}
        assert_close(model(*args), eager(*args))
    assert_close(model.state_dict(), dict(eager.state_dict()))


def test_text_of_version_2():
    program = extend.parse((STORED / "version_2.ir").read_text())
    a, codes = torch.tensor([[1 + 2**-12, 2, 3], [1 + 2**-10, 0, 0]]), torch.tensor([7, 9], dtype=torch.uint8)
    args = a, torch.ones(3), codes.view(torch.float8_e4m3fn), (codes + 1).view(torch.float8_e5m2)
    product, bits = extend.interpret(program, args)
    assert product.tolist() == [6, 1 + 2**-10] and bits.view(torch.uint8).tolist() == [7, 10]


class StoredLayer(torch.nn.Module):
    """version_2.mh has both methods for sm_90. TMA copies the product's operands, and `scale` is prepared."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([-2.0, 3]))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, w):
        self.calls += 1
        return (x @ w).relu()

    def count(self, x):
        return x * self.scale.abs() + self.calls * torch.tensor([1.0, 2])


def test_an_artifact_of_version_2():
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    model, eager = millihenry.load(STORED / "version_2.mh", cuda_graphs=True), StoredLayer()
    x, w = ((torch.arange(64 * 64).view(64, 64) % n - 2).bfloat16() for n in (5, 7))
    for _ in range(3):
        assert model(x.to(device), w.to(device)).cpu().equal(eager(x, w))
        assert model.count(torch.ones(2, device=device)).cpu().equal(eager.count(torch.ones(2)))
        eager.scale *= 2
        model.load_state_dict(eager.state_dict())
