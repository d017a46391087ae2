"""Whether a loop can take its gradients in the forward pass, so that its tiles are made only once.

The gradient that backward will bring is not known by then. But where each element of an input
feeds just one element of the output, it only scales what a gradient of ones gives.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.tiling.axis import Axis
from memsave_fx.tiling.find import loops_through
from memsave_fx.tiling.loop import BIG, Loop
from memsave_fx.trace.dataflow import Operand


class Early(NamedTuple):
    output: int  # its position among the loop's
    rows: Sequence[range] = ()  # of the output, by axis; none if it is one number
    input_rows: dict[int, Sequence[range]] | None = None  # of each input that needs a gradient

    def scaled(self, position: int, unit: Tensor, grad: Tensor) -> Tensor:
        """The gradient of an input, from its `unit` gradient, which is used up."""
        shape = unit.shape
        if self.input_rows is not None:
            own = self.input_rows[position]
            pairs = zip(self.rows, own, strict=True)
            ends = [(a.start - b.start, b.stop - a.stop) for a, b in pairs]
            grad = grad.reshape([*map(len, self.rows)])
            grad = F.pad(grad, [size for pair in reversed(ends) for size in pair]).unsqueeze(-1)
            unit = unit.reshape(*map(len, own), -1)
        else:
            grad = grad.reshape(())
        # What no gradient reaches stays zero, even where a mean over nothing brings an infinity.
        is_unreached = unit == 0
        return unit.mul_(grad).masked_fill_(is_unreached, 0).reshape(shape)


def find_early(loop: Loop) -> Early | None:
    """For a loop with one small output that needs a gradient, such as a loss or one for each token.

    Large ones, such as logits, are taken to get none. If they do, backward makes the tiles again.
    """
    outputs = [value for value, _ in loop.outputs]
    small = [v for v in outputs if v.requires_grad and v.numel < BIG * loop.size]
    # A gradient of ones is not scaled up, as float16 needs it to be.
    if len(small) != 1 or any(v.dtype == torch.float16 or v.dtype.is_complex for v in loop.made):
        return None
    output, position = small[0], outputs.index(small[0])
    if output.numel == 1:
        return Early(position)
    seed = max((value for value in loop.made if not value.base), key=lambda value: value.numel)
    found = (loop, *loops_through([*loop.body], loop.end, seed))
    others = [other for other in found if other.body.keys() == loop.body.keys()]
    for loops in (*permutations(others, 1), *permutations(others, 2)):
        rows = _rows(output, [other.made[output] for other in loops], [0] * len(loops))
        is_fine = rows and math.prod(map(len, rows)) == output.numel
        if rows and is_fine and (input_rows := _input_rows(loop, loops, output)):
            return Early(position, rows, input_rows)
    return None


def _shifts(loop: Loop, output: Operand) -> dict[Hashable, int] | None:
    """The row of each tensor that leads to the first of `output`. None if rows are mixed."""
    shifts: dict[Hashable, int] = {output: 0}
    for op, flow in reversed(loop.body.items()):
        for shift in {shifts[value] for value in op.results if value in shifts}:
            if flow.window and (op.packet is not torch.ops.aten.slice or flow.window.step > 1):
                return None
            shift += flow.window.skipped[0] if flow.window else 0
            split = (key for key, axis in zip(loop.keys_of(op), flow.inputs, strict=True) if axis)
            if any(shifts.setdefault(key, shift) != shift for key in split):
                return None
    return shifts


def _input_rows(
    loop: Loop, loops: Sequence[Loop], output: Operand
) -> dict[int, Sequence[range]] | None:
    """None unless every input that needs a gradient is split along the axes of all `loops`."""
    found: dict[int, Any] = {}
    shifts: list[Any] = [_shifts(other, output) for other in loops]
    if None in shifts:
        return None
    for op, flow in loop.body.items():
        for index, value in enumerate(op.inputs):
            if value.requires_grad and value not in loop.made:
                axes = [other.body[op].inputs[index] for other in loops]
                pairs = zip(shifts, axes, strict=True)
                rows = _rows(value, axes, [own.get((value, axis), 0) for own, axis in pairs])
                position = loop.inputs.index((value, flow.inputs[index]))
                if not rows or found.setdefault(position, rows) != rows:
                    return None
    return found


def _rows(value: Operand, axes: Sequence[Axis | None], shifts: Sequence[int]) -> list[range] | None:
    """Those of `axes`, if `value` can be reshaped to have them as its first dimensions."""
    rows, rest = [], value.numel
    for axis, shift in zip(axes, shifts, strict=True):
        if not axis or axis.inner * math.prod(value.shape[axis.dim + 1 :]) * axis.rows != rest:
            return None
        rows.append(range(-shift, axis.rows - shift))
        rest //= axis.rows
    return rows
