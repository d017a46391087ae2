"""Where the rows of a loop lie in a tensor, and which rows an op reads to make others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    """Where the rows lie in a tensor: its dimension `dim` has the size `outer * rows * inner`."""

    dim: int
    rows: int
    outer: int = 1
    inner: int = 1

    def shape(self, whole: Sequence[int], rows: int) -> list[int]:
        """Of a piece with so many `rows`."""
        return [*whole[: self.dim], self.outer * rows * self.inner, *whole[self.dim + 1 :]]

    def view(self, whole: Tensor, rows: range) -> Tensor:
        """The `rows` of `whole`, with the three factors as dimensions if need be."""
        if self.outer == 1:
            return whole.narrow(self.dim, rows.start * self.inner, len(rows) * self.inner)
        factors = whole.unflatten(self.dim, (self.outer, self.rows, self.inner))
        return factors.narrow(self.dim + 1, rows.start, len(rows))

    def piece(self, whole: Tensor, rows: range) -> Tensor:
        view = self.view(whole, rows)
        return view if self.outer == 1 else view.flatten(self.dim, self.dim + 2)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Axis | None:
        """The same rows after a reshape, unless it spreads them over two dimensions."""
        step = self.inner * math.prod(old[self.dim + 1 :])
        for dim, size in enumerate(new):
            inner, rest = divmod(step, math.prod(new[dim + 1 :]))
            if inner and not rest and size % (inner * self.rows) == 0:
                return Axis(dim, self.rows, size // (inner * self.rows), inner)
        return None


class Window(NamedTuple):
    """An op that slides along its first input, as a convolution does.

    With `step` rows cut off either end of that input, it makes `gain` rows less at that end. The
    other rows stay the same, but for the `margin` next to the cut, where it has seen its padding.
    So a tile runs the op as it is, on a few more rows than it needs.
    """

    step: int = 1
    gain: int = 1
    margin: int = 0
    skipped: tuple[int, int] = (0, 0)  # the rows at either end that a slice never reads

    def rows_for(self, wanted: range, source: Axis, result: Axis) -> tuple[range, range]:
        """The rows to read, and those that they make, among which the `wanted` ones are right."""
        front = max(0, wanted.start - self.margin) // self.gain
        back = max(0, result.rows - wanted.stop - self.margin) // self.gain
        first, stop = self.skipped[0], source.rows - self.skipped[1]
        read = range(first + front * self.step, stop - back * self.step)
        return read, range(front * self.gain, result.rows - back * self.gain)


class Flow(NamedTuple):
    """How an op runs on one tile. An input with no axis is read whole by every tile."""

    inputs: tuple[Axis | None, ...]
    results: tuple[Axis | None, ...]  # one with no axis is of no use, unless the op sums
    is_sum: bool = False  # whether the result is the sum of those of the tiles
    window: Window | None = None  # None if each row is made from the same row of the inputs

    @property
    def halo(self) -> float:
        """The share of its first input that it reads beyond the rows of a tile."""
        if not (self.window and (source := self.inputs[0]) and (result := self.results[0])):
            return 0
        middle = range(result.rows // 2, result.rows // 2 + 1)
        read, _ = self.window.rows_for(middle, source, result)
        return max(0, len(read) - self.window.step) / source.rows
