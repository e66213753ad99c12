"""The table of lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}


def lowers(*operators: Any) -> Callable[[F], F]:
    """Registers `function(build, *args, **kwargs)` for overloads, whole packets or higher-order operators.

    Arguments come in the schema's order with defaults filled in; only keyword-only ones come by name. A tensor is a
    `Tensor`, a SymInt an index, a SymFloat or SymBool a 0-d `Tensor`, and a subgraph a `Subgraph`. Operators on
    dtypes or devices that kernels cannot touch never get here.

    The function returns what the operator does, with lazy tensors: each is cast to eager's dtype and, unless the
    operator is a view, stored. If it returns NotImplemented, what it built is undone and ATen runs the operator.
    """

    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def is_users(operator: Any) -> bool:
    """Whether its lowering came through `millihenry.lowers`."""
    return getattr(lowering_for(operator), "__module__", None) == "millihenry.extend"


def lowering_for(operator: Any) -> Lowering | None:
    """An overload's own lowering wins over its packet's, which never covers an `out=` form."""
    if operator in LOWERINGS:
        return LOWERINGS[operator]
    packet = getattr(operator, "overloadpacket", None)
    return LOWERINGS.get(packet) if packet is not None and not operator._schema.is_mutable else None
