"""Splitting traced ops into those that run before a loop over tiles, in it, and after it.

The search for an axis is a heuristic. What makes a loop right is only this: an op is in the body if
its flow agrees with that of every op in the body that feeds it, and it reads nothing from after.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from memsave_fx.tiling.axis import Axis, Flow
from memsave_fx.tiling.loop import BIG, Loop
from memsave_fx.tiling.rules import flow_through, takes_statistics
from memsave_fx.trace.cost import CHANNEL_BLOCK
from memsave_fx.trace.dataflow import Op, Operand

_MAX_SEEDS = 4
# A loop takes in further windows until its halo is such a share of its rows. Each is tried.
_MOST_HALOS = (1, 1 / 32, -1)
CONVOLUTION = torch.ops.aten.convolution.default
_PICKS = (torch.ops.aten.index_select.default, torch.ops.aten.index.Tensor)
_CACHE_LINE = 16  # elements


def largest_size(ops: Sequence[Op]) -> int:
    """The elements of the largest tensor that `ops` make, or that a convolution has to copy."""
    made = (value for op in ops for value in op.results if not value.base)
    copied = (op.inputs[0] for op in ops if op.func is CONVOLUTION)
    return max((value.numel for value in (*made, *copied)), default=0)


def find_loop(
    ops: Sequence[Op], end: int, size: int, seed: Operand | None = None, is_stretch: bool = False
) -> Loop | None:
    """The loop that spares the most bytes, with tiles of about `size` elements.

    It grows from `seed`, or else from one of the largest tensors that `ops` make.
    """
    values = (value for op in ops for value in op.results if not value.base)
    seeds = [seed] if seed else sorted(values, key=lambda value: -value.numel)
    if seed and seed.op and seed.op.kernel.is_heavy:  # which may allow only a coarse axis
        seeds += [op.results[0] for op in seed.users if op in ops and not op.is_view][:1]

    def worth(loop: Loop) -> float:
        """A few large tiles leave a peak that no plan can lower, and halos are made twice."""
        work = 1 + loop.halo / loop.step(size)
        return spared(loop, size) * ((1 - loop.share(size)) / work) ** 2 * _density(loop, size)

    best: Loop | None = None
    for _ in range(_MAX_SEEDS):
        if not seeds:
            break
        first, *seeds = seeds
        found = loops_through(ops, end, first, is_stretch)
        loops = (loop for loop in found if loop.step(size) < loop.rows)
        best = max(filter(None, (best, *loops)), key=worth, default=None)
        done = best.made if best and best.row_size <= 2 * size else ()
        seeds = [v for v in seeds if v.numel >= BIG * first.numel and v not in done]
    return best


def _density(loop: Loop, size: int) -> float:
    """The share of each cache line that a tile uses of the rows that it picks by their indices."""
    picked = ((op.inputs[0], flow.inputs[0]) for op, flow in loop.body.items() if op.func in _PICKS)
    runs = (loop.step(size) * axis.inner * rows.stride[axis.dim] for rows, axis in picked if axis)
    return min((min(1, run / _CACHE_LINE) for run in runs if run), default=1)


def spared(loop: Loop, size: int) -> float:
    """The bytes that need not exist at once, with tiles of `size` elements.

    A layer that goes by its output's channels reads all its input for each tile. That counts
    against it.
    """
    share = loop.share(size)
    whole = sum(v.nbytes for v in loop.inner) + sum(op.kernel.workspace for op in loop.body)
    reread = 0
    for op, flow in loop.body.items():
        if op.func is CONVOLUTION and not flow.inputs[0]:
            reread += op.inputs[0].nbytes
        elif op.kernel.name.endswith("mm") and not flow.inputs[-2]:
            reread += op.inputs[-2].nbytes * (2 * op.inputs[-2].numel > op.results[0].numel)
    return (whole - 2 * reread / share) * (1 - share)


def loops_through(
    ops: Sequence[Op], end: int, seed: Operand, is_stretch: bool = False
) -> Iterator[Loop]:
    """Those along each dimension of `seed`, or of a shape that it may take; the outermost first."""
    values = (value for op in ops for value in op.results)
    shapes = {seed.shape: None} | {v.shape: None for v in values if v.numel == seed.numel}
    # Along channels, a row is a whole block, so that no tile of a convolution is padded.
    block = CHANNEL_BLOCK if any(op.func is CONVOLUTION for op in ops) else 1
    axes = {
        Axis(dim, size // inner, inner=inner).reshaped(shape, seed.shape): None
        for shape in shapes
        for dim, size in enumerate(shape)
        if seed.numel and size > (inner := math.gcd(size, block) if dim == 1 else 1)
    }
    for axis in sorted(filter(None, axes), key=lambda axis: -seed.stride[axis.dim] * axis.inner):
        taken = math.inf
        for most in (halo for halo in _MOST_HALOS if halo < taken):
            growth = _Growth(ops, end, most)
            if loop := growth.loop(seed, axis, is_stretch):
                yield loop
            taken = growth.halo() if any(flow.window for flow in growth.body.values()) else -1


def _passed_on(loop: Loop | None) -> float:
    return sum(value.nbytes for value, _ in loop.outputs) if loop else math.inf


@dataclass
class _Growth:
    """The body of one loop, as it grows from a seed."""

    ops: Sequence[Op]
    end: int
    most_halo: float
    body: dict[Op, Flow] = field(default_factory=dict)

    def loop(self, seed: Operand, axis: Axis, is_stretch: bool) -> Loop | None:
        assert seed.op is not None
        if not (flow := self._usable(seed.op, seed, axis)):
            return None
        self.body[seed.op] = flow
        self._push()
        self._pull(0 if is_stretch else BIG * seed.numel)
        if not is_stretch:
            self._prune(BIG * seed.numel, keeps_loss=True)
            return self._finished()
        grown = dict(self.body)
        self._prune(BIG * seed.numel, keeps_loss=False)
        loop = self._finished()
        if _passed_on(loop) < BIG * seed.nbytes:
            return loop
        # Small ops at the end may be a recurrence, which reads a large tensor one step at a time.
        # Without them that tensor would come out whole.
        self.body = grown
        self._prune(0, keeps_loss=False)
        longer = self._finished()
        return longer if 2 * _passed_on(longer) < _passed_on(loop) else loop

    def _finished(self) -> Loop | None:
        ops, body = self.ops, self.body
        # Batch norm is replayed quickly from its input, so tiles pay only if they spare that too.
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
        loop = Loop(before, {op: body[op] for op in ops if op in body}, after, self.end)
        # Outputs are put together one by one, so they can share memory neither with each other nor
        # within themselves.
        outputs = [value for value, _ in loop.outputs]
        are_apart = len({value.root for value in outputs}) == len(outputs) > 0
        return loop if are_apart and all(v.stride == v.packed_stride for v in outputs) else None

    def _usable(self, op: Op, value: Operand, axis: Axis) -> Flow | None:
        flow = flow_through(op, value, axis)
        if flow and not flow.is_sum:
            spoilt = (v for v, found in zip(op.results, flow.results, strict=True) if not found)
            if any(v.users or v.last_read > self.end for v in spoilt):
                return None
        return None if flow and flow.window and self.halo() > self.most_halo else flow

    def halo(self) -> float:
        """About what share of all rows the windows so far add to a tile."""
        return sum(flow.halo for flow in self.body.values())

    def _push(self) -> None:
        """Adds the ops that can go on from a tile."""
        axes: dict[Operand, Axis | None] = {}  # None: it is not there until the loop is over
        for op in self.ops:
            fed = [(index, axes[value]) for index, value in enumerate(op.inputs) if value in axes]
            if fed:
                index, axis = fed[0]
                flow = axis and self._usable(op, op.inputs[index], axis)
                if flow and all(axis and flow.inputs[index] == axis for index, axis in fed):
                    self.body[op] = flow
                else:
                    axes.update(dict.fromkeys(op.results))
            if op in self.body:
                axes.update(zip(op.results, self.body[op].results, strict=True))

    def _pull(self, big: float) -> None:
        """Adds the ops that make a large tensor which only the body reads, and in tiles."""
        body = self.body
        for op in reversed(self.ops):
            whole = op.inputs[:1] if op.is_view and len(op.results) > 1 else op.results  # a split's
            if op in body or not whole or whole[0].numel < big:
                continue
            wanted = {
                (value, body[user].inputs[index] if user in body else None)
                for value in op.results
                for user in value.users
                for index, given in enumerate(user.inputs)
                if given is value and user.position <= self.end
            }
            value, axis = next(iter(wanted), (None, None))
            flow = value and axis and self._usable(op, value, axis)
            if flow and all(a and flow.results[op.results.index(v)] == a for v, a in wanted):
                body[op] = flow

    def _prune(self, big: float, keeps_loss: bool) -> None:
        """Takes out the views at either edge, which must stay views, and the small ops at the end.

        The sum of a head's loss stays in, so that the loop's gradient is known but for a factor.
        """
        body = self.body
        has_product = keeps_loss and any(op.kernel.is_heavy for op in body)
        for op in self.ops:
            if op in body and op.is_view and op.inputs[0].op not in body:
                del body[op]
        for op in reversed(self.ops):
            is_last = not any(user in body for value in op.results for user in value.users)
            result = op.results[0] if op in body and body[op].is_sum and has_product else None
            is_last &= not (result and result.numel == 1 and result.requires_grad)
            if is_last and (op.is_view or all(v.numel < big for v in (*op.inputs, *op.results))):
                body.pop(op, None)
