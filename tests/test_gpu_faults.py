"""What a bad index does on a GPU."""

import subprocess
import sys

import pytest
import torch

from tests.support import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SCRIPT = """\
import torch

def lookup(table, tokens):
    return torch.nn.functional.embedding(tokens, table) * 2

function, table = torch.compile(lookup, backend="millihenry"), torch.randn(50, 8, device="cuda")
for tokens in [1, 49], [1, 50]:
    function(table, torch.tensor(tokens, device="cuda"))
    torch.cuda.synchronize()
    print("passed", tokens, flush=True)
"""


def test_the_default_is_a_device_assert_that_names_the_operator_and_the_line(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    output = done.stdout + done.stderr
    assert done.returncode != 0 and "device-side assert" in output
    assert "passed [1, 49]" in output and "passed [1, 50]" not in output
    assert any("Assertion" in line and "embedding" in line and "model.py:4" in line for line in output.splitlines())


def test_raising_leaves_the_context_usable():
    def fn(table, source, target):
        return torch.zeros_like(table).index_add(0, target, table[source])

    function, table = compiled(fn, bounds="raise"), torch.ones(1000, 64, device="cuda")
    good = torch.randint(1000, (100_000,), device="cuda")
    for position, index in [(0, 1000), (99_999, -(2**40)), (51_234, 2**31)]:
        bad = good.clone()
        bad[position] = index
        for args, operator in [((bad, good), "index"), ((good, bad), "index_add")]:
            with pytest.raises(
                IndexError, match=rf"index {index} .* size 1000\n  in {operator}, at test_gpu_faults.py"
            ):
                function(table, *args)
        assert torch.equal(function(table, good, good), fn(table, good, good))
