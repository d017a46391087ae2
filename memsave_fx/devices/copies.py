"""Copies between a GPU and the host that overlap with the step's kernels."""

from __future__ import annotations

import weakref
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from memsave_fx.compat import private

_MOST_IN_FLIGHT = 2**27  # bytes on their way to the host, and as many on their way back


class Copy:
    """A copy. From or to a GPU, it runs on a side stream, after the kernels that are queued by now.

    It holds both tensors, so that the allocator lends neither to another kernel meanwhile.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self.source, self.target = source, target
        self._done: torch.cuda.Event | None = None
        with private.no_dispatch_modes():
            if gpu := next((t.device for t in (source, target) if t.is_cuda), None):
                side = _side_stream(gpu, source.is_cuda)
                side.wait_stream(torch.cuda.current_stream(gpu))
                with torch.cuda.stream(side):
                    target.copy_(source, non_blocking=True)
                self._done = side.record_event()
            else:
                target.copy_(source)

    def wait(self) -> None:
        """Call it before the target is read or either tensor is changed, and before letting go."""
        if self._done is not None:
            self._done.synchronize()


class Courier:
    """Carries tensors to their places and back, with one copy under way in each direction."""

    def __init__(self, overlaps: bool) -> None:
        """Unless it `overlaps`, every copy is over when its call returns."""
        self._most = _MOST_IN_FLIGHT if overlaps else 0
        self._leaving: Copy | None = None
        self._ahead: Copy | None = None  # of the place that is expected to be fetched next
        self._last: Tensor | None = None
        self._follower = WeakTensorKeyDictionary()  # by place, the one that was fetched after it

    def in_flight(self, largest: int) -> int:
        return 2 * min(largest, self._most)

    def send(self, tensor: Tensor, place: Tensor) -> None:
        self._finish_sending()
        if self._ahead and self._ahead.source is place:
            self._take_ahead()
        self._leaving = Copy(tensor, place)
        if tensor.nbytes > self._most:
            self._finish_sending()

    def fetch(self, place: Tensor, device: torch.device) -> Tensor:
        """Every step fetches in the same order, so the next copy can start now."""
        self._finish_sending_to(place)
        ahead = self._take_ahead()
        is_there = ahead and ahead.source is place and ahead.target.device == device
        found = ahead.target if ahead and is_there else place.to(device, copy=True)
        del ahead
        if self._last is not None and self._most:
            self._follower[self._last] = weakref.ref(place)
        self._last, follower = place, self._follower.get(place, lambda: None)()
        if follower is not None and follower.nbytes <= self._most:
            self._finish_sending_to(follower)
            self._ahead = Copy(follower, torch.empty_like(follower, device=device))
        return found

    def settle(self) -> None:
        self._finish_sending()
        self._take_ahead()
        self._last = None

    def _finish_sending(self) -> None:
        if self._leaving:
            self._leaving.wait()
        self._leaving = None

    def _finish_sending_to(self, place: Tensor) -> None:
        if self._leaving and self._leaving.target is place:
            self._finish_sending()

    def _take_ahead(self) -> Copy | None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.wait()
        return ahead


@cache
def _side_stream(gpu: torch.device, is_outward: bool) -> torch.cuda.Stream:
    """The bus carries both directions at once."""
    return torch.cuda.Stream(gpu)
