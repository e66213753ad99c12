"""The file of timings. Each line is JSON: one kernel as IR text, and the microseconds of its tilings on one GPU."""

import functools
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from millihenry.ir.program import Nest, Program
from millihenry.ir.text.parser import parse
from millihenry.schedule.flatten import addressed, outline
from millihenry.schedule.space import Outline
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling

LIBRARY = "library"  # in place of a tiling


@dataclass
class Record:
    name: str
    text: str
    bandwidth: int  # GB/s, in which alone an H100 and an H200 differ
    microseconds: dict[str, float] = field(default_factory=dict)

    @property
    def timings(self) -> dict[Tiling, float]:
        return {as_tiling(text): time for text, time in self.microseconds.items() if text != LIBRARY}


@functools.cache
def kernel(text: str, target: Target) -> tuple[Program, Outline]:
    program = replace(parse(text), target=target)
    return program, outline(Nest(addressed(program.nests[0], program)[0]), target)


def as_text(tiling: Tiling) -> str:
    """Such as "1g 1024h w4 s1"."""
    blocks = (f"{block}{mode[0]}" for block, mode in zip(tiling.blocks, tiling.modes, strict=True))
    flags = ["tma"] * tiling.descriptors + ["persistent"] * tiling.persistent
    return " ".join([*blocks, f"w{tiling.warps}", f"s{tiling.stages}", *flags])


def as_tiling(text: str) -> Tiling:
    modes, blocks = {mode[0]: mode for mode in ("grid", "held", "loop", "chain")}, re.findall(r"(\d+)([ghlc])", text)
    warps, stages = map(int, re.findall(r"\b[ws](\d+)", text))
    sides = tuple(int(block) for block, _ in blocks), tuple(modes[letter] for _, letter in blocks)
    return Tiling(*sides, warps, stages, "tma" in text, "persistent" in text)


def read(path: Path) -> list[Record]:
    """Later lines for a kernel add to the first."""
    found: dict[tuple[str, int], Record] = {}
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            record = Record(**json.loads(line))
        except (ValueError, TypeError):
            raise ValueError(f"{path}: line {number} is not a record of timings") from None
        found.setdefault((record.text, record.bandwidth), record).microseconds |= record.microseconds
    return list(found.values())


def append(path: Path, record: Record) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(record), separators=(",", ":")), file=file)
