"""Recomputing at run time: autograd holds a slot in place of a tensor, and a replay fills it.

The forward pass runs once, on the real autograd graph. A replay only supplies values, which
autograd joins to the history that they had. So hooks fire once, and double backward works.

A plan says which replay serves which slot. It is checked against the tensors that really come by,
and where they differ the tensor is kept. What a replay makes is checked against a sample from the
forward pass. So a wrong plan can cost memory or raise an error, but not spoil a gradient unseen.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.errors import MemsaveError
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops import checks
from memsave_fx.ops.common import Computed, is_dense
from memsave_fx.ops.context import Context, frozen_module, tensors_of
from memsave_fx.ops.tensors import copy_of, tensors_in, with_tensors, without_tensors


class Source(NamedTuple):
    """The replay that makes a tensor again."""

    site: int
    replay: int
    port: int  # a result of the site; below zero, the tensor that it saves as number `~port`
    skew: int = 0  # how far the reader's version is ahead of the port's, as through `.data`
    can_keep: bool = True  # false if the graph goes on to overwrite the tensor
    tolerance: float | None = None  # for the check of a sample; None for no check


class Rerun(NamedTuple):
    """One replay of a node."""

    sources: dict[int, Source]  # by position, the tensor arguments that come from other replays
    stop: int | None = None  # it has made all that is wanted once it has saved so many tensors


@dataclass
class Wiring:
    """A plan's orders for one node. Its tensors are its arguments, then those of its module."""

    subject: str = ""  # the op and the user's line, for messages
    tensors: int = 0
    saves: int = 0
    replays: list[Rerun] = field(default_factory=list)
    ports: set[int] = field(default_factory=set)  # those that some source names
    releases: dict[int, Source] = field(default_factory=dict)  # by the order of saving
    writes: Sequence[int] = ()
    unused: Sequence[int] = ()
    # The user may write to these unseen. Replays read a copy, or check a fingerprint.
    copied: Sequence[int] = ()
    watched: Sequence[int] = ()
    made_bytes: int = 0
    is_random: bool = False
    is_switched: bool = False  # whether it runs under other settings than the graph starts with
    shortcut: Callable[..., Any] | None = None  # takes the saved tensors in `memo`, then arguments
    memo: Sequence[int] = ()


_Layout = tuple[torch.Size, tuple[int, ...], Any, torch.dtype]


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _view(tensor: Tensor, layout: _Layout) -> Tensor:
    shape, stride, offset, dtype = layout
    if tensor.dtype == dtype:
        return tensor.as_strided(shape, stride, offset)
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, shape, stride)


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_complex() and not tensor.is_neg()


class _Slot:
    """One reader's claim on a tensor: the tensor itself, or the replay that will make it."""

    __slots__ = ("__weakref__", "is_shared", "layout", "replay", "tensor", "version")
    layout: _Layout | None  # None if it is that of the port

    def __init__(self, tensor: Tensor) -> None:
        # Like autograd, hold a leaf itself, so that `.data = ...` shows. Any other tensor could
        # lead through its history back to this slot.
        self.tensor: Tensor | None = tensor if tensor.is_leaf else tensor.detach()
        self.version = private.version(tensor)
        self.replay: _Replay | None = None
        self.is_shared = True

    @private.never_compiled
    def read(self) -> Tensor:
        if self.tensor is None:
            _run_replays(self)
        tensor = self.tensor
        assert tensor is not None
        # Autograd makes this check itself, but not on a tensor that hooks have saved.
        if private.version(tensor) != self.version:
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
    order, is_final = _due(slot), not private.keeps_graph()
    while order:
        context = order[-1].call.context
        with context.entered():
            order.pop().run(is_final)  # no variable may hold a replay, or a slot, for longer
            while order and order[-1].call.context is context:
                order.pop().run(is_final)


