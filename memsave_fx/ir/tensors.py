"""Finding the tensors in a value, taking them out and putting others in."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.compat import private

_PLAIN = (Tensor, nn.Parameter, private.FakeTensor)
_ATOMS = frozenset((int, float, bool, str, type(None), slice, torch.Size, torch.dtype))


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        return span(self.shape, self.stride) * self.dtype.itemsize


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The elements of storage from a tensor's first to its last."""
    steps = zip(shape, stride, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in steps)


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is no more than sizes and strides over a storage.

    So is a subclass that overrides only torch's functions, while such overrides are switched off.
    """
    kind = type(tensor)
    if kind not in _PLAIN and (private.are_overrides_on() or has_own_kernels(kind)):
        return False
    is_special = tensor.is_nested or tensor.is_quantized
    return private.layout_of(tensor) is torch.strided and not is_special


@cache
def has_own_kernels(kind: Any) -> bool:
    """Whether this kind of tensor has a `__torch_dispatch__` that is not for a fake one."""
    is_inherited = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return not is_inherited and kind is not private.FakeTensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are the very numbers in its storage."""
    if not is_dense(tensor):
        return False
    return not (tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor))


def is_foreign(tensor: Tensor) -> bool:
    """Whether it is data that code outside torch can write to, as it lies in a NumPy array, a
    buffer or shared memory. A weight does not count, since a checkpoint's are mapped from a file.
    """
    if not is_dense(tensor):
        return False
    storage = tensor.untyped_storage()
    is_shared = not storage.resizable() or hasattr(storage, "stands_for_foreign")
    return is_shared and not is_weight(tensor)


def is_weight(tensor: Tensor) -> bool:
    return isinstance(private.base_of(tensor), nn.Parameter)


def exact_kind_of(value: Any) -> Any:
    """With sizes and values, for code that is prepared for the very inputs that it gets."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    return type(value), repr(value)  # which tells 0.0 from -0.0


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, tuple | list):
        return tensors_in(vars(value)) if is_dataclass(value) and hasattr(value, "__dict__") else []
    found = []
    for item in value:
        if type(item) in _PLAIN:
            found.append(item)
        elif type(item) not in _ATOMS:
            found += tensors_in(item)
    return found


def map_tensors(convert: Callable[[Tensor], Any], argument: Any) -> Any:
    """A kernel's `argument` with its tensors converted, and with lists for any tuples."""
    if isinstance(argument, list | tuple):
        return [map_tensors(convert, item) for item in argument]
    return convert(argument) if isinstance(argument, Tensor) else argument


def without_tensors(value: Any, found: list[Tensor]) -> Any:
    """`value` with a mark for each tensor, which goes to `found` in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        found.append(value)
        return Tensor
    if type(value) is tuple or isinstance(value, list):
        items = [item if type(item) in _ATOMS else without_tensors(item, found) for item in value]
        return tuple(items) if type(value) is tuple else items
    if isinstance(value, dict):
        return {key: without_tensors(item, found) for key, item in value.items()}
    return value


def with_tensors(value: Any, supply: Iterator[Any]) -> Any:
    """Undoes `without_tensors`, with the tensors of `supply`."""
    if value is Tensor:
        return next(supply)
    if (kind := type(value)) is tuple or kind is list:
        return kind([i if type(i) in _ATOMS else with_tensors(i, supply) for i in value])
    if kind is dict:
        return {key: with_tensors(item, supply) for key, item in value.items()}
    return value


def replace_tensors(value: Any, convert: Callable[[Tensor], Any], depth: int = 4) -> Any:
    """`value` with its tensors converted, also in the user's own kinds of container.

    What holds no tensor, and any module or callable, stays the object that it is.
    """

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if type(leaf) in _ATOMS or not depth or callable(leaf) or isinstance(leaf, ModuleType):
            return leaf
        items = dict(leaf) if isinstance(leaf, dict) else {}
        slots = (name for name in getattr(leaf, "__slots__", ()) if hasattr(leaf, name))
        fields = {**getattr(leaf, "__dict__", {}), **{name: getattr(leaf, name) for name in slots}}
        new = replace_tensors(old := (items, fields), convert, depth - 1)
        if new is old:
            return leaf
        twin = copy.copy(leaf)
        for key, item in new[0].items():
            twin[key] = item
        for name, item in new[1].items():
            object.__setattr__(twin, name, item)
        return twin

    leaves, spec = private.pytree.tree_flatten(value)
    found = list(map(replaced, leaves))
    return value if all(map(operator.is_, found, leaves)) else spec.unflatten(found)


def copy_of(tensor: Tensor) -> Tensor:
    """The same values and strides, without the history. Strides can decide how a kernel rounds."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.clone()
    layout = tensor.shape, tensor.stride()
    return tensor.as_strided((span(*layout),), (1,)).clone().as_strided(*layout)


def storage_id(tensor: Tensor) -> int | None:
    return private.storage_id(tensor) if private.layout_of(tensor) is torch.strided else None
