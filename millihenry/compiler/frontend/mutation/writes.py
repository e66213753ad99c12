"""Mends the in-place writes that tracing would get wrong, as it meets them. Operators' schemas say what is written.

Tracing makes a write to a view functional by undoing each view in turn. That is exact for slices and reshapes, but it
zeroes what `unfold` skips, rounds through `expand`, and lets the stale copies in an overlapping view win. Such a write
is made here as one `as_strided_scatter` into the view's root. Tracing also gives a written tensor a new storage with
whatever strides the operator picks, so the root's own are put back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions.scatters import scatter_strided
from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.fx.extents import is_dense, overlaps_itself, shows
from millihenry.compiler.frontend.fx.storage import READ_STORAGE, fills_storage, modules_in, nodes_in
from millihenry.compiler.frontend.mutation import epilogue
from millihenry.compiler.frontend.mutation import functional_private as functional
from millihenry.compiler.frontend.mutation.reach import Reach
from millihenry.compiler.frontend.torch_private import pytree

aten = torch.ops.aten

_INEXACT_VIEWS = {"as_strided", "as_strided_", "unfold", "expand"}
_RESHAPES = {"view", "_unsafe_view"}
_OVERWRITES = (aten.fill_, aten.zero_, aten.copy_)  # they read nothing of what they write


class Writes(torch_private.TorchDispatchMode):
    """It sees each operator after autograd has, and before it is made functional."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Any] = []
        self.roots: dict[int, torch.Tensor] = {}  # the first tensor that was seen in each storage
        self.reads_storage = False  # something may see where a tensor lies in its storage, and what is around it
        self.reach = Reach()
        self.copies: dict[Node | None, bool] = {}  # whether each node's results had new storages in the first run
        self.loses_gaps = False  # an input with gaps is a compact clone in the later runs
        self.restrided: set[int] = set()  # the storages in which a tensor's shape was changed in place
        self.node: Node | None = None
        self.mended: list[torch.Tensor] = []  # the bases of what that node has written through inexact views

    def watch(self, root: GraphModule) -> None:
        """Has each of PyTorch's functions and the user's, in nested graphs too, run under this mode."""
        for node in nodes_in(root):
            if node.op in ("call_function", "call_method") and _may_write(node.target):
                node.op, node.target = "call_function", self._watched(node, _callable(node))
        inputs = root.graph.find_nodes(op="placeholder")
        with root.graph.inserting_before(next(node for node in root.graph.nodes if node.op != "placeholder")):
            root.graph.call_function(self._watched(None, self._begin), tuple(inputs))
        with root.graph.inserting_before(output := root.graph.output_node()):
            root.graph.call_function(lambda *outputs: self._end(outputs), tuple(output.all_input_nodes))
        for module in modules_in(root):
            module.recompile()

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Tracing has cases of its own that it cannot do. Dynamo's signals, and our faults, are subclasses."""
        try:
            yield
        except Exception as error:
            if type(error) not in (AssertionError, IndexError, NotImplementedError, RuntimeError, ValueError):
                raise
            reason = str(error).strip().partition("\n")[0]
            what = f'makes PyTorch\'s tracing fail with "{reason}"'
            raise UntraceableError(what, "Avoid that", self.node) from error

    def written(self) -> list[int]:
        """The positions of the inputs that the graph writes, once it is traced."""
        return [n for n, x in enumerate(self.inputs) if any(map(functional.is_written, torch_private.inner_tensors(x)))]

    def merged(self) -> list[int]:
        """Those of the inputs that AOTAutograd has made views of one base, since they overlap in a written storage."""
        return [n for n, x in enumerate(self.inputs) if functional.is_functional(x) and functional.views_behind(x)]

    def reaching(self) -> list[int]:
        """Those of the inputs around which `as_strided` may read."""
        return [n for n, x in enumerate(self.inputs) if self.reach.leaves(x)]

    def _begin(self, *inputs: Any) -> None:
        self.inputs, self.roots, self.reach, self.restrided = list(inputs), {}, Reach(), set()

    def _end(self, outputs: tuple[Any, ...]) -> None:
        merged = [self.inputs[n] for n in self.merged()]
        self.reach.check_gradients(functional.storages_in(self.inputs) - functional.storages_in(merged), outputs)
        written = (x for x in self.inputs if functional.is_written(x) and not functional.is_written_without_grad(x))
        cloned = [x for x in written if x.requires_grad and torch.is_grad_enabled()]
        self.reach.check_clones(cloned)
        with functional.unrecorded():
            self.loses_gaps |= not all(map(is_dense, cloned))
        self.reads_storage |= epilogue.check_restrided(self.inputs)
        epilogue.check_replays(self.inputs, outputs, self.restrided)
        epilogue.check_merged(merged)
        epilogue.check_views(self.inputs, outputs)

    def _check_copy(self, node: Node | None, given: Any, result: Any) -> None:
        """After the first run, a written input that needs a gradient is a compact clone. A `reshape` can tell."""
        if node in self.copies and not self.loses_gaps:
            return
        sources = functional.storages_in(given)
        copies = sources.isdisjoint(functional.storages_in(result))
        if sources and self.copies.setdefault(node, copies) != copies:
            raise self._refusal("reshapes a written input that has gaps and needs a gradient")

    def _watched(self, node: Node | None, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.node, self.mended = node, []
            with self:
                result = function(*args, **kwargs)
            self._check_copy(node, (args, kwargs), result)
            for base in self.mended:
                self._watch_backward(base.grad_fn)
            return result

        return watched

    def _watch_backward(self, step: Any) -> None:
        """The backward of a write to a view makes a write through the same view."""

        def enter(*_: Any) -> None:
            self.__enter__()

        if step is not None:
            step.register_prehook(enter)
            step.register_hook(lambda *_: self.__exit__(None, None, None))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the subclass goes first, and its own operators then come here
        kwargs = kwargs or {}
        for x in filter(functional.is_functional, pytree.tree_leaves((args, kwargs))):
            self.roots.setdefault(functional.storage_of(x), functional.base_of(x))
        if torch.Tag.inplace_view in getattr(operator, "tags", ()):  # autograd counts that as a write
            self.reach.note_writes(functional.storages_in(args[0]))
            self.restrided |= functional.storages_in(args[0])
        if operator in READ_STORAGE:
            self.reads_storage = True
            result = (scatter_strided if operator is aten.as_strided_scatter.default else operator)(*args, **kwargs)
            self.reach.note_read(operator, args, kwargs, result, self.node)
            return result
        targets = [x for x in pytree.tree_leaves([*_targets(operator, args, kwargs)]) if functional.is_functional(x)]
        return self._write(operator, args, kwargs, targets) if targets else operator(*args, **kwargs)

    def _write(self, operator: Any, args: Any, kwargs: Any, targets: list[Any]) -> Any:
        roots = {id(root): root for root in map(self._root, targets)}
        before = {key: functional.apart(root) for key, root in roots.items()}
        self.reach.note_writes(functional.storages_in(targets))
        with functional.unrecorded():
            inexact = {id(x): x for x in targets if self._is_inexact(x)}
        is_aten = getattr(operator, "namespace", None) == "aten"  # the others keep the strides of what they write
        reshaped = {id(x): x for x in targets if is_aten and not _RESHAPES.isdisjoint(functional.views_behind(x))}
        stand_ins = {key: functional.apart(x) for key, x in (inexact | reshaped).items()}
        originals = {id(stand_ins[key]): x for key, x in (inexact | reshaped).items()}
        args, kwargs = pytree.tree_map(lambda x: stand_ins.get(id(x), x), (args, kwargs))
        result = operator(*args, **kwargs)
        written = [x for x in originals.values() if functional.is_written(stand_ins[id(x)])]
        for x in (x for x in written if id(x) not in inexact):  # a reshape cannot be undone from any other strides
            _restore_layout(stand_ins[id(x)], functional.apart(x), with_storage=False)
            functional.assign(x, stand_ins[id(x)])
        with_storage = self.reads_storage or not functional.is_recording()  # the first run may yet find a reader
        for key, root in roots.items():
            if functional.is_written(root):
                _restore_layout(root, before[key], with_storage)
        for x in (x for x in written if id(x) in inexact):
            self._write_back(x, stand_ins[id(x)], getattr(operator, "overloadpacket", None) in _OVERWRITES)
        return pytree.tree_map(lambda x: originals.get(id(x), x), result)

    def _root(self, x: torch.Tensor) -> torch.Tensor:
        return self.roots[functional.storage_of(x)]

    def _is_inexact(self, x: torch.Tensor) -> bool:
        root = self._root(x)
        if root.is_neg():
            raise self._refusal("writes to a tensor that is negated by a flag")
        return not _INEXACT_VIEWS.isdisjoint(functional.views_behind(x)) or (x is not root and overlaps_itself(root))

    def _write_back(self, view: torch.Tensor, new: torch.Tensor, overwrites: bool) -> None:
        root = self._root(view)
        with functional.unrecorded():
            if guard_or_false(view.numel() == 0):
                return
            self._check(view, root, overwrites)
            is_level = statically_known_true(view.storage_offset() == root.storage_offset())
        self.reads_storage = True
        self.mended.append(functional.base_of(view))
        functional.assign(root, _scattered(root, new, view, None if is_level else view.storage_offset()))

    def _check(self, view: torch.Tensor, root: torch.Tensor, overwrites: bool) -> None:
        if (view.dtype, view.is_conj(), view.is_neg()) != (root.dtype, root.is_conj(), root.is_neg()):
            raise self._refusal("writes through unfold, expand or as_strided after a change of dtype")
        if overlaps_itself(root):
            raise self._refusal("writes to a part of a tensor whose elements share memory")
        if overlaps_itself(view) and not overwrites:
            raise self._refusal("updates a view whose elements share memory")
        if not functional.views_behind(view).isdisjoint({"as_strided", "as_strided_"}) and not shows(root, view):
            raise self._refusal("writes through as_strided to memory outside the tensor that it was taken from")

    def _refusal(self, what: str) -> UntraceableError:
        advice = "Write through a plain view of a tensor that holds each of those elements once"
        return UntraceableError(what, advice, self.node)


def restore_scatters(root: GraphModule) -> None:
    """Once the graph is traced, PyTorch's own operator can take the place of ours."""
    for module in modules_in(root):
        for node in module.graph.find_nodes(op="call_function", target=scatter_strided):
            node.target = aten.as_strided_scatter.default


def _may_write(target: Any) -> bool:
    """A higher-order operator leaves that to its graphs, unless it is a Triton kernel. Our own functions never do."""
    if isinstance(target, torch_private.HigherOrderOperator):
        return target is torch_private.triton_kernel_mutation
    return not str(getattr(target, "__module__", "")).startswith("millihenry.")


def _callable(node: Node) -> Callable[..., Any]:
    target: Any = node.target
    return target if node.op == "call_function" else lambda x, /, *args, **kwargs: getattr(x, target)(*args, **kwargs)


def _targets(operator: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The arguments whose elements the operator may write."""
    if operator is torch_private.triton_kernel_mutation:
        yield kwargs["kwargs"]
    elif isinstance(operator, torch_private.OpOverload):
        for position, name in _written_parameters(operator):
            yield args[position] if position < len(args) else kwargs.get(name)


@functools.cache
def _written_parameters(operator: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in operator.tags or operator.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        return []
    return [(position, each.name) for position, each in enumerate(operator._schema.arguments) if each.is_write]


def _restore_layout(x: torch.Tensor, before: torch.Tensor, with_storage: bool) -> None:
    old, new = functional.value_of(before), functional.value_of(x)
    with functional.unrecorded():
        if old.ndim != new.ndim or not statically_known_true(sym_eq(old.shape, new.shape)) or overlaps_itself(old):
            return  # `out=` has resized it, or no copy can have its strides
        if statically_known_true(sym_eq(_layout(old, with_storage), _layout(new, with_storage))):
            return
        is_copy = not with_storage or fills_storage(old)
    functional.assign(x, aten.copy.default(before, x) if is_copy else _scattered(before, x, before, None))


def _scattered(root: torch.Tensor, new: torch.Tensor, view: torch.Tensor, offset: Any) -> torch.Tensor:
    place = pytree.tree_map(functional.spelled_out, [list(view.shape), list(view.stride()), offset])
    return scatter_strided(root, new, *place)


def _layout(x: torch.Tensor, with_storage: bool) -> list[Any]:
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if not statically_known_true(size == 1)]
    return [*strides, x.storage_offset(), x.untyped_storage().nbytes()] if with_storage else strides
