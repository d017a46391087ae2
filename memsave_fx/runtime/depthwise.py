"""A convolution from one channel to one, such as a blur, with the tile's samples as its channels.

A CPU's kernels vectorise over channels, and so would spend seven lanes of eight on padding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memsave_fx.analysis.cost import wastes_lanes
from memsave_fx.analysis.dataflow import Op


def is_one_channel(op: Op) -> bool:
    is_convolution = op.func is torch.ops.aten.convolution.default
    return is_convolution and not op.argument("transposed") and wastes_lanes(op.inputs[1])


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Takes the arguments of `torch.convolution`."""
    count = len(input)
    channels = _pinned(input).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    weights = weight.expand(count, -1, -1, -1)
    biases = None if bias is None else bias.expand(count)
    output = torch.ops.aten.convolution.default(channels, weights, biases, *geometry[:-1], count)
    return _pinned(output.transpose(0, 1))


def _pinned(tensor: Tensor) -> Tensor:
    """Contiguous even under Inductor, whose loops would be scalar if it fused the transposes."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())
