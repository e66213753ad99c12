"""Records a compiled function as CUDA graphs, and replays them.

A graph has its addresses baked in. An input that stays where it is (a parameter, a cache) is used in place, and its
address is compared at each call; one that moves is copied in. Results are copied out, so that no replay overwrites
them. What a forward saves for its backward is too large for that: it is lent, and the recording waits for its return.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.runtime import graph_capture, torch_private
from millihenry.runtime.layouts import span
from millihenry.runtime.torch_private import reinterpret

MOST_GRAPHS = 64  # of one function
MOST_MEMORY = 1 / 8  # of the device: a function whose recordings hold more makes no further one
MOST_COPIED_BYTES = 1 << 28  # past this, copying the inputs costs more than the launches would
_FIXED = "_millihenry_fixed"  # marks a storage that recordings use in place

Runner = Callable[[list[Any]], Any]  # takes the arguments in a list, which it may clear

log = logging.getLogger("millihenry.cuda_graphs")


@dataclass(frozen=True)
class Usage:
    """What recording must know of a function. Arguments are named by position."""

    obstacle: str | None  # why it cannot be recorded
    tensors: Sequence[int]  # those on the device
    varying: Sequence[int]  # those whose value, or whose sizes if they are on the device, decide what is launched
    in_place: Sequence[int]  # those that a copy cannot stand for: mutated, or read beyond their elements


class GraphRunner:
    """Calls `run` as a CUDA graph from the second time that it sees the same sizes and parameters.

    The last `saved` results are for a backward. `obstacle` says why the last attempt to record failed, if it did.
    """

    def __init__(self, run: Runner, device: torch.device, usage: Usage, saved: int = 0) -> None:
        self.run, self.device, self.usage, self.saved = run, device, usage, saved
        self.obstacle = usage.obstacle
        self.recordings: dict[Hashable, list[_CapturedGraph]] = {}
        self._possible = usage.obstacle is None
        self._sightings: dict[Hashable, list[int]] = {}
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def __call__(self, args: list[Any]) -> Any:
        if not self._possible or graph_capture.is_capturing():
            return self.run(args)
        if self.saved and torch_private.has_saved_tensor_hooks():
            self._refuse("hooks on saved tensors may still be reading them, on another stream, at the next replay")
            return self.run(args)
        sizes, addresses = self._identify(args)
        for recording in self.recordings.get(sizes, ()):
            if (results := recording.replay(args, addresses)) is not None:
                return results
        made = self._record_if_worthwhile(args, sizes, addresses)
        results = made.replay(args, addresses) if made else None
        return self.run(args) if results is None else results

    def rehearse(self, args: list[Any]) -> Any:
        """Runs once without a graph, and then finds any obstacle that only recording shows."""
        results = self.run(list(args))
        if self._possible:
            self._record(args, [], self._identify(args)[1])
        return results

    def _identify(self, args: list[Any]) -> tuple[Hashable, list[int]]:
        usage = self.usage
        sizes = *[self._shaping(args[n]) for n in usage.varying], *[args[n].storage_offset() for n in usage.in_place]
        return sizes, [args[n].data_ptr() for n in usage.tensors]

    def _shaping(self, x: Any) -> Hashable:
        if not isinstance(x, torch.Tensor):
            return x if type(x) is int else repr(x)  # which tells -0.0 from 0.0
        return (x.shape, x.stride()) if x.device == self.device else repr(x.item())

    def _record_if_worthwhile(self, args: list[Any], sizes: Hashable, addresses: list[int]) -> _CapturedGraph | None:
        usage, caller = self.usage, threading.current_thread()
        fixed = {*usage.in_place, *(n for n in usage.tensors if _is_fixed(args[n]))}
        places = tuple(address for n, address in zip(usage.tensors, addresses, strict=True) if n in fixed)
        if len(self._sightings) > 4 * MOST_GRAPHS:
            self._sightings = {}
        self._callers.add(caller)
        # The first sighting, on this thread, also loads kernels and starts libraries, which a capture cannot do.
        earlier = self._sightings.setdefault((sizes, places, caller.ident), addresses)
        if earlier is addresses:
            return None
        earlier[:] = [then if then == now else -1 for then, now in zip(earlier, addresses, strict=True)]
        moving = [n for n, then in zip(usage.tensors, earlier, strict=True) if then == -1 and args[n].numel()]
        if sizes in self.recordings:  # without those that rely on an input which has since moved
            self.recordings[sizes] = [r for r in self.recordings[sizes] if r.places != places or r.moving == moving]
        if any(other is not caller and other.is_alive() for other in list(self._callers)):
            self._refuse("other threads are using it, whose random draws and waits would fail during a capture")
        elif sum(args[n].nbytes for n in moving) > MOST_COPIED_BYTES:
            self._refuse(f"more than {MOST_COPIED_BYTES:,} bytes of its inputs move from call to call")
        elif not self._make_room():
            self._refuse("it has as many recordings as it may")
        elif made := self._record(args, moving, addresses):
            made.places = places
            self.recordings.setdefault(sizes, []).append(made)
            return made
        return None

    def _make_room(self) -> bool:
        """Drops the recordings whose inputs are gone, if there is no room beside them."""

        def has_room() -> bool:
            held = [each for group in self.recordings.values() for each in group]
            budget = MOST_MEMORY * graph_capture.total_bytes(self.device)
            return len(held) < MOST_GRAPHS and sum(each.bytes for each in held) < budget

        if not has_room():
            kept = {sizes: [each for each in group if not each.is_stale()] for sizes, group in self.recordings.items()}
            self.recordings = {sizes: group for sizes, group in kept.items() if group}
        return has_room()

    def _record(self, args: list[Any], moving: list[int], addresses: list[int]) -> _CapturedGraph | None:
        try:
            recording = _CapturedGraph(self, args, moving, addresses)
        except Exception as error:  # a fault of the function itself shows again when it runs without a graph
            self._possible = isinstance(error, torch.OutOfMemoryError) and bool(self.recordings)
            self._sightings = {}
            self._refuse(f"capturing it failed: {str(error).strip().partition(chr(10))[0]}")
            return None
        self.obstacle = None
        log.info("recorded a CUDA graph that copies %d of %d inputs", len(moving), len(addresses))
        return recording

    def _refuse(self, obstacle: str) -> None:
        if obstacle != self.obstacle:
            log.info("running without a CUDA graph: %s", obstacle)
        self.obstacle = obstacle


class _CapturedGraph:
    places: tuple[int, ...] = ()  # the addresses of the inputs that are never copied

    def __init__(self, function: GraphRunner, args: list[Any], moving: list[int], addresses: list[int]) -> None:
        tensors, device = function.usage.tensors, function.device
        self.slots = [slot for slot, n in enumerate(tensors) if n not in moving and args[n].numel()]
        self.addresses, self.moving = [addresses[slot] for slot in self.slots], moving
        # Other graphs of a shared pool may write anywhere in it, so one that lends needs its own.
        self.pool = graph_capture.Pool(device) if function.saved else graph_capture.shared_pool(device)
        inputs = list(args)
        with torch.inference_mode(False):  # a later call may be made outside it
            for n in moving:
                inputs[n] = torch.empty_strided(args[n].shape, args[n].stride(), dtype=args[n].dtype, device=device)
        self.staged = [reinterpret(inputs[n], (span(inputs[n]),), (1,), 0) for n in moving]  # whatever the strides
        self.copy_in = _copier(self.staged)
        self.graph, results, self.bytes = self.pool.capture(function.run, list(inputs))
        self.bytes += sum(x.nbytes for x in self.staged)
        self._plan_results(results, function.saved, {n: inputs[n] for n in tensors})
        del results
        self.idle_uses = [torch_private.storage_uses(storage) for storage in self.lent]
        fixed = [args[n].untyped_storage() for n in tensors if n in function.usage.in_place or _is_fixed(args[n])]
        self.fixed = [weakref.ref(storage) for storage in fixed]
        for storage in (*fixed, *self.lent):
            setattr(storage, _FIXED, True)

    def _plan_results(self, results: Any, saved: int, inputs: dict[int, torch.Tensor]) -> None:
        """Describes each tensor as a view of a base: an argument, a copy of one of `owned`, or one of `borrowed`."""
        tensors = [(slot, x) for slot, x in enumerate(results) if isinstance(x, torch.Tensor)]
        given = {id(x.untyped_storage()): n for n, x in inputs.items()}
        wholes: dict[int, torch.Tensor] = {}
        seen: set[int] = set()  # the storages that the caller sees
        for slot, x in tensors:
            if id(storage := x.untyped_storage()) not in given:
                with torch.inference_mode(False):
                    wholes.setdefault(id(storage), x.new_empty(0).set_(storage))
                seen.update([id(storage)] * (slot < len(results) - saved))
        self.owned = [whole for key, whole in wholes.items() if key in seen]
        self.borrowed = [whole for key, whole in wholes.items() if key not in seen]
        self.copy_out, self.lent = _copier(self.owned), [whole.untyped_storage() for whole in self.borrowed]
        bases = dict(enumerate([*self.owned, *self.borrowed], -len(wholes))) | inputs
        homes = {id(base.untyped_storage()): n for n, base in bases.items()}
        same = {id(x): n for n, x in inputs.items()}
        self.template = [None if isinstance(x, torch.Tensor) else x for x in results]
        self.views: list[tuple[int, int, tuple[Any, ...]]] = []
        for slot, x in tensors:
            home = same.get(id(x), homes[id(x.untyped_storage())])
            if x.dtype != bases[home].dtype or x.is_conj() or x.is_neg():
                raise RuntimeError("a result is a view that reads its memory as something else")
            layout = tuple(x.shape), x.stride(), x.storage_offset() - bases[home].storage_offset()
            self.views.append((slot, home, () if id(x) in same else layout))

    def is_stale(self) -> bool:
        return any(storage() is None for storage in self.fixed)

    def replay(self, args: list[Any], addresses: list[int]) -> tuple[Any, ...] | None:
        """None if it was recorded for other addresses, or if what it lent is still in use."""
        if [addresses[slot] for slot in self.slots] != self.addresses:
            return None
        with self.pool.lock:
            if self.lent and list(map(torch_private.storage_uses, self.lent)) != self.idle_uses:
                return None
            self.pool.follow_stream()
            pairs = zip(self.moving, self.staged, strict=True)
            self.copy_in(self.staged, [reinterpret(args[n], (staged.numel(),), (1,), 0) for n, staged in pairs])
            self.graph.replay()
            copies = list(map(torch.empty_like, self.owned))
            self.copy_out(copies, self.owned)
            bases, results = [*args, *copies, *self.borrowed], self.template.copy()
            for slot, home, layout in self.views:
                results[slot] = reinterpret(bases[home], *layout) if layout else bases[home]
        args.clear()
        return tuple(results)


def _is_fixed(x: torch.Tensor) -> bool:
    return (
        isinstance(x, torch.nn.Parameter) or torch_private.is_marked_static(x) or hasattr(x.untyped_storage(), _FIXED)
    )


def _copier(models: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]:
    """`copy(targets, sources)` for lists like `models`. One launch for many is quick on the host, and slow for few."""
    groups: dict[Hashable, list[int]] = {}
    for n, x in enumerate(models):
        groups.setdefault((x.dtype, x.device), []).append(n)
    return functools.partial(_copy_groups, list(groups.values()))


def _copy_groups(groups: list[list[int]], targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for group in groups:
        if len(group) > 8:
            torch_private.copy_each([targets[n] for n in group], [sources[n] for n in group])
        else:
            for n in group:
                targets[n].copy_(sources[n])
