"""Measuring a peak, for the examples and the tests."""

import os
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs every start and stop


def peak_bytes(work: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most that the allocator holds during `work`, above what it held before."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def print_peak(name: str, work: Callable[[], object]) -> None:
    print(f"{name:24} peak {peak_bytes(work) / 2**20:7.0f} MiB", flush=True)