def _due(slot: _Slot) -> list[_Replay]:
    due: dict[_Replay, None] = {}
    stack = [slot]
    while stack:
        slot = stack.pop()
        if slot.tensor is None and slot.replay is not None and slot.replay not in due:
            due[slot.replay] = None
            stack += filter(None, slot.replay.inputs)
    return sorted(due, key=operator.attrgetter("call.index"), reverse=True)


class _Reached(BaseException):
    """Ends a replay that has made all that is wanted of it. No `except Exception` may stop it."""


class _Call:
    """One call of a site in the forward pass, without its tensors."""

    __slots__ = (
        *("arguments", "context", "firsts", "function", "index", "layouts", "memo"),
        *("requires_grad", "watched", "wiring"),
    )

    def __init__(
        self, site: Site, tape: Tape, function: Any, arguments: Any, tensors: list[Tensor]
    ) -> None:
        wiring = self.wiring = site.wiring
        self.index, self.function, self.arguments = site.index, function, arguments
        self.requires_grad = [tensor.requires_grad for tensor in tensors]
        # An op may ask `query is key`, so one tensor passed twice must be one tensor again.
        ids = list(map(id, tensors))
        self.firsts = list(map(ids.index, ids)) if len(set(ids)) < len(ids) else None
        is_apart = wiring.is_random or wiring.is_switched
        self.context = Context(tensors, wiring.is_random) if is_apart else tape.context
        self.watched = {
            i: checks.Fingerprint(tensors[i], wiring.made_bytes, wiring.subject)
            for i in wiring.watched
        }
        self.layouts: dict[int, _Layout] = {}
        self.memo: list[Any] = []


class _Replay:
    __slots__ = ("call", "claims", "inputs", "readers", "stop")

    def __init__(self, call: _Call, inputs: list[_Slot | None], stop: int | None) -> None:
        self.call, self.inputs, self.stop = call, inputs, stop
        self.readers: dict[int, list[weakref.ref[_Slot]]] = {}
        self.claims: dict[int, tuple[_Layout | None, checks.Claim]] = {}

    def run(self, is_final: bool) -> None:
        call, wiring = self.call, self.call.wiring
        tensors: Any = [slot and self._argument(i, slot) for i, slot in enumerate(self.inputs)]
        if call.firsts:
            tensors = [tensors[first] for first in call.firsts]
        for position, fingerprint in call.watched.items():
            fingerprint.check(tensors[position])
        args, kwargs = with_tensors(call.arguments, iter(tensors))
        if wiring.shortcut:
            ports = {0: wiring.shortcut(call.memo, *args, **kwargs)}
        else:
            ports = self._rerun(tensors, args, kwargs)
        for port, readers in self.readers.items():
            if (made := ports.get(port)) is None or _layout(made) != call.layouts[port]:
                raise MemsaveError(
                    f"{wiring.subject} did something else when it was recomputed. Keep the "
                    "settings of torch the same until backward is over, or exclude the module."
                )
            made = made.detach() if made.requires_grad else made
            if port in self.claims:
                layout, claim = self.claims[port]
                checks.expect(claim, checks.sample(_view(made, layout) if layout else made))
            for reader in readers:
                if slot := reader():
                    slot.tensor = _view(made, slot.layout) if slot.layout else made
                    slot.version, slot.is_shared = private.version(slot.tensor), len(readers) > 1
                    slot.replay = None if is_final else self

    def _argument(self, position: int, slot: _Slot) -> Tensor:
        tensor, wiring = slot.read().detach(), self.call.wiring
        is_written = position in wiring.writes
        if is_written and slot.is_shared:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor = _view(tensor.as_strided((size,), (1,), 0).clone(), _layout(tensor)).detach()
        if wiring.shortcut or not self.call.requires_grad[position]:
            return tensor
        tensor.requires_grad_()  # which decides what the op saves, and some choices of kernel
        return Computed.apply(tensor) if is_written else tensor

    def _rerun(self, tensors: list[Any], args: Any, kwargs: Any) -> dict[int, Tensor]:
        saved: list[Tensor] = []
        results, stop = [], self.stop

        def pack(tensor: Tensor) -> None:
            saved.append(tensor.detach())
            if len(saved) == stop:
                raise _Reached

        private.push_saved_tensor_hooks(pack, _never)
        try:
            output = self.call.function(*args, **kwargs)
            results = [*tensors_in(output), *(tensors[i] for i in self.call.wiring.writes)]
        except _Reached:
            pass
        finally:
            private.pop_saved_tensor_hooks()
        ports = {~index: tensor for index, tensor in enumerate(saved)} | dict(enumerate(results))
        saved.clear()  # the replay's own graph holds `pack`, and through it these
        return ports


