"""Drops the checks that ranges prove, and merges a nest's checks on one value into the tightest.

    check(k[i] % 8, below=8); check(k[i], below=50); check(k[i], below=20)
becomes
    check(k[i], below=20)
"""

from dataclasses import replace

from millihenry.compiler.passes.prune import prune
from millihenry.ir.bounds import as_index, as_shifted, in_range, never_negative
from millihenry.ir.index.arithmetic import minimum
from millihenry.ir.index.ranges import at_most
from millihenry.ir.loops import per_nest
from millihenry.ir.program import Check, Nest, Program


def prove_bounds(program: Program) -> Program:
    def proved(nest: Nest) -> Nest:
        return nest if nest.stores == nest.effects else Nest((*_needed(nest), *nest.stores), nest.origins)

    return prune(per_nest(program, proved))


def _needed(nest: Nest) -> list[Check]:
    kept: dict[object, Check] = {}
    checks = [effect for effect in nest.effects if isinstance(effect, Check)]
    for check in sorted(checks, key=lambda check: as_index(check.value) is not None):
        if in_range(check.value, check.below, check.wrap) or any(axis.extent == 0 for axis in check.axes):
            continue
        if never_negative(check.value):
            check = replace(check, wrap=0)
        domain = frozenset(axis for axis in check.axes if axis in check.value.axes or not at_most(1, axis.extent))
        index = as_index(check.value)
        if index is not None and (shifted := as_shifted(index, check.below)):
            # A check on `symbol + c` is one on the symbol's source, provided that the symbol's own bound is checked.
            symbol, shift = shifted
            own = kept.get((domain, symbol.source, symbol.wrap))
            if own is not None and at_most(own.below, symbol.below):
                check = replace(check, value=symbol.source, below=check.below - shift, wrap=symbol.wrap)
        other = kept.get(key := (domain, check.value, check.wrap), check)
        tighter = other if at_most(other.below, check.below) else check
        kept[key] = replace(tighter, below=minimum(other.below, check.below))
    return list(kept.values())
