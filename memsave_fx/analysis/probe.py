"""Measuring the workspace of kernels, each alone on zeros, once for each layout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from memsave_fx import _torch, modes
from memsave_fx.analysis.kernels import Layout, Signature, is_mutating
from memsave_fx.plan.step import Kernel, Step

# A CPU's allocator cannot refuse politely, and `explain` runs on machines too small for the model.
_MAX_CPU_BYTES = 2**31
_MAX_CPU_COST = 2 * 10**10  # some seconds
_MAX_LIGHT_BYTES = 2**29
_HALF_SLOWDOWN = 100  # of a product, on a CPU that has to emulate half precision
_is_light = ContextVar("is_light", default=False)
_measured: dict[Hashable, int | None] = {}


@contextlib.contextmanager
def light_probes() -> Iterator[None]:
    """For a model that will not be run, and may be far too much for this machine."""
    token = _is_light.set(True)
    try:
        yield
    finally:
        _is_light.reset(token)


def measure_workspaces(steps: Iterable[Step], limit: float) -> None:
    """Replaces the guesses in `steps`, for the kernels that can run alone in `limit` bytes."""
    limit = min(limit, _MAX_LIGHT_BYTES) if _is_light.get() else limit
    for step in steps:
        missing = [k for k in set(step.kernels) if k.signature and k.signature not in _measured]
        if fitting := [kernel for kernel in missing if _fits(kernel, limit)]:
            modes.apart(partial(_probe_all, fitting))  # or our profiler would blind the caller's
        exact = {
            kernel: kernel._replace(workspace=size)
            for kernel in set(step.kernels)
            if (size := _measured.get(kernel.signature)) is not None and size != kernel.workspace
        }
        step.kernels = [exact.get(kernel, kernel) for kernel in step.kernels]


def _fits(kernel: Kernel, limit: float) -> bool:
    signature: Any = kernel.signature
    devices = {layout.device.type for layout in signature.layouts()}
    size = _operand_bytes(signature) + signature.result_bytes + kernel.workspace
    if "cuda" in devices:
        return torch.cuda.is_available() and size <= limit
    is_half = any(layout.dtype in (torch.float16, torch.bfloat16) for layout in signature.layouts())
    cost = kernel.cost * (_HALF_SLOWDOWN if _is_light.get() and is_half and kernel.is_heavy else 1)
    return devices == {"cpu"} and size <= min(limit, _MAX_CPU_BYTES) and cost < _MAX_CPU_COST


@modes.no_garbage_collection()  # or whatever it freed would pass for workspace
def _probe_all(kernels: list[Kernel]) -> None:
    for kernel in kernels:
        signature: Any = kernel.signature
        _measured[signature] = None
        gpus = [layout.device for layout in signature.layouts() if layout.device.type == "cuda"]
        # A kernel may refuse zeros, as a factorisation does. Then the guess stands.
        with contextlib.suppress(RuntimeError, IndexError), torch.random.fork_rng(gpus[:1]):
            _measured[signature] = _probe(signature, gpus)


def _operand_bytes(signature: Signature) -> int:
    """Operands that are only read can all lie on the same zeros."""
    sizes = [layout.nbytes for layout in signature.layouts()]
    return sum(sizes) if is_mutating(signature.func) else max(sizes, default=0)


def _probe(signature: Signature, gpus: list[torch.device]) -> int:
    shared: dict[torch.device, torch.Tensor] = {}

    def zeros(layout: Layout) -> torch.Tensor:
        if is_mutating(signature.func) or layout.device not in shared:
            size = layout.nbytes if is_mutating(signature.func) else _operand_bytes(signature)
            shared[layout.device] = torch.zeros(size, dtype=torch.uint8, device=layout.device)
        empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
        return empty.set_(shared[layout.device].untyped_storage(), 0, layout.shape, layout.stride)

    args, kwargs = signature.arguments(zeros)
    run = partial(signature.func, *args, **kwargs)
    if gpus or not _torch.is_aten(signature.func):
        run()  # the first run may compile, or try several algorithms
    return _on_gpu(run, gpus[0]) if gpus else _on_cpu(run)


def _on_cpu(run: Callable[[], Any]) -> int:
    held = peak = 0
    for change in _torch.cpu_allocations(run):
        held += change
        peak = max(peak, held)
    return peak - held


def _on_gpu(run: Callable[[], Any], device: torch.device) -> int:
    """All that the kernel frees. Asking for its peak would reset the user's own statistics."""

    def freed() -> int:
        return torch.cuda.memory_stats(device)["allocated_bytes.all.freed"]

    before, result = freed(), run()
    workspace = freed() - before
    del result
    return workspace
