"""Where a fake result lies otherwise in memory than the real one, and so hides later copies."""

from __future__ import annotations

from typing import Any

import torch

from memsave_fx import _torch

aten = torch.ops.aten
_VIEWS = (aten.view.default, _torch.reshape_apart.default)
# On a CPU, the argument whose memory format the first result takes; None for a contiguous one.
_FOLLOWS = {
    aten.native_layer_norm_backward.default: None,
    _torch.log_softmax_backward.default: None,
    aten.native_batch_norm.default: 0,
    aten.native_batch_norm_backward.default: 1,
    aten.native_group_norm.default: 0,
    aten.native_group_norm_backward.default: 1,
}


def with_real_strides(func: Any, args: tuple[Any, ...], result: Any) -> Any:
    """`result`, of `func` on the fake `args`, in the layout that the real kernel gives."""
    first = result[0] if type(result) is tuple and result else result
    if type(first) is not _torch.FakeTensor:
        return result
    if func in _VIEWS and 1 in first.shape and not args[0].is_contiguous():
        # The stride of a size of one decides whether a convolution runs channels-last.
        with _torch.no_dispatch_modes():
            like = torch.empty_strided(args[0].shape, args[0].stride(), device="meta")
            stride = like.view(first.shape).stride()
        return _torch.fake_view(
            first, int(first.storage_offset()), first.shape, stride, first.dtype
        )
    if func in _FOLLOWS and first.fake_device.type == "cpu":
        index = _FOLLOWS[func]
        form = (
            torch.contiguous_format if index is None else _torch.suggest_memory_format(args[index])
        )
        with _torch.no_dispatch_modes():
            stride = torch.empty(first.shape, device="meta", memory_format=form).stride()
        if stride != first.stride():
            first = _torch.fake_empty(
                first.fake_mode, first.shape, stride, first.dtype, first.device
            )
            return (first, *result[1:]) if type(result) is tuple else first
    return result
