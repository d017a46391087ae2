"""Recomputing at run time: autograd holds a slot in place of a tensor, and a replay fills it.

The forward pass runs once, on the real autograd graph. A replay only supplies values, which
autograd joins to the history that they had. So hooks fire once, and double backward works.

A plan says which replay serves which slot. It is checked against the tensors that really come by,
and where they differ the tensor is kept. What a replay makes is checked against a sample from the
forward pass. So a wrong plan can cost memory or raise an error, but not spoil a gradient unseen.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.devices import checks
from memsave_fx.devices.context import Context, frozen_module, tensors_of
from memsave_fx.ir.plan import Site, Source
from memsave_fx.ir.tensors import copy_of, is_foreign, is_plain, tensors_in, without_tensors
from memsave_fx.ir.units import format_bytes
from memsave_fx.runtime.replay import Call, Replay, Slot, placement


class Tape:
    """The replays of one call of a graph. It goes when the forward pass is over; they stay."""

    def __init__(self) -> None:
        self.context, self.stream = Context(), private.current_stream_id()
        # By site: its replays, and for each port the storage and version that it gave.
        self.sites: dict[int, tuple[list[Replay | None], dict[Any, tuple[Any, int]]]] = {}
        self.unplanned: list[tuple[int, str]] = []  # the bytes kept against the plan, and by whom
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        """One for all the replays that read `tensor`."""
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, copy_of(tensor)  # which keeps the id from reuse
        return self._copies[id(tensor)][1]

    def replay_for(self, source: Source, tensor: Tensor, version: int) -> Replay | None:
        """The replay that `source` names, if it would make the very values of `tensor`."""
        replays, ports = self.sites.get(source.site, ((), {}))
        made = ports.get((source.is_inner, source.port))
        is_same = made and made[1] + source.skew == version and is_plain(tensor)
        return replays[source.replay] if is_same and made[0]() is tensor.untyped_storage() else None  # type: ignore[index]

    def defer(self, slot: Slot, source: Source, subject: str) -> bool:
        """Lets go of the tensor in `slot`, if `source` can indeed make it again."""
        tensor: Any = slot.tensor
        replay = self.replay_for(source, tensor, slot.version)
        # A tensor that was changed since it was saved stays, so that reading it is an error.
        if replay is None or slot.version != private.version(tensor):
            size = tensor.untyped_storage().nbytes() if is_plain(tensor) else 0
            self.unplanned.append((size, subject))
            return False
        replay.serve(slot, (source.is_inner, source.port), source.tolerance)
        return True


def start_tape() -> Tape:
    return Tape()


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Marks a site whose first argument is the module to call."""
    return module(*args, **kwargs)


