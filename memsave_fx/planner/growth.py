"""The trace of a form at any length, from its traces at two lengths."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from memsave_fx.ir.device import Device
from memsave_fx.ir.trace import Kernel, Storage, Trace, totals

T = TypeVar("T")
Phases = defaultdict[Hashable, list[T]]
_TOLERANCE = 0.01  # of a power, for sizes that are rounded


class Growth:
    """A scale is a length as a multiple of that of `short`. That of `long` is `factor`.

    The result has the kernels and storages of `long`, and the workspace that `short` measured.
    """

    def __init__(
        self, short: Trace, long: Trace, factor: int, device: Device, regions: Collection[str]
    ) -> None:
        """`regions` names the nodes whose tiles do not shrink with the length."""
        self._short, self._long, self._factor, self._device = short, long, factor, device
        few, many = _tiles(short, regions), _tiles(long, regions)
        self._storages = _twins(_lasting(short, few), _lasting(long, many))
        self._kernels = _twins(_times(short), _times(long))
        self._tiles = [(tiles, _peak(few[phase]), _peak(tiles)) for phase, tiles in many.items()]

    def _power(self, short: float, long: float) -> float:
        return math.log(long / short, self._factor) if short and long else 0

    def _likely(self, short: int, long: int, scale: float) -> int:
        return round(short * scale ** self._power(short, long))

    def _at_most(self, short: int, long: int, scale: float) -> int:
        """For a size that is a polynomial in the length, or that grows and then levels off."""
        power = math.floor(self._power(short, long) + _TOLERANCE)
        if not short or long <= short:
            return max(short, long)
        if scale <= 1:
            return math.ceil(short * scale**power)
        if not power:
            return min(long, math.ceil(short * scale))
        return math.ceil(short + (long - short) * (scale**power - 1) / (self._factor**power - 1))

    def at_most(self, scale: float) -> Trace:
        """No size in it is below the true one."""
        twins = self._storages.items()
        sizes = {own: self._at_most(twin.nbytes, own.nbytes, scale) for own, twin in twins}
        for tiles, short, long in self._tiles:
            share = self._at_most(short, long, max(scale, 1)) / max(long, 1)
            sizes |= {storage: math.ceil(share * storage.nbytes) for storage in tiles}
        grown = cache(partial(self._kernel, scale=scale))
        kernels = [
            grown(own, self._short.kernels[self._kernels[time]] if time in self._kernels else None)
            for time, own in enumerate(self._long.kernels)
        ]
        loss = self._at_most(self._short.loss_input_bytes, self._long.loss_input_bytes, scale)
        return self._with(sizes, kernels, loss)

    def likely(self, scale: float) -> Trace:
        """An estimate that errs low, for what eager takes."""
        sizes = dict.fromkeys(self._long.storages, 0) | {
            own: self._likely(twin.nbytes, own.nbytes, scale)
            for own, twin in self._storages.items()
        }
        loss = self._likely(self._short.loss_input_bytes, self._long.loss_input_bytes, scale)
        return self._with(sizes, [Kernel("")] * len(self._long.kernels), loss)

    def _kernel(self, own: Kernel, twin: Kernel | None, scale: float) -> Kernel:
        if twin is None:
            return own._replace(repeats=math.ceil(own.repeats * scale / self._factor))
        power = math.ceil(self._power(twin.moved, own.moved) - 10 * _TOLERANCE)
        return own._replace(
            moved=self._likely(twin.moved, own.moved, scale),
            flops=self._likely(twin.flops, own.flops, scale),
            repeats=max(1, self._likely(twin.repeats, own.repeats, scale)),
            workspace=math.ceil(twin.workspace * max(1, scale) ** max(power, twin != own)),
        )

    def _with(
        self, sizes: dict[Storage, int], kernels: list[Kernel], loss_input_bytes: int
    ) -> Trace:
        long, rounded = self._long, self._device.rounded
        pairs = ((storage, sizes.get(storage, storage.nbytes)) for storage in long.storages)
        new: dict[Any, Any] = {None: None} | {s: replace(s, nbytes=rounded(n)) for s, n in pairs}
        for storage in long.storages:
            new[storage].copy_of = new[storage.copy_of]
        nodes = {
            name: replace(
                node,
                reads=[(new[storage], version) for storage, version in node.reads],
                **{field: [new[s] for s in getattr(node, field)] for field in _LISTS},  # type: ignore[arg-type]
            )
            for name, node in long.nodes.items()
        }
        return replace(
            long,
            storages=[new[storage] for storage in long.storages],
            kernels=kernels,
            nodes=nodes,
            outputs=[new[storage] for storage in long.outputs],
            loss_input_bytes=loss_input_bytes,
            stopped=long.stopped or self._short.stopped,
            is_provisional=self._short.is_provisional,
        )


_LISTS = ("results", "inner", "made", "saved")  # of storages, in a node


def _phase(trace: Trace, time: int) -> Hashable:
    """The node at work, and whether in forward or backward."""
    return (trace.working[time] if time >= 0 else None), time > trace.forward_end


def _grouped(pairs: Iterable[tuple[Hashable, T]]) -> Phases[T]:
    found = defaultdict[Hashable, list[T]](list)
    for phase, item in pairs:
        found[phase].append(item)
    return found


def _times(trace: Trace) -> Phases[int]:
    return _grouped((_phase(trace, time), time) for time in range(len(trace.kernels)))


def _tiles(trace: Trace, regions: Collection[str]) -> Phases[Storage]:
    """What a region makes and frees again. The number of its tiles depends on the length."""
    freed = (s for s in trace.storages if not s.is_external and s.freed < len(trace.kernels))
    brief = (s for s in freed if _phase(trace, s.born) == _phase(trace, s.freed))
    return _grouped((_phase(trace, s.born), s) for s in brief if trace.working[s.born] in regions)


def _lasting(trace: Trace, tiles: Phases[Storage]) -> Phases[Storage]:
    brief = set().union(*tiles.values())
    return _grouped((_phase(trace, s.born), s) for s in trace.storages if s not in brief)


def _peak(storages: Sequence[Storage]) -> int:
    first, last = (
        min((s.born for s in storages), default=0),
        max((s.freed for s in storages), default=0),
    )
    return max(
        totals(((s.born - first, s.freed - first, s.nbytes) for s in storages), last - first + 1)
    )


def _twins(short: Phases[T], long: Phases[T]) -> dict[T, T]:
    """For each item of `long`, its match, unless its node does something else at that length."""
    pairs = ((own, short[phase]) for phase, own in long.items() if len(own) == len(short[phase]))
    return {a: b for own, twins in pairs for a, b in zip(own, twins, strict=True)}
