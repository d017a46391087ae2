"""Frozen weights that are resident only round the kernels that read them.

On a CPU each stays an ordinary tensor, mapped from its own file or from one in the offload store.
So all other code sees every weight, and reading one that is not resident only takes longer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.pages import BLOCK, MappedFiles, Span, Spans, has_pagemap
from memsave_fx.ir.tensors import has_own_kernels, is_plain, storage_id, tensors_in
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.trace import saves
from memsave_fx.trace.traits import Trait, traits_of

SMALL = 2**16  # bytes. A weight of this size is not worth moving.
_MOST_AHEAD = 2**27  # bytes of the window that are for the next weight


def parts_of(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """The plain tensors that hold the values of `weights`, some of which may be quantised."""
    for weight in weights:
        if has_own_kernels(type(weight)):
            yield from parts_of(private.inner_tensors(weight))
            continue
        with private.no_subclass_overrides():
            is_wanted = is_plain(weight) and not private.is_fake(weight)
        if is_wanted:
            yield weight


def window_for(largest: int) -> int:
    """The most bytes that are resident of weights that stream, from those of the largest."""
    return largest and largest + min(largest, _MOST_AHEAD) + 2 * BLOCK


class WeightStream(private.ThreadMode, private.QuickMode):
    """A dispatch mode that keeps only the mapped tensors that were read last resident."""

    def __init__(self, store: OffloadStore | None = None) -> None:
        super().__init__()
        self.window = 0  # the most bytes that are resident
        self._store = store
        self.spans: dict[int, Span] = {}  # by storage
        self._joined = Spans(())
        self._resident: dict[int, int] = {}  # the bytes of each, from the one that was read first
        self._latest: tuple[int, int] = 0, 0  # the last two that were read
        self._next: dict[tuple[int, int], int] = {}  # what came after each such pair
        self._ahead: list[Future[None]] = []
        self._is_running = False

    @property
    def coming(self) -> int:
        """The bytes of the window that are yet to become resident."""
        return max(0, self.window - sum(self._resident.values()))

    def take(self, weights: Iterable[Tensor]) -> None:
        """Streams these from now on, and takes them out of resident memory."""
        with private.no_subclass_overrides():
            parts = list(parts_of(weights))
            for tensor in parts:
                if self._store and has_pagemap() and _may_move(tensor):
                    tensor.data = self._store.mapped_copy(tensor.detach())
            files = MappedFiles()
            mapped = [tensor for tensor in parts if files.has(tensor.untyped_storage())]
            self.spans = {
                private.storage_id(tensor): Span.of(tensor.untyped_storage()) for tensor in mapped
            }
        self._joined = Spans(self.spans.values())
        for span in self.spans.values():
            self._release(span)
        self._resident.clear()
        self.window = window_for(max((span.nbytes for span in self.spans.values()), default=0))

    def _release(self, span: Span) -> None:
        """With what its faults have mapped of the weights on either side."""
        span.widened(BLOCK).within(self._joined.holding(span) or span).release()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a block in which `enter` may be called."""
        was_running, self._is_running = self._is_running, True
        try:
            self.enter()
            yield
        finally:
            self._is_running = was_running
            if not was_running:
                private.remove_mode(self)
                self._release_down_to(0)

    @private.never_compiled
    def enter(self, _: object = None) -> None:
        if self.spans and self not in private.dispatch_modes():
            private.insert_outermost_mode(self)

    def follow_backward(self, result: object) -> None:
        """For a caller who runs it. Autograd puts the modes back after each node."""
        roots = [tensor.grad_fn for tensor in tensors_in(result)] if self.spans else []
        for node in saves.walk(roots, self):
            if node.next_functions:  # a leaf's node outlives the step
                node.register_prehook(self.enter)

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(map(has_own_kernels, types)):
            return NotImplemented  # a subclass comes back as kernels on plain tensors
        with private.no_subclass_overrides():
            if _reads_values(func):
                keys = filter(None, map(storage_id, tensors_in(args)))
                if read := [key for key in keys if key in self.spans]:
                    self._fetch(read)
            return func(*args, **(kwargs or {}))

    def _fetch(self, keys: Sequence[int]) -> None:
        """For one kernel. Every step reads in the same order, so the next can be fetched too."""
        for key in keys:
            if key != self._latest[1]:
                self._next[self._latest] = key
                self._latest = self._latest[1], key
        sizes = {key: self.spans[key].nbytes + BLOCK for key in keys}
        ahead = self._next.get(self._latest, 0)
        if span := None if ahead in self._resident else self.spans.get(ahead):
            is_room = sum(sizes.values()) + span.nbytes + BLOCK <= self.window
            sizes |= {ahead: span.nbytes + BLOCK} if is_room else {}
        for key in sizes:
            self._resident.pop(key, None)
        self._release_down_to(self.window - sum(sizes.values()))
        self._resident |= sizes
        if span and ahead in sizes:
            self._ahead = [_reader().submit(span.fetch)]

    def _release_down_to(self, most: int) -> None:
        while self._resident and sum(self._resident.values()) > most:
            wait(self._ahead)
            del self._resident[key := next(iter(self._resident))]
            self._release(self.spans[key])


def _may_move(tensor: Tensor) -> bool:
    """Only if torch allocated its memory, and no other tensor or array can see that."""
    storage = tensor.untyped_storage()
    is_own = storage.resizable() and not storage.is_shared() and private.tensors_on(tensor) == 1
    return tensor.is_cpu and is_own and SMALL < tensor.nbytes == storage.nbytes()


@cache
def _reads_values(func: Any) -> bool:
    return Trait.VIEW not in traits_of(func) and getattr(func, "namespace", "") != "prim"


@cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "memsave")
