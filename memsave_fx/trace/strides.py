"""Where a fake result has other strides, another size or another device than the real one."""

from __future__ import annotations

from typing import Any

import torch

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout
from memsave_fx.trace.traits import named_arguments

aten = torch.ops.aten
_RECURRENT = (aten.mkldnn_rnn_layer.default, private.cudnn_rnn)
# On a CPU their one number lies on the storage of all the elements' losses, and keeps that alive.
_REDUCED_IN_PLACE = {
    *(aten.mse_loss.default, aten.smooth_l1_loss.default),
    *(aten.soft_margin_loss.default, aten.binary_cross_entropy.default),
}
# On a CPU, the argument whose memory format the first result takes; None for a contiguous one.
_FOLLOWS = {
    aten.native_layer_norm_backward.default: None,
    private.log_softmax_backward.default: None,
    aten.native_batch_norm.default: 0,
    aten.native_batch_norm_backward.default: 1,
    aten.native_group_norm.default: 0,
    aten.native_group_norm_backward.default: 1,
}


def with_real_strides(func: Any, args: tuple[Any, ...], result: Any) -> Any:
    """`result`, of `func` on the fake `args`, in the layout that the real kernel gives."""
    first = result[0] if type(result) is tuple and result else result
    if type(first) is not private.FakeTensor:
        return result
    if func in _RECURRENT:
        size, device = _recurrent_workspace(func, args, first), first.fake_device
        workspace = private.fake_empty(first.fake_mode, (size,), (1,), torch.uint8, device)
        return (*result[:3], workspace, *result[4:])
    if func is private.efficient_attention:  # whose backward reads the seed on the host
        scalar = (), (), torch.int64, torch.device("cpu")
        return (*result[:2], *(private.fake_empty(first.fake_mode, *scalar) for _ in range(2)))
    if func in _REDUCED_IN_PLACE and first.fake_device.type == "cpu" and not first.dim():
        size = torch.broadcast_shapes(args[0].shape, args[1].shape).numel()
        layout = (max(1, size),), (1,), first.dtype, first.fake_device
        return private.fake_view(
            private.fake_empty(first.fake_mode, *layout), 0, (), (), first.dtype
        )
    if func in _FOLLOWS and first.fake_device.type == "cpu":
        index = _FOLLOWS[func]
        form = torch.contiguous_format
        if index is not None:
            form = private.suggest_memory_format(args[index])
        with private.no_dispatch_modes():
            stride = torch.empty(first.shape, device="meta", memory_format=form).stride()
        if stride != first.stride():
            first = private.fake_empty(first.fake_mode, *Layout.of(first)._replace(stride=stride))
            return (first, *result[1:]) if type(result) is tuple else first
    return result


def _recurrent_workspace(func: Any, args: tuple[Any, ...], output: torch.Tensor) -> int:
    """A bound on the bytes that the kernel saves, for which a fake tensor has none.

    The factors are fitted to oneDNN's LSTM in float32, which pads its rows and adds a time step.
    """
    given = named_arguments(func, args, {})
    input, hidden = args[0], given["hidden_size"]
    rows = input.shape[:-1].numel() + given["hx_" if "hx_" in given else "hx"].size(-2)
    layers = given["num_layers"] * (1 + given["bidirectional"]) if "hx" in given else 1
    row = 36 * (hidden + 32) + 24 * (max(hidden, input.size(-1), output.size(-1)) + 32)
    return layers * (rows * row * max(1, input.element_size() // 4) + 2**15)
