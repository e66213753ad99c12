"""Steers round Triton 3.6's shuffles of bytes among a warp's threads, three forms of which pick the wrong ones.

Its shuffles of 16-bit elements are right, so the bytes go as those.
"""

import re

# A faulty form chooses between one of these selectors of `prmt` and another, by lane. So do some forms that are right.
_SELECTORS = "|".join(map(str, (0x3120, 0x7531, 0x7362)))
_CHOICE = re.compile(rf"\bselp\.b32[^;]*, (?:{_SELECTORS}),")
_CONVERSION = re.compile(
    r"%(?P<name>\w+) = ttg\.convert_layout (?P<operand>\S+) .*?"
    r"tensor<(?P<shape>(?:\d+x)+)(?P<type>i1|i8|f8\w+), (?P<before>.*)> -> tensor<\w+, (?P<after>.*)>"
)


def may_misplace_bytes(ptx: str) -> bool:
    return _CHOICE.search(ptx) is not None


def with_wide_conversions(ttgir: str) -> str:
    def widened(found: re.Match[str]) -> str:
        name, types = found["name"], (found["type"], "i1" if found["type"] == "i1" else "i8", "i16")
        before, after = ([f"tensor<{found['shape']}{x}, {found[side]}>" for x in types] for side in ("before", "after"))
        return f"""
            %bits_{name} = tt.bitcast {found["operand"]} : {before[0]} -> {before[1]}
            %wide_{name} = arith.extui %bits_{name} : {before[1]} to {before[2]}
            %moved_{name} = ttg.convert_layout %wide_{name} : {before[2]} -> {after[2]}
            %narrow_{name} = arith.trunci %moved_{name} : {after[2]} to {after[1]}
            %{name} = tt.bitcast %narrow_{name} : {after[1]} -> {after[0]}"""

    return _CONVERSION.sub(widened, ttgir)
