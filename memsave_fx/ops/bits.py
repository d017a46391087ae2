"""Boolean masks at one bit per element, packed in the order in which they lie in memory.

On a GPU with Triton, each direction is one kernel. Elsewhere it takes a few of torch's own.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices import kernels

# Eight flags, one in each byte of an int64, meet in its top byte when multiplied by this.
_GATHER = 0x0102040810204080
# The way back: copy one byte into all eight, then keep bit i of byte i.
_SPREAD = 0x0101010101010101
_SELECT = 0x8040201008040201 - 2**64


class Strided(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]


def layout_of(dense: Tensor) -> Strided:
    if dense.is_contiguous() and 1 in dense.shape:
        dense = dense.view(-1).view(dense.shape)  # as kernels do, ignore the strides of unit sizes
    return Strided(dense.shape, dense.stride())


def pack(mask: Tensor) -> tuple[Tensor, Strided]:
    """`mask` has dense zeros and ones of a byte each that start a storage. It may be destroyed."""
    if kernels.are_for(mask):
        return kernels.pack_bits(mask), layout_of(mask)
    flags = mask.as_strided((mask.numel(),), (1,))
    if spare := -len(flags) % 8:
        flags = torch.constant_pad_nd(flags, (0, spare))
    words = flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56)
    return words.to(torch.uint8), layout_of(mask)


def pack_nonzero(values: Tensor) -> tuple[Tensor, Strided]:
    """Packs `values != 0`, and leaves `values` as they are."""
    is_packed = values.is_contiguous(memory_format=private.suggest_memory_format(values))
    if kernels.are_for(values) and is_packed:
        return kernels.pack_bits(values), layout_of(values)
    return pack(values.bool())


def unpack(bits: Tensor, layout: Strided, dtype: torch.dtype = torch.uint8) -> Tensor:
    """The mask as zeros and ones. Bytes convert to floats faster than bools do."""
    if kernels.are_for(bits):
        return kernels.unpack_bits(bits, None, *layout, dtype)
    words = bits.long().mul_(_SPREAD).bitwise_and_(_SELECT)
    return words.view(torch.uint8).clamp_max_(1).as_strided(*layout).to(dtype)


def select(bits: Tensor, layout: Strided, values: Tensor) -> Tensor | None:
    """`values` where the mask is set, and zero elsewhere. None if that takes several kernels."""
    if kernels.are_for(values) and (values.shape, values.stride()) == layout:
        return kernels.unpack_bits(bits, values, *layout, values.dtype)
    return None


def in_result_layout(mask: Tensor, grad: Tensor) -> Tensor | None:
    """`mask` in the dtype and layout of `grad * mask`, so that it can take that result.

    None if the layout is a blend of the two, which only the kernel can work out.
    """
    if not any(grad.stride()) or (grad.is_contiguous() and mask.is_contiguous()):
        return mask.to(grad.dtype)
    return torch.empty_like(grad).copy_(mask) if all(grad.stride()) else None
