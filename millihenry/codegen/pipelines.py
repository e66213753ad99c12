"""Finds, in Triton's GPU IR, a pipeline that refills a tile while an asynchronous dot may still be reading it.

A tile that only feeds dots gets a spare slot in shared memory. If it has another use too, as when it is also stored, it
gets none, and the dot reads from the pipeline all the same.
"""

import re
from dataclasses import dataclass

_ALLOCATION = re.compile(r"(%\w+) = ttg\.local_alloc .*-> !ttg\.memdesc<(\d+)")
_VIEW = re.compile(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)")
_RESULT = re.compile(r"\s*(%\w+)\S* = ")
_NAME = re.compile(r"%\w+")


@dataclass
class _Tiles:
    slots: int
    fills: int = 0  # one for each step that is fetched before the loop, and one inside it
    feeds_a_dot: bool = False


def refills_too_soon(ttgir: str) -> bool:
    allocations, named = list[_Tiles](), dict[str, _Tiles]()
    for line in ttgir.splitlines():
        if result := _RESULT.match(line):  # separate regions use a name again
            named.pop(result[1], None)
        used = [named[name] for name in _NAME.findall(line) if name in named]
        if made := _ALLOCATION.search(line):
            allocations.append(named.setdefault(made[1], _Tiles(int(made[2]))))
        elif (view := _VIEW.search(line)) and used:
            named[view[1]] = used[0]
        for tiles in used:
            tiles.fills += "copy_global_to_local" in line
            tiles.feeds_a_dot |= "warp_group_dot " in line
    return any(tiles.feeds_a_dot and tiles.fills > tiles.slots for tiles in allocations)
