"""Equal layers give nests of one form, which differ only in their buffers' names and their origins.

So what is worked out for one layer can be taken over for the others, at the cost of renaming it.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from millihenry.ir.index.arithmetic import Guard
from millihenry.ir.index.atoms import Index, indirects_of
from millihenry.ir.inlining import joined
from millihenry.ir.interning import memoised
from millihenry.ir.program import Effect, Nest, Program, Store, roots_of
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Apply, Buffer, Fold, Load, Node, Projection, Value

Result = TypeVar("Result")


def once_per_form(function: Callable[..., Result], program: Program) -> Callable[..., Result]:
    """Memoises a function of nests, of sets of their buffers, and of other things that can be hashed.

    Of the program it may read only the target and its nests' strides. It gives either something without their buffers,
    or a nest over those, which then has the origins of them all.
    """
    known: dict[Hashable, tuple[Any, list[Buffer]]] = {}

    def remembered(*arguments: Any) -> Any:
        nests = [each for each in arguments if isinstance(each, Nest)]
        buffers = [*dict.fromkeys(buffer for nest in nests for buffer in (*nest.reads, *nest.writes))]
        numbers = {buffer: number for number, buffer in enumerate(buffers)}

        def described(given: Any) -> Hashable:
            if isinstance(given, Nest):
                return _form(given), *(numbers[buffer] for buffer in (*given.reads, *given.writes))
            return frozenset(numbers[buffer] for buffer in given) if isinstance(given, set) else given

        key = *map(described, arguments), *map(program.strides.get, buffers)
        if key not in known:
            known[key] = function(*arguments), buffers
        result, old = known[key]
        if not isinstance(result, Nest):
            return result
        renaming = _Renaming(dict(zip(old, buffers, strict=True)))
        effects = result.effects if old == buffers else tuple(map(renaming.effect, result.effects))
        return Nest(effects, joined(*(nest.origins for nest in nests)))

    return remembered


@memoised
def _form(nest: Nest) -> object:
    """Its nodes and buffers go by their numbers. Indices stay as they are, so a loaded one must be the very same."""
    buffers = (*nest.reads, *nest.writes)
    numbers: dict[Any, int] = {each: n for n, each in enumerate((*nest.nodes, *buffers))}

    def described(part: Node | Effect) -> Hashable:
        match part:
            case Apply(op, operands, dtype):
                return op, dtype, *map(numbers.get, operands)
            case Load(buffer, index, conditions):
                return Load, index, conditions, *map(numbers.get, (buffer, *part.inputs))
            case Projection(fold, slot):
                return Projection, slot, numbers[fold]
            case Fold(combine, axis, operands, at, reverse):
                return type(part), combine, axis, at, reverse, *map(numbers.get, (*operands, *part.inputs))
            case Node():
                return part, *map(numbers.get, part.inputs)
            case Store(buffer, axes, index, _, conditions, base, op):
                return axes, index, conditions, op, *map(numbers.get, (buffer, base, *roots_of(part)))
        return part.indices, part.message, part.origin, *map(numbers.get, roots_of(part))

    parts: tuple[Node | Effect, ...] = (*nest.nodes, *nest.effects)
    return _token(*map(described, parts), *((each.dtype, each.shape, each.place) for each in buffers))


@memoised
def _token(*description: Hashable) -> object:
    """Stands for the description, and is quicker to compare."""
    return object()


class _Renaming(Rewriter):
    def __init__(self, buffers: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.buffers = buffers

    def index(self, index: Index) -> Index:
        return super().index(index) if indirects_of(index) else index

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return Load(self.buffers[buffer], index, conditions)

    def effect(self, effect: Effect) -> Effect:
        if not isinstance(effect := effect.rebuilt(self), Store):
            return effect
        return replace(effect, buffer=self.buffers[effect.buffer], base=effect.base and self.buffers[effect.base])
