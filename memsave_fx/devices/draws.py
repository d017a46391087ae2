"""Drawing the same random numbers again, while other threads may draw from the same generator."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private


class Draws(private.ThreadMode):
    """Notes where each random kernel starts. Entered again, it starts each from there.

    A kernel that takes a generator gets a private one, in the state of the shared one. So nothing
    can come between noting the state and drawing, and a replay leaves the shared one alone.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._starts: list[Tensor | None] = []
        self._count = 0

    def __enter__(self) -> Any:
        self._count = 0
        return super().__enter__()

    def noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return noted

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func) or private.active_fake_mode():
            return func(*args, **kwargs)
        kernel = _Kernel(func, args, kwargs)
        self._count += 1
        if self._count <= len(self._starts):
            return kernel.draw_from(self._starts[self._count - 1])
        result, start = kernel.draw()
        self._starts.append(start)
        return result


def run_aside(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a kernel without moving any shared generator."""
    if not _is_random(func):
        return func(*args, **kwargs)
    kernel = _Kernel(func, args, kwargs)
    return kernel.draw_from(None if kernel.twin else _state(kernel.device))


def _is_random(func: Any) -> bool:
    return private.is_aten(func) and torch.Tag.nondeterministic_seeded in func.tags


class _Kernel:
    """One call of a random kernel."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = (argument.name for argument in private.schema(func).arguments)
        self._func, self._given = func, dict(zip(names, args, strict=False)) | kwargs
        devices = (value.device for value in args if isinstance(value, Tensor))
        self.device = self._given.get("device") or next(devices, torch.device("cpu"))
        self.twin: Any = _with_generator(func) if self.device.type in ("cpu", "cuda") else None

    def _run(self, generator: torch.Generator) -> Any:
        return self.twin(**self._given | {"generator": generator})

    def draw(self) -> tuple[Any, Tensor | None]:
        """The result, and the state that gives it again; None if nothing was drawn."""
        if self.device.type == "meta":
            return self._func(**self._given), None
        if not self.twin:  # as for a GPU's dropout and attention
            start, result = _state(self.device), self._func(**self._given)
            return result, None if torch.equal(start, _state(self.device)) else start
        shared = self._given.get("generator") or _default(self.device)
        start = shared.get_state()
        result = self._run(own := torch.Generator(self.device).set_state(start))
        if _contents(start) == _contents(shared.get_state()):
            shared.set_state(own.get_state())
            return result, start
        # Another thread has taken these very numbers. Its stream stays whole if we draw others.
        del result
        start = own.manual_seed(int(torch.randint(2**62, (), device="cpu"))).get_state()
        return self._run(own), start

    def draw_from(self, start: Tensor | None) -> Any:
        if self.twin:
            own = torch.Generator(self.device)
            return self._run(own if start is None else own.set_state(start))
        if start is None:
            return self._func(**self._given)
        now = _state(self.device)
        _set_state(self.device, start)
        try:
            return self._func(**self._given)
        finally:
            _set_state(self.device, now)


@cache
def _with_generator(func: Any) -> Any:
    """`func` if it takes a generator; else its overload that does, if it has one."""

    def parameters(overload: Any) -> dict[str, str]:
        return {a.name: str(a.type) for a in private.schema(overload).arguments}

    packet, wanted = func.overloadpacket, parameters(func)
    wanted.pop("generator", None)
    for overload in (func, *(getattr(packet, name) for name in packet.overloads())):
        found = parameters(overload)
        if found.pop("generator", None) and found == wanted:
            return overload
    return None


def _default(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _contents(state: Tensor) -> bytes:
    """Its bytes. A tensor op would give up the interpreter's lock, and let another thread draw."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
