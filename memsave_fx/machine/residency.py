"""What a model's weights will add to memory, and whether the frozen ones stream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.devices.pages import MappedFiles, Span
from memsave_fx.machine import hosted
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.streaming import SMALL, WeightStream, parts_of, window_for

_ROOM_TO_STAY = 1 / 4  # of the frozen weights. With less, streaming costs less than recomputing.


class Residency:
    """For the weights of one step, under `memory`."""

    def __init__(self, store: OffloadStore | None) -> None:
        self.stream = WeightStream(store)  # for a step on a CPU
        self.is_streamed = False
        self.unplaced: set[Tensor] = set()  # weights that are about to go to the step's device
        self._store = store
        self._device = torch.device("cpu")
        self._frozen: dict[Tensor, list[nn.Module]] = {}  # those that could stream, with owners
        self._unread: list[Span] = []
        self._copies = 0  # the most bytes of hosted weights that are on the device at once

    def begin(self, modules: Sequence[nn.Module], device: torch.device, is_first: bool) -> None:
        """Call it before each step, as weights may have been frozen, loaded or replaced."""
        self._device, self._unread = device, []
        if not (is_first or self._store):
            return
        owners = defaultdict[Tensor, list[nn.Module]](list)
        for module in modules:
            for weight in module.parameters(recurse=False):
                if not nn.parameter.is_lazy(weight):
                    owners[weight].append(module)
        # A frozen weight that has a gradient may still be updated.
        frozen = {w: own for w, own in owners.items() if not w.requires_grad and w.grad is None}
        self._frozen = frozen
        if device.type != "cpu":
            own = {w: m for w, m in frozen.items() if w.device == device or w in self.unplaced}
            self._frozen = _worth_hosting(own)
        if self.is_streamed:
            self._stream()
        if is_first and device.type == "cpu":
            # A step reads only some rows of a frozen table.
            read = (w for w in owners if w not in frozen or not _is_table(owners[w]))
            self._note_unread([w for w in read if not (self.is_streamed and w in frozen)])

    def _note_unread(self, weights: Sequence[Tensor]) -> None:
        with private.no_subclass_overrides():
            storages = (part.untyped_storage() for part in parts_of(weights))
            self._unread = [*set(map(Span.of, filter(MappedFiles().has, storages)))]

    def coming(self) -> int:
        """In bytes. A weight that is mapped from a file is not resident until it is read."""
        return self.stream.coming + self._copies + sum(p.absent_bytes() for p in self._unread)

    @property
    def may_start(self) -> bool:
        return bool(self._store and self._frozen) and not self.is_streamed

    def is_short_of(self, room: int) -> bool:
        """Whether so much `room` is too little for the frozen weights to stay."""
        with private.no_subclass_overrides():
            parts = list(parts_of(self._frozen))
            unplaced = sum(part.nbytes for part in parts if part.device != self._device)
            return room - unplaced < _ROOM_TO_STAY * sum(part.nbytes for part in parts)

    def start_streaming(self) -> bool:
        """Says whether that has made any room."""
        if not self.may_start:
            return False
        self.is_streamed = True
        self._stream()
        self._unread = [*set(self._unread).difference(self.stream.spans.values())]
        return bool(self.stream.spans or self._copies)

    def _stream(self) -> None:
        assert self._store
        if self._device.type == "cpu":
            self.stream.take(self._frozen)
        elif found := hosted.host(self._frozen, self._device, self._store):
            self._copies = max(self._copies, window_for(max(weight.nbytes for weight in found)))


def _worth_hosting(frozen: dict[Tensor, list[nn.Module]]) -> dict[Tensor, list[nn.Module]]:
    """No hosted weight is captured, so the head stays on the device for its loss to be tiled."""
    widths = {w.shape for w, owners in frozen.items() if _is_table(owners[:1])}
    large = {w: own for w, own in frozen.items() if hosted.may_be_hosted(w) and w.nbytes > SMALL}
    return {weight: owners for weight, owners in large.items() if weight.shape not in widths}


def _is_table(owners: Sequence[nn.Module]) -> bool:
    return all(isinstance(owner, nn.Embedding) for owner in owners)
