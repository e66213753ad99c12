"""What the cost function says of a kernel whose tiling is given."""

from millihenry.ir.contraction import dots_in
from millihenry.schedule import cost, streaming
from millihenry.schedule.rules import by_rules
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling
from millihenry.schedule.work import Counter, flops_of, slowness


def tiled_seconds(outline: Outline, tiling: Tiling, target: Target) -> float:
    """Blocks that leave a dot no tensor cores make it an ordinary reduction."""
    work = Counter(outline).work(tiling) if dots_in(outline.nest) else None
    if work:
        return cost.seconds(work, tiling, target)
    if by_rules(outline, target, True):
        return cost.memory_bound_seconds(outline.nest, target)
    return streaming.tiled_seconds(outline, tiling, target)


def tensor_work(outline: Outline, tiling: Tiling, target: Target) -> tuple[int, float]:
    """The FLOPs of its matrix products, but for those that a mask skips, and the least seconds that they take."""
    dots = dots_in(outline.nest)
    if not (weighted := sum(flops_of(fold) * slowness(fold) for fold in dots)):
        return 0, 0.0
    work = Counter(outline).work(tiling)
    live = min(work.flops * work.programs / weighted, 1) if work else 1
    return round(live * sum(map(flops_of, dots))), live * weighted / target.tensor_rate
