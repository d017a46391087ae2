"""Gradients that are offloaded until their update.

Each stays the `.grad` of its weight. So whatever the user does between two calls, such as
`zero_grad()`, clipping or another backward pass, acts on it as in eager.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.tensors import storage_id
from memsave_fx.machine.offload import OffloadStore


class OffloadedSums:
    def __init__(self, store: OffloadStore) -> None:
        self._store = store
        self._places: dict[Tensor, Tensor] = {}  # by weight
        self.staying: set[Tensor] = set()  # the weights whose gradients this step must not move

    def begin(self, weights: Iterable[Tensor]) -> None:
        """A gradient that the user holds stays where it is, as backward must go on adding to it."""
        self.staying = set(filter(self._would_part_from_user, weights))
        for weight in self.staying:
            self.fetch(weight)

    def _would_part_from_user(self, weight: Tensor) -> bool:
        if weight.grad is None or weight.grad.is_sparse:
            return False
        if isinstance(weight.grad, _Away):
            return _is_named(weight) or weight.grad.is_viewed()
        return not self.holds(weight) and (_is_named(weight) or private.tensors_on(weight.grad) > 1)

    def holds(self, weight: Tensor) -> bool:
        grad, place = weight.grad, self._places.get(weight)
        if grad is None or place is None:
            return False
        return isinstance(grad, _Away) or storage_id(grad) == storage_id(place)

    def put(self, weight: Tensor) -> Tensor:
        """Offloads the gradient of `weight`, and returns its place."""
        self.fetch(weight)
        grad: Any = weight.grad
        place = self._places.get(weight)
        if place is not None and self.holds(weight):
            return self._store.put(place, place)
        if place is not None and not _can_reuse(place, grad):
            place = None
        place = self._places[weight] = self._store.put(grad, place)
        is_mapped = place.device == weight.device
        weight.grad = place.detach() if is_mapped else _Away(place, weight.device, self._store)
        return place

    def fetch(self, weight: Tensor) -> None:
        """Makes the gradient of `weight` an ordinary tensor. One in a mapped file already is."""
        if isinstance(weight.grad, _Away):
            weight.grad = weight.grad.fetched()
        elif self.holds(weight):
            self._store.open(self._places[weight])

    def release(self, weight: Tensor) -> None:
        """Once its gradient has been read, takes the place out of resident memory again."""
        if (place := self._places.get(weight)) is not None:
            self._store.put(place, place)


def _is_named(weight: Tensor) -> bool:
    """Whether Python holds its gradient."""
    return sys.getrefcount(weight.grad) > _references_if_unheld()


@cache
def _references_if_unheld() -> int:
    """To a gradient that only its weight holds."""
    weight = torch.empty(0, device="cpu")
    weight.grad = torch.empty(0, device="cpu")
    return sys.getrefcount(weight.grad)


def _can_reuse(place: Tensor, grad: Tensor) -> bool:
    """Not if the user still holds the gradient of an earlier update."""
    is_alike = (place.shape, place.stride(), place.dtype) == (grad.shape, grad.stride(), grad.dtype)
    return is_alike and private.tensors_on(place) == 1


class _Away(Tensor):
    """A tensor of a device, with its values on the host. The first op on it fetches them."""

    _tensor: Tensor
    _alias: Tensor
    _store: OffloadStore
    __torch_function__ = private.no_torch_function_override  # type: ignore[assignment]

    def __new__(cls, place: Tensor, device: torch.device, store: OffloadStore) -> _Away:
        sizes = place.shape, place.stride()
        away = private.new_wrapper(cls, *sizes, dtype=place.dtype, device=device)
        away._tensor, away._store = place, store
        away._alias = place.detach()  # which keeps the place from being used again
        return away

    def fetched(self) -> Tensor:
        if self._tensor.device != self.device:
            self._tensor = self._store.fetch(self._tensor, self.device)
            del self._alias
        return self._tensor

    def is_viewed(self) -> bool:
        return self._tensor.device == self.device and private.tensors_on(self._tensor) > 1

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = private.pytree.tree_map_only(cls, cls.fetched, (args, kwargs or {}))
        return func(*args, **kwargs)
