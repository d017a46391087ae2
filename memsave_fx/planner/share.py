"""Sharing one budget among the graphs of a step, by choosing one of the plans of each.

With `n` graphs a step has `2n` phases: the forward of each, then the backward of each in reverse.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, Budget, refusal
from memsave_fx.ir.plan import Footprint
from memsave_fx.ir.trace import totals
from memsave_fx.planner.simulate import LOSS_TENSORS

_MOST_STATES = 256


class Visit(NamedTuple):
    """One run of a graph in the step."""

    choices: Sequence[Footprint]
    eager: Footprint
    held_until: Sequence[int]  # for each output, the last phase in which it was seen alive
    last_reader: Sequence[int]  # for each output, the last visit that read it with a gradient
    repeated: int = 0  # the bytes of its weights that a later visit trains too
    ends_call: bool = False  # whether its outputs wait for a loss, while other calls follow

    @property
    def gradients(self) -> int:
        """What its backward adds for good."""
        return max(0, self.eager.gradients - self.repeated)

    @property
    def outputs(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.eager.outputs, self.held_until, self.last_reader, strict=True)


class _Load(NamedTuple):
    """What one choice for a visit adds to what the earlier visits keep."""

    peak: int
    kept: int
    time: int


@dataclass(frozen=True)
class Step:
    visits: Sequence[Visit]
    taken: int = 0  # at all times, as by FSDP
    shards: int = 1  # after its backward, one of so many parts of each gradient stays

    @cached_property
    def _beside(self) -> list[int]:
        """For each phase: the other graphs' outputs and gradients, and what is always taken."""
        end, lives = 2 * len(self.visits) - 1, []
        for index, visit in enumerate(self.visits):
            own = end - index
            lives.append((own + 1, end, visit.gradients // self.shards))
            for size, held, reader in visit.outputs:
                lives += [(index + 1, min(held, own - 1), size), (own + 1, held, size)]
                reader = len(self.visits) if visit.ends_call else reader
                if reader > index:  # its gradient waits while the graphs between run backward
                    lives.append((end - reader + 1, own - 1, size))
        return [size + self.taken + SLACK for size in totals(lives, end + 1)]

    def _load(self, index: int, choice: Footprint, is_retained: bool = False) -> _Load:
        visit, own = self.visits[index], 2 * len(self.visits) - 1 - index
        outputs = list(zip(choice.outputs, choice.saved_outputs, visit.held_until, strict=True))
        kept = choice.kept - sum(saved for _, saved, held in outputs if held >= own - 1)
        inputs = self._freed_inputs[index] * choice.keeps_inputs
        held = sum(size for size, _, held in outputs if held >= own)
        backward = min(choice.backward + held, choice.backward_held)
        backward = choice.backward_retained + held if is_retained else backward
        forward = choice.forward
        if index == len(self.visits) - 1:
            earlier = sum(other.eager.loss for other in self.visits if other.ends_call)
            forward = max(forward, kept + held + choice.loss + earlier)
        peak = max(forward + self._beside[index], backward + inputs + self._beside[own])
        return _Load(peak, kept + inputs, choice.time)

    @cached_property
    def _freed_inputs(self) -> list[int]:
        """For each visit, the bytes of its inputs that were seen to go before its backward."""
        end, lives = 2 * len(self.visits) - 1, []
        for index, visit in enumerate(self.visits):
            for size, held, reader in visit.outputs:
                lives.append((index + 1, min(reader, end - held - 1), size))
        return totals(lives, len(self.visits))

    @cached_property
    def _loads(self) -> list[list[_Load]]:
        return [[self._load(i, c) for c in visit.choices] for i, visit in enumerate(self.visits)]

    def retained_peak(self, choices: Sequence[int]) -> int:
        """Under `retain_graph=True`, where what the later graphs keep stays too."""
        footprints = [visit.choices[c] for visit, c in zip(self.visits, choices, strict=True)]
        loads = [self._load(index, choice, True) for index, choice in enumerate(footprints)]
        return sum(load.kept for load in loads) + max(load.peak - load.kept for load in loads)

    @cached_property
    def eager_peak(self) -> int:
        kept = peak = 0
        for index, visit in enumerate(self.visits):
            later = sum(other.gradients for other in self.visits[index + 1 :]) // self.shards
            peak = max(peak, kept + visit.eager.forward, kept + visit.eager.backward + later)
            kept += visit.eager.kept
        return peak + self.taken

    def limit(self, budget: Budget) -> int:
        """In bytes. If no choice of plans fits, it is refused, or raised to the least that does."""
        limit = budget.in_bytes(self.eager_peak)
        if limit is not None and self._overflow(limit) is None:
            return limit
        low, high = 0, sum(max(load.peak + load.kept for load in loads) for loads in self._loads)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._overflow(middle) is None else (middle, high)
        if limit is None:
            return high
        # Eager takes at least this, whatever its loss is. What it may meet is not refused.
        if limit < self.eager_peak - self.visits[-1].eager.loss // LOSS_TENSORS:
            raise self._refusal(limit, high)
        return high

    def _overflow(self, limit: int) -> tuple[int, int] | None:
        """The first visit that cannot fit, and the least that those before it keep."""
        kept = 0
        for index, loads in enumerate(self._loads):
            if not (fitting := [load.kept for load in loads if kept + load.peak <= limit]):
                return index, kept
            kept += min(fitting)
        return None

    def _refusal(self, limit: int, least: int) -> BudgetError:
        index, kept = self._overflow(least - 1) or (0, 0)
        shares = {"what earlier graphs keep": kept, "the reserve for FSDP": self.taken}
        shares["its own tensors, outputs and gradients"] = least - kept - self.taken - SLACK
        return refusal(limit, least, f"in graph {index + 1} of {len(self.visits)}", shares)

    def quickest(self, limit: int, fixed: Mapping[int, int]) -> list[int] | None:
        """A choice for each visit. Those in `fixed` are settled already."""
        states: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]  # kept, time, choices
        for index, loads in enumerate(self._loads):
            allowed = [(c, load) for c, load in enumerate(loads) if fixed.get(index, c) == c]
            grown = sorted(
                (kept + load.kept, time + load.time, number, choice)
                for number, (kept, time, _) in enumerate(states)
                for choice, load in allowed
                if kept + load.peak <= limit
            )
            best = grown[:1]  # to keep more is worth it only if it takes less time
            best += (state for state in grown if state[1] < best[-1][1])
            if not best:
                return None
            best = [*best[: -1 : 1 + len(best) // _MOST_STATES], best[-1]]
            states = [(kept, time, (*states[n][2], choice)) for kept, time, n, choice in best]
        return list(states[-1][2])
