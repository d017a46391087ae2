"""Finding the tensors in a value, and telling their storages apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from memsave_fx import _torch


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


def storage_id(tensor: Tensor) -> int | None:
    return _torch.storage_id(tensor) if tensor.layout == torch.strided else None
