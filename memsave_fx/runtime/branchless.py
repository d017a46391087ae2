"""`where` in integer arithmetic. Its own kernel branches on each element, which stalls a CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memsave_fx.analysis.dataflow import Op
from memsave_fx.compat import private
from memsave_fx.ops.common import is_plain_backward


def is_branchy(op: Op) -> bool:
    if op.func is not torch.ops.aten.where.self:
        return False
    (condition, *choices), result = op.inputs, op.results[0]
    is_plain = all(v.dtype == torch.float32 and v.device.type == "cpu" for v in (*choices, result))
    return is_plain and op.records_grad and condition.shape == result.shape


def _bits(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().view(torch.int32)


def _ones_and_zeros(condition: Tensor) -> Tensor:
    return condition.view(torch.uint8).to(torch.int32)


class Where(private.Function):
    """Moves the very bits, so an infinity or a NaN on the other side does not leak."""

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
