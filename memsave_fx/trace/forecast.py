"""What a kernel will take, said before it runs on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.speeds import CPU, device_of
from memsave_fx.ir.device import Device
from memsave_fx.ir.tensors import Layout, storage_id, tensors_in
from memsave_fx.ir.trace import Kernel, Trace
from memsave_fx.trace.cost import channel_padding
from memsave_fx.trace.kernels import Signature, run_kernel, signature_of
from memsave_fx.trace.probe import cautious_workspace, measure_workspaces
from memsave_fx.trace.recorder import Recorder
from memsave_fx.trace.traits import Trait, traits_of

_MAX_KNOWN = 50_000


@dataclass(eq=False, slots=True)
class Forecast:
    kernel: Kernel
    need: int  # the bytes of its results and its workspace
    workspace_margin: int  # how many more it might take, until a probe has run
    time: int
    is_plain: bool  # whether its arguments are plain tensors and constants
    is_noisy: bool = False  # whether it may add in another order each time
    device: Device = CPU


class Forecasts:
    """A cache of forecasts, which is valid while `probe.situation()` stays the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Forecast] = {}
        self._functions = WeakKeyDictionary[object, dict[Hashable, Forecast]]()  # by their owner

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

    def of_function(
        self,
        owner: object,
        kind: Hashable,
        function: Callable[..., Any],
        tensors: Sequence[Tensor | None],
        room_for: Callable[[int], int],
    ) -> Forecast:
        """For many kernels as one. `room_for` frees some bytes, and says what probes may take."""
        known = self._functions.setdefault(owner, {})
        layouts = [None if tensor is None else Layout.of(tensor) for tensor in tensors]
        if (key := (kind, *layouts)) not in known:
            recorder = Recorder(device := device_of(tensors_in(tensors)))
            with (
                private.no_dispatch_modes(),
                private.no_tracer_logs(),
                private.new_fake_mode() as mode,
            ):
                fakes = [layout and private.fake_empty(mode, *layout) for layout in layouts]
                with recorder:
                    results = function(*fakes)
                recorder.close()
                del results
            (trace,) = measure_workspaces([recorder.step], max(1, room_for(recorder.step.peak)))
            time = sum(map(device.time, trace.kernels))
            is_noisy = any(_is_noisy(traits, tensors_in(tensors)) for traits in recorder.traits)
            kernel = Kernel("a loop over tiles", is_heavy=True)
            known[key] = Forecast(kernel, trace.peak, trace.workspace_margin, time, True, is_noisy)
        return known[key]


def _is_noisy(traits: Trait, tensors: list[Tensor]) -> bool:
    return Trait.UNORDERED in traits and (
        Trait.RACES in traits or not all(t.is_cpu for t in tensors)
    )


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
    need, is_noisy = made + kernel.workspace, _is_noisy(traits_of(signature.func), given)
    return Forecast(kernel, need, max(margin, 0), device.time(kernel), True, is_noisy, device)


def _more_copies(tensor: Tensor) -> int:
    """A convolution may make an operand contiguous, and pad its channels to whole blocks."""
    padding = channel_padding(tensor.nbytes, tensor.size(1)) if tensor.dim() > 2 else 0
    padded = tensor.nbytes + padding if padding else 0
    return padded if tensor.is_contiguous() else padded + tensor.nbytes


def _guess(func: Any, arguments: Any, is_plain: bool) -> Forecast:
    """For a kernel that cannot run on fakes. Its results may be as large as its operands."""
    tensors = tensors_in(arguments)
    kernel = Kernel(str(func), sum(t.numel() * t.element_size() for t in tensors if storage_id(t)))
    time, is_noisy = device_of(tensors).time(kernel), _is_noisy(traits_of(func), tensors)
    return Forecast(kernel, 0, kernel.moved, time, is_plain, is_noisy)


def settle(forecasts: Collection[Forecast], limit: float) -> None:
    """Replaces the margins by what probes of up to `limit` bytes measure."""
    probed = [forecast for forecast in forecasts if forecast.kernel.signature]
    (trace,) = measure_workspaces([Trace(kernels=[f.kernel for f in probed])], limit)
    for forecast, kernel in zip(probed, trace.kernels, strict=True):
        forecast.need += kernel.workspace - forecast.kernel.workspace
        forecast.kernel, forecast.workspace_margin = kernel, 0
