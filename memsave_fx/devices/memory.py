"""The memory of the process and of the machine, as `top` or `nvidia-smi` shows it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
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

from memsave_fx.errors import OptionError

_MOST_CONTEXT = 2**30  # of a GPU. What else is in use there is taken to be other processes'.
_CGROUPS = Path("/sys/fs/cgroup")
_FILL_RATE = 8e9  # bytes in a second. A process touches fresh pages no faster.
_GROWTH = 2**22  # since the last time that pages were given back, before it is worth another
_IDLE_SECONDS = 5
_NO_TRIM = (
    "memsave cannot give freed pages back, as this C library has no `malloc_trim`. Resident memory "
    "may go over `memory`, though the tensors stay within it."
)

_STATISTICS = """
    mem_get_info memory_allocated memory_reserved max_memory_reserved empty_cache device_count
    get_per_process_memory_fraction set_per_process_memory_fraction
"""

shared_maps = weakref.WeakSet[mmap.mmap]()  # of files. Their pages can go at any time.


def drop_pages(shared: mmap.mmap, *span: int) -> None:
    """Takes those of a file out of resident memory. Windows does so by itself, as it runs short."""
    if hasattr(mmap, "MADV_DONTNEED"):
        shared.madvise(mmap.MADV_DONTNEED, *span)


class Host:
    """Resident memory. The C library keeps freed blocks, which count until they are given back."""

    def __init__(self) -> None:
        self._watcher: threading.Thread | None = None
        self._mark = self._highest = 0
        self._growth = _GROWTH
        self._blocks = 0  # that are bounded, and in progress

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
                drop_pages(each)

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
        self._blocks += 1
        try:
            self.give_back_above(limit - self.allowance(max(0, limit - self.held())))
            yield
        finally:
            self._blocks -= 1

    def give_back_above(self, mark: int, growth: int = _GROWTH) -> None:
        """Whenever memory is over `mark`, and has grown by `growth` since the last time.

        A thread does so. It goes on through the caller's backward and update, and ends once memory
        has stood still for some seconds outside a step. Planning may be as still as that.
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
            if (held := self.held()) != last or self._blocks:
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
        self._torch = torch.get_device_module(device.type)
        if not all(hasattr(self._torch, name) for name in _STATISTICS.split()):
            raise OptionError(
                f"`memory` cannot bound the device {device}, as torch has no way to measure and "
                "cap all that it holds. Give a `budget` for the step in its place."
            )

    def _context(self) -> int:
        free, total = self._torch.mem_get_info(self._device)
        return min(_MOST_CONTEXT, total - free - self._torch.memory_reserved(self._device))

    def held(self) -> int:
        """Without the cached blocks, which the step will use again."""
        return self._torch.memory_allocated(self._device) + self._context()

    def highest(self) -> int:
        return self._torch.max_memory_reserved(self._device) + self._context()

    def give_back(self) -> None:
        """The allocator does so by itself, before it would cross the limit."""

    def free(self) -> int:
        device = self._device
        cached = self._torch.memory_reserved(device) - self._torch.memory_allocated(device)
        sharers = math.ceil(_local_ranks() / self._torch.device_count())
        return cached + self._torch.mem_get_info(device)[0] // sharers

    @staticmethod
    def allowance(room: int) -> int:
        """What the allocator may lose to fragmentation, of the `room` for a step."""
        return 64 * 2**20 + room // 10

    @contextlib.contextmanager
    def bounded(self, limit: int) -> Iterator[None]:
        device, room = self._device, limit - self._context()
        usual = self._torch.get_per_process_memory_fraction(device)
        if self._torch.memory_reserved(device) > room:
            self._torch.empty_cache()
        share = room / self._torch.mem_get_info(device)[1]
        self._torch.set_per_process_memory_fraction(max(0.0, min(usual, share)), device)
        try:
            yield
        finally:
            self._torch.set_per_process_memory_fraction(usual, device)


@cache
def memory_of(device: torch.device) -> Host | Gpu:
    return Host() if device.type == "cpu" else Gpu(device)


_process = cache(psutil.Process)


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if os.name == "posix" else None


def _local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _left_in_cgroups(root: Path = _CGROUPS, own: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """For each limit of each group that this process is in. Past `high`, it is throttled."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limits = ["limit_in_bytes"] if controllers else ["max", "high"]
        usage = "usage_in_bytes" if controllers else "current"
        group = Path(path.lstrip("/"))
        for each, name in itertools.product((group, *group.parents), limits):
            folder = root / controllers / each
            with contextlib.suppress(OSError, ValueError):  # no such group here, or no limit
                limit, used = (int((folder / f"memory.{n}").read_text()) for n in (name, usage))
                yield max(0, limit - used + _reclaimable(folder / "memory.stat"))


def _reclaimable(file: Path) -> int:
    """The cached files that the kernel can drop at once: those neither written nor mapped."""
    stats = dict(map(str.split, file.read_text().splitlines()))

    def size(new: str, old: str) -> int:
        return int(stats.get(f"total_{old}", stats.get(new, 0)))

    cached = size("active_file", "active_file") + size("inactive_file", "inactive_file")
    return max(0, cached - size("file_dirty", "dirty") - size("file_mapped", "mapped_file"))
