"""Finding the tensors in a value, taking them out and putting others in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if type(item) not in (int, float, bool):
                yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif is_dataclass(value) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value))


def map_tensors(convert: Callable[[Tensor], Any], argument: Any) -> Any:
    """A kernel's `argument` with its tensors converted, and with lists for any tuples."""
    if isinstance(argument, list | tuple):
        return [map_tensors(convert, item) for item in argument]
    return convert(argument) if isinstance(argument, Tensor) else argument


def without_tensors(value: Any, found: list[Tensor]) -> Any:
    """`value` with a mark for each tensor, which goes to `found` in the order of `tensors_in`."""
    if type(value) is tuple:
        return tuple([without_tensors(item, found) for item in value])
    if isinstance(value, list):
        return [without_tensors(item, found) for item in value]
    if isinstance(value, dict):
        return {key: without_tensors(item, found) for key, item in value.items()}
    if isinstance(value, Tensor):
        found.append(value)
        return Tensor
    return value


def with_tensors(value: Any, supply: Iterator[Any]) -> Any:
    """Undoes `without_tensors`, with the tensors of `supply`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([with_tensors(item, supply) for item in value])
    if kind is dict:
        return {key: with_tensors(item, supply) for key, item in value.items()}
    return next(supply) if value is Tensor else value


def copy_of(tensor: Tensor) -> Tensor:
    """The same values and strides, without the history. Strides can decide how a kernel rounds."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def storage_id(tensor: Tensor) -> int | None:
    return private.storage_id(tensor) if tensor.layout == torch.strided else None
