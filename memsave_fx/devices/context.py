"""All that an op reads besides its arguments, taken in the forward pass for its replay."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.devices.draws import Draws


class Context:
    """The settings of torch as they are now, and the streams of the devices of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor] = (), is_random: bool = False) -> None:
        self._settings = modes.settings()
        self._device = private.default_device()
        self._streams = modes.current_streams(tensors)
        self.draws = Draws() if is_random else None
        self._known: tuple[Any, list[modes.Switch]] = None, []

    def is_current(self) -> bool:
        return self._settings == modes.settings()

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Runs the block as that forward pass ran, whatever backward was called under."""
        is_usual = not (
            self._streams
            or self.draws
            or self._device != private.default_device()
            or torch.is_inference_mode_enabled()
            or private.transform_level() is not None
        )
        return modes.Switched(self._switches()) if is_usual else self._entered_wholly()

    def _switches(self) -> list[modes.Switch]:
        """Worked out once for a backward pass, as reading every setting takes a while."""
        situation, switches = self._known
        if (now := private.backward_situation()) is None or now != situation:
            switches = modes.switches_to(self._settings)
            # Autocast would cache a cast of each tensor that a replay detaches.
            cache = torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), False
            self._known = now, (switches := [*switches, cache])
        return switches

    @contextlib.contextmanager
    def _entered_wholly(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if private.transform_level() is not None:
                stack.enter_context(private.no_transforms())
            stack.enter_context(modes.Switched(self._switches()))
            if self._device != private.default_device():
                stack.enter_context(self._device or torch.device("cpu"))
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            if self.draws:
                stack.enter_context(self.draws)
            yield


def tensors_of(module: nn.Module) -> list[Tensor]:
    """The parameters, buffers and tensor attributes of `module` and its children."""
    tables = (table for part in module.modules() for table in _tables(part))
    found = (value for table in tables for value in table.values() if isinstance(value, Tensor))
    return list({id(tensor): tensor for tensor in found}.values())


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), *(vars(module)[name] for name in private.TENSOR_TABLES)]


def frozen_module(module: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """`module` as it is now, though its mode or its weights be exchanged before backward.

    `tensors` take the place of those whose ids they have for keys.
    """
    twin = object.__new__(type(module))
    vars(twin).update(
        (name, copy.copy(value) if isinstance(value, dict | list) else value)
        for name, value in vars(module).items()
    )
    for table in _tables(twin):
        table.update({name: tensors[id(v)] for name, v in table.items() if id(v) in tensors})
    children = vars(twin)[private.CHILDREN]
    children |= {name: frozen_module(c, tensors) for name, c in children.items() if c is not None}
    return twin
