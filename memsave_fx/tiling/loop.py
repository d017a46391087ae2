"""A loop over tiles: its ops, the tensors that cross its edge, and the rows of each in a tile."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, repeat
from typing import NamedTuple

from memsave_fx.tiling.axis import Axis, Flow
from memsave_fx.trace.dataflow import Op, Operand

Port = tuple[Operand, Axis | None]
"""A tensor that crosses the loop's edge: in tiles, or else whole if in and summed if out."""

BIG = 1 / 8  # of the largest tensor. Smaller ones are as well computed whole.
_ROUNDING = 1.5  # rows by which a tile may be larger than its share, with no halo


class Tiling(NamedTuple):
    """How a region is tiled. Tiles grow with the input, so that one plan serves many sizes."""

    most: int  # elements in a tile
    least: int
    is_early: bool = False  # whether to take the gradients in the forward pass
    is_stretch: bool = False  # whether it takes in all the layers that it can, however narrow

    def of(self, largest: int) -> int:
        return min(self.most, max(self.least, largest // 8), max(1, largest // 2))


class Crop(NamedTuple):
    """Some rows of a piece."""

    axis: Axis
    rows: range


class Part(NamedTuple):
    """What one op does in a tile."""

    rows: int  # that it makes
    crops: tuple[Crop | None, ...] = ()  # of its inputs, if it reads less than the tile has


class Tile(NamedTuple):
    rows: range  # of the loop
    size: int  # the elements in its largest piece
    inputs: list[range]  # the rows of each. With windows, those of two tiles may overlap.
    outputs: list[range]
    parts: tuple[Part, ...]
    crops: tuple[Crop | None, ...] = ()  # of the outputs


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
    def has_windows(self) -> bool:
        return any(flow.window for flow in self.body.values())

    def keys_of(self, op: Op) -> list[Hashable]:
        """Its inputs: values that the body makes, and ports."""
        ports = zip(op.inputs, self.body[op].inputs, strict=True)
        return [port[0] if port[0] in self.made else port for port in ports]

    @cached_property
    def _axes(self) -> list[tuple[Operand, Axis]]:
        made = (port for port in self.made.items() if port[0].users or port in self.outputs)
        return [(value, axis) for value, axis in (*self.inputs, *made) if axis]

    @cached_property
    def rows(self) -> int:
        """Those of the shortest tensor, so that every tensor has rows in each tile."""
        return min(axis.rows for _, axis in self._axes)

    @property
    def row_size(self) -> int:
        """In elements, of the largest tensor."""
        return self.size // self.rows

    @cached_property
    def halo(self) -> int:
        """The rows that a tile holds beyond its own, for the windows that reach out of it."""
        middle = range(self.rows // 2, self.rows // 2 + 1)
        extra = self.cut(middle).size / self.row_size - 1
        return math.ceil(extra) if extra > _ROUNDING else 0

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

    def step(self, size: int) -> int:
        """The rows in a tile of `size` elements, where one row allows and halos do not prevail."""
        return max(1, size // self.row_size, 2 * self.halo)

    def share(self, size: int) -> float:
        """The part of each tensor that such a tile holds."""
        return min(1, (self.step(size) + self.halo) / self.rows)

    def tiles(self, size: int) -> list[range]:
        starts = range(0, self.rows, self.step(size))
        return [range(*ends) for ends in pairwise((*starts, self.rows))]

    def cut(self, rows: range) -> Tile:
        """Each output and each sum has its share of `rows`. The rest has what those need."""
        if not self.has_windows:
            inputs, outputs = [rows] * len(self.inputs), [rows] * len(self.outputs)
            parts = (Part(len(rows)),) * len(self.body)
            return Tile(rows, len(rows) * self.row_size, inputs, outputs, parts)

        def share(axis: Axis) -> range:
            return range(*(end * axis.rows // self.rows for end in (rows.start, rows.stop)))

        def crop(key: Hashable, axis: Axis | None, wanted: range) -> Crop | None:
            if axis is None or (has := held[key]) == wanted:
                return None
            own = range(wanted.start - has.start, wanted.stop - has.start)
            return Crop(axis._replace(rows=len(has)), own)

        outputs = [share(axis) if axis else rows for _, axis in self.outputs]
        held: dict[Hashable, range] = {v: share(axis) for v, axis in self.outputs if axis}
        steps, size = [], 0
        for op, flow in reversed(self.body.items()):
            source, result = (next(filter(None, axes), None) for axes in flow[:2])
            wanted = [held[value] for value in op.results if value in held]
            read = made = _hull(wanted) if wanted else share(result or source)  # type: ignore[arg-type]
            if flow.window and source and result:
                read, made = flow.window.rows_for(made, source, result)
            held.update(dict.fromkeys(op.results, made))
            for key, value, axis in zip(self.keys_of(op), op.inputs, flow.inputs, strict=True):
                if axis:
                    held[key] = _hull([held.get(key, read), read])
                    size = max(size, value.numel // axis.rows * len(held[key]))
            size = max(size, op.results[0].numel // result.rows * len(made) if result else 0)
            steps.append((op, flow, read, made))
        parts = tuple(
            Part(len(made), tuple(map(crop, self.keys_of(op), flow.inputs, repeat(read))))
            for op, flow, read, made in reversed(steps)
        )
        crops = tuple(crop(*port, own) for port, own in zip(self.outputs, outputs, strict=True))
        inputs = [held.get(port, rows) for port in self.inputs]
        return Tile(rows, size, inputs, outputs, parts, crops)


def _hull(ranges: Sequence[range]) -> range:
    return range(min(rows.start for rows in ranges), max(rows.stop for rows in ranges))
