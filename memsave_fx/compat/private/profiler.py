"""Torch's profiler, which shows what a kernel allocates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memsave_fx.compat.private.missing import MEASURING, features_off


def is_profiling() -> bool:
    """Whether the profiler is not ours to use: the user is running it, or it is off."""
    return MEASURING in features_off or torch._C._autograd._profiler_enabled()


def is_torch_profiler(profiler: object) -> bool:
    """Whether this result of `sys.getprofile()` belongs to torch's profiler."""
    return type(profiler).__name__ == "TraceContext"


def collect_profile(is_on: bool) -> None:
    """Pauses or resumes the host's side of torch's running profiler."""
    torch.autograd._toggle_collection_dynamic(is_on, {torch.profiler.ProfilerActivity.CPU})


def allocations(work: Callable[[], Any], on_gpu: bool) -> list[int]:
    """The sizes that this thread allocates, and frees, during `work`, whose result stays alive."""
    if MEASURING in features_off:
        work()
        return []
    flags = False, True, False, False, False  # only memory
    config = torch.autograd.ProfilerConfig(
        torch.autograd.ProfilerState.CPU, *flags, torch._C._profiler._ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)  # unlike Kineto, it belongs to one thread
    try:
        result = work()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    del result
    events = (event for events in threads for event in events if event.kind() == "memory_alloc")
    return [event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage() for event in events]
