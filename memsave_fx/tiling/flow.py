"""How a dimension flows through each kernel: which rows of its results need which of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.trace.cost import wastes_lanes
from memsave_fx.trace.dataflow import Op, Operand
from memsave_fx.trace.lowering import ELEMENTWISE_LOSSES
from memsave_fx.trace.traits import Trait, traits_of

aten = torch.ops.aten

VIEWS = {aten.view.default, private.reshape_apart.default, private.reshape_alias}
RESHAPES = VIEWS | {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim}
RESHAPES.add(aten.squeeze.dims)
_INDEXES = (torch.int32, torch.int64)


class Axis(NamedTuple):
    """Where the rows lie in a tensor: its dimension `dim` has the size `outer * rows * inner`."""

    dim: int
    rows: range  # which of the loop's rows it has; a slice leaves some out
    outer: int = 1
    inner: int = 1

    def within(self, tile: range) -> range:
        """The tensor's own indices of the rows of `tile`."""
        first, stop = max(tile.start, self.rows.start), min(tile.stop, self.rows.stop)
        return range(first - self.rows.start, stop - self.rows.start)

    def shape(self, whole: Sequence[int], tile: range) -> list[int]:
        size = self.outer * len(self.within(tile)) * self.inner
        return [*whole[: self.dim], size, *whole[self.dim + 1 :]]

    def view(self, whole: Tensor, tile: range) -> Tensor:
        """The part of `whole` in `tile`, with the three factors as dimensions if need be."""
        own = self.within(tile)
        if self.outer == 1:
            return whole.narrow(self.dim, own.start * self.inner, len(own) * self.inner)
        factors = whole.unflatten(self.dim, (self.outer, len(self.rows), self.inner))
        return factors.narrow(self.dim + 1, own.start, len(own))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Axis | None:
        """The same rows after a reshape, unless it spreads them over two dimensions."""
        step = self.inner * math.prod(old[self.dim + 1 :])
        for dim, size in enumerate(new):
            inner, rest = divmod(step, math.prod(new[dim + 1 :]))
            if inner and not rest and size % (inner * len(self.rows)) == 0:
                return Axis(dim, self.rows, size // (inner * len(self.rows)), inner)
        return None


class Flow(NamedTuple):
    """How an op runs on one tile. An input with no axis is read whole by every tile."""

    inputs: tuple[Axis | None, ...]
    results: tuple[Axis | None, ...]  # one with no axis is of no use, unless the op sums
    is_sum: bool = False  # whether the result is the sum of those of the tiles


class _Link(NamedTuple):
    """A flow, by dimensions alone."""

    inputs: Sequence[int | None]
    results: Sequence[int | None]
    is_sum: bool = False


def has_rule(op: Op) -> bool:
    return op.is_movable and (op.func in RESHAPES or any(_links(op)))


def takes_statistics(op: Op) -> bool:
    """Whether it is a batch norm that mixes all that is in one channel."""
    return op.func is aten.native_batch_norm.default and op.argument("training")


def flow_through(op: Op, value: Operand, axis: Axis) -> Flow | None:
    """How `op` runs on a tile if `value`, one of its inputs or results, is split along `axis`."""
    if not op.is_movable or not all(v.numel for v in (*op.inputs, op.results[0])):
        return None
    operands = [*op.inputs, *op.results]
    if op.func in RESHAPES:
        first, second = (axis.reshaped(value.shape, other.shape) for other in operands)
        return first and second and Flow((first,), (second,))
    for link in _links(op):
        if [*link.inputs, *link.results][operands.index(value)] == axis.dim:
            inputs, results = (
                tuple(None if dim is None else axis._replace(dim=dim) for dim in dims)
                for dims in link[:2]
            )
            return Flow(inputs, results, link.is_sum)
    if op.func is aten.slice.Tensor and value is op.inputs[0]:
        rows = axis.rows[op.argument("start") : op.argument("end") : op.argument("step")]
        if axis.outer == axis.inner == rows.step == 1 and len(rows) > 1:
            return Flow((axis,), (axis._replace(rows=rows),))
    return None


def _links(op: Op) -> Iterable[_Link]:
    if Trait.ELEMENTWISE in traits_of(op.func):
        return _broadcast(op)
    rule = _RULES.get(op.func.overloadpacket)
    return rule(op) if rule else ()


def _aligned(value: Operand, result: Operand, dim: int) -> int | None:
    """The dimension of `value` that broadcasting lines up with `dim`, unless it is stretched."""
    own = dim + len(value.shape) - len(result.shape)
    return own if own >= 0 and value.shape[own] == result.shape[dim] else None


def _broadcast(op: Op) -> Iterator[_Link]:
    result = op.results[0]
    for dim in range(len(result.shape)):
        yield _Link([_aligned(value, result, dim) for value in op.inputs], [dim] * len(op.results))


def _of_first(op: Op, dims: Iterable[int]) -> Iterator[_Link]:
    """`dims` of the first input go straight through. Any other input is a weight."""
    for dim in dims:
        results = [dim if len(v.shape) > dim and v.numel else None for v in op.results]
        yield _Link([dim] + [None] * (len(op.inputs) - 1), results)


def _named_dims(op: Op) -> set[int]:
    rank, given = len(op.inputs[0].shape), op.argument("dim")
    given = op.argument("dims") if given is None else given
    dims = [given] if isinstance(given, int) else given or range(rank)
    return {dim % rank for dim in dims} if rank else set()


def _along(op: Op) -> Iterator[_Link]:
    """An op that mixes, splits or removes only the dimensions that it is given."""
    first, named = op.inputs[0], _named_dims(op)
    removes = len(op.results[0].shape) < len(first.shape)
    for dim, size in enumerate(first.shape):
        if dim not in named and all(v.shape[dim : dim + 1] == (size,) for v in op.inputs):
            kept = dim - removes * sum(other < dim for other in named)
            yield _Link([dim] * len(op.inputs), [kept] * len(op.results))


def _sum(op: Op) -> Iterator[_Link]:
    yield from _along(op)
    if op.results[0].dtype.itemsize >= 4:
        yield from (_Link([dim], [None], is_sum=True) for dim in _named_dims(op))


def _stack(op: Op) -> Iterator[_Link]:
    new = op.argument("dim") % len(op.results[0].shape)
    for dim in range(len(op.inputs[0].shape)):
        yield _Link([dim] * len(op.inputs), [dim + (dim >= new)])


def _permute(op: Op) -> Iterator[_Link]:
    order = list(range(len(op.inputs[0].shape)))
    if op.func.overloadpacket is aten.permute:
        order = [order[dim] for dim in op.argument("dims")]
    elif order:
        a, b = (0, -1) if op.func is aten.t.default else op.args[1:3]
        order[a], order[b] = order[b], order[a]
    return (_Link([old], [new]) for new, old in enumerate(order))


def _product(op: Op) -> Iterator[_Link]:
    """A matrix product, perhaps batched, perhaps added to its first input."""
    result, rank = op.results[0], len(op.results[0].shape)
    for dim in range(rank):
        added = [_aligned(value, result, dim) for value in op.inputs[:-2]]
        left, right = (None if dim == rank - last else dim for last in (1, 2))
        yield _Link([*added, left, right], [dim])


def _leading(mixed: Callable[[Op], int]) -> Callable[[Op], Iterator[_Link]]:
    """An op that mixes only its last few dimensions."""
    return lambda op: _of_first(op, range(len(op.inputs[0].shape) - mixed(op)))


def _batched(op: Op) -> Iterator[_Link]:
    return _of_first(op, () if op.argument("training") else (0,))


def _batch_norm(op: Op) -> Iterator[_Link]:
    yield from _batched(op)
    if takes_statistics(op) and len(op.inputs[0].shape) > 2:
        yield _Link([1] + [0] * (len(op.inputs) - 1), [1, 0, 0])


def _convolution(op: Op) -> Iterator[_Link]:
    """Along the batch, and along each dimension in which it looks at one element at a time.

    Also along its channels, if it is depthwise or its input is small enough for every tile to read.
    """
    sizes = op.inputs[1].shape[2:]
    steps, pads = ((op.argument(name) * len(sizes)) for name in ("stride", "padding"))
    same = (d for d, size in enumerate(sizes) if (size, steps[d], pads[d]) == (1, 1, 0))
    is_usual = not op.argument("transposed") and not wastes_lanes(op.inputs[1])
    yield from _of_first(op, (0, *(dim + 2 for dim in same if is_usual)))
    input, *weights = op.inputs
    result, groups = op.results[0], op.argument("groups")
    if is_usual and groups == input.shape[1] == result.shape[1]:
        yield _Link([1] + [0] * len(weights), [1])
    elif is_usual and groups == 1 and 2 * input.numel <= result.numel:
        yield _Link([None] + [0] * len(weights), [1])


def _nll_loss(op: Op) -> Iterator[_Link]:
    if op.argument("reduction") == 0:
        for dim in range(len(op.inputs[1].shape)):
            yield _Link([dim + (dim > 0), dim, None][: len(op.inputs)], [dim, None])


def _embedding(op: Op) -> Iterator[_Link]:
    if not op.argument("scale_grad_by_freq") and not op.argument("sparse"):
        yield from (_Link([None, dim], [dim]) for dim in range(len(op.inputs[1].shape)))


def _indexed(op: Op) -> Iterator[_Link]:
    """`x[:, rows]`, by tensors of integers that stand side by side."""
    places = [dim for dim, index in enumerate(op.args[1]) if index is not None]
    (source, *indices), result = op.inputs, op.results[0]
    if places[-1] - places[0] >= len(places) or any(i.dtype not in _INDEXES for i in indices):
        return
    first, rank = places[0], max(len(index.shape) for index in indices)
    for dim, size in enumerate(result.shape):
        if not first <= dim < first + rank:
            own = dim if dim < first else dim + len(source.shape) - len(result.shape)
            yield _Link([own] + [None] * len(indices), [dim])
            continue
        dims = ((index.shape, dim - first - rank + len(index.shape)) for index in indices)
        yield _Link([None, *(d if d >= 0 and s[d] == size else None for s, d in dims)], [dim])


def _selected(op: Op) -> Iterator[_Link]:
    for dim in range(len(op.inputs[0].shape)) if op.inputs[1].shape else ():
        yield _Link([None, 0] if dim in _named_dims(op) else [dim, None], [dim])


def _gather(op: Op) -> Iterator[_Link]:
    yield from _along(op)
    if op.inputs[1].shape and not op.argument("sparse_grad"):
        yield from (_Link([None, dim], [dim]) for dim in _named_dims(op))


def _starts_from_zero(op: Op) -> bool:
    """Whether the tiles' own sums into the first input of `op` add up to its result."""
    maker = op.inputs[0].op
    packet = maker and maker.func.overloadpacket
    is_zero = packet in (aten.zeros, aten.zeros_like) or (
        packet is aten.full and not maker.argument("fill_value")  # type: ignore[union-attr]
    )
    return is_zero and op.results[0].dtype.itemsize >= 4 and all(v.shape for v in op.inputs)


def _scatter_add(op: Op) -> Iterator[_Link]:
    yield from _along(op)
    if _starts_from_zero(op) and op.inputs[1].shape == op.inputs[2].shape:
        yield from (_Link([None, dim, dim], [None], is_sum=True) for dim in _named_dims(op))


def _index_add(op: Op) -> Iterator[_Link]:
    for dim in range(len(op.inputs[0].shape)):
        if dim not in _named_dims(op):
            yield _Link([dim, None, dim], [dim])
        elif _starts_from_zero(op):
            yield _Link([None, 0, dim], [None], is_sum=True)


def _index_put(op: Op) -> Iterator[_Link]:
    if len(op.args[1]) == 1 == len(op.inputs) - 2 and op.argument("accumulate"):
        target, index, values = op.inputs
        is_by_row = index.dtype in _INDEXES and values.shape == (*index.shape, *target.shape[1:])
        if is_by_row and _starts_from_zero(op):
            yield _Link([None, 0, 0], [None], is_sum=True)


def _each(names: str, rule: Callable[[Op], Iterable[_Link]]) -> dict[Any, Any]:
    return {getattr(aten, name): rule for name in names.split()}


_RULES = {
    **dict.fromkeys(ELEMENTWISE_LOSSES, _broadcast),  # which a trace has only unreduced
    **_each("expand", _broadcast),
    **_each("permute transpose t", _permute),
    **_each("slice select split split_with_sizes unbind cat flip glu scatter", _along),
    **_each("index", _indexed),
    **_each("index_select", _selected),
    **_each("gather", _gather),
    **_each("scatter_add", _scatter_add),
    **_each("index_add", _index_add),
    **_each("index_put", _index_put),
    **_each("_softmax _safe_softmax _log_softmax logsumexp cumsum topk", _along),
    **_each("amax amin max min argmax argmin any all var std var_mean", _along),
    **_each("linalg_vector_norm", _along),
    **_each("sum", _sum),
    **_each("stack", _stack),
    **_each("mm addmm bmm baddbmm", _product),
    **_each("convolution", _convolution),
    **_each("native_group_norm cudnn_batch_norm", _batched),
    **_each("native_batch_norm", _batch_norm),
    **_each("native_layer_norm", _leading(lambda op: len(op.argument("normalized_shape")))),
    **_each("constant_pad_nd", _leading(lambda op: len(op.argument("pad")) // 2)),
    **_each("max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d", _leading(lambda _: 2)),
    **_each("max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d", _leading(lambda _: 3)),
    **_each("reflection_pad2d replication_pad2d", _leading(lambda _: 2)),
    **_each("upsample_nearest2d upsample_bilinear2d upsample_bicubic2d", _leading(lambda _: 2)),
    **_each("nll_loss_forward nll_loss2d_forward", _nll_loss),
    **_each("embedding", _embedding),
}
