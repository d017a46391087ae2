"""What the steps of one model or function have in common, and the limits that they are under."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import replace

from memsave_fx.errors import BudgetError
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.planner.online_limit import Learned
from memsave_fx.runtime.evicting import Store
from memsave_fx.runtime.paths import Paths
from memsave_fx.runtime.payoff import Payoff
from memsave_fx.runtime.repeat import Repeat
from memsave_fx.runtime.resident import ResidentCeiling
from memsave_fx.runtime.summary import Summary
from memsave_fx.trace.forecast import Forecasts

_SHORTFALL = "cannot meet its limit, and goes on as near to it as it can. The step needs {}."


class StepState:
    def __init__(self, options: Options, sees_loss: bool = False) -> None:
        """With `sees_loss` a call is all of a step's forward pass, as under `step` and `attach`."""
        self.options = options
        self.sees_loss = sees_loss
        self.limit = options.budget.nbytes if options.budget else None  # of the latest step
        self.paths = Paths()
        self.forecasts = LRU[Forecasts](4)  # by the settings of torch
        self.learned = LRU[Learned](256)  # by the sizes of the arguments
        self.repeats = LRU[Repeat](64)  # by what a followed forward pass has done
        self.payoffs = LRU[Payoff](64)  # with no budget, by the magnitude of the arguments
        self.summary = Summary()
        self.resident = ResidentCeiling()
        self.measures_next = False  # whether the latest step was on a path with no measured peak
        self.enables_gradients = False  # whether its code has switched them on by itself
        self.loss_frame: object = None  # a module of whose results only the loss will be read
        self.has_plain_backward = False  # whether each step ends in our own `loss.backward()`
        self.has_many_calls = False  # whether a step has called it twice
        self.is_retained = False  # whether a backward pass has retained the graph
        self.is_higher_order = False  # whether a step has taken gradients of gradients
        self.is_offloading = False  # whether no plan fits, so that the tape must offload
        self.has_foreign_writes = False  # whether an audit has seen a write that passed no kernel
        self.needs_audit = True  # until a whole step has shown none
        self._most_excess = 0
        self._warned: set[Hashable] = set()

    def __reduce__(self) -> tuple[type, tuple[Options, bool]]:
        """A copy of a compiled model starts afresh."""
        return StepState, (self.options, self.sees_loss)

    def warn(self, kind: Hashable, message: str) -> None:
        """Once for each `kind`."""
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"memsave {message}", stacklevel=2)

    def warn_of_excess(self, excess: int, message: str) -> None:
        """At each new high over the budget."""
        self._most_excess = max(excess, self._most_excess)
        self.warn(("excess", self._most_excess), message)


class Limits:
    """What a scope asks of the way in that opened it. This one has a budget and nothing else."""

    store: Store | None = None  # for activations

    def __init__(self, state: StepState) -> None:
        self.state = state

    def options(self, held: int) -> Options:
        """With the budget as it is by now, when the step holds so many bytes."""
        options = self._given_options(held)
        if not (budget := options.budget) or (options.strict and not self.state.is_retained):
            return options
        is_retained = budget.is_retained or self.state.is_retained
        budget = replace(budget, is_retained=is_retained, is_strict=options.strict)
        return replace(options, budget=budget)

    def _given_options(self, held: int) -> Options:
        return self.state.options

    def find_room(self) -> bool:
        """Frees what it can of the room that the update takes, and says whether there was any."""
        return False

    def may_undo(self) -> bool:
        return True

    def warn_of_shortfall(self, error: BudgetError) -> None:
        """In the place of that refusal, for a limit that is not strict."""
        needed = format_bytes(self.reworded(error).minimum)
        self.state.warn(_SHORTFALL, _SHORTFALL.format(needed))

    def reworded(self, error: BudgetError) -> BudgetError:
        """A refusal of the budget, in the terms of the limit that the user gave."""
        return error
