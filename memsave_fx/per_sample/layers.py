"""The layers whose weights are large: they run on the one weight and write each sample's gradient.

Left to `vmap`, each would copy its weight for every sample, and build the gradients a second time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from memsave_fx.compat import modes, private
from memsave_fx.errors import MemsaveError
from memsave_fx.ir import source
from memsave_fx.ops.common import Sizes, autocast
from memsave_fx.ops.conv import Geometry, is_valid_padding, with_geometry
from memsave_fx.per_sample.conv import add_weight_grads
from memsave_fx.per_sample.rows import Rows, add_product


class Layers(TorchFunctionMode):
    """Takes over the calls that are given one of `weights`; without `rows`, it only watches."""

    def __init__(
        self, model: nn.Module, weights: dict[str, Tensor], rows: Rows | None, algorithm: str
    ) -> None:
        super().__init__()
        self._model = model
        self._rows, self._algorithm = rows, algorithm
        self._names = {id(weight): name for name, weight in weights.items()}
        self._level = private.transform_level()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.batch_norm, torch.batch_norm, torch.batch_norm_stats):
            if func is torch.batch_norm_stats or kwargs.get("training", any(args[5:6])):
                raise self._mixes_samples()
        elif func in _LAYERS:
            sink = self._sink(args[1] if len(args) > 1 else kwargs.get("weight"))
            if func is F.embedding:
                return _embedding(sink, *args, **kwargs)
            if sink and (output := _LAYERS[func](sink, *args, **kwargs)) is not None:
                return output
        return func(*args, **kwargs)

    def _sink(self, weight: Any) -> _Sink | None:
        name = self._names.get(id(weight))
        if name and self._rows and private.transform_level() == self._level:
            return None if weight.is_complex() else _Sink(self._rows, name, self._algorithm)
        return None

    def _mixes_samples(self) -> MemsaveError:
        called = (private.called_module(frame) for frame in source.frames(sys._getframe()))
        layer = next((module for module in called if module is not None), None)
        path = next((path for path, module in self._model.named_modules() if module is layer), "")
        return MemsaveError(
            f"The batch norm in `{path or type(self._model).__name__}` uses the statistics of the "
            "batch, so no sample has a gradient of its own. Call `.eval()` on it, if it has "
            "running statistics, or replace it with GroupNorm or LayerNorm."
        )


class _Sink:
    """The rows of one weight."""

    def __init__(self, rows: Rows, name: str, algorithm: str) -> None:
        self.open, self.zeroed = partial(rows.open, name), partial(rows.zeroed, name)
        self.algorithm = algorithm


class _AllSamples(private.Function):
    """Steps out of `vmap`, to call `function` on tensors that have the samples first."""

    @staticmethod
    def forward(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
        raise AssertionError("a weight is always batched, so `vmap` is called instead")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Torch asks for this even of a function that is never differentiated."""

    @staticmethod
    def vmap(info: Any, dims: Any, function: Any, *tensors: Any) -> tuple[Tensor, int]:
        def samples_first(tensor: Tensor | None, dim: int | None) -> Tensor | None:
            if tensor is None:
                return None
            shape = info.batch_size, *tensor.shape
            return tensor.expand(shape) if dim is None else tensor.movedim(dim, 0)

        return function(*map(samples_first, tensors, dims[1:])), 0


