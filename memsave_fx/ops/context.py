"""All that an op reads besides its arguments, taken in the forward pass for its replay."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx import _torch, modes
from memsave_fx.errors import MemsaveError


class _Streams:
    """The state of the host's generator, and of those of `devices`."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        with _torch.no_dispatch_modes():
            self._host = torch.get_rng_state()
            self._states = [torch.get_device_module(d).get_rng_state(d) for d in devices]

    def restore(self) -> None:
        with _torch.no_dispatch_modes():
            torch.set_rng_state(self._host)
            for device, state in zip(self.devices, self._states, strict=True):
                torch.get_device_module(device).set_rng_state(state, device)


def _devices(tensors: Sequence[Tensor]) -> list[torch.device]:
    """A factory has no tensors to go by, so the current GPU counts too if it is in use."""
    devices = {t.device for t in tensors if not (t.is_cpu or t.is_meta or _torch.is_fake(t))}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return list(devices)


class Context:
    def __init__(self, tensors: Sequence[Tensor], is_random: bool) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = tuple(a._replace(cache_enabled=False) for a in modes.autocast_state())
        self._attention = _torch.attention_backends()
        self._streams = _Streams(_devices(tensors)) if is_random else None

    @contextlib.contextmanager
    def entered(self, grad: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(grad and self._grad))
            stack.callback(modes.set_autocast_state, modes.autocast_state())
            modes.set_autocast_state(self._autocast)
            if (backends := _torch.attention_backends()) != self._attention:
                stack.callback(_torch.set_attention_backends, backends)
                _torch.set_attention_backends(self._attention)
            if self._streams:
                stack.callback(_Streams(self._streams.devices).restore)
                self._streams.restore()
            yield


class FrozenModule:
    """A module as it is now, though its mode or its weights be exchanged before backward."""

    def __init__(self, module: nn.Module) -> None:
        self._module = _shallow_copy(module)
        tensors = (*module.parameters(), *module.buffers())
        self._versions = [(tensor, _torch.version(tensor)) for tensor in tensors]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(_torch.version(tensor) != version for tensor, version in self._versions):
            raise MemsaveError(
                f"A weight of {type(self._module).__name__}, which is recomputed, has been "
                "modified by an inplace operation. Change it after backward."
            )
        return self._module(*args, **kwargs)


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(
        (name, copy.copy(value) if isinstance(value, dict | list) else value)
        for name, value in vars(module).items()
    )
    for name, child in module.named_children():
        twin.add_module(name, _shallow_copy(child))
    return twin