def _never(_: None) -> Tensor:
    raise MemsaveError("A node that differentiates inside itself cannot be recomputed.")


class _Made(NamedTuple):
    """A result of the forward pass, by which to know it again."""

    storage: weakref.ref[torch.UntypedStorage]
    version: int


class Tape:
    """The replays of one call of a graph. It goes when the forward pass is over; they stay."""

    def __init__(self) -> None:
        self.context, self.stream = Context(), private.current_stream_id()
        self.replays: dict[int, list[_Replay | None]] = {}
        self.made: dict[tuple[int, int], _Made] = {}
        self.unplanned: list[tuple[int, str]] = []  # the bytes kept against the plan, and by whom
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        """One for all the replays that read `tensor`."""
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, copy_of(tensor)  # which keeps the id from reuse
        return self._copies[id(tensor)][1]

    def makes(self, source: Source, tensor: Any) -> bool:
        """Whether `tensor` has the very values that `source` would make."""
        made = self.made.get((source.site, source.port))
        return (
            made is not None
            and _is_plain(tensor)
            and made.storage() is tensor.untyped_storage()
            and made.version + source.skew == private.version(tensor)
        )

    def defer(self, slot: _Slot, source: Source, reader: Wiring) -> bool:
        """Lets go of the tensor in `slot`, if `source` can indeed make it again."""
        tensor = slot.tensor
        assert tensor is not None
        # A tensor that was changed since it was saved stays, so that reading it is an error.
        is_made = self.makes(source, tensor) and slot.version == private.version(tensor)
        if not (replay := is_made and self.replays[source.site][source.replay]):
            size = tensor.untyped_storage().nbytes() if _is_plain(tensor) else 0
            self.unplanned.append((size, reader.subject))
            return False
        layout = _layout(tensor)
        slot.layout = None if layout == replay.call.layouts[source.port] else layout
        if source.tolerance is not None and source.port not in replay.claims:
            sample = checks.sample(tensor)
            claim = checks.Claim(sample, source.tolerance, replay.call.wiring.subject)
            replay.claims[source.port] = slot.layout, claim
        slot.tensor, slot.replay = None, replay
        replay.readers.setdefault(source.port, []).append(weakref.ref(slot))
        return True


def start_tape() -> Tape:
    return Tape()


