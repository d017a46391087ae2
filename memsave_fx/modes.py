"""The switches that code runs under: grad mode, autocast and the garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
_DEVICES = tuple(d for d in ("cpu", "cuda", "xpu", "mps") if torch.amp.is_autocast_available(d))


class Autocast(NamedTuple):
    """The arguments of `torch.autocast`."""

    device: str
    dtype: torch.dtype
    enabled: bool
    cache_enabled: bool


def autocast_state() -> tuple[Autocast, ...]:
    cache = torch.is_autocast_cache_enabled()
    return tuple(
        Autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), cache)
        for device in _DEVICES
    )


def set_autocast_state(state: tuple[Autocast, ...]) -> None:
    for device, dtype, enabled, cache_enabled in state:
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_cache_enabled(cache_enabled)


def apart(work: Callable[[], T]) -> T:
    """Runs `work` on a new thread, which has none of this one's modes, hooks or profiler."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def is_any_autocast() -> bool:
    return any(torch.is_autocast_enabled(device) for device in _DEVICES)


@contextlib.contextmanager
def no_autocast() -> Iterator[None]:
    enabled = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
    for device in enabled:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Puts the switches back after a graph, which has no `with` to do so when it stops early."""
    grad, autocast = torch.is_grad_enabled(), autocast_state()
    # One level deeper, so that a graph which leaves an outer autocast does not clear its cache.
    depth = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        set_autocast_state(autocast)
        while torch.autocast_increment_nesting() < depth:
            pass
        while torch.autocast_decrement_nesting() >= depth:
            pass
        if depth == 1:
            torch.clear_autocast_cache()


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
