"""Recomputing at run time: autograd holds a slot in place of a tensor, and a replay fills it.

The forward pass runs once, on the real autograd graph. A replay only supplies values, which
autograd joins to the history that they had. So hooks fire once, and double backward works.

A plan says which replay serves which slot. It is checked against the tensors that really come by,
and where they differ the tensor is kept: a stale plan can cost memory, but not a gradient.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx import _torch
from memsave_fx._torch import pytree
from memsave_fx.errors import MemsaveError
from memsave_fx.ops.common import Computed, is_dense
from memsave_fx.ops.context import Context, FrozenModule


def tensor_arguments(*values: Any) -> list[Tensor]:
    """The tensors in `values`, in the order by which a plan numbers them."""
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


class Source(NamedTuple):
    site: int
    replay: int
    port: int  # a result of the site; below zero, one of the storages that it saves inside


@dataclass
class Wiring:
    """A plan's orders for one node."""

    # For each replay, by position, the arguments that come from other replays.
    replays: list[dict[int, Source]] = field(default_factory=list)
    # The saved tensors to let go of: among the arguments by position, and by port.
    # Each then goes by the order in which the node saves that one storage.
    saved_arguments: dict[int, dict[int, Source]] = field(default_factory=dict)
    saved_ports: dict[int, dict[int, Source]] = field(default_factory=dict)
    writes: Sequence[int] = ()
    unused: Sequence[int] = ()
    is_random: bool = False
    shortcut: Callable[..., Any] | None = None  # takes the inner storages, then the arguments


