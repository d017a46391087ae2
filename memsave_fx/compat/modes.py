"""The switches that code runs under: torch's settings, autocast, streams and the collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from memsave_fx.compat import private

T = TypeVar("T")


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
        for device in private.AUTOCAST_DEVICES
    )


def set_autocast_state(state: tuple[Autocast, ...]) -> None:
    for device, dtype, enabled, cache_enabled in state:
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_cache_enabled(cache_enabled)


def is_any_autocast() -> bool:
    return any(map(torch.is_autocast_enabled, private.AUTOCAST_DEVICES))


_KERNEL_SETTINGS = ((torch.get_default_dtype, torch.set_default_dtype), *private.SETTINGS)
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, private.set_grad_enabled),
    *(
        (partial(get, device), partial(put, device))
        for get, put in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
        for device in private.AUTOCAST_DEVICES
    ),
    *_KERNEL_SETTINGS,
)
Switch = tuple[Callable[[Any], Any], Any, Any]  # how to set it, its value, and the wanted one
ModeChanges = tuple[tuple[int, str], ...]  # as a plan stores them: a setting's position, its value


def settings() -> tuple[Any, ...]:
    """All of torch's switches that decide which kernels run, or what they give.

    Whatever is worked out under one value of this holds only for that value.
    """
    return tuple([get() for get, _ in _SETTINGS])


def kernel_settings() -> tuple[Any, ...]:
    """Those of `settings` that still count below autograd and autocast."""
    return tuple([get() for get, _ in _KERNEL_SETTINGS])


def switches_to(wanted: tuple[Any, ...]) -> list[Switch]:
    """What has to change for `settings()` to give `wanted`."""
    rows = zip(_SETTINGS, settings(), wanted, strict=True)
    return [(put, old, new) for (_, put), old, new in rows if old != new]


_MODES = len(_SETTINGS) - len(_KERNEL_SETTINGS)  # the first settings are grad mode and autocast
_MODE_VALUES = {str(value): value for value in (False, True, torch.float16, torch.bfloat16)}


def mode_changes(wanted: tuple[Any, ...], present: tuple[Any, ...]) -> ModeChanges | None:
    """How two values of `settings()` differ. None if it is in more than grad mode and autocast."""
    pairs = enumerate(zip(wanted, present, strict=True))
    changes = tuple((position, str(new)) for position, (new, old) in pairs if new != old)
    is_storable = all(position < _MODES and value in _MODE_VALUES for position, value in changes)
    return changes if is_storable else None


def switches_in(changes: ModeChanges) -> list[Switch]:
    rows = ((*_SETTINGS[position], value) for position, value in changes)
    return [(put, get(), _MODE_VALUES[value]) for get, put, value in rows]


class Switched:
    """Makes the changes from `switches_to` for a block."""

    def __init__(self, switches: list[Switch]) -> None:
        self._switches = switches

    def __enter__(self) -> None:
        for put, _, wanted in self._switches:
            put(wanted)

    def __exit__(self, *_: object) -> None:
        for put, old, _wanted in self._switches:
            put(old)


@contextlib.contextmanager
def no_autocast() -> Iterator[None]:
    enabled = list(filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES))
    for device in enabled:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)


@contextlib.contextmanager
def uncached_casts() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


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


def current_streams(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Of the GPUs of `tensors`, and last of the current one, on which a factory would run."""
    if not torch.cuda.is_initialized():
        return ()
    current = torch.cuda.current_device()
    others = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda} - {current})
    return tuple(map(torch.cuda.current_stream, (*others, current)))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_capturing() -> bool:
    """Whether kernels are being recorded into a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def apart(work: Callable[[], T]) -> T:
    """Runs `work` on a new thread, which has none of this one's modes, hooks or profiler."""

    def run() -> T:
        # Autograd's thread for the device may be the very one that is waiting here.
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def on_autograd_thread(work: Callable[[], None], device: torch.device) -> None:
    """Runs `work` on the thread that runs backward for `device`."""
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(True):
        leaf = torch.zeros((), device=device, requires_grad=True)
        leaf.register_hook(lambda _: work())
        leaf.backward()


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
