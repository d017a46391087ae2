"""Finding the `GradScaler` with which a loss was scaled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import MethodType
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from memsave_fx.compat.patching import wrapped
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.trace import saves

_scaled: list[tuple[GradScaler, Any]] = []  # with what each returned. Dynamo can trace a list.
_steps: list[None] = []  # one for each that is in progress, on any thread


@cache  # so that Dynamo finds the same function in every step
def _noting(scale: Callable[..., Any]) -> Callable[..., Any]:
    def noting_scale(self: GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if self.is_enabled():
            _scaled.append((self, scaled))
        return scaled

    return noting_scale


def _with_subclasses(kind: type[GradScaler]) -> list[type[GradScaler]]:
    return [kind, *(each for sub in kind.__subclasses__() for each in _with_subclasses(sub))]


@contextlib.contextmanager
def noting_scaled() -> Iterator[None]:
    """For a whole step, so that `scaler_of` can tell."""
    _steps.append(None)
    with contextlib.ExitStack() as stack:
        for kind in _with_subclasses(GradScaler):
            if "scale" in vars(kind):
                stack.enter_context(wrapped(kind, "scale", _noting))
        try:
            yield
        finally:
            _steps.pop()
            if not _steps:
                _scaled.clear()


def scaler_of(loss: Tensor, reached: Iterable[Any]) -> GradScaler | None:
    """The scaler that made `loss` or a term of it, or that has scaled it since.

    A `scale` method that was bound before the step cannot be watched, so one that the step's code
    has `reached` is taken to be used.
    """
    nodes = set(saves.walk([loss.grad_fn])) if _scaled else ()
    for scaler, scaled in _scaled:
        roots = [tensor.grad_fn for tensor in tensors_in(scaled)]
        if any(root in nodes for root in roots) or loss.grad_fn in saves.walk(roots):
            return scaler
    bound = (item.__self__ for item in reached if is_bound_scale(item))
    return next((scaler for scaler in bound if scaler.is_enabled()), None)


def is_bound_scale(item: Any) -> bool:
    is_method = type(item) is MethodType and issubclass(type(item.__self__), GradScaler)
    return is_method and item.__name__ == "scale"
