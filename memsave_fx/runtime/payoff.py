"""With no budget, a trial shows whether following a step, and tracing it, gain anything."""

from __future__ import annotations

from dataclasses import dataclass

_FIRST_RETRIAL = 64  # calls. A step can change as training goes on, so each doubling has a trial.


@dataclass
class Payoff:
    """For the calls of one model or function on arguments of about one size."""

    is_followed: bool = False
    is_traced: bool = True
    is_due: bool = True  # whether the next call is a trial, which does both
    calls: int = 0

    def begin(self) -> bool:
        """Says whether this call is a trial."""
        self.calls += 1
        return self.is_due or (self.calls >= _FIRST_RETRIAL and self.calls.bit_count() == 1)

    def conclude(self, is_followed: bool, is_traced: bool) -> None:
        self.is_followed = is_followed
        self.is_traced = is_traced
        self.is_due = False
