"""The Triton code behind `kernels.py`. Element i in memory is bit i % 8 of byte i // 8."""

from __future__ import annotations

from typing import Any

import torch
import triton  # type: ignore
import triton.language as tl  # type: ignore
from torch import Tensor

_BYTES = 512  # of a mask, for each program
_WORDS = 8192  # that a program of `_digest` reads at a time


@triton.jit
def _pack(values, packed, count, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    bit = tl.arange(0, 8)[None, :]
    place = 8 * byte[:, None] + bit
    flags = (tl.load(values + place, place < count, 0) != 0).to(tl.int32)
    tl.store(packed + byte, tl.sum(flags << bit, 1).to(tl.uint8), 8 * byte < count)


@triton.jit
def _unpack(packed, values, result, count, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    bit = tl.arange(0, 8)[None, :]
    place = 8 * byte[:, None] + bit
    flags = (tl.load(packed + byte, 8 * byte < count, 0).to(tl.int32)[:, None] >> bit) & 1
    if values is None:
        found = flags.to(tl.float32)
    else:
        given = tl.load(values + place, place < count)
        found = tl.where(flags != 0, given, tl.zeros_like(given))
    tl.store(result + place, found.to(result.dtype.element_ty), place < count)


@triton.jit
def _digest(words, sums, count, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros((WORDS,), tl.uint32)
    for block in range(tl.program_id(0), (count - 1) // WORDS + 1, tl.num_programs(0)):
        place = tl.cast(block, tl.int64) * WORDS + tl.arange(0, WORDS)
        # Each word is mixed with its place, so that neither a move nor a change to all cancels.
        word = tl.load(words + place, place < count, 0).to(tl.uint32)
        mixed = (word + place.to(tl.uint32) * 0x2545F491) * 0x6C8E9CF5
        mixed = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D  # or two changes of sign could cancel
        total += mixed ^ (mixed >> 13)
    tl.store(sums + tl.program_id(0), tl.sum(total).to(tl.int32))


def _launch(kernel: Any, programs: int, *args: Any, **settings: int) -> None:
    with torch.cuda.device(args[0].get_device()):  # Triton launches on the current one
        kernel[(programs,)](*args, **settings)


def pack(values: Tensor, packed: Tensor) -> None:
    _launch(_pack, -(-packed.numel() // _BYTES), values, packed, values.numel(), _BYTES)


def unpack(packed: Tensor, values: Tensor | None, result: Tensor) -> None:
    _launch(_unpack, -(-packed.numel() // _BYTES), packed, values, result, result.numel(), _BYTES)


def digest(words: Tensor, sums: Tensor) -> None:
    _launch(_digest, sums.numel(), words, sums, words.numel(), _WORDS, num_warps=16)
