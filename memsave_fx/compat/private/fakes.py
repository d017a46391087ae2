"""Fake tensors, which have sizes and storages but no values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat.private.missing import found

try:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
except ImportError:
    from memsave_fx.compat.private.missing import Missing

    FakeTensor = Missing  # type: ignore
    FakeTensorMode = Missing  # type: ignore

_META = torch.device("meta")
is_fake = found(lambda: torch._subclasses.fake_tensor.is_fake)
layout_of = Tensor.layout.__get__  # type: ignore[attr-defined]  # a fake tensor's own is slow
NEEDS_VALUES = (
    found(lambda: torch._subclasses.fake_tensor.DataDependentOutputException),
    found(lambda: torch._subclasses.fake_tensor.DynamicOutputShapeException),
    found(lambda: torch._subclasses.fake_tensor.UnsupportedOperatorException),
)
"""What a fake tensor raises for an op that cannot run without real values."""


def new_fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # ours is quicker, and torch's holds on to storages among arguments
    return mode


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def mark_as_parameter(fake: Any) -> None:
    fake._is_param = True


def is_plain_fake(fake: Any) -> bool:
    return layout_of(fake) is torch.strided and not (fake.is_nested or fake.is_conj())


def fake_layout(kind: Any, fake: Any) -> Any:
    return tuple.__new__(kind, (fake.shape, fake.stride(), fake.dtype, fake.fake_device))


def _wrap(mode: Any, meta: Tensor, device: torch.device) -> Any:
    """`FakeTensor(mode, meta, device)` takes five times as long as copying a blank one's state."""
    blanks = vars(mode).setdefault("_memsave_blanks", {})
    if device not in blanks:
        blanks[device] = {**vars(FakeTensor(mode, meta, device)), "fake_mode": None}
    fake: Any = torch.Tensor._make_subclass(
        FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
    )
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(blanks[device], fake_mode=mode)
    return fake


def fake_empty(mode: Any, shape: Any, stride: Any, dtype: Any, device: Any) -> FakeTensor:
    """`torch.empty_strided` in `mode`, without its Python dispatch."""
    with torch._C._DisableTorchDispatch():
        return _wrap(mode, torch.empty_strided(shape, stride, dtype=dtype, device=_META), device)


def _meta_view(base: Tensor, offset: Any, shape: Any, stride: Any, dtype: Any) -> Tensor:
    meta = torch.empty(0, dtype=dtype, device=_META)
    return meta.set_(base.untyped_storage(), offset, shape, stride)


def fake_view(base: Any, offset: int, shape: Any, stride: Any, dtype: Any) -> FakeTensor:
    with torch._C._DisableTorchDispatch():
        return _wrap(
            base.fake_mode, _meta_view(base, offset, shape, stride, dtype), base.fake_device
        )


def run_on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func`, with a meta tensor on the storage of the fake tensor that is its first argument."""
    fake = args[0]
    with torch._C._DisableTorchDispatch():
        meta = _meta_view(fake, fake.storage_offset(), fake.shape, fake.stride(), fake.dtype)
        return func(meta, *args[1:], **kwargs)
