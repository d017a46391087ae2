"""Kernels that a tile runs another way, because their own is slow on a CPU. Each is a rule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.trace import Kernel
from memsave_fx.ops.common import is_plain_backward
from memsave_fx.trace.cost import CPU_LANES, wastes_lanes
from memsave_fx.trace.dataflow import Op

aten = torch.ops.aten
_ATTENTION = private.cpu_attention


class Faster(NamedTuple):
    applies: Callable[[Op], bool]
    run: Callable[..., Tensor]  # takes the op, whether its result is unread, and its arguments
    is_compilable: bool  # false if Inductor does better with the kernel itself


def faster_way(op: Op, is_compiled: bool = False) -> Callable[..., Tensor] | None:
    rule = _RULES.get(op.func)
    is_allowed = rule and (rule.is_compilable or not is_compiled)
    return rule.run if rule and is_allowed and rule.applies(op) else None


class _Instead(private.ThreadMode):
    """Lets autograd record a call of `func`, while another `kernel` makes the result."""

    def __init__(self, func: Any, kernel: Callable[..., Any]) -> None:
        super().__init__()
        self._func, self._kernel = func, kernel

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (self._kernel if func is self._func else func)(*args, **(kwargs or {}))


def hollow(op: Op, shape: list[int]) -> _Instead:
    """A mode in which `op` runs no kernel and gives an unset result, for when nobody reads that."""
    dtype, device = op.results[0].dtype, op.results[0].device
    return _Instead(op.func, lambda *_, **__: torch.empty(shape, dtype=dtype, device=device))


def _is_one_channel(op: Op) -> bool:
    return not op.argument("transposed") and wastes_lanes(op.inputs[1])


def _convolve(op: Op, is_unread: bool, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """With the tile's samples as channels. The kernel vectorises over those, eight at a time."""
    count = len(input)
    channels = _pinned(input).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    weights, biases = weight.expand(count, -1, -1, -1), None if bias is None else bias.expand(count)
    shape = [1, count, *op.results[0].shape[2:]]
    with hollow(op, shape) if is_unread else contextlib.nullcontext():
        output = op.func(channels, weights, biases, *rest[:-1], count)
    return _pinned(output.transpose(0, 1))


def _pinned(tensor: Tensor) -> Tensor:
    """Contiguous even under Inductor, whose loops would be scalar if it fused the transposes."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def _pools_one_by_one(op: Op) -> bool:
    input = op.inputs[0]
    is_wide = len(input.shape) == 4 and input.shape[1] >= CPU_LANES
    return input.device.type == "cpu" and is_wide and input.stride[1] > input.stride[3]


def _pool(op: Op, is_unread: bool, *args: Any) -> Any:
    """Channels-last, in which alone the kernel is vectorised."""

    def turned(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        output, indices = op.func(input.contiguous(memory_format=torch.channels_last), *rest)
        return output.contiguous(), indices.contiguous()

    with _Instead(op.func, turned):
        return op.func(*args)


def _is_branchy(op: Op) -> bool:
    (condition, *choices), result = op.inputs, op.results[0]
    is_plain = all(v.dtype == torch.float32 and v.device.type == "cpu" for v in (*choices, result))
    return is_plain and op.records_grad and condition.shape == result.shape


def _bits(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().view(torch.int32)


def _ones_and_zeros(condition: Tensor) -> Tensor:
    return condition.view(torch.uint8).to(torch.int32)


class Where(private.Function):
    """In integer arithmetic, as the kernel branches on each element, which stalls a CPU.

    It moves the very bits, so an infinity or a NaN on the other side does not leak.
    """

    @staticmethod
    def forward(ctx: Any, condition: Tensor, yes: Tensor, no: Tensor, is_unread: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(condition)
        if is_unread:
            return yes.new_empty(condition.shape)
        yes, no = _bits(yes), _bits(no)
        return _ones_and_zeros(condition).mul_(yes ^ no).bitwise_xor_(no).view(torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (condition,) = ctx.saved_tensors
        if not is_plain_backward(grad):
            return None, grad.where(condition, 0), grad.where(~condition, 0), None
        bits = _bits(grad)
        yes = _ones_and_zeros(condition).mul_(bits)
        no = (yes ^ bits).view(torch.float32) if ctx.needs_input_grad[2] else None
        return None, yes.view(torch.float32), no, None


def trims_keys(op: Op) -> bool:
    masks = op.inputs[3:] if op.func is _ATTENTION else []
    return any(mask.shape[-2] > 1 for mask in masks) and not op.argument("is_causal")


def _attend(op: Op, is_unread: bool, *args: Any, attn_mask: Tensor, **rest: Any) -> Any:
    """Only to the keys that some query of the tile may see. The kernel would score them all."""
    query, key, value, *others = args
    if attn_mask.shape[-1] == key.shape[-2] > 1:
        is_seen = attn_mask.amax(list(range(attn_mask.dim() - 1))) != -torch.inf
        # For the analysis, the slice that takes the most memory.
        seen = [1, len(is_seen) - 1] if private.is_fake(is_seen) else is_seen.nonzero()[:, 0]
        keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(1)
        key, value = key[:, :, keys], value[:, :, keys]
        attn_mask = attn_mask[..., keys].contiguous()
    return op.func(query, key, value, *others, attn_mask=attn_mask, **rest)


def with_trimmed_keys(kernel: Kernel) -> Kernel:
    """A mask of pairs is causal or narrower, so tiles score half the keys at most."""
    is_trimmed = kernel.name.startswith(_ATTENTION.overloadpacket.__name__)
    return kernel._replace(flops=kernel.flops // 2) if is_trimmed else kernel


_RULES = {
    _ATTENTION: Faster(trims_keys, _attend, is_compilable=False),
    aten.max_pool2d_with_indices.default: Faster(_pools_one_by_one, _pool, is_compilable=False),
    aten.convolution.default: Faster(_is_one_channel, _convolve, is_compilable=True),
    aten.where.self: Faster(
        _is_branchy, lambda op, is_unread, *args: Where.apply(*args, is_unread), is_compilable=False
    ),
}