class _Affine(private.Function):
    """A convolution with `geometry`, or else a linear layer. All samples have the same weights."""

    @staticmethod
    def forward(
        ctx: Any, sink: _Sink, geometry: Geometry | None, input: Tensor, weights: Tensor, bias: Any
    ) -> Tensor:
        weight = weights[0].to(input.dtype)
        bias = None if bias is None else bias[0].to(input.dtype)
        ctx.save_for_backward(input, weight)
        ctx.sink, ctx.geometry, ctx.samples = sink, geometry, len(weights)
        if geometry is None:
            return F.linear(input, weight, bias)
        return torch.convolution(input, weight, bias, *geometry)

    @staticmethod
    @modes.no_autocast()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), geometry = ctx.saved_tensors, ctx.geometry
        inputs, grads = (tensor.unflatten(0, (ctx.samples, -1)) for tensor in (input, grad))
        rows, is_blank = ctx.sink.open()
        if geometry is None:
            add_product(rows, is_blank, grads.mT, inputs)
        else:
            add_weight_grads(rows, is_blank, inputs, grads, geometry, ctx.sink.algorithm)
        for_input = for_bias = None
        if ctx.needs_input_grad[2] and geometry is None:
            for_input = grad.mm(weight)
        elif ctx.needs_input_grad[2]:
            backward, wanted = torch.ops.aten.convolution_backward, (True, False, False)
            for_input = backward(grad, input, weight, None, *geometry, wanted)[0]
        if ctx.needs_input_grad[4]:
            for_bias = grads.sum((1, *range(3, grads.dim())))
        return None, None, for_input, None, for_bias


def _affine(
    sink: _Sink, geometry: Geometry | None, input: Tensor, weights: Tensor, bias: Tensor | None
) -> Tensor:
    """`input` may have any number of dimensions between its samples and its channels."""
    lead, spatial = input.dim() - weights.dim() + 2, weights.dim() - 3
    is_shared = bias is None or len(bias) == 1 or bias.stride(0) == 0
    merged = autocast(input).flatten(0, lead - 1)
    output = _Affine.apply(sink, geometry, merged, weights, bias if is_shared else None)
    if bias is not None and not is_shared:
        each = bias.to(output.dtype).view(len(bias), 1, -1, *[1] * spatial)
        output = (output.unflatten(0, (len(bias), -1)) + each).flatten(0, 1)
    # Not a view, which autograd would have to copy if the next op works in place.
    return private.reshape_apart(output, (*input.shape[:lead], *output.shape[1:]))


def _linear(sink: _Sink, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
    has_odd_bias = bias is not None and bias.shape != weight.shape[:1]
    if weight.dim() != 2 or not input.numel() or has_odd_bias:
        return None
    return _AllSamples.apply(partial(_affine, sink, None), input, weight, bias)


def _conv(
    sink: _Sink,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes | None = None,
) -> Tensor | None:
    is_valid = weight.dim() - input.dim() in (0, 1) and is_valid_padding(padding, stride)
    if not is_valid or not input.numel():
        return None  # torch has the better error
    sizes = stride, padding, dilation
    input, geometry = with_geometry(input, weight, sizes, groups, output_padding)
    return _AllSamples.apply(partial(_affine, sink, geometry), input, weight, bias)


def _conv_transpose(
    sink: _Sink,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor | None:
    return _conv(sink, input, weight, bias, stride, padding, dilation, groups, output_padding)


class _Embedding(private.Function):
    @staticmethod
    def forward(ctx: Any, sink: _Sink, indices: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.sink = sink
        return F.embedding(indices, weights[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        rows = ctx.sink.zeroed()
        samples, words, width = rows.shape
        indices = ctx.saved_tensors[0].reshape(samples, -1)
        grad = grad.reshape(-1, width).to(rows.dtype)
        starts = torch.arange(0, samples * words, words, device=indices.device)
        rows.view(-1, width).index_add_(0, (indices + starts[:, None]).flatten(), grad)
        return None, None, None


def _embedding(
    sink: _Sink | None,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if sink and max_norm is None and not scale_grad_by_freq:
        output = _AllSamples.apply(partial(_Embedding.apply, sink), input, weight)
    else:
        own = weight if max_norm is None else weight.clone()  # which is rescaled in place
        output = F.embedding(input, own, None, max_norm, norm_type, scale_grad_by_freq)
    if padding_idx is None:
        return output
    # Under `vmap`, torch would leave out the padding of the first sample only.
    return torch.where((input == padding_idx % len(weight))[..., None], output.detach(), output)


_LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _conv),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _conv_transpose),
}
