"""For each kind of kernel, the dimensions of its inputs that lead to each of its results'."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from memsave_fx.ops.common import per_dimension
from memsave_fx.tiling.axis import Window
from memsave_fx.trace.cost import wastes_lanes
from memsave_fx.trace.dataflow import Op, Operand

aten = torch.ops.aten

_INDEXES = (torch.int32, torch.int64)
_SMALL_SUM = 1 / 64  # of its factors. Each tile adds to all of a product that is such a sum.


class Link(NamedTuple):
    """A flow, by dimensions alone."""

    inputs: Sequence[int | None]
    results: Sequence[int | None]
    is_sum: bool = False
    window: Window | None = None


Links = Callable[[Op], Iterable[Link]]


# Rows that go straight through


def _aligned(value: Operand, result: Operand, dim: int) -> int | None:
    """The dimension of `value` that broadcasting lines up with `dim`, unless it is stretched."""
    own = dim + len(value.shape) - len(result.shape)
    return own if own >= 0 and value.shape[own] == result.shape[dim] else None


def broadcast(op: Op) -> Iterator[Link]:
    result = op.results[0]
    for dim in range(len(result.shape)):
        yield Link([_aligned(value, result, dim) for value in op.inputs], [dim] * len(op.results))


def repeat(op: Op) -> Iterator[Link]:
    """Along the dimensions that it leaves, and those in which it repeats one element."""
    source, result = op.inputs[0], op.results[0]
    sizes = [1] * (len(result.shape) - len(source.shape)) + [*source.shape]
    return (link for dim, link in enumerate(broadcast(op)) if sizes[dim] in (1, result.shape[dim]))


def _of_first(op: Op, dims: Iterable[int]) -> Iterator[Link]:
    """`dims` of the first input go straight through. Any other input is a weight."""
    for dim in dims:
        results = [dim if len(v.shape) > dim and v.numel else None for v in op.results]
        yield Link([dim] + [None] * (len(op.inputs) - 1), results)


def leading(mixed: Callable[[Op], int]) -> Links:
    """An op that mixes only its last few dimensions."""
    return lambda op: _of_first(op, range(len(op.inputs[0].shape) - mixed(op)))


def named_dims(op: Op) -> set[int]:
    rank, given = len(op.inputs[0].shape), op.argument("dim")
    given = op.argument("dims") if given is None else given
    dims = [given] if isinstance(given, int) else given or range(rank)
    return {dim % rank for dim in dims} if rank else set()


def along(op: Op) -> Iterator[Link]:
    """An op that mixes, splits or removes only the dimensions that it is given."""
    first, named = op.inputs[0], named_dims(op)
    removes = len(op.results[0].shape) < len(first.shape)
    for dim, size in enumerate(first.shape):
        if dim not in named and all(v.shape[dim : dim + 1] == (size,) for v in op.inputs):
            kept = dim - removes * sum(other < dim for other in named)
            yield Link([dim] * len(op.inputs), [kept] * len(op.results))


def total(op: Op) -> Iterator[Link]:
    yield from along(op)
    if op.results[0].dtype.itemsize >= 4:
        yield from (Link([dim], [None], is_sum=True) for dim in named_dims(op))


def stack(op: Op) -> Iterator[Link]:
    new = op.argument("dim") % len(op.results[0].shape)
    for dim in range(len(op.inputs[0].shape)):
        yield Link([dim] * len(op.inputs), [dim + (dim >= new)])


def permute(op: Op) -> Iterator[Link]:
    order = list(range(len(op.inputs[0].shape)))
    if op.packet is aten.permute:
        order = [order[dim] for dim in op.argument("dims")]
    elif order:
        a, b = (0, -1) if op.packet is aten.t else op.args[1:3]
        order[a], order[b] = order[b], order[a]
    return (Link([old], [new]) for new, old in enumerate(order))


def complex_parts(op: Op) -> Iterator[Link]:
    """From complex numbers to pairs of real ones, or back."""
    rank = min(len(op.inputs[0].shape), len(op.results[0].shape))
    return _of_first(op, range(rank))


def batch(op: Op) -> Iterator[Link]:
    return _of_first(op, () if op.argument("training") else (0,))


def batch_norm(op: Op) -> Iterator[Link]:
    rank = len(op.inputs[0].shape)
    if not op.argument("training"):
        yield from _of_first(op, (0, *range(2, rank)))
    elif rank > 2:
        yield Link([1] + [0] * (len(op.inputs) - 1), [1, 0, 0])


def nll_loss(op: Op) -> Iterator[Link]:
    if op.argument("reduction") == 0:
        for dim in range(len(op.inputs[1].shape)):
            yield Link([dim + (dim > 0), dim, None][: len(op.inputs)], [dim, None])


# Pairs of rows


def product(op: Op) -> Iterator[Link]:
    """A matrix product, perhaps batched, perhaps added to its first input."""
    result, rank = op.results[0], len(op.results[0].shape)
    for dim in range(rank):
        added = [_aligned(value, result, dim) for value in op.inputs[:-2]]
        left, right = (None if dim == rank - last else dim for last in (1, 2))
        yield Link([*added, left, right], [dim])
    is_small = result.numel <= _SMALL_SUM * min(value.numel for value in op.inputs)
    if len(op.inputs) == 2 and is_small and result.dtype.itemsize >= 4:
        yield Link([rank - 1, rank - 2], [None], is_sum=True)


def distances(op: Op) -> Iterator[Link]:
    """From each row of one matrix to each row of another."""
    result, rank = op.results[0], len(op.results[0].shape)
    yield from list(broadcast(op))[:-2]
    rows, columns = (len(value.shape) - 2 for value in op.inputs)
    yield Link([rows, None], [rank - 2])
    yield Link([None, columns], [len(result.shape) - 1])


def attention(op: Op) -> Iterator[Link]:
    """Along the batch, along the heads unless they share keys, and along unordered queries."""
    query, key, _, *masks = op.inputs
    for dim in range(3):
        if (dim == 2 and op.argument("is_causal")) or (
            dim < 2 and key.shape[dim] != query.shape[dim]
        ):
            continue
        own = None if dim == 2 else dim
        inputs = [dim, own, own, *(_aligned(mask, query, dim) for mask in masks)]
        yield Link(inputs, [dim] + [None] * (len(op.results) - 1))


# Rows that indices pick


def embedding(op: Op) -> Iterator[Link]:
    if not op.argument("scale_grad_by_freq") and not op.argument("sparse"):
        yield from (Link([None, dim], [dim]) for dim in range(len(op.inputs[1].shape)))


def index(op: Op) -> Iterator[Link]:
    """`x[:, rows]`, by tensors of integers that stand side by side."""
    places = [dim for dim, index in enumerate(op.args[1]) if index is not None]
    (source, *indices), result = op.inputs, op.results[0]
    if places[-1] - places[0] >= len(places) or any(i.dtype not in _INDEXES for i in indices):
        return
    first, rank = places[0], max(len(index.shape) for index in indices)
    for dim, size in enumerate(result.shape):
        if not first <= dim < first + rank:
            own = dim if dim < first else dim + len(source.shape) - len(result.shape)
            yield Link([own] + [None] * len(indices), [dim])
            continue
        dims = ((index.shape, dim - first - rank + len(index.shape)) for index in indices)
        yield Link([None, *(d if d >= 0 and s[d] == size else None for s, d in dims)], [dim])


def index_select(op: Op) -> Iterator[Link]:
    for dim in range(len(op.inputs[0].shape)) if op.inputs[1].shape else ():
        yield Link([None, 0] if dim in named_dims(op) else [dim, None], [dim])


def gather(op: Op) -> Iterator[Link]:
    if not op.argument("sparse_grad"):
        yield from along(op)
        if op.inputs[1].shape:
            yield from (Link([None, dim], [dim]) for dim in named_dims(op))


def _starts_from_zero(op: Op) -> bool:
    """Whether the tiles' own sums into the first input of `op` add up to its result."""
    maker = op.inputs[0].op
    is_zero = maker is not None and (
        maker.packet in (aten.zeros, aten.zeros_like)
        or (maker.packet is aten.full and not maker.argument("fill_value"))
    )
    return is_zero and op.results[0].dtype.itemsize >= 4 and all(v.shape for v in op.inputs)


