"""Rewrites the table in docs/operators.md from the compiler's own tables of lowerings and decompositions."""

import collections
from pathlib import Path

from millihenry.compiler.frontend import decompositions, ops  # noqa: F401  (`ops` registers the lowerings)
from millihenry.compiler.frontend.lower.registry import LOWERINGS, lowering_for

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- Generated from here on by `python -m tests.conformance.operator_table`. -->\n"


def name_of(operator):
    packet = getattr(operator, "overloadpacket", operator)
    return str(packet) if str(packet).startswith("prims.") else packet.__name__


def table():
    families = collections.defaultdict(set)
    for operator, lowering in LOWERINGS.items():
        module = getattr(lowering, "func", lowering).__module__
        families[module.rpartition(".")[2]].add(name_of(operator))
    # Users' lowerings and export's private operator are there only if something has already registered them.
    rows = {family: names for family, names in sorted(families.items()) if family not in ("extend", "export_attention")}
    rows["decomposed"] = {name_of(operator) for operator in decompositions.table() if not lowering_for(operator)}
    lines = [f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |\n" for family, names in rows.items()]
    return "".join(["\n| family | operators |\n|---|---|\n", *lines])


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + table()


if __name__ == "__main__":
    PAGE.write_text(page())
