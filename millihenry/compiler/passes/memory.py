"""Lets buffers take the storage of dead ones: a scatter its base's, an update its input's, a result its operand's.

    b = f32[8]; b[i] = a[i] + 1
becomes
    b = f32[8](home=a); b[i] = a[i] + 1

A statement may write over what it reads only if each element is read by the thread that then writes that address,
or by a reduction in the same program that the write waits for.
"""

from collections.abc import Iterable
from dataclasses import replace

from millihenry.ir.access import affine
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.arithmetic import dense_strides, linearise
from millihenry.ir.index.atoms import Index, estimate, varies
from millihenry.ir.program import Call, Nest, Program, Statement, Store, buffers_in, roots_of
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import Buffer, Fold, Load, Node, sources_of, walk
from millihenry.schedule.space import grid_axes, independent_parts


def plan_memory(program: Program) -> Program:
    last_use = {b: n for n, statement in enumerate(program.body) for b in (*statement.reads, *statement.writes)}
    exposed = {b for s in program.body if isinstance(s, Call) and s.aliases for b in (*s.reads, *s.writes)}
    bases = {buffer: base for statement in program.body for buffer, base in statement.bases}
    destined: dict[Buffer, Buffer] = {}  # the buffers on the way to an input's new value, and that input
    for target, final in program.updates.items():
        link: Buffer | None = final
        while link is not None and link is not target and (link is final or link not in program.kept):
            destined[link], link = target, bases.get(link)
    homes: dict[Buffer, Buffer] = {}
    storage = {each: each for each in (*program.updates, *program.donated)}  # of every buffer that can give it up
    just_freed: list[Buffer] = []
    for number, statement in enumerate(program.body):
        for buffer in statement.writes if isinstance(statement, Nest) else dict(statement.bases):
            if buffer in exposed and buffer in destined:
                del destined[buffer]
            wanted = [bases[buffer]] if buffer in bases else [destined.get(buffer), *statement.reads, *just_freed]
            for old in wanted:
                if old is None or old not in storage or old in exposed or last_use.get(old, -1) > number:
                    continue
                reserved = storage[old] in program.updates
                if storage[old] is not destined.get(buffer) if reserved else old in program.kept:
                    continue
                if reserved and old is not storage[old] and old is not bases.get(buffer):
                    continue
                if _can_take(buffer, old, statement, program, same_layout=reserved or buffer in bases):
                    homes[buffer], storage[buffer] = old, storage.pop(old)
                    break
            else:
                storage[buffer] = buffer
        if isinstance(statement, Call) and isinstance(statement.target, str) and statement.target.startswith("aten."):
            storage.update({buffer: buffer for buffer in buffers_in(statement.results) if not buffer.place})
        just_freed = [b for b in statement.reads if last_use[b] == number and storage.get(b) not in program.updates]
    return replace(program, homes=homes)


def _is_dense(buffer: Buffer, strides: tuple[Index, ...]) -> bool:
    order = sorted(range(len(strides)), key=lambda dim: -estimate(strides[dim]))
    return all(
        n == 1 or a == b for n, a, b in zip(buffer.shape, strides, dense_strides(buffer.shape, order), strict=True)
    )


def _can_take(new: Buffer, old: Buffer, statement: Statement, program: Program, same_layout: bool) -> bool:
    new_strides, old_strides = program.strides_of(new), program.strides_of(old)
    if (new.dtype, new.numel, new.place) != (old.dtype, old.numel, old.place):
        return False
    if same_layout:
        if any(n != 1 and a != b for n, a, b in zip(new.shape, new_strides, old_strides, strict=True)):
            return False
    elif not (_is_dense(new, new_strides) and _is_dense(old, old_strides)):
        return False
    if any(base is old and buffer is not new for buffer, base in statement.bases):
        return False
    if isinstance(statement, Call):
        return old not in buffers_in((statement.args, statement.kwargs))
    loads = {each for each in statement.loads if each.buffer is old}
    if not loads or dots_in(statement):
        return not loads
    store, *others = (each for each in statement.stores if each.buffer is new)
    are_unrolled = all(x.axes == store.axes and not x.guard and x.base is None for x in (store, *others))
    if not _is_injective(store) or (others and (statement.folds or not are_unrolled)):
        return False
    address, *beside = (linearise(each.index, new_strides) for each in (store, *others))
    before = {fold for fold in statement.folds if _reads_own_row(fold, store, address, old, statement, program)}

    def reached(roots: Iterable[Node]) -> set[Load]:
        return loads.intersection(walk(roots, before.__contains__))

    if any(
        linearise(each.index, old_strides) not in (address, *beside)
        for each in reached(root for e in statement.effects for root in roots_of(e))
    ):
        return False
    elsewhere = [root for e in statement.effects if set(e.axes) != set(store.axes) for root in roots_of(e)]
    return not reached([*elsewhere, *statement.folds, *sources_of(statement.axes)])


def _reads_own_row(fold: Fold, store: Store, address: Index, old: Buffer, nest: Nest, program: Program) -> bool:
    """Whether the store waits for this reduction, which reads of `old` only what its own program will overwrite."""
    rows = grid_axes(next(part for part in independent_parts(nest) if store in part.stores))
    serial = [axis for axis in store.axes if axis not in rows and axis.extent != 1]
    if fold.at is not None or not fold.axes <= rows or fold not in walk([store.value]):
        return False
    if not rows:
        return True
    if len(serial) != 1 or serial[0].extent != fold.axis.extent or varies(fold.axis.extent):
        return False
    own = Substitution({serial[0]: fold.axis}).index(address)
    direct = walk(fold.operands, lambda node: isinstance(node, Fold) and fold.axis not in node.axes)
    lower = (node for node in walk(fold.operands) if isinstance(node, Fold))
    return all(_reads_own_row(each, store, address, old, nest, program) for each in lower) and all(
        linearise(each.index, program.strides_of(old)) == own
        for each in direct
        if isinstance(each, Load) and each.buffer is old
    )


def _is_injective(store: Store) -> bool:
    if store.base is None:
        return True
    plain = {
        axis for strides, rest in map(affine, store.index) if len(strides) == 1 and not varies(rest) for axis in strides
    }
    return all(axis in plain or axis.extent == 1 for axis in store.axes)
