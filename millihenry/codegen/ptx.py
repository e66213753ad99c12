"""Rewrites the PTX that Triton's copies of ptxas, 12.8 and 12.9, would assemble wrongly, or into slow code."""

import re
import struct

_PACKED_INTEGERS = re.compile(r"\b(add|min|max)\.([su]16)x2\s+([^,]+), ([^,]+), ([^;]+);")
_HALF_BY_HALF = (
    r"{ .reg .b32 pair<2>; .reg .b16 half<4>; mov.b32 pair0, \4; mov.b32 pair1, \5;"
    r" mov.b32 {half0, half1}, pair0; mov.b32 {half2, half3}, pair1;"
    r" \1.\2 half0, half0, half2; \1.\2 half1, half1, half3; mov.b32 \3, {half0, half1}; }"
)
_DOT = re.compile(r"wgmma\.mma_async\S* (?P<total>\{[^}]*\}), (?P<left>\{[^}]*\}|%rd\d+), (?P<right>%rd\d+)")
_DOT_OR_WAIT = re.compile(rf"{_DOT.pattern}|(?P<wait>wgmma\.wait_group\.sync\.aligned) \d+|\bbra\b[^;]*\$L")
_WIDE_SUM = re.compile(r"\badd\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);")
_WAIT = "wgmma.wait_group.sync.aligned 0;"
_COMMIT = "wgmma.commit_group.sync.aligned;"
_BLOCK_THAT_WAITS = re.compile(rf"^(\$L\w+):(?:(?!^\$L|\bbra\b|wgmma).)*{re.escape(_WAIT)}", re.MULTILINE | re.DOTALL)
_PREDICATE_OR = re.compile(r"\bor\.pred\s+([^,]+), ([^,]+), ([^;]+);")
_OR_OF_INTEGERS = r"{ .reg .b32 flag; selp.b32 flag, 1, 0, \2; selp.b32 flag, 1, flag, \3; setp.ne.b32 \1, flag, 0; }"
_PLOP3 = (0x81C, 0x89C)  # the opcodes of logic on predicates, for a thread and for a warp
_UNUSED = 7  # the predicate that is always true
_EXECUTABLE = 4  # ELF's SHF_EXECINSTR


def made_safe(ptx: str) -> str:
    # LLVM pairs up small index arithmetic, and ptxas can drop the constant of such a packed addition.
    return _with_early_waits(_with_full_waits(_with_narrow_descriptors(_PACKED_INTEGERS.sub(_HALF_BY_HALF, ptx))))


def pairs_predicates(cubin: bytes) -> bool:
    """Whether one instruction computes two predicates, as ptxas may do for `a & b` and `a | b`.

    Where it later computes the second again, it uses the truth table of the first. Release 13.3 does so too.
    """
    instructions = struct.iter_unpack("<QQ", _machine_code(cubin))
    return any(low & 0xFFF in _PLOP3 and low >> 24 == 0 and high >> 20 & 7 != _UNUSED for low, high in instructions)


def _machine_code(cubin: bytes) -> bytes:
    """The executable sections of the ELF file. An offset or a size elsewhere in it can look like an instruction."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + n * entry_bytes) for n in range(count))
    return b"".join(cubin[start : start + size] for flags, start, size in sections if flags & _EXECUTABLE)


def with_unpaired_predicates(ptx: str) -> str:
    return _PREDICATE_OR.sub(_OR_OF_INTEGERS, ptx)


def with_synchronous_dots(ptx: str) -> str:
    return ptx.replace(_COMMIT, f"{_COMMIT}\n\t{_WAIT}")


def _with_narrow_descriptors(ptx: str) -> str:
    """Where two dots use one place in shared memory, ptxas can add a descriptor's offset to the wrong half of it.

    The address is in the low half and never carries, so each half can be computed alone.
    """
    descriptors = {name for dot in _DOT.finditer(ptx) for name in dot.group("left", "right")}

    def in_halves(found: re.Match[str]) -> str:
        if found[1] not in descriptors:
            return found[0]
        high, low = divmod(int(found[3]) % 2**64, 2**32)
        if low >= 2**31:  # a step back, which borrows
            return found[0]
        apart, together = f"mov.b64 {{low, high}}, {found[2]};", f"mov.b64 {found[1]}, {{low, high}};"
        return f"{{ .reg .b32 low, high; {apart} add.u32 low, low, {low}; add.u32 high, high, {high}; {together} }}"

    return _WIDE_SUM.sub(in_halves, ptx)


def _with_full_waits(ptx: str) -> str:
    """A loop's next iteration can overwrite the registers from which an asynchronous dot still reads its left factor.

    So a run of such dots, which add to one total, ends in a wait for all of them.
    """
    steps, pieces, done = list(_DOT_OR_WAIT.finditer(ptx)), [], 0
    for before, step, after in zip(steps, steps[1:], [*steps[2:], None], strict=False):
        if step["wait"] and (before["left"] or "").startswith("{") and (after and after["total"]) != before["total"]:
            pieces += [ptx[done : step.start()], f"{step['wait']} 0"]
            done = step.end()
    return "".join([*pieces, ptx[done:]])


def _with_early_waits(ptx: str) -> str:
    """Waits for a loop's last dot as it leaves the loop.

    If it first joined the path that skips the loop, and zeroes the total, ptxas would make all dots synchronous.
    """
    for label in _BLOCK_THAT_WAITS.findall(ptx) if _WAIT in ptx else ():
        ptx = re.sub(rf"^\s*bra\.uni\s+{re.escape(label)};", rf"\t{_WAIT}\n\g<0>", ptx, flags=re.MULTILINE)
    return ptx
