"""With no budget, a trial shows whether following a step, and tracing it, gain anything."""

from __future__ import annotations

from dataclasses import dataclass

from memsave_fx.runtime.cheap_tape import CheapTape

_LEAST_GAIN = 0.04  # of eager's peak
_MANY_GRAPHS = 16  # in one call. Dynamo's own Python then shows in the step's time.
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

    def conclude(self, tape: CheapTape) -> None:
        """After the forward pass of a trial."""
        least = _LEAST_GAIN * tape.limit.eager
        is_quick = tape.is_quick(tape.kernels, tape.step_time)
        self.is_followed = tape.freed > least and is_quick and not tape.is_higher_order
        saved_by_plans = tape.limit.eager - tape.limit.peak - tape.freed
        self.is_traced = tape.graphs < _MANY_GRAPHS or saved_by_plans > least
        self.is_due = False