class Site(nn.Module):
    """A node that a plan replays, or whose saved tensors it lets go of, or both."""

    def __init__(self, index: int, function: Callable[..., Any], wiring: Wiring) -> None:
        super().__init__()
        self.index, self.function, self.wiring = index, function, wiring
        self.warns = False  # set on the last site of a graph with a budget, until it has warned

    def __call__(self, tape: Tape, /, *args: Any, **kwargs: Any) -> Any:
        function, wiring = self.function, self.wiring
        if function is call_module:
            function, args = args[0], args[1:]
        if tape.stream != private.current_stream_id():
            # A replay would have to wait for the other stream, and hold its memory meanwhile.
            tape.unplanned.append((0, wiring.subject))
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        call, replays = None, list[_Replay | None]()
        if wiring.replays:
            call, replays = self._prepare(tape, function, (args, kwargs), tensors)

        slots: list[_Slot] = []

        def pack(tensor: Tensor) -> _Slot:
            slots.append(slot := _Slot(tensor))
            return slot

        private.push_saved_tensor_hooks(pack, _Slot.read)
        try:
            if call and call.context.draws:
                with call.context.draws:
                    output = function(*args, **kwargs)
            else:
                output = function(*args, **kwargs)
        finally:
            private.pop_saved_tensor_hooks()
            saved = slots[:]
            slots.clear()  # autograd holds `pack` for as long as it holds any one slot

        if call and (not wiring.shortcut or len(saved) == wiring.saves):
            tape.replays[self.index] = replays
            call.memo = [saved[index].tensor for index in wiring.memo]
            results = [*tensors_in(output), *(tensors[i] for i in wiring.writes)]
            self._publish(tape, call, results, saved)
        if len(saved) == wiring.saves:
            for index, source in wiring.releases.items():
                tape.defer(saved[index], source, wiring)
        else:  # as when an opaque module takes another branch
            for slot in saved:
                if found := [s for s in wiring.releases.values() if tape.makes(s, slot.tensor)]:
                    tape.defer(slot, found[0], wiring)
        if self.warns and tape.unplanned:
            self._warn(tape.unplanned)
        return output

    def _prepare(
        self, tape: Tape, function: Any, arguments: Any, tensors: list[Tensor]
    ) -> tuple[_Call | None, list[_Replay | None]]:
        wiring, skeleton = self.wiring, without_tensors(arguments, tensors)
        given = len(tensors)
        if is_module := isinstance(function, nn.Module):
            tensors += tensors_of(function)
        # A CUDA graph moves the generator on at each of its runs, so no state can be noted.
        if len(tensors) != wiring.tensors or (wiring.is_random and modes.is_capturing()):
            return None, []
        sources = list(tensors)
        for position in wiring.copied:
            sources[position] = tape.copy(tensors[position])
        if is_module:
            copies = {
                id(tensors[i]): sources[i].detach().requires_grad_(tensors[i].requires_grad)
                for i in wiring.copied
                if i >= given
            }
            function = frozen_module(function, copies)
        call = _Call(self, tape, function, skeleton, tensors)
        return call, [self._replay(tape, call, sources, rerun) for rerun in wiring.replays]

    def _replay(self, tape: Tape, call: _Call, tensors: list[Tensor], rerun: Rerun) -> Any:
        wiring, inputs = self.wiring, list[_Slot | None]()
        for position, tensor in enumerate(tensors):
            if position in wiring.unused or (call.firsts and call.firsts[position] < position):
                inputs.append(None)
                continue
            inputs.append(slot := _Slot(tensor))
            source = rerun.sources.get(position)
            if source and not tape.defer(slot, source, wiring) and not source.can_keep:
                return None
        return _Replay(call, inputs, rerun.stop)

    def _publish(self, tape: Tape, call: _Call, results: list[Tensor], saved: list[_Slot]) -> None:
        for port in self.wiring.ports:
            if port < 0:
                tensor = saved[~port].tensor if ~port < len(saved) else None
            else:
                tensor = results[port] if port < len(results) else None
            if tensor is not None and _is_plain(tensor):
                call.layouts[port] = _layout(tensor)
                storage = weakref.ref(tensor.untyped_storage())
                tape.made[self.index, port] = _Made(storage, private.version(tensor))

    def _warn(self, unplanned: list[tuple[int, str]]) -> None:
        self.warns = False
        size = format_bytes(sum(nbytes for nbytes, _ in unplanned))
        warnings.warn(
            f"memsave may go over the budget by {size}. {unplanned[0][1]} ran otherwise than it "
            "was planned to, so tensors are kept that were to be recomputed. Name its module in "
            "`exclude` to plan without it.",
            stacklevel=2,
        )

    def extra_repr(self) -> str:
        return f"{self.wiring.subject}, replays={len(self.wiring.replays)}"


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Marks a site whose first argument is the module to call."""
    return module(*args, **kwargs)
