"""Kernels for a GPU, each in the place of several of torch's usual ones.

Our own are operators, so that traces and tapes see them like any other kernel.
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

_PARTS = 16  # in which a product is made where it cannot be added up at once, to spare memory
_library = torch.library.Library("memsave", "DEF")


def are_for(tensor: Tensor) -> bool:
    """Whether our own kernels can run on it."""
    return stands_for_gpu(tensor) or (tensor.is_cuda and _triton(tensor.device) is not None)


@cache
def _triton(device: torch.device) -> Any:
    """None unless a kernel runs. Triton needs a C compiler, and supports only some cards."""
    try:
        from memsave_fx.devices import triton_kernels

        with private.no_dispatch_modes():
            triton_kernels.pack(
                *(torch.empty(n, dtype=torch.uint8, device=device) for n in (16, 2))
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logging.getLogger("memsave_fx").info("Triton is not used: %r", error)
        return None
    return triton_kernels


def plus_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In place. Products in half precision are summed in float32."""
    if left.element_size() > 2:
        return left @ right if total is None else total.addmm_(left, right)
    if _has_wide_product(left):
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        total = left.new_zeros(len(left), right.size(1), dtype=torch.float32)
    for part, rows in zip(total.chunk(_PARTS), left.chunk(_PARTS), strict=True):
        part.add_(rows @ right)
    return total


def _has_wide_product(half: Tensor) -> bool:
    """Whether cuBLAS gives a product of such tensors in float32."""
    if not (half.is_cuda and torch.cuda.is_available()) or torch.version.hip:
        return stands_for_gpu(half)
    if half.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(half.device) >= (8, 0)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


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
        _triton(values.device).pack(values, packed)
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
        _triton(bits.device).unpack(bits.contiguous(), values, result)
    return result


@_operator("Tensor words")
def digest(words: Tensor) -> Tensor:
    """Some sums that almost any change to these contiguous integers changes."""
    sums = words.new_empty(GPU_FINGERPRINT // 4, dtype=torch.int32)
    if not words.is_meta:
        _triton(words.device).digest(words, sums)
    return sums
