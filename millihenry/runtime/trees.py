"""Nested arguments and results as JSON data, so that reading them back imports nothing.

A tree is LEAF, `{"constant": value}`, or a container with its `type`, `keys` and `children`. A mapping is
`ordered` if the model depends on the order of its keys.
"""

import collections
import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from millihenry.runtime.torch_private import pytree

Tree = Any
LEAF = "leaf"
_KEYS = (str, int, float, type(None))


class Record(dict[Any, Any]):
    """Stands for a class of result that this process has not imported. Its items are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def from_spec(spec: Any, leaves: Iterator[Tree]) -> Tree:
    """The tree for one of PyTorch's `TreeSpec`s."""
    if spec.is_leaf():
        return next(leaves)
    children = [from_spec(spec.child(n), leaves) for n in range(spec.num_children)]
    kind, context, keys = spec.type, spec.context, list(range(len(children)))
    if kind is collections.namedtuple:
        kind, context = context, list(context._fields)
    elif kind is collections.defaultdict:
        kind, context = dict, context[1]
    # Mappings keep their keys as the context, and dataclasses as its first member.
    for names in (context, *context[:1]) if isinstance(context, list) else ():
        if isinstance(names, list) and len(names) == len(keys) and all(isinstance(name, _KEYS) for name in names):
            keys = names
    try:
        storable = json.loads(json.dumps(context)) == context
    except TypeError:
        storable = False
    if not storable:
        raise ValueError(f"an artifact cannot take or return a {kind.__name__} with the keys or context {context!r}")
    described = {"type": [kind.__module__, kind.__qualname__], "named_tuple": spec.type is collections.namedtuple}
    return described | {"keys": keys, "context": context, "children": children}


def ordered(tree: Tree) -> Tree:
    """The same tree, whose mappings must be given in their own order."""
    if tree == LEAF or "constant" in tree:
        return tree
    return tree | {"ordered": True, "children": list(map(ordered, tree["children"]))}


def paths(tree: Tree, name: str) -> Iterator[str]:
    """A name for each leaf, such as "batch.tokens" or "output.0"."""
    if tree == LEAF:
        yield name
    else:
        for key, child in zip(tree.get("keys", ()), tree.get("children", ()), strict=True):
            yield from paths(child, f"{name}.{key}")


def gather(tree: Tree, value: Any, name: str, leaves: list[Any]) -> None:
    """Appends the leaves of an argument, which must have the tree's structure and constants."""
    if tree == LEAF:
        leaves.append(value)
    elif "constant" in tree:
        if not (isinstance(value, _KEYS) and json.dumps(value) == json.dumps(tree["constant"])):
            raise ValueError(f"{name} was fixed as {tree['constant']!r} at export, so it cannot be {value!r:.80}")
    else:
        keys, members = tree["keys"], None
        if isinstance(value, Mapping):
            members = [value[key] for key in keys] if value.keys() == set(keys) else None
            if members and tree.get("ordered") and list(value) != keys:
                raise ValueError(f"the model depends on the order of the keys of {name}: give them as {keys}")
        elif isinstance(value, tuple | list):
            members = list(value)
        elif type(value) in pytree.SUPPORTED_NODES:
            members = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0]
        if members is None or len(members) != len(keys):
            raise TypeError(f"{name} must be a {tree['type'][1]} with exactly the members {keys}")
        for key, child, member in zip(keys, tree["children"], members, strict=True):
            gather(child, member, f"{name}.{key}", leaves)


def builder(tree: Tree) -> Callable[[Iterator[Any]], Any]:
    """A function from leaves to a result. It uses a user's class only if the class's module has been imported."""
    if tree == LEAF:
        return next
    if "constant" in tree:
        return lambda leaves: tree["constant"]
    (module, name), keys, children = tree["type"], tree["keys"], list(map(builder, tree["children"]))

    def build(leaves: Iterator[Any]) -> Any:
        members = [child(leaves) for child in children]
        kind: Any = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
        if tree["named_tuple"]:
            known = pytree.is_namedtuple_class(kind) and list(kind._fields) == keys
            return (kind if known else _named_tuple(tuple(keys)))(*members)
        if kind in pytree.SUPPORTED_NODES:
            return pytree.SUPPORTED_NODES[kind].unflatten_fn(members, tree["context"])
        return Record(zip(keys, members, strict=True))

    return build


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)