class _View(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _View:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor.as_strided(self.shape, self.stride, self.offset)
        empty = tensor.new_empty(0, dtype=self.dtype)
        return empty.set_(tensor.untyped_storage(), self.offset, self.shape, self.stride)


class _Slot:
    """One reader's claim on a tensor: the tensor itself, or the replay that will make it."""

    __slots__ = ("__weakref__", "is_shared", "replay", "tensor", "version", "view")

    def __init__(self, tensor: Tensor) -> None:
        self.replay: _Replay | None = None
        self.is_shared = True
        self.fill(tensor.detach())

    def fill(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor
        self.version = 0 if tensor.is_inference() else _torch.version(tensor)

    def defer(self, replay: _Replay, port: int) -> None:
        assert self.tensor is not None
        self.view, self.tensor, self.replay = _View.of(self.tensor), None, replay
        replay.readers.setdefault(port, []).append(weakref.ref(self))

    def read(self) -> Tensor:
        if self.tensor is None:
            _run_replays(self)
        tensor = self.tensor
        assert tensor is not None
        # Autograd makes this check itself, but not on a tensor that hooks have saved.
        if not tensor.is_inference() and _torch.version(tensor) != self.version:
            raise MemsaveError(
                "A tensor needed for gradient computation has been modified by an inplace "
                f"operation: {tensor.dtype} of shape {list(tensor.shape)}. Change it after "
                'backward, change a copy, or, if eager allows it, pass skip="recompute".'
            )
        if self.replay is not None:  # the graph is retained, and can replay it again
            self.tensor = None
        return tensor


@contextlib.contextmanager
def checked_saves(on_save: Callable[[Tensor], None]) -> Iterator[None]:
    """Hooks that keep what is saved, as autograd would, out of the sight of any other hooks."""
    listener = [on_save]

    def pack(tensor: Tensor) -> _Slot:
        listener[0](tensor)
        return _Slot(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _Slot.read):
            yield
    finally:
        # Autograd holds `pack`, and `on_save` may hold the graph: no collector sees that cycle.
        listener.clear()


def _run_replays(slot: _Slot) -> None:
    order = _due(slot)
    while order:
        order.pop().run()  # no variable may hold a replay, or a slot, for longer


def _due(slot: _Slot) -> list[_Replay]:
    due: dict[_Replay, None] = {}
    stack = [slot]
    while stack:
        slot = stack.pop()
        if slot.tensor is None and slot.replay is not None and slot.replay not in due:
            due[slot.replay] = None
            stack += filter(None, slot.replay.inputs)
    return sorted(due, key=lambda replay: -replay.call.site.index)


class _Reached(BaseException):
    """Ends a replay that has made all that is wanted of it. No `except Exception` may stop it."""


class _Call:
    """One call of a site in the forward pass, without its tensors."""

    def __init__(self, site: Site, function: Any, arguments: Any, tensors: list[Tensor]) -> None:
        leaves, self.spec = pytree.tree_flatten(arguments)
        self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.site, self.requires_grad = site, [tensor.requires_grad for tensor in tensors]
        # An op may ask `query is key`, so one tensor passed twice must be one tensor again.
        firsts: dict[int, int] = {}
        self.firsts = [firsts.setdefault(id(tensor), i) for i, tensor in enumerate(tensors)]
        self.function = FrozenModule(function) if isinstance(function, nn.Module) else function
        self.context = Context(tensors, site.wiring.is_random)
        self.views: dict[int, _View] = {}
        self.stops: dict[int, int] = {}  # by inner port: how many storages are saved by then
        self.memo: list[Tensor] = []


class _Inner:
    """Numbers the storages that a call saves but neither reads nor returns."""

    def __init__(self, arguments: Sequence[Tensor | None]) -> None:
        self._outer = {_identity(tensor) for tensor in arguments if tensor is not None}
        self.saved: dict[int | None, Tensor] = {}

    def note(self, tensor: Tensor) -> None:
        if (key := _identity(tensor)) not in self._outer and key is not None:
            self.saved.setdefault(key, tensor)

    def ports(self, results: Sequence[Tensor]) -> dict[int, Tensor]:
        returned = set(map(_identity, results))
        inner = (tensor for key, tensor in self.saved.items() if key not in returned)
        return {~index: tensor for index, tensor in enumerate(inner)} | dict(enumerate(results))


def _identity(tensor: Tensor) -> int | None:
    is_plain = is_dense(tensor) and not tensor.is_complex() and not tensor.is_neg()
    return _torch.storage_id(tensor) if is_plain else None


class _Replay:
    def __init__(self, call: _Call, inputs: list[_Slot | None]) -> None:
        self.call, self.inputs = call, inputs
        self.readers: dict[int, list[weakref.ref[_Slot]]] = {}

    def run(self) -> None:
        call, wiring = self.call, self.call.site.wiring
        tensors = [slot and self._argument(i, slot) for i, slot in enumerate(self.inputs)]
        tensors = [tensors[first] for first in call.firsts]
        supply = iter(tensors)
        leaves = [next(supply) if leaf is Tensor else leaf for leaf in call.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, call.spec)
        if wiring.shortcut:
            with call.context.entered(grad=False):
                ports = {0: wiring.shortcut(call.memo, *args, **kwargs)}
        else:
            ports = self._rerun(tensors, args, kwargs)
        is_final = not _torch.keeps_graph()
        for port, readers in self.readers.items():
            if port not in ports or _View.of(ports[port]) != call.views[port]:
                raise MemsaveError(
                    f"`{call.site.name}` did something else when it was recomputed. Keep the "
                    "settings of torch the same until backward is over, or exclude the module."
                )
            for slot in filter(None, (reader() for reader in readers)):
                slot.fill(slot.view.on(ports[port].detach()))
                slot.is_shared = len(readers) > 1
                slot.replay = None if is_final else self

    def _argument(self, position: int, slot: _Slot) -> Tensor:
        tensor, is_written = slot.read().detach(), position in self.call.site.wiring.writes
        if is_written and slot.is_shared:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor = _View.of(tensor).on(tensor.as_strided((size,), (1,), 0).clone()).detach()
        if not self.call.requires_grad[position]:
            return tensor
        with torch.enable_grad():  # which decides what the op saves, and some choices of kernel
            return (
                Computed.apply(tensor.requires_grad_()) if is_written else tensor.requires_grad_()
            )

    def _rerun(self, tensors: list[Any], args: Any, kwargs: Any) -> dict[int, Tensor]:
        call, inner, results = self.call, _Inner(tensors), []
        stop = call.stops.get(min(self.readers)) if max(self.readers) < 0 else None

        def pack(tensor: Tensor) -> None:
            inner.note(tensor.detach())
            if len(inner.saved) == stop:
                raise _Reached

        try:
            with call.context.entered(), torch.autograd.graph.saved_tensors_hooks(pack, _never):
                output = call.function(*args, **kwargs)
            results = tensor_arguments(output) + [tensors[i] for i in call.site.wiring.writes]
        except _Reached:
            pass
        saved = list(inner.saved.values())
        inner.saved.clear()  # the replay's own graph holds `pack`, and through it these
        found = {port: saved[n - 1] for port, n in call.stops.items() if n <= len(saved)}
        return found | dict(enumerate(results))


def _never(_: None) -> Tensor:
    raise MemsaveError("A node that differentiates inside itself cannot be recomputed.")


class _Made(NamedTuple):
    """A result of the forward pass, by which to know it again."""

    storage: weakref.ref[torch.UntypedStorage]
    version: int


class Tape:
    """The replays of one call of a graph. It goes when the forward pass is over; they stay."""

    def __init__(self) -> None:
        self.replays: dict[int, list[_Replay]] = {}
        self.made: dict[tuple[int, int], _Made] = {}

    def defer(self, slot: _Slot, source: Source | None) -> None:
        """Lets go of the tensor in `slot`, if it is indeed what `source` would make."""
        made = source and self.made.get((source.site, source.port))
        if not source or not made or slot.tensor is None or _identity(slot.tensor) is None:
            return
        if made.storage() is slot.tensor.untyped_storage() and made.version == slot.version:
            slot.defer(self.replays[source.site][source.replay], source.port)


def start_tape() -> Tape:
    return Tape()


class Site(nn.Module):
    """A node that a plan replays, or whose saved tensors it lets go of, or both."""

    def __init__(self, index: int, name: str, function: Callable[..., Any], wiring: Wiring) -> None:
        super().__init__()
        self.index, self.name, self.function, self.wiring = index, name, function, wiring

    def __call__(self, tape: Tape, /, *args: Any, **kwargs: Any) -> Any:
        function, wiring = self.function, self.wiring
        if function is call_module:
            function, *rest = args
            args = tuple(rest)
        tensors = tensor_arguments(args, kwargs)
        call = _Call(self, function, (args, kwargs), tensors) if wiring.replays else None
        replays = [self._prepare(tape, call, tensors, wires) for wires in wiring.replays if call]

        slots: list[_Slot] = []

        def pack(tensor: Tensor) -> _Slot:
            slots.append(_Slot(tensor))
            return slots[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _Slot.read):
            output = function(*args, **kwargs)

        saved = [(slot, slot.tensor) for slot in slots if slot.tensor is not None]
        slots.clear()  # autograd holds `pack` for as long as it holds any one slot
        inner = _Inner(tensors)
        for _, tensor in saved:
            inner.note(tensor)
        ports = inner.ports(tensor_arguments(output) + [tensors[i] for i in wiring.writes])
        if call and all(replays):
            self._publish(tape, call, replays, inner, ports)
        sources = {_identity(tensors[i]): found for i, found in wiring.saved_arguments.items()}
        sources |= {_identity(ports[i]): s for i, s in wiring.saved_ports.items() if i in ports}
        counts = Counter[int | None]()
        for slot, tensor in saved:
            key = _identity(tensor)
            tape.defer(slot, sources.get(key, {}).get(counts[key]))
            counts[key] += 1
        return output

    def _prepare(
        self, tape: Tape, call: _Call, tensors: list[Tensor], wires: Mapping[int, Source]
    ) -> _Replay | None:
        inputs: list[_Slot | None] = []
        for position, tensor in enumerate(tensors):
            is_unused = position in self.wiring.unused or call.firsts[position] < position
            inputs.append(slot := None if is_unused else _Slot(tensor))
            if slot:
                tape.defer(slot, wires.get(position))
                if position in self.wiring.writes and slot.replay is None:
                    return None  # the op is about to destroy the only copy of its input
        return _Replay(call, inputs)

    def _publish(
        self, tape: Tape, call: _Call, replays: list[Any], inner: _Inner, ports: dict[int, Tensor]
    ) -> None:
        tape.replays[self.index] = replays
        order = {key: count for count, key in enumerate(inner.saved, 1)}
        call.stops = {port: order[_identity(t)] for port, t in ports.items() if port < 0}
        if self.wiring.shortcut:
            call.memo = [tensor for port, tensor in ports.items() if port < 0]
        for port, tensor in ports.items():
            if _identity(tensor) is not None:
                call.views[port] = _View.of(tensor)
                storage = weakref.ref(tensor.untyped_storage())
                tape.made[self.index, port] = _Made(storage, _torch.version(tensor))

    def extra_repr(self) -> str:
        return f"{self.name}, replays={len(self.wiring.replays)}"


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Marks a site whose first argument is the module to call."""
    return module(*args, **kwargs)
