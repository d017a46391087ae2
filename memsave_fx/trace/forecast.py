"""What a kernel will take, said before it runs on real tensors."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.speeds import device_of
from memsave_fx.ir.tensors import storage_id, tensors_in
from memsave_fx.ir.trace import Kernel, Trace
from memsave_fx.trace.cost import channel_padding
from memsave_fx.trace.kernels import Signature, run_kernel, signature_of
from memsave_fx.trace.probe import cautious_workspace, measure_workspaces

_MAX_KNOWN = 50_000


@dataclass(eq=False, slots=True)
class Forecast:
    kernel: Kernel
    need: int  # the bytes of its results and its workspace
    workspace_margin: int  # how many more it might take, until a probe has run
    time: int
    is_plain: bool  # whether its arguments are plain tensors and constants


class Forecasts:
    """A cache of forecasts, which is valid while `probe.situation()` stays the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Forecast] = {}
        # For each loop over tiles, the bytes that each kind of call was seen to take.
        self.of_loops = WeakKeyDictionary[object, dict[Hashable, int]]()

    def of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Forecast:
        if (signature := signature_of(func, args, kwargs)) is None:
            return _guess(func, (args, kwargs), is_plain=False)
        if (found := self._known.get(signature)) is None:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            try:
                found = _ask(signature)
            except Exception:  # its sizes depend on values, or the real call will name a mistake
                found = _guess(func, (args, kwargs), is_plain=True)
            self._known[signature] = found
        return found


def _ask(signature: Signature) -> Forecast:
    with private.no_dispatch_modes(), private.no_tracer_logs(), private.new_fake_mode() as mode:
        args, kwargs = signature.arguments(lambda layout: private.fake_empty(mode, *layout))
        result, kernel = run_kernel(signature.func, tuple(args), kwargs)
        given, results = tensors_in((args, kwargs)), tensors_in(result)
        device, old = device_of((*given, *results)), set(map(storage_id, given))
        new = {storage_id(t): t.untyped_storage() for t in results if storage_id(t) not in old}
        made = sum(device.rounded(storage.nbytes()) for storage in new.values())
    margin = cautious_workspace(kernel) - kernel.workspace if kernel.signature else 0
    if kernel.name.startswith("convolution"):
        margin += sum(map(_more_copies, (*given, *results)))
    return Forecast(kernel, made + kernel.workspace, max(margin, 0), device.time(kernel), True)


def _more_copies(tensor: Tensor) -> int:
    """A convolution may make an operand contiguous, and pad its channels to whole blocks."""
    padding = channel_padding(tensor.nbytes, tensor.size(1)) if tensor.dim() > 2 else 0
    padded = tensor.nbytes + padding if padding else 0
    return padded if tensor.is_contiguous() else padded + tensor.nbytes


def _guess(func: Any, arguments: Any, is_plain: bool) -> Forecast:
    """For a kernel that cannot run on fakes. Its results may be as large as its operands."""
    tensors = tensors_in(arguments)
    kernel = Kernel(str(func), sum(t.numel() * t.element_size() for t in tensors if storage_id(t)))
    return Forecast(kernel, 0, kernel.moved, device_of(tensors).time(kernel), is_plain)


def settle(forecasts: Collection[Forecast], limit: float) -> None:
    """Replaces the margins by what probes of up to `limit` bytes measure."""
    probed = [forecast for forecast in forecasts if forecast.kernel.signature]
    (trace,) = measure_workspaces([Trace(kernels=[f.kernel for f in probed])], limit)
    for forecast, kernel in zip(probed, trace.kernels, strict=True):
        forecast.need += kernel.workspace - forecast.kernel.workspace
        forecast.kernel, forecast.workspace_margin = kernel, 0
