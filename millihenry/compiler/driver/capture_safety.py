"""Finds whether a program can be recorded as a CUDA graph, and how it uses its arguments."""

import operator
from collections.abc import Iterator

import torch

from millihenry.compiler.frontend import torch_private
from millihenry.ir.program import Call, Check, Nest, Opaque, Operand, Program, buffers_in, operands_in, sizes_in
from millihenry.ir.values import Buffer
from millihenry.runtime.cuda_graphs import Usage

_EFFICIENT_ATTENTION = ("aten._scaled_dot_product_efficient_attention", "aten._efficient_attention")


def usage_of(program: Program, device: torch.device, raises: bool) -> Usage:
    """`raises` says that a failed bounds check is to raise on the host."""
    # The host's own views and offsets may reach anywhere in a storage.
    reaching = (s.reads for s in program.body if isinstance(s, Call) and s.role == "host" and _sees_storage(s))
    in_place = {*program.updates, *program.donated, *(buffer for reads in reaching for buffer in reads)}
    tensors = {n: x for n, x in enumerate(program.inputs) if isinstance(x, Buffer) and not x.place}
    static = {n for n, x in tensors.items() if not sizes_in((x, program.strides_of(x)))}
    return Usage(
        next(_obstacles(program, raises), None if device.type == "cuda" else "it runs on the CPU"),
        list(tensors),
        [n for n in range(len(program.inputs)) if n not in static],
        [n for n, x in tensors.items() if x in in_place],
    )


def _sees_storage(call: Call) -> bool:
    return call.aliases or call.target == "aten.sym_storage_offset.default"


def _obstacles(program: Program, raises: bool) -> Iterator[str]:
    for statement in program.body:
        if isinstance(statement, Nest):
            if raises and any(isinstance(effect, Check) for effect in statement.effects):
                yield 'with bounds="raise", the host waits for each bounds check'
            continue
        if why := _call_obstacle(statement, program):
            line = statement.origin.line
            yield f"{statement.origin.op} {why}" + f" ({line})" * bool(line)
        for operand in operands_in(statement.args):
            yield from _obstacles(operand, raises) if isinstance(operand, Program) else ()
    for x in program.inputs:
        if isinstance(x, Opaque):
            yield f"the input {x.name} is a Python object"
        elif isinstance(x, Buffer) and x.place and (x.shape or x in program.updates):
            yield f"the input {x.name} is on another device ({x.place})"


def _call_obstacle(call: Call, program: Program) -> str | None:
    name = call.target if isinstance(call.target, str) else ""
    places = {buffer.place for buffer in (*call.reads, *call.writes)}
    if name.startswith("aten.sym_"):
        return None
    if name in ("millihenry.cond", "millihenry.while_loop"):
        return "branches on data"
    is_read_back = any(not isinstance(x, Buffer | None) or x and x.place for x in operands_in(call.results))
    is_sized_late = not {*sizes_in(tuple(buffers_in(call.results)))} <= {*sizes_in((program.inputs, call.args))}
    if any(not buffer.place for buffer in call.reads) and (is_read_back or is_sized_late):
        return "gives a value or a size that depends on data, so the host must synchronise with the device"
    is_copy = name.startswith(("aten._to_copy.", "aten.copy.")) and len(places) > 1
    is_random = torch.Tag.nondeterministic_seeded in _tags(name) and "" not in places
    if is_copy or is_random or any(buffer.place and buffer.shape for buffer in (*call.reads, *call.writes)):
        return "uses a tensor on the CPU, or on another device"
    if not call.pure and not name.startswith(("aten._assert", "aten._functional_assert")):
        return "has effects outside the graph"
    if name.startswith(_EFFICIENT_ATTENTION) and _argument(call, name, "dropout_p"):
        return "has dropout, whose seed this kernel keeps on the device in a capture and on the host outside one"
    if torch.Tag.cudagraph_unsafe in _tags(name):
        return "is tagged cudagraph_unsafe"
    return None


def _argument(call: Call, name: str, parameter: str) -> Operand:
    return torch_private.by_name(operator.attrgetter(name)(torch.ops), call.args, dict(call.kwargs)).get(parameter)


def _tags(name: str) -> list[torch.Tag]:
    return operator.attrgetter(name)(torch.ops).tags if name.count(".") == 2 else []
