"""Boolean masks at one bit per element, packed in the order in which they lie in memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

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
    """Packs `mask`, dense zeros and ones of a byte each that start a storage, and destroys it."""
    flags = mask.as_strided((mask.numel(),), (1,))
    if spare := -len(flags) % 8:
        flags = torch.constant_pad_nd(flags, (0, spare))
    words = flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56)
    return words.to(torch.uint8), layout_of(mask)


def unpack(bits: Tensor, layout: Strided) -> Tensor:
    """The mask as uint8 zeros and ones, which convert to floats faster than bools do."""
    words = bits.long().mul_(_SPREAD).bitwise_and_(_SELECT)
    return words.view(torch.uint8).clamp_max_(1).as_strided(*layout)


def in_result_layout(mask: Tensor, grad: Tensor) -> Tensor | None:
    """`mask` in the dtype and layout of `grad * mask`, so that it can take that result.

    None if the layout is a blend of the two, which only the kernel can work out.
    """
    if not any(grad.stride()) or (grad.is_contiguous() and mask.is_contiguous()):
        return mask.to(grad.dtype)
    return torch.empty_like(grad).copy_(mask) if all(grad.stride()) else None
