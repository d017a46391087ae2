"""Measuring the workspace of kernels, each alone on zeros, once for each layout."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from memsave_fx.compat import modes, private
from memsave_fx.devices.absent import planned_gpu
from memsave_fx.devices.draws import run_aside
from memsave_fx.devices.speeds import CPU
from memsave_fx.ir.tensors import Layout
from memsave_fx.ir.trace import Kernel, Trace
from memsave_fx.trace.cost import channel_padding
from memsave_fx.trace.kernels import Signature
from memsave_fx.trace.traits import Trait, may_write, traits_of

# A CPU's allocator cannot refuse politely, and `explain` runs on machines too small for the model.
_MAX_CPU_BYTES = 2**31
_MAX_CPU_TIME = 2 * 10**9  # nanoseconds
_MAX_LIGHT_BYTES = 2**29
_HALF_SLOWDOWN = 100  # of a product, on a CPU that has to emulate half precision
_is_light = ContextVar("is_light", default=False)
_measured: dict[Hashable, int] = {}


@contextlib.contextmanager
def light_probes() -> Iterator[None]:
    """For a model that will not be run, and may be far too much for this machine."""
    token = _is_light.set(True)
    try:
        yield
    finally:
        _is_light.reset(token)


def measure_workspaces(traces: Iterable[Trace], limit: float) -> list[Trace]:
    """`traces` with measured workspace, for the kernels that can run alone in `limit` bytes.

    A kernel that may not be probed, or fails, is taken to copy all that it reads and makes.
    With a limit of zero nothing runs, and only what is known replaces the guesses.
    """
    limit = min(limit, _MAX_LIGHT_BYTES) if _is_light.get() else limit
    now = situation()
    measured = []
    for trace in traces:
        keys = {k: (k.signature, now) for k in dict.fromkeys(trace.kernels) if k.signature}
        missing = [kernel for kernel, key in keys.items() if key not in _measured and limit]
        unsafe = [kernel for kernel in missing if not _is_safe(kernel)]
        due = [k for k in missing if _is_safe(k) and _fits(k, limit, _padding(k))]
        if due and not modes.is_capturing():  # or the probes would be part of the CUDA graph
            _probe_all(due)
        failed = [kernel for kernel in due if keys[kernel] not in _measured]
        sizes = {kernel: cautious_workspace(kernel) for kernel in (*unsafe, *failed)}
        held_back = (k for k in missing if k not in due and _fits(k, limit, padding=0))
        sizes |= {k: k.workspace + _padding(k) for k in held_back if k not in unsafe}
        sizes |= {kernel: _measured[key] for kernel, key in keys.items() if key in _measured}
        exact = {k: k._replace(workspace=n) for k, n in sizes.items() if n != k.workspace}
        kernels = [exact.get(kernel, kernel) for kernel in trace.kernels]
        guessed = (k for k in missing if k not in sizes)
        margin = max(
            (cautious_workspace(k) + _padding(k) - k.workspace for k in guessed), default=0
        )
        measured.append(
            replace(trace, kernels=kernels, is_provisional=bool(failed), workspace_margin=margin)
        )
    return measured


def situation() -> Hashable:
    """What a workspace depends on besides the call."""
    return modes.kernel_settings(), torch.get_num_threads()


def _is_safe(kernel: Kernel) -> bool:
    """On a GPU a failed check of values ends the process, and a wrong size corrupts any heap."""
    func = kernel.signature.func
    return not private.is_aten(func) or Trait.SAFE_ON_ZEROS in traits_of(func)


def cautious_workspace(kernel: Kernel) -> int:
    signature = kernel.signature
    operands = sum(layout.shape.numel() * layout.dtype.itemsize for layout in signature.layouts())
    return max(kernel.workspace, operands + signature.result_bytes) if operands else 0


def _padding(kernel: Kernel) -> int:
    """The bytes that a convolution on a CPU may add to the channels of its operands and results."""
    layouts = kernel.signature.layouts() if kernel.name.startswith("convolution") else ()
    maps = [layout for layout in layouts if len(layout.shape) > 2 and layout.device.type == "cpu"]
    extra = sum(channel_padding(layout.nbytes, layout.shape[1]) for layout in maps)
    if not maps or "backward" in kernel.name:  # whose results are laid out like its operands
        return extra
    outputs = maps[-1].shape[0]  # the channels that the weight makes
    return extra + channel_padding(kernel.signature.result_bytes, outputs)


def _fits(kernel: Kernel, limit: float, padding: int) -> bool:
    signature = kernel.signature
    devices = {layout.device.type for layout in signature.layouts()}
    size = _operand_bytes(signature) + signature.result_bytes + kernel.workspace + padding
    if "cuda" in devices:
        return torch.cuda.is_available() and size <= limit
    if planned_gpu.get():  # whose workspace a CPU does not show
        return False
    is_emulated = _is_light.get() and kernel.is_half and kernel.is_heavy
    time = CPU.time(kernel._replace(repeats=1)) * (_HALF_SLOWDOWN if is_emulated else 1)
    return devices == {"cpu"} and size <= min(limit, _MAX_CPU_BYTES) and time < _MAX_CPU_TIME


@modes.no_garbage_collection()  # or whatever it freed would pass for workspace
def _probe_all(kernels: list[Kernel]) -> None:
    now = situation()

    def probe(signature: Signature, gpus: list[torch.device]) -> None:
        key = signature, now
        try:
            _measured[key] = max(_probe(signature, gpus), _measured.get(key, 0))
        except torch.OutOfMemoryError:  # which is not remembered, as memory may come free
            warnings.warn(
                f"memsave ran out of memory while measuring `{signature.func}`, and plans with a "
                "cautious estimate of its workspace. Free some memory before the first step.",
                stacklevel=1,
            )
        except (RuntimeError, IndexError):  # as from a division of integers by zero
            pass

    def probe_host() -> None:
        for signature in on_host:
            probe(signature, [])

    on_host = []
    with private.no_dispatch_modes(), private.no_torch_function(), modes.no_autocast():
        for kernel in kernels:
            signature = kernel.signature
            if gpus := [each.device for each in signature.layouts() if each.device.type == "cuda"]:
                # cuBLAS and cuDNN keep a workspace and a choice of algorithms for each thread, so
                # use the threads that the step will use.
                probe(signature, gpus)
                if kernel.is_heavy:
                    modes.on_autograd_thread(partial(probe, signature, gpus), gpus[0])
            else:
                on_host.append(signature)
        if private.is_profiling():
            modes.apart(probe_host)  # or our profiler would blind the caller's
        else:  # the C library would never give back what another thread has freed last
            probe_host()


def _operand_bytes(signature: Signature) -> int:
    """Operands that are only read can all lie on the same zeros."""
    sizes = [layout.nbytes for layout in signature.layouts()]
    return sum(sizes) if may_write(signature.func) else max(sizes, default=0)


def _probe(signature: Signature, gpus: list[torch.device]) -> int:
    shared: dict[torch.device, torch.Tensor] = {}

    def zeros(layout: Layout) -> torch.Tensor:
        if may_write(signature.func) or layout.device not in shared:
            size = layout.nbytes if may_write(signature.func) else _operand_bytes(signature)
            shared[layout.device] = torch.zeros(size, dtype=torch.uint8, device=layout.device)
        empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
        return empty.set_(shared[layout.device].untyped_storage(), 0, layout.shape, layout.stride)

    run = partial(run_aside, signature.func, *signature.arguments(zeros))
    if gpus or not private.is_aten(signature.func):
        run()  # the first run may compile, or try several algorithms
    if gpus and private.is_profiling():
        return _all_freed(run, gpus[0])
    # Asking a GPU's allocator for its peak would reset the user's own statistics.
    levels = [0, *accumulate(private.allocations(run, bool(gpus)))]
    return max(levels) - levels[-1]


def _all_freed(run: Callable[[], Any], device: torch.device) -> int:
    """A bound on the workspace, for when the user's profiler leaves no room for ours."""

    def freed() -> int:
        return torch.cuda.memory_stats(device)["allocated_bytes.all.freed"]

    before, result = freed(), run()
    workspace = freed() - before
    del result
    return workspace
