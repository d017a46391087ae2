"""Running traced ops on whole tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx.ir.tensors import tensors_in
from memsave_fx.tiling.rules import VIEWS
from memsave_fx.trace.dataflow import Op, Operand


def call_with(op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
    result = op.func(*args, **kwargs)
    return result.to(op.results[0].dtype) if op.overwrites else result


def call_whole(op: Op, tensors: Mapping[Operand, Tensor]) -> Any:
    args, kwargs = op.filled([tensors[value] for value in op.inputs])
    if op.func in VIEWS:
        return args[0].reshape(op.results[0].shape)  # the layout may not be the traced one
    return call_with(op, args, kwargs)


def run_whole(ops: Sequence[Op], tensors: dict[Operand, Tensor], end: int, later: set[Op]) -> None:
    """Leaves in `tensors` what `later` ops read, and what is read after the position `end`."""
    pending = later | set(ops)
    for op in ops:
        with torch.set_grad_enabled(op.records_grad):
            result = call_whole(op, tensors)
        tensors.update(zip(op.results, tensors_in(result), strict=True))
        del result
        pending.remove(op)
        for value in {*op.inputs, *op.results}:
            if value.last_read <= end and pending.isdisjoint(value.users):
                del tensors[value]
