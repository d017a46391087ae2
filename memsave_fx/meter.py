"""Measuring the peak of real work."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from memsave_fx.compat import modes, private

T = TypeVar("T")


def peak_bytes(work: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most that the allocator holds during `work`, above what it held before.

    On a CPU this starts a profiler, and on a GPU it resets the peak statistics.
    """
    gc.collect()  # or garbage that goes during `work` would lower its peak
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    profiler: Any = trace.profiler
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class Measurement:
    """Of a step that runs in several pieces. It gives way to a profiler of the user's."""

    def __init__(self, is_on: bool, tensors: Iterable[torch.Tensor]) -> None:
        self.is_on = is_on
        self._on_gpu = is_on and any(tensor.is_cuda for tensor in tensors)
        self._changes: list[int] = []

    def run(self, work: Callable[[], T]) -> T:
        self.is_on = self.is_on and not private.is_profiling()
        if not self.is_on:
            return work()
        results: list[T] = []
        with modes.no_garbage_collection():  # or whatever it freed would lower the peak
            self._changes += private.allocations(lambda: results.append(work()), self._on_gpu)
        return results.pop()

    @property
    def peak(self) -> int | None:
        return max(accumulate(self._changes), default=0) if self.is_on else None
