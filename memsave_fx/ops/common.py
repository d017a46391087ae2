"""What all ops share: when they apply, how they cast, and how they let go of a tensor."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.errors import MemsaveError
from memsave_fx.ir.tensors import is_dense, span

Sizes = int | Sequence[int]


def applies(*tensors: Tensor | None, inplace: bool = False) -> bool:
    """Whether autograd will record a call on `tensors`, and they are all of an ordinary kind."""
    given = [tensor for tensor in tensors if tensor is not None]
    return (
        all(_is_ordinary(tensor) for tensor in given)
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in given)
        and not private.is_transformed()
        # Torch refuses a forbidden in-place op before it writes; an autograd function, after.
        and (not inplace or private.can_mutate(given[0]))
    )


def _is_ordinary(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_floating_point() and tensor.numel() > 0


def is_plain_backward(grad: Tensor) -> bool:
    """Whether backward may reuse memory: it is neither being differentiated nor batched."""
    is_differentiated = torch.is_grad_enabled() or private.is_transformed()
    return not is_differentiated and _is_ordinary(grad) and not private.is_batched(grad)


def per_dimension(sizes: Sizes, dims: int) -> list[int]:
    values = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return values * dims if len(values) == 1 else values


def is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a convolution or a matrix product would read `tensor`."""
    if is_autocast(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))


class Computed(private.Function):
    """Gives a leaf the standing of a computed tensor, which in-place ops may change."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None


class Anchor:
    """The place of a tensor in the autograd graph, without its values.

    Eager's second derivative through a ReLU is zero, not `None`, because its gradient formula
    reads the saved tensor. Tying the substitute to an anchor gives the same graph.
    """

    def __init__(self, tensor: Tensor) -> None:
        with torch.enable_grad():
            self._empty = tensor.expand(0, *tensor.shape).clone() if tensor.requires_grad else None

    def tie(self, substitute: Tensor) -> Tensor:
        if self._empty is None or not torch.is_grad_enabled():
            return substitute
        return substitute + self._empty.sum()


class Dropped:
    """The layout of a tensor that a backward kernel asks for but takes no values from."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype | None = None) -> None:
        self._shape, self._stride = tensor.shape, tensor.stride()
        self._dtype = dtype or tensor.dtype
        self._storage = weakref.ref(tensor.untyped_storage())
        self._anchor = Anchor(tensor)

    def substitute(self, grad: Tensor) -> Tensor:
        """A tensor of the same layout, on memory that is held anyway where there is enough."""
        size = span(self._shape, self._stride)
        if not is_plain_backward(grad):
            zeros = torch.zeros(size, dtype=self._dtype, device=grad.device)
            return self._anchor.tie(zeros.as_strided(self._shape, self._stride))
        # Not by `grad.untyped_storage()`, after which autograd would never add to it in place.
        whole = private.base_of(grad)
        if grad.dtype == whole.dtype == self._dtype and span(whole.shape, whole.stride()) >= size:
            return grad.as_strided(self._shape, self._stride, 0)
        storage = self._storage()
        if storage is not None and storage.nbytes() >= size * self._dtype.itemsize:
            return grad.new_empty(0, dtype=self._dtype).set_(storage, 0, self._shape, self._stride)
        return grad.new_empty_strided(self._shape, self._stride, dtype=self._dtype)


@contextlib.contextmanager
def noting_saves(on_save: Callable[[Tensor], None]) -> Iterator[None]:
    """Hooks that keep what is saved, as autograd would, out of the sight of any other hooks."""
    listener = [on_save]

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        listener[0](tensor)
        return tensor if tensor.is_leaf else tensor.detach(), private.version(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: unchanged(*saved)):
            yield
    finally:
        # Autograd holds `pack`, and `on_save` may hold the graph: no collector sees that cycle.
        listener.clear()


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd makes this check itself, but not on a tensor that hooks have saved."""
    if private.version(tensor) != version:
        raise MemsaveError(
            "A tensor needed for gradient computation has been modified by an inplace "
            f"operation: {tensor.dtype} of shape {list(tensor.shape)}. Change it after "
            'backward, change a copy, or, if eager allows it, pass skip="recompute".'
        )
    return tensor
