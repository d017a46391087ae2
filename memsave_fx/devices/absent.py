"""Planning for a GPU that is not here. Fake tensors of the CPU then stand for that card's.

Fake tensors of an absent GPU have no backward pass. So the few ops for which torch would choose a
much leaner kernel there are told to choose one here too.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.ir.device import Device

aten = torch.ops.aten
planned_gpu = ContextVar[Device | None]("planned_gpu", default=None)


def stands_for_gpu(tensor: Tensor) -> bool:
    return planned_gpu.get() is not None and tensor.is_cpu and private.is_fake(tensor)


@contextlib.contextmanager
def planning_for(gpu: Device) -> Iterator[None]:
    token = planned_gpu.set(gpu)
    try:
        with (
            private.scoped_library("aten", "IMPL") as library,
            wrapped(torch.autocast, "__init__", _cuda_as_cpu),
        ):
            with warnings.catch_warnings(action="ignore"):  # that torch's own kernel is replaced
                library.impl("dropout", _dropout, "AutogradCPU")
                library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
            yield
    finally:
        planned_gpu.reset(token)


def _cuda_as_cpu(create: Callable[..., None]) -> Callable[..., None]:
    """Without a GPU, torch would switch off an autocast that is meant for one."""

    def create_for_cpu(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda" and planned_gpu.get() and not torch.cuda.is_available():
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        create(self, device_type, dtype, *args, **kwargs)

    return functools.wraps(create)(create_for_cpu)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps its mask as bytes, and a CPU as floats."""
    if stands_for_gpu(input) and train and 0 < p < 1 and input.numel():
        return torch.native_dropout(input, p, train)[0]
    return private.composite(aten.dropout.default, input, p, train)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """A GPU's fused kernel draws its dropout again in backward, and so keeps no more for it."""
    if stands_for_gpu(args[0]) and args[0].dtype != torch.float64 and len(args) > 4:
        args = *args[:4], 0.0, *args[5:]
    return private.composite(aten.scaled_dot_product_attention.default, *args, **kwargs)
