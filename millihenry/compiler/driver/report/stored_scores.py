"""Says why scores are stored after all: a large product that feeds another, or any that does so through a softmax."""

from collections.abc import Iterator

from millihenry.compiler.passes.fusion.picks import met_by_their_picks
from millihenry.compiler.passes.fusion.recompute_products import growth_of
from millihenry.ir.access import buffer_bytes
from millihenry.ir.contraction import LEAST_GROWTH, dots_in
from millihenry.ir.index.atoms import estimate
from millihenry.ir.program import Call, Nest, Program, Statement
from millihenry.ir.repair import peak_of
from millihenry.ir.values import Buffer

_PRODUCTS = ("aten.mm.default", "aten.bmm.default", "millihenry.wide_bmm.default")


def stored_scores(before: Program, after: Program, by_library: bool) -> Iterator[str]:
    """The programs are those around the pass that fuses products."""
    written = {buffer for statement in after.body for buffer in statement.writes}
    for number, product in enumerate(before.body):
        if not _is_product(product) or not product.writes:
            continue
        scores, readers = _derived(product.writes[0], before.body[number + 1 :])
        has_softmax = any(peak_of(fold) for each in readers if isinstance(each, Nest) for fold in each.folds)
        is_attention = any(map(_is_product, readers)) and growth_of(product) >= (1 if has_softmax else LEAST_GROWTH)
        if is_attention and (stored := written.intersection(scores)):
            calls = [each.origin.op for each in readers if isinstance(each, Call) and not _is_product(each)]
            if by_library:
                reason = "the options leave products to the library"
            elif isinstance(product, Call):
                reason = "tensor cores do not take their dtype, as PyTorch's flags stand"
            elif calls:
                reason = f"{calls[0]} needs them whole"
            elif growth_of(product) < LEAST_GROWTH:
                reason = f"they are not {LEAST_GROWTH} times as many as their factors' elements"
            elif product.writes[0] in met_by_their_picks(before):
                reason = "one that is picked out must equal itself among the others"
            elif before.kept.intersection(scores):
                reason = "they are returned, or saved for the backward, as they are for heads wider than 256"
            else:
                reason = "no kernel that computes them again is estimated to be fast enough"
            line = next((f", at {each.line}" for each in product.origins if each.line), "")
            yield f"scores of {max(map(buffer_bytes, stored)):,} bytes are stored, since {reason}{line}"


def _is_product(statement: Statement) -> bool:
    return bool(dots_in(statement)) if isinstance(statement, Nest) else statement.target in _PRODUCTS


def _derived(first: Buffer, later: tuple[Statement, ...]) -> tuple[set[Buffer], list[Statement]]:
    """The buffers as large that come from it, up to the next products, and all that read any of them."""
    scores, readers = {first}, []
    for statement in (each for each in later if not scores.isdisjoint(each.reads)):
        readers.append(statement)
        if not _is_product(statement):
            scores.update(each for each in statement.writes if estimate(each.numel) >= estimate(first.numel))
    return scores, readers
