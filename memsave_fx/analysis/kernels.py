"""Running kernels on fake tensors quickly. A model repeats the same few many times."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx import _torch

_SCALARS = {bool, int, float, str, type(None)}
_SCALARS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unusual(Exception):
    """The call has an argument that a key cannot describe."""


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


_Replay = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_replays: dict[Hashable, _Replay] = {}
_MAX_REPLAYS = 50_000


def _layout(fake: Any) -> _Layout:
    return _Layout(fake.shape, fake.stride(), fake.dtype, fake.fake_device)


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind is _torch.FakeTensor:
        if value.constant is None and value.layout == torch.strided and not value.is_complex():
            return _layout(value)
    elif isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    raise _Unusual


def _is_new(tensor: Any, inputs: set[int]) -> bool:
    """Whether `tensor` is all of a storage of its own, so that its layout says everything."""
    return (
        type(tensor) is _torch.FakeTensor
        and tensor.layout == torch.strided
        and _torch.storage_id(tensor) not in inputs
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    )


def run_kernel(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Asks torch once for each kernel and layout, and replays the answer ten times faster."""
    if func is torch.ops.aten.set_.source_Storage_storage_offset:
        return _without_cache(func, args)
    if not args or not _torch.is_aten(func) or type(args[0]) is not _torch.FakeTensor:
        return func(*args, **kwargs)
    try:
        key = func, _describe(args), *kwargs, _describe(tuple(kwargs.values()))
    except _Unusual:
        return func(*args, **kwargs)
    if replay := _replays.get(key):
        return replay(func, args, kwargs)
    result = func(*args, **kwargs)
    if len(_replays) >= _MAX_REPLAYS:
        _replays.clear()
    _replays[key] = _replay_for(func, args, kwargs, result)
    return result


def _replay_for(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> _Replay:
    if func.is_view:
        return _view if type(result) is _torch.FakeTensor else _ask
    if _torch.schema(func).is_mutable:
        return _first if result is args[0] and torch.Tag.inplace_view not in func.tags else _ask
    results = result if type(result) is tuple else (result,)
    tensors = _torch.pytree.tree_leaves((args, kwargs))
    inputs = {_torch.storage_id(item) for item in tensors if isinstance(item, Tensor)}
    if result is None or not all(item is None or _is_new(item, inputs) for item in results):
        return _ask
    layouts = [None if item is None else _layout(item) for item in results]
    return partial(_allocate, layouts, type(result) is tuple)


def _ask(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _first(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0]


def _view(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _torch.on_meta(args[0].fake_mode, partial(func, *args, **kwargs), args[0].fake_device)


def _allocate(layouts: list[_Layout | None], is_tuple: bool, func: Any, args: Any, _: Any) -> Any:
    def make(layout: _Layout) -> Tensor:
        empty = partial(torch.empty_strided, *layout[:2], dtype=layout.dtype, device="meta")
        return _torch.on_meta(args[0].fake_mode, empty, layout.device)

    results = tuple(layout and make(layout) for layout in layouts)
    return results if is_tuple else results[0]


def _without_cache(func: Any, args: tuple[Any, ...]) -> Any:
    """Torch's own cache of fake kernels would hold on to a storage that is an argument."""
    mode = args[0].fake_mode
    enabled, mode.cache_enabled = mode.cache_enabled, False
    try:
        return func(*args)
    finally:
        mode.cache_enabled = enabled
