"""Splitting traced ops into those that run before a loop over tiles, in it, and after it.

The search for an axis is a heuristic. What makes a loop right is only this: an op is in the body if
its flow agrees with that of every op in the body that feeds it, and it reads nothing from after.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from memsave_fx.tiling.flow import Axis, Flow, flow_through, takes_statistics
from memsave_fx.trace.cost import CHANNEL_BLOCK
from memsave_fx.trace.dataflow import Op, Operand

Port = tuple[Operand, Axis | None]
"""A tensor that crosses the loop's edge: in tiles, or else whole if in and summed if out."""

BIG = 1 / 8  # of the largest tensor. Smaller ones are as well computed whole.
_MAX_SEEDS = 4
CONVOLUTION = torch.ops.aten.convolution.default


class Tiling(NamedTuple):
    """How a region is tiled. Tiles grow with the input, so that one plan serves many sizes."""

    most: int  # elements in a tile
    least: int
    is_early: bool = False  # whether to take the gradients in the forward pass

    def of(self, largest: int) -> int:
        return min(self.most, max(self.least, largest // 8), max(1, largest // 2))


@dataclass(frozen=True, eq=False)
class Loop:
    before: Sequence[Op]
    body: dict[Op, Flow]
    after: Sequence[Op]
    end: int  # the position of the last node

    @cached_property
    def made(self) -> dict[Operand, Axis | None]:
        pairs = (zip(op.results, flow.results, strict=True) for op, flow in self.body.items())
        return {value: axis for pair in pairs for value, axis in pair}

    @cached_property
    def inputs(self) -> list[Port]:
        pairs = (zip(op.inputs, flow.inputs, strict=True) for op, flow in self.body.items())
        return list(dict.fromkeys(p for pair in pairs for p in pair if p[0] not in self.made))

    @cached_property
    def outputs(self) -> list[Port]:
        return [
            (value, axis)
            for value, axis in self.made.items()
            if value.last_read > self.end or any(op not in self.body for op in value.users)
        ]

    @cached_property
    def inner(self) -> list[Operand]:
        """The storages that never exist whole."""
        whole = {value.root for value, _ in self.outputs}
        return [value for value in self.made if value.base is None and value not in whole]

    @cached_property
    def is_differentiated(self) -> bool:
        return any(value.requires_grad for value, _ in self.outputs)

    @cached_property
    def _axes(self) -> list[tuple[Operand, Axis]]:
        return [(value, axis) for value, axis in (*self.inputs, *self.made.items()) if axis]

    @cached_property
    def row_size(self) -> int:
        """In elements, of the largest tensor."""
        return max(value.numel // len(axis.rows) for value, axis in self._axes)

    @cached_property
    def size(self) -> int:
        return max(value.numel for value, _ in self._axes)

    @cached_property
    def head(self) -> list[Op]:
        """A product that starts the body and comes out whole anyway, with its views; or nothing."""
        first, flow = next(iter(self.body.items()))
        if not first.kernel.name.endswith("mm") or flow.is_sum:
            return []
        chain, outputs = [first], dict(self.outputs)
        while (value := chain[-1].results[0]) not in outputs:
            if len(value.users) != 1 or not value.users[0].is_view:
                return []
            chain.append(value.users[0])
        return chain if len(outputs) > 1 else []

    def tiles(self, size: int) -> list[range]:
        """Tiles of at most `size` elements where one row allows. Every tensor has rows in each."""
        ranges = {axis.rows for _, axis in self._axes}
        starts, stops = [rows.start for rows in ranges], [rows.stop for rows in ranges]
        step = max(1, size // self.row_size)
        cuts = (c for c in range(min(starts), min(stops), step) if c > max(starts))
        return [range(*ends) for ends in pairwise((min(starts), *cuts, max(stops)))]


def largest_size(ops: Sequence[Op]) -> int:
    """The elements of the largest tensor that `ops` make, or that a convolution has to copy."""
    made = (value for op in ops for value in op.results if not value.base)
    copied = (op.inputs[0] for op in ops if op.func is CONVOLUTION)
    return max((value.numel for value in (*made, *copied)), default=0)


def find_loop(ops: Sequence[Op], end: int, size: int, seed: Operand | None = None) -> Loop | None:
    """The loop that spares the most bytes, with tiles of about `size` elements.

    It grows from `seed`, or else from one of the largest tensors that `ops` make.
    """
    values = (value for op in ops for value in op.results if not value.base)
    seeds = [seed] if seed else sorted(values, key=lambda value: -value.numel)
    if seed and seed.op and seed.op.kernel.is_heavy:  # which may allow only a coarse axis
        seeds += [op.results[0] for op in seed.users if op in ops and not op.is_view][:1]

    def worth(loop: Loop) -> float:
        """A few large tiles leave a peak that no plan can lower, so they count for less."""
        return spared(loop, size) * (1 - max(size, loop.row_size) / loop.size) ** 2

    best: Loop | None = None
    for _ in range(_MAX_SEEDS):
        if not seeds:
            break
        first, *seeds = seeds
        loops = (loop for loop in loops_through(ops, end, first) if len(loop.tiles(size)) > 1)
        best = max(filter(None, (best, *loops)), key=worth, default=None)
        done = best.made if best and best.row_size <= 2 * size else ()
        seeds = [v for v in seeds if v.numel >= BIG * first.numel and v not in done]
    return best


def spared(loop: Loop, size: int) -> float:
    """The bytes that need not exist at once, with tiles of `size` elements.

    A convolution that goes by its output's channels reads all its input for each tile. That counts
    against it.
    """
    share = max(size, loop.row_size) / loop.size
    whole = sum(v.nbytes for v in loop.inner) + sum(op.kernel.workspace for op in loop.body)
    convolutions = ((op, flow) for op, flow in loop.body.items() if op.func is CONVOLUTION)
    reread = sum(op.inputs[0].nbytes for op, flow in convolutions if not flow.inputs[0])
    return (whole - 2 * reread / share) * (1 - share)


def loops_through(ops: Sequence[Op], end: int, seed: Operand) -> Iterator[Loop]:
    """One for each dimension of `seed`, or of a shape that it may take; the outermost first."""
    values = (value for op in ops for value in op.results)
    shapes = {seed.shape: None} | {v.shape: None for v in values if v.numel == seed.numel}
    # Along channels, a row is a whole block, so that no tile of a convolution is padded.
    block = CHANNEL_BLOCK if any(op.func is CONVOLUTION for op in ops) else 1
    axes = {
        Axis(dim, range(size // inner), inner=inner).reshaped(shape, seed.shape): None
        for shape in shapes
        for dim, size in enumerate(shape)
        if seed.numel and size > (inner := math.gcd(size, block) if dim == 1 else 1)
    }
    ranked = sorted(filter(None, axes), key=lambda axis: -seed.stride[axis.dim] * axis.inner)
    return filter(None, (_grow(ops, end, seed, axis) for axis in ranked))


def _grow(ops: Sequence[Op], end: int, seed: Operand, axis: Axis) -> Loop | None:
    assert seed.op is not None
    if not (flow := _usable(seed.op, seed, axis, end)):
        return None
    body, big = {seed.op: flow}, BIG * seed.numel
    _push(ops, body, end)
    _pull(ops, body, end, big)
    _prune(ops, body, big)
    # Batch norm can be replayed quickly from its input, so tiles pay only if they spare that too.
    if any(takes_statistics(op) and op.inputs[0].op not in body for op in body):
        return None

    before, after = [], []
    late = {value for op in body for value in op.results}
    for op in (op for op in ops if op not in body):
        if late.isdisjoint(op.inputs):
            before.append(op)
        else:
            after.append(op)
            late.update(op.results)
    loop = Loop(before, {op: body[op] for op in ops if op in body}, after, end)
    # Outputs are put together one by one, so they can share memory neither with each other nor
    # within themselves.
    outputs = [value for value, _ in loop.outputs]
    are_apart = len({value.root for value in outputs}) == len(outputs) > 0
    return loop if are_apart and all(v.stride == v.packed_stride for v in outputs) else None


def _usable(op: Op, value: Operand, axis: Axis, end: int) -> Flow | None:
    flow = flow_through(op, value, axis)
    if flow and not flow.is_sum:
        spoilt = (v for v, found in zip(op.results, flow.results, strict=True) if not found)
        if any(v.users or v.last_read > end for v in spoilt):
            return None
    return flow


def _push(ops: Sequence[Op], body: dict[Op, Flow], end: int) -> None:
    """Adds the ops that can go on from a tile."""
    axes: dict[Operand, Axis | None] = {}  # None: it is not there until the loop is over
    for op in ops:
        fed = [(index, axes[value]) for index, value in enumerate(op.inputs) if value in axes]
        if fed:
            index, axis = fed[0]
            flow = axis and _usable(op, op.inputs[index], axis, end)
            if flow and all(axis and flow.inputs[index] == axis for index, axis in fed):
                body[op] = flow
            else:
                axes.update(dict.fromkeys(op.results))
        if op in body:
            axes.update(zip(op.results, body[op].results, strict=True))


def _pull(ops: Sequence[Op], body: dict[Op, Flow], end: int, big: float) -> None:
    """Adds the ops that make a large tensor which the body, and only the body, reads in tiles."""
    for op in reversed(ops):
        if op in body or not op.results or op.results[0].numel < big:
            continue
        wanted = {
            (value, body[user].inputs[index] if user in body else None)
            for value in op.results
            for user in value.users
            for index, given in enumerate(user.inputs)
            if given is value and user.position <= end
        }
        value, axis = next(iter(wanted), (None, None))
        flow = value and axis and _usable(op, value, axis, end)
        if flow and all(a and flow.results[op.results.index(v)] == a for v, a in wanted):
            body[op] = flow


def _prune(ops: Sequence[Op], body: dict[Op, Flow], big: float) -> None:
    """Takes out the views at either edge, which must stay views, and the small ops at the end.

    The sum of a head's loss stays in, so that the gradient of the loop is known but for a factor.
    """
    has_product = any(op.kernel.is_heavy for op in body)
    for op in ops:
        if op in body and op.is_view and op.inputs[0].op not in body:
            del body[op]
    for op in reversed(ops):
        is_last = not any(user in body for value in op.results for user in value.users)
        result = op.results[0] if op in body and body[op].is_sum and has_product else None
        is_last &= not (result and result.numel == 1 and result.requires_grad)
        if is_last and (op.is_view or all(v.numel < big for v in (*op.inputs, *op.results))):
            body.pop(op, None)
