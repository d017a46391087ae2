"""Running kernels on fake tensors quickly. A model repeats the same few many times."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.analysis.cost import describe_kernel
from memsave_fx.analysis.strides import with_real_strides
from memsave_fx.analysis.traits import named_arguments
from memsave_fx.compat import private
from memsave_fx.ir.trace import Kernel

_SCALARS = {bool, int, float, str, type(None)}
_SCALARS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unusual(Exception):
    """The call has an argument that a key cannot describe."""


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        steps = zip(self.shape, self.stride, strict=True)
        span = 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)
        return span * self.dtype.itemsize


class _Scalar(NamedTuple):
    kind: type  # or 1, 1.0 and True would be one key
    value: Any


class Signature(NamedTuple):
    """A call of a kernel, without its values."""

    func: Any
    args: tuple[Any, ...]
    names: tuple[str, ...]  # of the last of `args`
    result_bytes: int = 0

    def arguments(self, make: Callable[[Layout], Any]) -> tuple[list[Any], dict[str, Any]]:
        values, count = _build(self.args, make), len(self.args) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))

    def layouts(self) -> list[Layout]:
        found: list[Layout] = []
        self.arguments(found.append)
        return found


def _build(item: Any, make: Callable[[Layout], Any]) -> Any:
    # As a closure this would be a reference cycle, and hold on to the tensors that `make` has.
    if type(item) is tuple:
        return [_build(part, make) for part in item]
    return make(item) if type(item) is Layout else item.value


_Replay = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_known: dict[Hashable, tuple[_Replay, Kernel]] = {}
_MAX_KNOWN = 50_000


def _layout(fake: Any) -> Layout:
    return Layout(fake.shape, fake.stride(), fake.dtype, fake.fake_device)


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return _Scalar(kind, value)
    if kind is private.FakeTensor:
        if value.layout == torch.strided and not (value.is_complex() or value.is_nested):
            return _layout(value)
    elif isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    raise _Unusual


def _is_new(tensor: Any, inputs: set[int]) -> bool:
    """Whether `tensor` is all of a storage of its own, so that its layout says everything."""
    return (
        type(tensor) is private.FakeTensor
        and tensor.layout == torch.strided
        and private.storage_id(tensor) not in inputs
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    )


def _is_view_of(view: Tensor, base: Tensor) -> bool:
    is_plain = view.layout == torch.strided and not view.is_complex() and not view.is_neg()
    return is_plain and private.storage_id(view) == private.storage_id(base)


def run_kernel(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Kernel]:
    """Asks torch once for each kernel and layout, and replays the answer ten times faster."""
    try:
        if not args or not private.is_aten(func):
            raise _Unusual
        call = Signature(func, _describe((*args, *kwargs.values())), tuple(kwargs))
    except _Unusual:
        is_set = func is torch.ops.aten.set_.source_Storage_storage_offset
        result = _without_cache(func, args) if is_set else func(*args, **kwargs)
        return result, describe_kernel(func, args, kwargs, result, None)
    # Torch works out the values of scalars that depend only on constants; a replay would not.
    has_values = getattr(args[0], "constant", True) is not None
    key = call, None if has_values else args[0].storage_offset(), private.layout_settings()
    if key in _known:
        replay, kernel = _known[key]
        return replay(func, args, kwargs), kernel
    result = with_real_strides(func, args, func(*args, **kwargs))
    results = (t for t in private.pytree.tree_leaves(result) if type(t) is private.FakeTensor)
    made = sum(_layout(tensor).nbytes for tensor in results if tensor.layout == torch.strided)
    signature = call._replace(result_bytes=made)
    kernel = describe_kernel(func, args, kwargs, result, signature)
    if len(_known) >= _MAX_KNOWN:
        _known.clear()
    replay = _ask if has_values else _replay_for(func, args, kwargs, result)
    _known[key] = replay, kernel
    # A meta kernel may give one tensor for two results, and every observation must see the same.
    is_replayed = type(result) is tuple and replay is not _ask
    return replay(func, args, kwargs) if is_replayed else result, kernel


def _replay_for(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> _Replay:
    if func.is_view:
        if type(result) is not private.FakeTensor or not _is_view_of(result, args[0]):
            return _ask
        return partial(_view, _layout(result), int(result.storage_offset()))
    if private.schema(func).is_mutable:
        given = named_arguments(func, args, kwargs)
        name = next((name for name in ("grad_input", "self") if given.get(name) is result), None)
        is_returned = name and result is not None and torch.Tag.inplace_view not in func.tags
        return partial(_argument, name) if is_returned else _ask
    results = result if type(result) is tuple else (result,)
    tensors = private.pytree.tree_leaves((args, kwargs))
    inputs = {private.storage_id(item) for item in tensors if isinstance(item, Tensor)}
    if result is None or not all(item is None or _is_new(item, inputs) for item in results):
        return _ask
    layouts = [None if item is None else _layout(item) for item in results]
    return partial(_allocate, layouts, type(result) is tuple)


def _ask(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return with_real_strides(func, args, func(*args, **kwargs))


def _argument(name: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return named_arguments(func, args, kwargs)[name]


def _view(layout: Layout, offset: int, func: Any, args: Any, kwargs: Any) -> Any:
    return private.fake_view(args[0], offset, *layout[:3])


def _allocate(layouts: list[Layout | None], is_tuple: bool, func: Any, args: Any, _: Any) -> Any:
    results = tuple(layout and private.fake_empty(args[0].fake_mode, *layout) for layout in layouts)
    return results if is_tuple else results[0]


def _without_cache(func: Any, args: tuple[Any, ...]) -> Any:
    """Torch's own cache of fake kernels would hold on to a storage that is an argument."""
    mode = args[0].fake_mode
    enabled, mode.cache_enabled = mode.cache_enabled, False
    try:
        return func(*args)
    finally:
        mode.cache_enabled = enabled
