"""The memory of the process and of the machine, as `top` or `nvidia-smi` shows it."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

_MOST_CONTEXT = 2**30  # of a GPU. What else is in use there is taken to be other processes'.
_CGROUPS = Path("/sys/fs/cgroup")
_FILL_RATE = 8e9  # bytes in a second. A process touches fresh pages no faster.
_GROWTH = 2**22  # since the last time that pages were given back, before it is worth another
_IDLE_SECONDS = 5
_NO_TRIM = (
    "memsave cannot give freed pages back, as this C library has no `malloc_trim`. Resident memory "
    "may go over `memory`, though the tensors stay within it."
)

shared_maps = weakref.WeakSet[mmap.mmap]()  # of files. Their pages can go at any time.


class Host:
    """Resident memory. The C library keeps freed blocks, which count until they are given back."""

    def __init__(self) -> None:
        self._watcher: threading.Thread | None = None
        self._mark = self._highest = 0
        self._growth = _GROWTH

    def held(self) -> int:
        held = _process(os.getpid()).memory_info().rss
        self._highest = max(self._highest, held)
        return held

    def highest(self) -> int:
        """That has been seen. Under a limit, the watcher looks every few milliseconds."""
        return max(self._highest, self.held())

    def give_back(self) -> None:
        if trim := _malloc_trim():
            trim(0)
        if self.held() > self._mark:  # as when all of an offloaded state is being saved
            for each in list(shared_maps):
                each.madvise(mmap.MADV_DONTNEED)

    def free(self) -> int:
        """This process's share of what the machine and its container have left."""
        return min(psutil.virtual_memory().available, *_left_in_cgroups(), 2**62) // _local_ranks()

    def allowance(self, room: int) -> int:
        """The margin for resident memory that is no tensor, or that is not yet given back."""
        return 16 * 2**20 + room // 50

    @contextlib.contextmanager
    def bounded(self, limit: int) -> Iterator[None]:
        if not _malloc_trim():
            warnings.warn(_NO_TRIM, stacklevel=1)
        self.give_back_above(limit - self.allowance(max(0, limit - self.held())))
        yield

    def give_back_above(self, mark: int, growth: int = _GROWTH) -> None:
        """Whenever memory is over `mark`, and has grown by `growth` since the last time.

        A thread does so. It goes on through the caller's backward and update, and ends once memory
        has stood still for some seconds.
        """
        self._mark = mark
        self._growth = growth
        if _malloc_trim() and not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(target=self._watch, name="memsave", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        trimmed = last = 0
        changed = time.monotonic()
        while time.monotonic() - changed < _IDLE_SECONDS:
            if (held := self.held()) != last:
                last, changed = held, time.monotonic()
            if held > max(self._mark, trimmed + self._growth):
                self.give_back()
                held = trimmed = self.held()
            trimmed = min(trimmed, held)
            room = max(self._mark, trimmed + self._growth) - held
            time.sleep(min(0.02, max(0.001, room / _FILL_RATE)))


class Gpu:
    """What torch has reserved on a card, and the context."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _context(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return min(_MOST_CONTEXT, total - free - torch.cuda.memory_reserved(self._device))

    def held(self) -> int:
        """Without the cached blocks, which the step will use again."""
        return torch.cuda.memory_allocated(self._device) + self._context()

    def highest(self) -> int:
        return torch.cuda.max_memory_reserved(self._device) + self._context()

    def give_back(self) -> None:
        """The allocator does so by itself, before it would cross the limit."""

    def free(self) -> int:
        device = self._device
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        sharers = math.ceil(_local_ranks() / torch.cuda.device_count())
        return cached + torch.cuda.mem_get_info(device)[0] // sharers

    @staticmethod
    def allowance(room: int) -> int:
        """What the allocator may lose to fragmentation, of the `room` for a step."""
        return 64 * 2**20 + room // 10

    @contextlib.contextmanager
    def bounded(self, limit: int) -> Iterator[None]:
        device, room = self._device, limit - self._context()
        usual = torch.cuda.get_per_process_memory_fraction(device)
        if torch.cuda.memory_reserved(device) > room:
            torch.cuda.empty_cache()
        share = room / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(max(0.0, min(usual, share)), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(usual, device)


@cache
def memory_of(device: torch.device) -> Host | Gpu:
    """A device other than a CUDA one is taken to live in the host's memory."""
    if device.type == "cuda":
        return Gpu(device)
    return Host() if device == torch.device("cpu") else memory_of(torch.device("cpu"))


_process = cache(psutil.Process)


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if os.name == "posix" else None


def _local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _left_in_cgroups(root: Path = _CGROUPS, own: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """For each group that limits this process. Cached files do not count as they can be dropped."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or no limit
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = stats.get("total_inactive_file", stats.get("inactive_file", 0))
                yield max(0, limit - used + int(cached))
