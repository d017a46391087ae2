"""Max pooling that keeps, for each output, only the winner's place in its window."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops.common import (
    Dropped,
    Sizes,
    applies,
    is_autocast,
    is_plain_backward,
    per_dimension,
)

aten = torch.ops.aten
_KERNELS = {
    2: (aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward),
    3: (aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward),
}


class _Window(NamedTuple):
    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool


def _grid(
    counts: Sequence[int],
    steps: Sequence[int],
    starts: Sequence[int],
    plane: Sequence[int],
    device: torch.device,
) -> Tensor:
    """The flat positions, in an input of size `plane`, of a regular grid of points."""
    positions = torch.zeros((), dtype=torch.int64, device=device)
    for count, step, start, size in zip(counts, steps, starts, plane, strict=True):
        along = torch.arange(start, start + count * step, step, device=device)
        positions = positions.unsqueeze(-1) * size + along
    return positions


def _corners_and_offsets(
    output: Tensor, window: _Window, plane: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """An index of torch's is the corner of a window plus the offset of one place in it."""
    dims, device = len(plane), output.device
    starts = [-padding for padding in window.padding]
    corners = _grid(output.shape[-dims:], window.stride, starts, plane, device)
    return corners, _grid(window.size, window.dilation, [0] * dims, plane, device).flatten()


class _MaxPool(private.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, window: _Window) -> Tensor:
        ctx.set_materialize_grads(False)
        dims = len(window.size)
        ctx.input = Dropped(input)
        ctx.window, ctx.plane = window, input.shape[-dims:]
        ctx.shape, ctx.memory_format = input.shape, private.suggest_memory_format(input)
        output, indices = _KERNELS[dims][0](input, *window)
        corners, offsets = _corners_and_offsets(output, window, ctx.plane)
        last = 0
        for size, dilation, extent in zip(window.size, window.dilation, ctx.plane, strict=True):
            last = last * extent + (size - 1) * dilation
        dtype = torch.uint8 if len(offsets) <= 256 else torch.int16
        places = torch.arange(len(offsets), dtype=dtype, device=input.device)
        place_of_offset = places.new_zeros(last + 1).scatter_(0, offsets, places)
        winners = indices.sub_(corners).clamp_(0, last).as_strided((indices.numel(),), (1,))
        ctx.save_for_backward(place_of_offset.index_select(0, winners))
        ctx.layout = indices.shape, indices.stride()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        corners, offsets = _corners_and_offsets(grad, ctx.window, ctx.plane)
        indices = offsets.index_select(0, ctx.saved_tensors[0].int())
        indices = indices.as_strided(*ctx.layout).add_(corners)
        del corners, offsets
        backward = _KERNELS[len(ctx.plane)][1]
        if not is_plain_backward(grad):
            return backward(grad, ctx.input.substitute(grad), *ctx.window, indices), None
        # The result is laid out like the input, so it can be the substitute too.
        result = torch.empty(
            ctx.shape, dtype=grad.dtype, device=grad.device, memory_format=ctx.memory_format
        )
        return backward.grad_input(grad, result, *ctx.window, indices, grad_input=result), None


def _is_indexable(input: Tensor, window: _Window, dims: int) -> bool:
    return (
        input.dim() in (dims + 1, dims + 2)
        and all(len(sizes) == dims for sizes in window[:4])
        and math.prod(window.size) < 2**15
        # A dilated window can step over so narrow an input, and then it has no winner.
        and all(size >= step for size, step in zip(input.shape[-dims:], window[3], strict=True))
    )


def _max_pool(dims: int, native: Callable[..., Any]) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        size, step, pad, gap = (
            per_dimension(sizes, dims)
            for sizes in (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        )
        window = _Window(size, step or size, pad, gap, ceil_mode)
        if return_indices or not applies(input) or not _is_indexable(input, window, dims):
            return native(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
        if dims == 3 and input.is_cpu and is_autocast(input) and input.dtype != torch.float64:
            input = input.float()  # as autocast does for this one op
        if dims > 1:
            return _MaxPool.apply(input, window)
        row = _Window([1, *size], [1, *window.stride], [0, *pad], [1, *gap], ceil_mode)
        return _MaxPool.apply(input.unsqueeze(-2), row).squeeze(-2)

    return max_pool


max_pool1d = _max_pool(1, F.max_pool1d)
max_pool2d = _max_pool(2, F.max_pool2d)
max_pool3d = _max_pool(3, F.max_pool3d)
