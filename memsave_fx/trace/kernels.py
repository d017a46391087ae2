"""Running kernels on fake tensors quickly. A model repeats the same few many times."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.private import FakeTensor
from memsave_fx.ir.tensors import Layout, is_plain, storage_id, tensors_in
from memsave_fx.ir.trace import Kernel
from memsave_fx.trace.cost import describe_kernel
from memsave_fx.trace.strides import with_real_strides
from memsave_fx.trace.traits import Trait, named_arguments, traits_of

_SCALARS = {bool, int, float, str, type(None)}
_SCALARS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_MAX_KNOWN = 50_000

_Answer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_known: dict[Hashable, tuple[_Answer, Kernel]] = {}


class _Unusual(Exception):
    """The call has an argument that a key cannot describe."""


class Signature(NamedTuple):
    """A call of a kernel, without its values."""

    func: Any
    args: tuple[Any, ...]  # a layout for a tensor, a tuple for a list, and any scalar in a _Scalar
    names: tuple[str, ...]  # of the last of `args`
    result_bytes: int = 0  # of those that it does not write over an argument

    def arguments(self, make: Callable[[Layout], Any]) -> tuple[list[Any], dict[str, Any]]:
        values, count = _build(self.args, make), len(self.args) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))

    def layouts(self) -> list[Layout]:
        found: list[Layout] = []
        self.arguments(found.append)
        return found


class _Scalar(NamedTuple):
    kind: type  # or 1, 1.0 and True would be one key
    value: Any


def _build(item: Any, make: Callable[[Layout], Any]) -> Any:
    if type(item) is tuple:
        return [_build(part, make) for part in item]
    return make(item) if type(item) is Layout else item.value


def _describe(values: Sequence[Any], tensors: list[Any] | None) -> tuple[Any, ...]:
    """`values` as `Signature.args` has them. Fake tensors go to `tensors`; None takes real ones."""
    described: list[Any] = []
    for value in values:
        kind = type(value)
        if tensors is not None and kind is FakeTensor and private.is_plain_fake(value):
            tensors.append(value)
            described.append(private.fake_layout(Layout, value))
        elif kind in _SCALARS:
            described.append(tuple.__new__(_Scalar, (kind, value)))
        elif isinstance(value, tuple | list):
            described.append(_describe(value, tensors))
        elif tensors is None and isinstance(value, Tensor) and is_plain(value):
            described.append(Layout.of(value))
        else:
            raise _Unusual
    return tuple(described)


def signature_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature | None:
    """Of a call on real tensors. None if the op is not known, or an argument is unusual."""
    try:
        described = _describe((*args, *kwargs.values()), None)
    except _Unusual:
        return None
    return Signature(func, described, tuple(kwargs)) if Trait.KNOWN in traits_of(func) else None


def run_kernel(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Kernel]:
    """Asks torch once for each kernel and layout, and repeats the answer many times faster."""
    traits = traits_of(func)
    tensors: list[FakeTensor] = []
    try:
        if Trait.KNOWN not in traits:
            raise _Unusual
        described = _describe((*args, *kwargs.values()), tensors)
    except _Unusual:
        result = func(*args, **kwargs)
        return result, describe_kernel(func, args, kwargs, result)
    # Torch works out the values of scalars that depend only on constants, which no answer holds.
    has_values = any(tensor.constant is not None for tensor in tensors)
    is_view = Trait.VIEW in traits and not has_values
    place = args[0].storage_offset() if is_view else private.layout_settings()
    key = func, described, tuple(kwargs), has_values, place
    if known := _known.get(key):
        return known[0](func, args, kwargs), known[1]
    if len(_known) >= _MAX_KNOWN:
        _known.clear()
    if is_view and (answer := _view_answer(func, args, kwargs)):
        _known[key] = answer, (kernel := describe_kernel(func, args, kwargs, None))
        return answer(func, args, kwargs), kernel
    result = _ask(func, args, kwargs)
    given = set(map(private.storage_id, tensors))
    new = (t for t in tensors_in(result) if storage_id(t) not in (None, *given))
    made = sum(Layout.of(tensor).nbytes for tensor in new)
    signature = Signature(func, described, tuple(kwargs), made)
    kernel = describe_kernel(func, args, kwargs, result, signature)
    answer = _ask if has_values else _answer(func, args, kwargs, tensors, result)
    _known[key] = answer, kernel
    # A meta kernel may give one tensor for two results, and every trace must see the same.
    is_repeated = type(result) is tuple and answer is not _ask
    return answer(func, args, kwargs) if is_repeated else result, kernel


def _view_answer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Answer | None:
    """From the real kernel on a meta tensor, which is quick, and has the real strides."""
    if private.schema(func).is_mutable or len(tensors_in((args, kwargs))) > 1:
        return None
    result = private.run_on_meta(func, args, kwargs)
    views = result if type(result) is list else [result]
    if not all(type(v) is Tensor and not (v.is_conj() or v.is_neg()) for v in views):
        return None
    places = [(view.storage_offset(), view.shape, view.stride(), view.dtype) for view in views]
    return partial(_views, places, type(result) is list)


def _answer(func: Any, args: Any, kwargs: Any, tensors: list[Any], result: Any) -> _Answer:
    if private.schema(func).is_mutable:
        given = named_arguments(func, args, kwargs)
        name = next((name for name in ("grad_input", "self") if given.get(name) is result), None)
        is_returned = name and result is not None and Trait.VIEW not in traits_of(func)
        return partial(_argument, name) if is_returned else _ask
    results = result if type(result) is tuple else (result,)
    inputs = set(map(private.storage_id, tensors))
    if result is None or not all(item is None or _is_new(item, inputs) for item in results):
        return _ask
    layouts = [None if item is None else Layout.of(item) for item in results]
    return partial(_allocate, layouts, type(result) is tuple)


def _is_new(tensor: Any, inputs: set[int]) -> bool:
    """Whether `tensor` is all of a storage of its own, so that its layout says everything."""
    return (
        type(tensor) is FakeTensor
        and tensor.layout == torch.strided
        and tensor.constant is None
        and not tensor.is_conj()
        and private.storage_id(tensor) not in inputs
        and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    )


def _ask(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is private.grouped_mm and (dtype := args[0].dtype) == args[1].dtype == torch.float32:
        # The real kernel takes float32, but the fake one refuses it.
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(dtype)
    if func is torch.ops.aten.addmm.dtype_out:  # which torch 2.11 cannot run on fakes
        return kwargs["out"]
    return with_real_strides(func, args, func(*args, **kwargs))


def _argument(name: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return named_arguments(func, args, kwargs)[name]


def _views(places: list[Any], is_list: bool, func: Any, args: Any, kwargs: Any) -> Any:
    views = [private.fake_view(args[0], *place) for place in places]
    return views if is_list else views[0]


def _allocate(layouts: list[Layout | None], is_tuple: bool, func: Any, args: Any, _: Any) -> Any:
    mode = private.active_fake_mode() or tensors_in(args)[0].fake_mode  # type: ignore[attr-defined]
    results = tuple([layout and private.fake_empty(mode, *layout) for layout in layouts])
    return results if is_tuple else results[0]
