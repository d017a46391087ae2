"""The limit of a step that evicts as it goes, which may have to be found as it goes too."""

from __future__ import annotations

import math
from dataclasses import dataclass

from memsave_fx.ir.budget import SLACK, Budget
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Footprint

_MARGIN = 1.02  # over a level that could not be avoided, so that it is not met at every kernel
_SEEN = 0.995  # of a budget. The rest is for what kernels allocate out of sight.
# The time of all replays, as a share of that of the other kernels, past which the limit gives way.
_MOST_REPLAYED, _MOST_REPLAYED_IN_LIMIT = 1.5, 6.0
_GROWTH, _GRACE = 1.1, 0.1  # it grows by this factor for each such further share
_GROWTH_OF_LEAST = 1.05  # for "min", where a longer stride overshoots


@dataclass
class Learned:
    """What earlier steps on arguments of the same sizes have shown."""

    eager: int = 0
    least: int = 0


class OnlineLimit:
    def __init__(self, budget: Budget, device: Device, learned: Learned) -> None:
        self.budget = budget
        self.learned = learned
        self.device = device
        self.peak = 0
        self.peak_kernel = ""
        self.eager = learned.eager  # an estimate of eager's peak
        self.spared = 0  # the bytes that eager would hold now, beyond those that are held
        self._spared_by_graphs = 0
        self.largest_evicted = 0
        self.work = 0  # the time of the kernels, without replays
        self._least = 0 if budget.is_limit else learned.least
        self._replayed = self._forgiven = 0.0

    @property
    def asked(self) -> int | None:
        """The budget in bytes, as far as it is known by now."""
        return self.budget.in_bytes(self.eager)

    @property
    def usable(self) -> int:
        """The part of the budget that is for tensors and workspace."""
        return int(_SEEN * (self.asked or 0)) - SLACK

    @property
    def target(self) -> int:
        """What to evict down to."""
        return max(self.usable, self._least)

    @property
    def minimum(self) -> int:
        """A budget that this step has shown to be enough.

        Under another limit the tape evicts in another order, and may have one more value in use.
        Eager's peak needs no such margin, but what kernels allocate out of sight always does.
        """
        with_margin = math.ceil(_MARGIN * self.peak) + self.largest_evicted + SLACK
        return max(math.ceil(self.peak / _SEEN) + SLACK, min(with_margin, self.eager))

    def note(self, level: int, kernel: str = "") -> None:
        """`level` bytes are held, though all was evicted that had to be, or that could be."""
        if level + self.spared > self.eager:
            self.eager = level + self.spared
        if level > self.peak:
            self.peak, self.peak_kernel = level, kernel or self.peak_kernel
            if level > self.target:
                self._least = int(_MARGIN * level)

    def allow(self, level: int) -> None:
        """The step is on a path whose plans are known to take `level` bytes."""
        self._least = max(self._least, level)

    def note_graph(self, held: int, eager: Footprint, footprint: Footprint) -> None:
        """Call it before a graph that takes `footprint`, where eager would take more."""
        self.eager = max(self.eager, held + self.spared + eager.own_peak)
        spared = max(0, eager.kept - footprint.kept)
        self.spared += spared
        self._spared_by_graphs += spared

    def end_forward(self) -> None:
        """Backward frees what the graphs keep, at times that no kernel shows."""
        self.spared -= self._spared_by_graphs

    def note_replay(self, time: int) -> None:
        self._replayed += time
        most = _MOST_REPLAYED_IN_LIMIT if self.budget.is_limit else _MOST_REPLAYED
        if self._replayed > most * self.work + self._forgiven:
            self._forgiven += _GRACE * self.work
            growth = _GROWTH if self.budget.is_limit else _GROWTH_OF_LEAST
            self._least = int(growth * self.target)

    def remember(self) -> None:
        self.learned.eager = self.eager
        self.learned.least = self._least
