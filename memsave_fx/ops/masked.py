"""Activations whose backward needs one bit per element: did the gradient pass here?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops import bits
from memsave_fx.ops.common import Anchor, applies, is_plain_backward

aten = torch.ops.aten


@dataclass(frozen=True)
class _Activation:
    """How to run one activation from a mask.

    The backward is eager's own kernel, `kernel(grad, mask, *args)`, given a mask of zeros and ones
    in place of the saved tensor. Multiplying by the mask would be wrong for a gradient of inf.
    """

    forward: Callable[[Tensor], Tensor]
    passes: Callable[[Tensor], Tensor] | None  # of the input; None for where the output is not zero
    kernel: Any
    args: tuple[Any, ...]
    has_second_derivative: bool = True  # a zero one, where eager gives that and not None


class _Bitmask(private.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, activation: _Activation) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.anchor = activation, Anchor(input)
        if activation.passes is None:
            output = activation.forward(input)
            packed, ctx.layout = bits.pack_nonzero(output)
        else:
            packed, ctx.layout = bits.pack(activation.passes(input))
            output = activation.forward(input)
        if output is input:
            ctx.mark_dirty(input)
        ctx.save_for_backward(packed)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        kernel, args = ctx.activation.kernel, ctx.activation.args
        (packed,), is_plain = ctx.saved_tensors, is_plain_backward(grad)
        is_selection = is_plain and kernel is not aten.leaky_relu_backward
        if is_selection and (selected := bits.select(packed, ctx.layout, grad)) is not None:
            return selected, None
        mask = bits.unpack(packed, ctx.layout)
        if is_plain:
            # The result takes the layout of the saved tensor, but in hardtanh that of the gradient.
            follows_grad = kernel is aten.hardtanh_backward
            result = bits.in_result_layout(mask, grad) if follows_grad else mask.to(grad.dtype)
            if result is not None:
                return kernel.grad_input(grad, result, *args, grad_input=result), None
        mask = mask.to(grad.dtype)
        if ctx.activation.has_second_derivative:
            mask = ctx.anchor.tie(mask)
        return kernel(grad, mask, *args), None


def relu_bitmask(input: Tensor, inplace: bool = False) -> Tensor:
    forward = partial(F.relu, inplace=inplace)
    if not applies(input, inplace=inplace):
        return forward(input)
    # The output is zero exactly where the gradient stops, and NaN, which passes it, is true.
    relu = _Activation(forward, None, aten.threshold_backward, (0,))
    return _Bitmask.apply(input, relu)


def leaky_relu_bitmask(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor:
    forward = partial(F.leaky_relu, negative_slope=negative_slope, inplace=inplace)
    if not applies(input, inplace=inplace) or (inplace and negative_slope < 0):
        return forward(input)
    args = (negative_slope, False)
    leaky_relu = _Activation(forward, lambda x: x > 0, aten.leaky_relu_backward, args)
    return _Bitmask.apply(input, leaky_relu)


def _has_nan_on_cpu(input: Tensor) -> bool:
    """No mask can match eager there: whether a NaN passes depends on the gradient's layout."""
    return input.is_cpu and not private.is_fake(input) and bool(input.detach().amax().isnan())


def hardtanh_bitmask(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    forward = partial(F.hardtanh, min_val=min_val, max_val=max_val, inplace=inplace)
    if not applies(input, inplace=inplace) or _has_nan_on_cpu(input):
        return forward(input)

    def passes(x: Tensor) -> Tensor:
        # The kernel itself says, as it rounds the bounds in its own way.
        return aten.hardtanh_backward(x.new_ones(()).expand_as(x), x, min_val, max_val).bool()

    return _Bitmask.apply(input, _Activation(forward, passes, aten.hardtanh_backward, (0, 2)))


def relu6_bitmask(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh_bitmask(input, 0.0, 6.0, inplace)


def _clamp_passes_ties() -> bool:
    """Whether the gradient passes at a bound, on which releases of torch differ."""
    with torch.inference_mode(False), torch.enable_grad():
        tie = torch.ones((), device="cpu", requires_grad=True)
        backward: Any = tie.clamp(min=1.0).grad_fn
        return bool(backward(tie))


_ABOVE, _BELOW = (torch.ge, torch.le) if _clamp_passes_ties() else (torch.gt, torch.lt)


def clamp_bitmask(input: Tensor, min: Any = None, max: Any = None, inplace: bool = False) -> Tensor:
    def forward(x: Tensor) -> Tensor:
        return x.clamp_(min, max) if inplace else x.clamp(min, max)

    tests = [(test, bound) for test, bound in ((_ABOVE, min), (_BELOW, max)) if bound is not None]
    numbers = bool(tests) and all(isinstance(bound, int | float) for _, bound in tests)
    if not numbers or not applies(input, inplace=inplace):
        return forward(input)

    def passes(x: Tensor) -> Tensor:
        mask, *others = (test(x, bound) for test, bound in tests)
        return mask.logical_and_(*others) if others else mask

    clamp = _Activation(forward, passes, aten.threshold_backward, (0,), has_second_derivative=False)
    return _Bitmask.apply(input, clamp)