def scatter_add(op: Op) -> Iterator[Link]:
    yield from along(op)
    if _starts_from_zero(op) and op.inputs[1].shape == op.inputs[2].shape:
        yield from (Link([None, dim, dim], [None], is_sum=True) for dim in named_dims(op))


def index_add(op: Op) -> Iterator[Link]:
    for dim in range(len(op.inputs[0].shape)):
        if dim not in named_dims(op):
            yield Link([dim, None, dim], [dim])
        elif _starts_from_zero(op):
            yield Link([None, 0, dim], [None], is_sum=True)


def index_put(op: Op) -> Iterator[Link]:
    if len(op.args[1]) == 1 == len(op.inputs) - 2 and op.argument("accumulate"):
        target, index, values = op.inputs
        is_by_row = index.dtype in _INDEXES and values.shape == (*index.shape, *target.shape[1:])
        if is_by_row and _starts_from_zero(op):
            yield Link([None, 0, 0], [None], is_sum=True)


# Windows


def _sliding(op: Op, windows: Sequence[Window | None]) -> Iterator[Link]:
    """`windows` are for the last dimensions, with None for one in which the op does not slide."""
    weights, others = [None] * (len(op.inputs) - 1), [None] * (len(op.results) - 1)
    for dim, window in enumerate(windows, len(op.inputs[0].shape) - len(windows)):
        if window:
            is_straight = window == Window() and op.inputs[0].shape[dim] == op.results[0].shape[dim]
            yield Link([dim, *weights], [dim, *others], window=None if is_straight else window)


