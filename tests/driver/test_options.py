"""The options, and the back end that takes them."""

import subprocess
import sys

import pytest
import torch

import millihenry
from millihenry import Layout, Options
from millihenry.compiler.driver.backend import backend
from tests.support import DEVICE, check, ramp


def test_the_back_end_takes_options_and_modes():
    x = ramp(4).to(DEVICE)
    for keywords in [{}, {"options": {"fallback": "error"}}, {"mode": "max-autotune-no-cudagraphs"}]:
        assert torch.equal(torch.compile(lambda x: x * 2, backend=backend, **keywords)(x), x * 2)
    with pytest.raises(Exception, match="unknown option 'fast'"):
        torch.compile(lambda x: x * 3, backend=backend, options={"fast": True})(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"falback": "error"}, "'fallback', .*'bounds'"),
        ({"fallback": "never"}, "'allow', 'error'"),
        ({"bounds": None}, "'assert', 'raise'"),
        ({"custom_op_layout": "dense"}, "'flexible_layout', 'needs_fixed_stride_order'"),
        ({"verify": "yes"}, "True or False"),
        ({"target": "sm_90"}, "millihenry.Target"),
        ({"passes": ["inline"]}, "list of functions"),
        ({"dump": 3}, "path"),
        ({"dump": ""}, "path"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(options, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(options)


@pytest.mark.parametrize("number", [0, -4, 2.5, "132"])
def test_a_target_takes_positive_integers(number):
    with pytest.raises(ValueError, match="positive integers"):
        millihenry.Target(block=number)


def test_a_target_of_any_numbers_gives_right_results():
    check(lambda x: x.softmax(0) + x.t().cumsum(1), ramp(9, 9), target=millihenry.Target(3, 7, 5))


def test_options_modes_and_targets_of_another_type_are_named():
    with pytest.raises(TypeError, match="options must be a dictionary"):
        Options.parse("max-autotune")
    with pytest.raises(ValueError, match="unknown mode"):
        Options.parse(mode=["default"])
    for targets in (90, None, [["sm_90"]]):
        with pytest.raises(ValueError, match="one of sm_80"):
            millihenry.export(torch.sin, (ramp(2),), targets=targets)


def test_modes_are_shorthand():
    assert Options.parse(mode="reduce-overhead") == Options(cuda_graphs=True)
    assert Options.parse({"cuda_graphs": False}, "max-autotune") == Options(autotune=True)
    with pytest.raises(ValueError, match="'reduce-overhead'"):
        Options.parse(mode="fastest")


def test_a_layout_is_a_member_or_its_name():
    assert Options(custom_op_layout="flexible_layout") == Options(custom_op_layout=Layout.flexible_layout)
    assert Options().triton_kernel_layout is Options().custom_op_layout is Layout.needs_exact_strides


def test_public_names_are_imported_when_first_used():
    assert all(getattr(millihenry, name) is not None for name in millihenry.__all__)
    code = "import sys, millihenry; sys.exit('millihenry.compiler' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_typed_object_serves_as_the_dictionary_does():
    options = millihenry.Options(passes=[], custom_op_layout="flexible_layout")
    assert millihenry.Options.parse(options) == options
    assert len(millihenry.explain(lambda x: x.sin().cos(), torch.ones(3), options=options).kernels) == 2
    assert torch.compile(lambda x: x + 1, backend="millihenry", options=options)(torch.ones(3)).sum() == 6
