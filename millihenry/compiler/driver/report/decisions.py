"""Says who computes each matrix product, and why."""

import itertools
from collections.abc import Sequence

from millihenry.compiler.driver.pipeline import Step
from millihenry.compiler.driver.report.stored_scores import stored_scores
from millihenry.compiler.passes import everywhere
from millihenry.compiler.passes.fusion.fuse_contractions import fuse_contractions, fused
from millihenry.compiler.passes.fusion.plans import Planner
from millihenry.ir.contraction import contraction, dequantises, dots_in
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Fold
from millihenry.schedule.flatten import addressed
from millihenry.schedule.specialise import specialised
from millihenry.schedule.target import target_of
from millihenry.schedule.work import flops_of


def decisions(steps: Sequence[Step]) -> list[str]:
    """The pass leaves no record, so its choices are made again."""
    lines: list[str] = []
    for before, step in itertools.pairwise(steps):

        def explain(program: Program, step: Step = step) -> Program:
            planner = Planner(program, **step.settings)
            lines.extend(_decision(nest, planner) for nest in fused(planner).nests if _is_of_interest(nest))
            return program

        if step.name == fuse_contractions.__name__ and step.program is not before.program:
            everywhere(explain, before.program)
        if step.name == fuse_contractions.__name__:
            by_library = step.settings.get("mode") == "library"
            lines.extend(stored_scores(before.program, step.program, by_library))
    return lines


def _is_of_interest(nest: Nest) -> bool:
    """Any norm has a sum of products, about which there is nothing to decide."""
    return bool(dots_in(nest)) or any(map(dequantises, nest.folds))


def _distinct_folds(nest: Nest, program: Program) -> Sequence[Fold]:
    """A product that several loops of a nest use is one dot in its kernel."""
    return specialised(addressed(nest, program)[0], target_of(program))[0].nest.folds


def _decision(nest: Nest, planner: Planner) -> str:
    best, ours, library = planner.best(nest), planner.generated(nest), planner.by_library(nest)
    if not dots_in(nest):
        reason = "it is an ordinary reduction, which tensor cores would not speed up"
    elif library is None:
        reason = "it is fused with what no library call does"
    elif planner.mode != "auto":
        reason = "the option asks for it"
    else:
        reason = "ours is not clearly faster" if best.is_library else "it is faster, or saves more on the host"
    plans = {"generated": ours, "library": library}
    times = ", ".join(f"{name} {plan.times[0] * 1e6:.1f} us" for name, plan in plans.items() if plan)
    flops = sum(flops_of(fold) for fold in _distinct_folds(nest, planner.program) if contraction(fold))
    who, how = "library" if best.is_library else "generated", "measured" if best.is_measured else "estimated"
    return f"{who}, since {reason}: {flops:,} FLOPs; {how} {times}"
