"""The bytes, operations and workspace of a kernel, from its sizes alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from memsave_fx.compat import private
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.trace import Kernel
from memsave_fx.trace.traits import Trait, draws, traits_of

CPU_LANES = 8
CHANNEL_BLOCK = 16  # a convolution may pad its channels to blocks of so many
_CPU_ATTENTION = 2  # times slower than a large product, for its small blocks and its softmax
_HEAVY_FLOPS_PER_BYTE = 100  # for one whose operations torch cannot count
_HALF = (torch.float16, torch.bfloat16)

aten = torch.ops.aten
adjustments = ContextVar[tuple[Callable[[Kernel], Kernel], ...]]("adjustments", default=())


@contextlib.contextmanager
def adjusted(change: Callable[[Kernel], Kernel]) -> Iterator[None]:
    """Lets code that skips work on fake tensors say what the kernels in the block stand for."""
    token = adjustments.set((change, *adjustments.get()))
    try:
        yield
    finally:
        adjustments.reset(token)


def _nbytes(tensors: Iterable[Tensor]) -> int:
    """The bytes that a pass over `tensors` touches."""
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
        if t.layout == torch.strided and not t.is_nested
    )


def _is_read_in_place(kernel: str, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    is_one_number = not tensor.is_nested and not any(tensor.stride())  # as the gradient of a sum is
    return tensor.is_contiguous() or (is_one_number and kernel in ("add", "sub", "mul", "div"))


def describe_kernel(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, signature: Any = None
) -> Kernel:
    name, traits = func.__name__.partition(".")[0], traits_of(func)
    if traits & (Trait.VIEW | Trait.UNSET):
        return Kernel(name)
    # A strided copy, by which a replay's result is sampled, reads only what it writes.
    tensors = list(tensors_in((result if func is aten.as_strided_copy.default else args, result)))
    named = [value for name, value in kwargs.items() if name != "out"]  # which is the result
    moved = max(1, _nbytes((*tensors, *tensors_in(named))))
    if Trait.KNOWN not in traits:
        return Kernel(str(func), moved, is_heavy=True)
    if Trait.FFT in traits:  # it takes about one pass for each dimension
        moved *= len(args[1])
    is_heavy = Trait.HEAVY in traits
    # An elementwise kernel needs no workspace unless it casts, or copies a strided operand.
    is_plain = torch.Tag.pointwise in func.tags and len({t.dtype for t in tensors}) == 1
    is_plain = is_plain and all(_is_read_in_place(name, tensor) for tensor in tensors)
    return Kernel(
        name,
        moved,
        _flops(func, args, kwargs, result, moved) if is_heavy else 0,
        is_heavy,
        draws(func, args, kwargs),
        any(tensor.dtype in _HALF for tensor in tensors),
        _workspace(func, args, result),
        None if is_plain else signature,
    )


def wastes_lanes(weight: Any) -> bool:
    """Whether a convolution is from one channel to one, where the kernel vectorises over them."""
    is_vectorised = weight.device.type == "cpu" and weight.dtype == torch.float32
    return is_vectorised and len(weight.shape) == 4 and weight.shape[:2] == (1, 1)


def channel_padding(nbytes: int, channels: int) -> int:
    """The bytes that a tensor gains when a convolution pads its channels to whole blocks."""
    return nbytes * (-channels % CHANNEL_BLOCK) // max(1, channels)


def _flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any, moved: int) -> int:
    if func is aten.convolution.default:
        return _convolution_flops(args[0] if args[6] else result, args[1])
    if func is aten.convolution_backward.default:  # for which torch's count ignores the groups
        return sum(args[10][:2]) * _convolution_flops(args[1] if args[7] else args[0], args[2])
    if Trait.ATTENTION in traits_of(func):  # torch 2.11's count refuses grouped queries
        is_backward = "backward" in func.__name__
        query, key = args[is_backward : is_backward + 2]
        count = (10 if is_backward else 4) * query.numel() * key.size(-2)
        return count * (_CPU_ATTENTION if query.is_cpu else 1)
    if "grouped_mm" in func.__name__:  # each row meets one of the groups
        return 2 * args[0].numel() * args[1].size(-1)
    if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):  # in any dtype, or in place
        left, right = tensors_in(args)[-2:]
        return 2 * left.numel() * right.size(1)
    if count := flop_registry.get(func.overloadpacket):
        return count(*args, **kwargs, out_val=result)
    return moved * _HEAVY_FLOPS_PER_BYTE


def _convolution_flops(places: Tensor, weight: Tensor) -> int:
    """`places` is the output, or the input of a transposed convolution."""
    count = 2 * places.numel() * math.prod(weight.shape[1:])
    return count * (CPU_LANES if wastes_lanes(weight) else 1)


def _workspace(func: Any, args: tuple[Any, ...], result: Any) -> int:
    """A guess, for when no probe has run. Convolutions copy their operands to another layout."""
    if func is aten.convolution.default:
        output, (input, weight) = result, args[:2]
    elif func is aten.convolution_backward.default:
        output, input, weight = args[:3]
    elif func is aten.gelu_backward.default and result.is_cpu:
        return result.nbytes if args[1].is_contiguous() and not args[0].is_contiguous() else 0
    else:
        return 0
    x, y, w = (_nbytes([tensor]) for tensor in (input, output, weight))
    if input.is_cpu and private.suggest_memory_format(input) != torch.contiguous_format:
        return 2 * w
    if func is aten.convolution.default:
        return w + max(x, y)
    is_strided, is_dilated = args[4][0] > 1, args[6][0] > 1
    return (4 * w if is_dilated and input.is_cpu else w) + x + (max(x, y) if is_strided else y)
