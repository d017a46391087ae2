"""Our own kernels for a GPU, each in the place of several of torch's.

They are operators, so that traces and tapes see them like any other kernel.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.absent import stands_for_gpu
from memsave_fx.ir.guards import GPU_FINGERPRINT

_library = torch.library.Library("memsave", "DEF")


def are_for(tensor: Tensor) -> bool:
    """Whether these kernels can run on it."""
    return stands_for_gpu(tensor) or (tensor.is_cuda and _triton() is not None)


@cache
def _triton() -> Any:
    """None unless a kernel runs. Triton needs a C compiler, and supports only some cards."""
    try:
        from memsave_fx.devices import triton_kernels

        with private.no_dispatch_modes():
            triton_kernels.pack(
                *(torch.empty(n, dtype=torch.uint8, device="cuda") for n in (16, 2))
            )
    except Exception as error:
        logging.getLogger("memsave_fx").info("Triton is not used: %r", error)
        return None
    return triton_kernels


def _operator(schema: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def define(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = _library.define(f"{function.__name__}({schema}) -> Tensor")
        for key in ("CUDA", "Meta"):
            _library.impl(name, function, key)
        return getattr(torch.ops.memsave, name).default

    return define


@_operator("Tensor values")
def pack_bits(values: Tensor) -> Tensor:
    """One bit for each element that is not zero. `values` must have no gaps."""
    packed = values.new_empty(-(-values.numel() // 8), dtype=torch.uint8)
    if not values.is_meta:
        _triton().pack(values, packed)
    return packed


@_operator("Tensor bits, Tensor? values, int[] size, int[] stride, ScalarType dtype")
def unpack_bits(
    bits: Tensor,
    values: Tensor | None,
    size: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Zero where a bit is not set. Elsewhere it has `values`, of that very layout, or else one."""
    result = bits.new_empty_strided(size, stride, dtype=dtype)
    if not bits.is_meta:
        _triton().unpack(bits, values, result)
    return result


@_operator("Tensor words")
def digest(words: Tensor) -> Tensor:
    """Some sums that almost any change to these contiguous integers changes."""
    sums = words.new_empty(GPU_FINGERPRINT // 4, dtype=torch.int32)
    if not words.is_meta:
        _triton().digest(words, sums)
    return sums