class Taped(nn.Module):
    """Runs one site of a plan in the forward pass."""

    def __init__(
        self,
        index: int,
        site: Site,
        function: Callable[..., Any],
        shortcut: Callable[..., Any] | None,
        subject: str,
        warns: bool,
    ) -> None:
        """The last site of a graph with a budget `warns`, once, if the plan was not followed."""
        super().__init__()
        releases = [(i, source) for i, source in enumerate(site.releases) if source]
        sees_saves = bool(releases or site.inner or site.memo)
        vars(self).update(index=index, site=site, function=function, shortcut=shortcut)
        vars(self).update(subject=subject, warns=warns, releases=releases, sees_saves=sees_saves)

    index: int
    site: Site
    function: Callable[..., Any]
    shortcut: Callable[..., Any] | None
    subject: str
    warns: bool
    releases: list[tuple[int, Source]]
    sees_saves: bool

    def __call__(self, tape: Tape, /, *args: Any, **kwargs: Any) -> Any:
        function, site = self.function, self.site
        if function is call_module:
            function, args = args[0], args[1:]
        if tape.stream != private.current_stream_id():
            # A replay would have to wait for the other stream, and hold its memory meanwhile.
            tape.unplanned.append((site.released_bytes, self.subject))
            output = function(*args, **kwargs)
        else:
            output = self._run(tape, function, args, kwargs)
        if self.warns and tape.unplanned:
            self._warn(tape.unplanned)
        return output

    def _run(self, tape: Tape, function: Any, args: Any, kwargs: Any) -> Any:
        site, tensors, saved = self.site, list[Tensor](), list[Slot]()
        call, replays = (
            self._prepare(tape, function, args, kwargs, tensors) if site.replays else (None, [])
        )
        if call and (draws := call.context.draws):
            function = draws.noting(function)
        if not self.sees_saves:
            output = function(*args, **kwargs)
            if call:
                self._publish(tape, call, replays, output, tensors, saved)
            return output

        def pack(tensor: Tensor) -> Slot:
            saved.append(slot := Slot(tensor))
            return slot

        private.push_saved_tensor_hooks(pack, Slot.read)
        try:
            try:
                output = function(*args, **kwargs)
            finally:
                private.pop_saved_tensor_hooks()
            is_as_planned = len(saved) == len(site.releases)
            if call and (is_as_planned or site.memo is None):
                self._publish(tape, call, replays, output, tensors, saved)
            for index, source in self.releases if is_as_planned else self._match(tape, saved):
                tape.defer(saved[index], source, self.subject)
        finally:
            for slot in saved:
                slot.cut_history()
            saved.clear()  # autograd holds `pack` for as long as it holds any one slot
        return output

    def _match(self, tape: Tape, saved: list[Slot]) -> list[tuple[int, Source]]:
        """For when other tensors are saved than planned, as on another branch of a module."""
        pairs = ((i, s) for i in range(len(saved)) for _, s in reversed(self.releases))
        found = {i: s for i, s in pairs if tape.replay_for(s, saved[i].tensor, saved[i].version)}  # type: ignore[arg-type]
        return list(found.items())

    def _prepare(
        self, tape: Tape, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> tuple[Call | None, list[Replay | None]]:
        site, skeleton = self.site, without_tensors((args, kwargs), tensors)
        given = len(tensors)
        if is_module := self.function is call_module:
            tensors += tensors_of(function)
        # A CUDA graph moves the generator on at each of its runs, so no state can be noted.
        if len(tensors) != len(site.replays[0].sources) or (
            site.is_random and modes.is_capturing()
        ):
            return None, []
        sources: list[Any] = list(tensors)
        for position in site.unused:
            sources[position] = None
        # A plan that was made for other inputs has no room for these.
        foreign = [position for position in site.watched if is_foreign(tensors[position])]
        tape.unplanned += ((tensors[position].nbytes, self.subject) for position in foreign)
        copied = (*site.copied, *foreign)
        for position in copied:
            sources[position] = tape.copy(tensors[position])
        if is_module:
            copies = {
                id(tensors[i]): sources[i].detach().requires_grad_(tensors[i].requires_grad)
                for i in copied
                if i >= given
            }
            function = frozen_module(function, copies)
        is_apart = site.is_random or site.is_switched
        context = Context(tensors, site.is_random) if is_apart else tape.context
        call = Call(self, function, skeleton, tensors, context)
        for position in site.watched:
            if position not in foreign:
                call.watched.append((position, checks.on_input(tensors[position], self.subject)))
        return call, [self._replay(tape, call, sources, *planned) for planned in site.replays]

    def _replay(
        self, tape: Tape, call: Call, tensors: list[Any], sources: Any, stop: int | None
    ) -> Replay | None:
        inputs, firsts = list[Slot | None](), call.firsts
        for position, tensor in enumerate(tensors):
            if tensor is None or (firsts and firsts[position] < position):
                inputs.append(None)
                continue
            inputs.append(slot := Slot(tensor))
            source = sources[position]
            if not (source and tape.defer(slot, source, self.subject)):
                if source and not source.can_keep:
                    return None
                slot.cut_history()
        return Replay(call, inputs, stop)

    def _publish(
        self, tape: Tape, call: Call, replays: Any, output: Any, tensors: Any, saved: list[Slot]
    ) -> None:
        site, ports = self.site, dict[Any, tuple[Any, int]]()
        results = [output] if type(output) is Tensor else tensors_in(output)
        if site.writes:
            results += [tensors[position] for position in site.writes]
        found: list[Any] = [((False, p), results[p]) for p in site.results if p < len(results)]
        if site.inner:
            found += [((True, p), saved[p].tensor) for p in site.inner if p < len(saved)]
        for port, tensor in found:
            if is_plain(tensor):
                call.placements[port] = placement(tensor)
                ports[port] = weakref.ref(tensor.untyped_storage()), private.version(tensor)
        if site.memo:
            call.memo = [saved[index].cut_history() for index in site.memo]
        tape.sites[self.index] = replays, ports

    def _warn(self, unplanned: list[tuple[int, str]]) -> None:
        self.warns = False
        size = format_bytes(sum(nbytes for nbytes, _ in unplanned))
        warnings.warn(
            f"memsave may go over the budget by {size}. The {unplanned[0][1]} ran otherwise than "
            "it was planned to, so tensors are kept that were to be recomputed. Name its module in "
            "`exclude` to plan without it.",
            stacklevel=2,
        )

    def extra_repr(self) -> str:
        return f"{self.subject}, replays={len(self.site.replays)}"
