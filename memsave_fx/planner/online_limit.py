"""The limit of a step that evicts as it goes, which may have to be found as it goes too."""

from __future__ import annotations

import math
from dataclasses import dataclass

from memsave_fx.ir.budget import SLACK, Budget
from memsave_fx.ir.device import Device

_MARGIN = 1.02  # over a level that could not be avoided, so that it is not met at every kernel
_SEEN = 0.995  # of a budget. The rest is for what kernels allocate out of sight.
# The time of all replays, as a share of that of the other kernels, past which the limit gives way.
_MOST_REPLAYED, _MOST_REPLAYED_IN_LIMIT = 1.5, 6.0
_GROWTH, _GRACE = 1.1, 0.1  # it grows by this factor for each such further share


@dataclass
class Learned:
    """What earlier steps on arguments of the same sizes have shown."""

    eager: int = 0
    least: int = 0


class OnlineLimit:
    def __init__(self, budget: Budget, device: Device, learned: Learned) -> None:
        self.budget, self.learned = budget, learned
        self.replay, self.rounded = device.replay, device.rounded
        self.peak, self.peak_kernel = 0, ""
        self.eager = learned.eager  # an estimate of eager's peak
        self.spared = 0  # the bytes that eager would hold now, beyond those that are held
        self.work = 0  # the time of the kernels, without replays
        self._least = 0 if budget.is_limit else learned.least
        self._replayed = self._forgiven = 0.0

    @property
    def asked(self) -> int | None:
        """The budget in bytes, as far as it is known by now."""
        return self.budget.in_bytes(self.eager)

    @property
    def limit(self) -> int:
        """What to evict down to."""
        return max(int(_SEEN * (self.asked or 0)) - SLACK, self._least)

    @property
    def minimum(self) -> int:
        """A budget that this step has shown to be enough."""
        return math.ceil(_MARGIN * max(self.peak, self._least)) + SLACK

    def note(self, level: int, kernel: str = "") -> None:
        """`level` bytes are held, though all was evicted that had to be, or that could be."""
        if level + self.spared > self.eager:
            self.eager = level + self.spared
        if level > self.peak:
            self.peak, self.peak_kernel = level, kernel or self.peak_kernel
            if level > self.limit:
                self._least = int(_MARGIN * level)

    def note_replay(self, time: int) -> None:
        self._replayed += time
        most = _MOST_REPLAYED_IN_LIMIT if self.budget.is_limit else _MOST_REPLAYED
        if self._replayed > most * self.work + self._forgiven:
            self._forgiven += _GRACE * self.work
            self._least = int(_GROWTH * self.limit)

    def remember(self) -> None:
        self.learned.eager, self.learned.least = self.eager, self._least
