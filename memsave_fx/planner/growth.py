"""The trace of a form at any length, from its traces at two lengths."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from memsave_fx.ir.device import Device
from memsave_fx.ir.trace import Kernel, Trace

T = TypeVar("T")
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
        self._storages = _twins(
            *((t.storages, [s.born for s in t.storages], t) for t in (short, long))
        )
        self._kernels = _twins(*((t.kernels, range(len(t.kernels)), t) for t in (short, long)))
        self._tiles = {
            storage
            for storage in long.storages
            if storage.freed < len(long.working)
            and long.working[storage.born] in regions
            and _phase(long, storage.born) == _phase(long, storage.freed)
        }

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
        sizes = [
            self._at_most(twin.nbytes, own.nbytes, max(scale, own in self._tiles))
            if twin
            else own.nbytes
            for own, twin in zip(self._long.storages, self._storages, strict=True)
        ]
        pairs = zip(self._long.kernels, self._kernels, strict=True)
        known: dict[Any, Kernel] = {}
        kernels = [known.get(p) or known.setdefault(p, self._kernel(*p, scale)) for p in pairs]
        loss = self._at_most(self._short.loss_input_bytes, self._long.loss_input_bytes, scale)
        return self._with(sizes, kernels, loss)

    def likely(self, scale: float) -> Trace:
        """An estimate that errs low, for what eager takes."""
        pairs = zip(self._long.storages, self._storages, strict=True)
        sizes = [self._likely(twin.nbytes, own.nbytes, scale) if twin else 0 for own, twin in pairs]
        loss = self._likely(self._short.loss_input_bytes, self._long.loss_input_bytes, scale)
        return self._with(sizes, [Kernel("")] * len(self._kernels), loss)

    def _kernel(self, own: Kernel, twin: Kernel | None, scale: float) -> Kernel:
        if twin is None:
            return own
        power = math.ceil(self._power(twin.moved, own.moved) - 10 * _TOLERANCE)
        return own._replace(
            moved=self._likely(twin.moved, own.moved, scale),
            flops=self._likely(twin.flops, own.flops, scale),
            repeats=max(1, self._likely(twin.repeats, own.repeats, scale)),
            workspace=math.ceil(twin.workspace * max(1, scale) ** max(power, twin != own)),
        )

    def _with(self, sizes: list[int], kernels: list[Kernel], loss_input_bytes: int) -> Trace:
        long, rounded = self._long, self._device.rounded
        pairs = zip(long.storages, sizes, strict=True)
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


def _twins(
    short: tuple[Sequence[T], Iterable[int], Trace], long: tuple[Sequence[T], Iterable[int], Trace]
) -> list[T | None]:
    """Each has items, their times and their trace. For every item of `long`, its match in `short`,
    unless its node does something else at that length."""
    phases = [defaultdict[Hashable, list[int]](list) for _ in range(2)]
    for found, (_, times, trace) in zip(phases, (short, long), strict=True):
        for index, time in enumerate(times):
            found[_phase(trace, time)].append(index)
    twins: list[T | None] = [None] * len(long[0])
    for phase, indices in phases[1].items():
        if len(indices) == len(phases[0][phase]):
            for index, other in zip(indices, phases[0][phase], strict=True):
                twins[index] = short[0][other]
    return twins
