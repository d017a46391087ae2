"""Average pooling, padding and real FFTs, whose backward needs only the shape of the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout
from memsave_fx.ops.common import Dropped, Sizes, applies, per_dimension

aten = torch.ops.aten


class _ShapeOnly(private.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, output_of: Callable[[Tensor], Tensor], kernel: Any, args: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        output = output_of(input)
        # Autocast runs some of these ops in float32. Autograd casts the gradient back.
        ctx.input = Dropped(input, output.dtype)
        ctx.kernel, ctx.args = kernel, args
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = ctx.kernel(grad, ctx.input.substitute(grad), *ctx.args)
        return grad, None, None, None


def _avg_pool(dims: int, native: Callable[..., Tensor], kernel: Any) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        steps = () if stride is None else stride
        window = (per_dimension(sizes, dims) for sizes in (kernel_size, steps, padding))
        args = (*window, ceil_mode, count_include_pad, divisor_override)
        if not applies(input):
            return native(input, *args)
        return _ShapeOnly.apply(input, lambda x: native(x, *args), kernel, args)

    return avg_pool


avg_pool2d = _avg_pool(2, F.avg_pool2d, aten.avg_pool2d_backward)
avg_pool3d = _avg_pool(3, F.avg_pool3d, aten.avg_pool3d_backward)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    size, step, pad = (per_dimension(n, 1) for n in (kernel_size, stride or kernel_size, padding))
    if not applies(input) or input.dim() not in (2, 3):
        return F.avg_pool1d(input, size, step, pad, ceil_mode, count_include_pad)
    row = input.unsqueeze(-2)
    pooled = avg_pool2d(row, [1, *size], [1, *step], [0, *pad], ceil_mode, count_include_pad)
    return pooled.squeeze(-2)


def _adaptive_avg_pool(dims: int, native: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        wanted = per_dimension(output_size, dims)
        if applies(input) and input.dim() > dims == len(wanted):
            plane = zip(wanted, input.shape[-dims:], strict=True)
            # To one element torch takes a mean, which keeps nothing and rounds differently.
            if any((size if want is None else want) != 1 for want, size in plane):
                kernel = private.ADAPTIVE_AVG_POOL_BACKWARD[dims]
                return _ShapeOnly.apply(input, lambda x: native(x, output_size), kernel, ())
        return native(input, output_size)

    return adaptive_avg_pool


adaptive_avg_pool2d = _adaptive_avg_pool(2, F.adaptive_avg_pool2d)
adaptive_avg_pool3d = _adaptive_avg_pool(3, F.adaptive_avg_pool3d)


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    if not applies(input) or input.dim() not in (2, 3):
        return F.adaptive_avg_pool1d(input, per_dimension(output_size, 1))
    row = input.unsqueeze(-2)
    return adaptive_avg_pool2d(row, [1, *per_dimension(output_size, 1)]).squeeze(-2)


_PAD_KERNELS = {
    (mode, 2 * dims): getattr(aten, f"{name}_pad{dims}d_backward")
    for mode, name in (("reflect", "reflection"), ("replicate", "replication"))
    for dims in (1, 2, 3)
}


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    kernel = _PAD_KERNELS.get((mode, len(pad)))
    # In deterministic mode torch may replicate by indexing, whose backward is another kernel.
    if kernel is None or not applies(input) or torch.are_deterministic_algorithms_enabled():
        return F.pad(input, pad, mode, value)
    return _ShapeOnly.apply(input, lambda x: F.pad(x, pad, mode, value), kernel, (list(pad),))


def _real_fft(native: Callable[..., Tensor], input: Tensor, *args: Any) -> Tensor:
    if not applies(input) or private.why_hooks_are_forbidden() is not None:
        return native(input, *args)
    with torch.autograd.graph.saved_tensors_hooks(Layout.of, _of_shape):
        return native(input, *args)


def _of_shape(layout: Layout) -> Tensor:
    return torch.zeros((), dtype=layout.dtype, device=layout.device).expand(layout.shape)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return _real_fft(torch.fft.rfft, input, n, dim, norm)


def rfft2(input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Tensor:
    return _real_fft(torch.fft.rfft2, input, s, dim, norm)


def rfftn(input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
    return _real_fft(torch.fft.rfftn, input, s, dim, norm)
