"""PyTorch's operator database against eager: whatever passes under `aot_eager` must pass under millihenry.

A case is an entry and a variant, such as "nn.functional.gelu/bf16". It compares results, gradients and mutations.
"""

import contextlib
import functools
import itertools
import random
import sys
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from tests.conformance.campaign import command_line, conduct, exit_status
from tests.support import DEVICE, assert_accurate, compiled, to_device
from tests.ties import StableTies

with mock.patch.object(torch.backends, "disable_global_flags"):  # or this import freezes them for the whole process
    from torch.testing._internal import common_methods_invocations as database

USUAL = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64, "strided": torch.float32}
VARIANTS = USUAL | {"dynamic": torch.float32, "fp16": torch.float16, "uint8": torch.uint8, "bool": torch.bool}
VARIANTS |= {"complex": torch.complex64}
ENTRIES = {entry.full_name: entry for entry in database.op_db}
TIED = {"topk", "sort", "argsort", "msort", "kthvalue", "median", "quantile", "nanquantile"}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def cases(variants):
    return [
        f"{name}/{variant}"
        for variant in variants
        for name, entry in ENTRIES.items()
        if entry.supports_dtype(VARIANTS[variant], DEVICE.type)
    ]


def samples_of(entry, variant, seed):
    dtype = VARIANTS[variant]
    grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes(DEVICE.type)
    torch.manual_seed(seed)
    # `sample_inputs` would spend a third of a case's time searching the stack for a unittest.
    samples = list(itertools.islice(entry.sample_inputs_func(entry, DEVICE.type, dtype, grad), 500))
    random.Random(seed).shuffle(samples)
    spreads = variant == "strided" and not entry.name.startswith("sparse.")  # sparse tensors have no strides
    return (sample.noncontiguous() if spreads else sample for sample in samples)


def observe(function, sample, widen=False, seed=0):
    """The outputs, then the arguments as the call left them, then the gradients."""
    arguments = to_device((sample.input, sample.args, sample.kwargs), widen)
    torch.manual_seed(seed)
    outputs = tree_leaves(function(*arguments))
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    roots, leaves = ([x for x in xs if getattr(x, "requires_grad", False)] for xs in (outputs, inputs))
    seen = {f"output {n}": x for n, x in enumerate(outputs)} | {f"input {n}": x for n, x in enumerate(inputs)}
    if roots and leaves:
        weights = [
            ((torch.arange(x.numel()) * 7 + 3) % 13 / 8 - 0.5).view(x.shape).to(x.device, x.dtype) for x in roots
        ]
        gradients = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
        seen |= {f"gradient {n}": x for n, x in enumerate(gradients)}
    return {name: x.detach().to_dense().cpu() if isinstance(x, torch.Tensor) else x for name, x in seen.items()}


def compare(got, want, exact, values):
    """Values are within `assert_close`'s tolerance of eager's, or about as near to `exact()` as eager's are."""
    assert got.keys() == want.keys(), f"{list(got)} are not {list(want)}"
    for name, expected in want.items():
        if isinstance(expected, torch.Tensor):
            kinds = [(x.dtype, x.shape) for x in (got[name], expected)]
            assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, not {kinds[1]}"
        if values and expected is not None:
            try:
                torch.testing.assert_close(got[name], expected, equal_nan=True, msg=f"{name}: {{}}".format)
            except AssertionError:
                if not (isinstance(expected, torch.Tensor) and (expected.is_floating_point() or expected.is_complex())):
                    raise
                assert_accurate(got[name], expected, exact()[name], name)


def generator_states():
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE.type == "cuda" else [])])


def check_sample(entry, sample, dynamic):
    """millihenry's report, or None if eager or `aot_eager` cannot run the sample."""
    operator = entry.op

    def function(x, args, kwargs):
        return operator(x, *args, **kwargs)

    def settled(*arguments):
        with StableTies() if entry.name in TIED else contextlib.nullcontext():
            return function(*arguments)

    torch.manual_seed(0)
    untouched = generator_states()
    try:
        want = observe(settled, sample)
    except Exception:
        return None
    values = entry.name not in UNINITIALISED and torch.equal(generator_states(), untouched)
    exact = functools.cache(lambda: observe(settled, sample, widen=True))
    ours = compiled(function, dynamic, fallback="allow")
    try:
        compare(observe(ours, sample), want, exact, values)
    except Exception as error:
        error.add_note(f"on {sample.summary()}")
        torch.ones(1, device=DEVICE).item()  # after a device assert, aot_eager would fail for no fault of its own
        torch.compiler.reset()
        try:
            peer = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
            compare(observe(peer, sample), observe(function, sample), exact, values)
        except Exception:
            return None
        raise
    return ours.report()


def check_case(name, samples=1, seed=0):
    entry, variant = name.split("/")
    unseeded = mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with unseeded, warnings.catch_warnings(action="ignore"):  # seeding would break the graph
        tried = itertools.islice(samples_of(ENTRIES[entry], variant, seed), samples + 1)
        checked = (check_sample(ENTRIES[entry], sample, variant == "dynamic") for sample in tried)
        reports = list(itertools.islice(filter(None, checked), samples))
    return {
        "status": "passed" if reports else "beyond aot_eager",
        "fallbacks": sorted({operator for report in reports for operator in report.fallbacks}),
        "externs": sorted({operator for report in reports for operator in report.externs}),
    }


def main():
    parser = command_line(__doc__)
    parser.add_argument("--samples", type=int, default=3, help="for each case")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(USUAL))
    arguments = parser.parse_args()
    run = functools.partial(check_case, samples=arguments.samples, seed=arguments.seed)
    chosen = conduct(run, cases(arguments.variants), arguments)
    fp32 = [outcome for name, outcome in chosen.items() if name.endswith("/fp32")]
    whole = [outcome for outcome in fp32 if outcome["status"] == "passed" and not outcome["fallbacks"]]
    libraries = sum(bool(outcome["externs"]) for outcome in whole)
    print(f"{len(whole)} of {len(fp32)} fp32 entries have no fallback; {libraries} of those call a library")
    return exit_status(chosen)


if __name__ == "__main__":
    sys.exit(main())