def _spatial(count: int, windows: Callable[[Op, int], Sequence[Window | None]]) -> Links:
    """An op that slides along its last `count` dimensions, and mixes no others."""
    return lambda op: (*leading(lambda _: count)(op), *_sliding(op, windows(op, count)))


def _sizes(op: Op, name: str, count: int, default: Sequence[int] = (1,)) -> list[int]:
    return per_dimension(op.argument(name) or default, count)


def convolution(op: Op) -> Iterator[Link]:
    """Along the batch and in space.

    Also along its channels, if it is depthwise or its input is small enough for every tile to read.
    """
    input, *weights = op.inputs
    yield from _of_first(op, (0,))
    if wastes_lanes(weights[0]):  # whose faster way takes the batch for its channels
        return
    sizes, windows = weights[0].shape[2:], list[Window | None]()
    names = ("stride", "padding", "dilation", "output_padding")
    for size, *numbers in zip(sizes, *(_sizes(op, n, len(sizes)) for n in names), strict=True):
        step, pad, gap, extra = numbers
        reach = gap * (size - 1) + 1
        if op.argument("transposed"):
            windows.append(Window(gain=step, margin=max(0, reach - step - pad) + extra))
        else:
            windows.append(Window(step, margin=math.ceil(pad / step)) if pad < reach else None)
    yield from _sliding(op, windows)
    result, groups = op.results[0], op.argument("groups")
    if op.argument("transposed"):
        return
    if groups == input.shape[1] == result.shape[1]:
        yield Link([1] + [0] * len(weights), [1])
    elif groups == 1 and 2 * input.numel <= result.numel:
        yield Link([None] + [0] * len(weights), [1])


def pool(count: int) -> Links:
    def windows(op: Op, count: int) -> list[Window]:
        steps = _sizes(op, "stride", count, op.argument("kernel_size"))
        pairs = zip(steps, _sizes(op, "padding", count, (0,)), strict=True)
        overhang = op.argument("ceil_mode")
        # Twice the padding, so that no tile is smaller than the kernel.
        return [Window(s, margin=math.ceil((2 * p + overhang * (s - 1)) / s)) for s, p in pairs]

    return _spatial(count, windows)


def pad(op: Op) -> Iterator[Link]:
    """Its margins are wide enough that each tile has the rows to reflect."""
    sizes = op.argument("pad") or op.argument("padding") or ()
    is_reflected = op.packet.__name__.startswith("reflection")
    ends = [(abs(a), abs(b)) for a, b in zip(sizes[::2], sizes[1::2], strict=True)][::-1]
    yield from leading(lambda _: len(ends))(op)
    yield from _sliding(op, [Window(margin=a + b + is_reflected * max(a, b)) for a, b in ends])


def upsampling(count: int, reach: int) -> Links:
    """`reach` is how many neighbours on either side it mixes in.

    It slides only by powers of two. With other factors, the places that it reads round otherwise.
    """

    def windows(op: Op, count: int) -> Iterator[Window | None]:
        names = ["scales"] if count == 1 else [f"scales_{name}" for name in "dhw"[-count:]]
        sizes = op.inputs[0].shape[-count:], op.results[0].shape[-count:]
        for name, old, new in zip(names, *sizes, strict=True):
            factor, rest = divmod(new, old)
            is_even = not rest and factor.bit_count() == 1 and op.argument(name) in (None, factor)
            is_sliding = is_even and not op.argument("align_corners")
            yield Window(gain=factor, margin=reach * factor) if is_sliding else None

    return _spatial(count, lambda op, count: [*windows(op, count)])


def shuffle(op: Op) -> Iterator[Link]:
    """Pixels that come out of the channels, or go into them."""
    step, gain = (op.argument(f"{way}scale_factor") or 1 for way in ("down", "up"))
    yield from leading(lambda _: 3)(op)
    yield from _sliding(op, [Window(step, gain)] * 2)


def sliced(op: Op) -> Iterator[Link]:
    yield from along(op)
    for dim in named_dims(op):
        size = op.inputs[0].shape[dim]
        rows = range(size)[op.argument("start") : op.argument("end") : op.argument("step")]
        if len(rows) > 1:
            window = Window(rows.step, skipped=(rows[0], size - 1 - rows[-1]))
            yield Link([dim], [dim], window=None if len(rows) == size else window)
