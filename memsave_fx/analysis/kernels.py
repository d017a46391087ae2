"""Running kernels on fake tensors quickly. A model repeats the same few many times."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx import _torch

_SCALARS = {bool, int, float, str, type(None)}
_SCALARS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unusual(Exception):
    """The call has an argument or a result that a key cannot describe."""


class _Result(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _describe(value: Any) -> Hashable:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind is _torch.FakeTensor:
        if value.constant is None and value.layout == torch.strided and not value.is_complex():
            return _Result(value.shape, value.stride(), value.dtype, value.fake_device)
    elif isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    raise _Unusual


def _is_new(tensor: Any, inputs: set[int]) -> bool:
    """Whether `tensor` is all of a storage of its own, so that its layout says everything."""
    return (
        type(tensor) is _torch.FakeTensor
        and _torch.storage_id(tensor) not in inputs
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    )


class FakeKernels:
    """Remembers the layouts that each kernel returns, which takes a tenth of the time of asking."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten.set_.source_Storage_storage_offset:
            return _without_cache(func, args)
        first = args[0] if args else None
        if type(func) is not _torch.OpOverload or type(first) is not _torch.FakeTensor:
            return func(*args, **kwargs)
        try:
            key = func, _describe(args), *kwargs, _describe(tuple(kwargs.values()))
        except _Unusual:
            return func(*args, **kwargs)
        if func is torch.ops.aten.detach.default:
            return _torch.on_meta(first, partial(func, first), first.fake_device)
        known = self._results.get(key)
        if known is None:
            result = func(*args, **kwargs)
            self._results[key] = self._remember(func, args, result)
            return result
        if known is _Unusual:
            return func(*args, **kwargs)
        if type(known) is _Result:
            return self._make(first, known)
        return tuple(item and self._make(first, item) for item in known)

    @staticmethod
    def _remember(func: Any, args: tuple[Any, ...], result: Any) -> Any:
        results = result if type(result) is tuple else (result,)
        tensors = _torch.pytree.tree_leaves(args)
        inputs = {_torch.storage_id(item) for item in tensors if isinstance(item, Tensor)}
        is_functional = func.namespace == "aten" and not _torch.schema(func).is_mutable
        if not is_functional or not all(item is None or _is_new(item, inputs) for item in results):
            return _Unusual
        try:
            layouts = tuple(None if item is None else _describe(item) for item in results)
        except _Unusual:
            return _Unusual
        return layouts if type(result) is tuple else layouts[0] or _Unusual

    @staticmethod
    def _make(like: Any, result: _Result) -> Tensor:
        shape, stride, dtype, device = result
        make = partial(torch.empty_strided, shape, stride, dtype=dtype, device="meta")
        return _torch.on_meta(like, make, device)


def _without_cache(func: Any, args: tuple[Any, ...]) -> Any:
    """Torch's own cache of fake kernels would hold on to a storage that is an argument."""
    mode = args[0].fake_mode
    enabled, mode.cache_enabled = mode.cache_enabled, False
    try:
        return func(*args)
    finally:
        mode.cache_enabled = enabled
