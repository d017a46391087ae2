"""Choosing the plans for a graph, to suit its budget and its place in the step."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, Budget, refusal
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import (
    NO_FOOTPRINT,
    Candidates,
    Footprint,
    Form,
    Leftover,
    Plan,
    opens_checkpoints,
)
from memsave_fx.ir.trace import Storage, Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.planner.levels import CheckpointedLevels, Levels, Search, TraceOf
from memsave_fx.planner.problem import Surroundings
from memsave_fx.planner.simulate import LOSS_TENSORS, Schedule, simulate
from memsave_fx.planner.wiring import wire

_PROBE_TO_EXPLAIN = 2**30  # how far probes may exceed a budget that is going to be refused
_MOST_CHOICES = 48  # for one of several graphs
_LIFTED = "A graph runs without Inductor, which would lift its peak above eager's."
_CUT_SHORT = "The search reached its limit of work, and took the best plan that it had by then."
_LARGE_OUTPUT = 2**25  # bytes
_RETURNED = (
    "has to make {} whole, because the model returns that result of the {} beside its loss. If you "
    "need only the loss, give memsave_fx.step() a function that returns only that."
)
UNSURE = (
    "may go over the budget by {}, if the loss outside the model takes all that is allowed for it. "
    "memsave_fx.step() plans the loss too, and needs no such guess."
)


class Role(enum.Enum):
    """What a graph is in its step."""

    STEP = enum.auto()  # all of it
    MODEL = enum.auto()  # all but a loss that may follow
    PART = enum.auto()  # one of several, each under a plan of its own
    FOLLOWED = enum.auto()  # one of several, under a tape that chooses the replays as it goes
    EVALUATION = enum.auto()  # without gradients. It is tiled to suit a budget, and never refused.


class Goal(NamedTuple):
    budget: Budget | None
    device: Device
    role: Role
    is_for_bucket: bool = False  # whether the inputs are the longest of many, and not real ones
    eager: Footprint | None = None  # of the shortest inputs that it is for, if not the traced ones
    has_trained_data: bool = False  # whether the step may differentiate by an input, and then again
    may_offload: bool = False  # whether a tape that follows the graph can offload what it keeps

    @property
    def is_whole(self) -> bool:
        return self.role in (Role.STEP, Role.MODEL)


def choose(
    offers: Iterable[Candidates], trace_of: TraceOf, goal: Goal
) -> tuple[Candidates, list[Plan]]:
    """Plans from the first of `offers` that is no worse than eager. The last must not be fused.

    There is one plan, unless the graph shares a budget with others. Then there are plans to
    choose among, with a lean one first.
    """
    notes: tuple[str, ...] = ()
    for candidates in offers:
        plans = _Planner(candidates, trace_of, goal).plans()
        if candidates.is_fused:
            most = trace_of((), 0).peak
            plans = [plan for plan in plans if plan.footprint and plan.footprint.own_peak <= most]
        if plans:
            break
        notes = (_LIFTED,)
    notes = (*candidates.notes, *notes * (not candidates.is_fused))
    return candidates, [plan._replace(notes=(*notes, *plan.notes)) for plan in plans]


class _Planner:
    def __init__(self, candidates: Candidates, trace_of: TraceOf, goal: Goal) -> None:
        self.candidates, self.trace_of, self.goal = candidates, trace_of, goal
        self.search = Search(trace_of, goal.device, bool(goal.budget), not goal.is_whole)
        self.swapped = self.search.swapped(candidates)

    def _levels(self, probed: float, surroundings: Surroundings, *rest: float) -> Levels:
        kind = CheckpointedLevels if self.candidates.opened else Levels
        return kind(self.search, self.candidates, probed, surroundings, *rest)

    def plans(self) -> list[Plan]:
        budget, role, trace = self.goal.budget, self.goal.role, self.trace_of(self.swapped, 0)
        if obstacle := trace.stopped or self.candidates.obstacle:
            # The evicting tape holds the budget of a step.
            if role is Role.EVALUATION or (budget and role in (Role.STEP, Role.FOLLOWED)):
                return [Plan(self.swapped, notes=(obstacle,))]
            warning = f"The budget is not enforced. {obstacle}" if budget else trace.stopped
            return [
                Plan(
                    self.swapped, warning=warning and f"left part of the model as it is. {warning}"
                )
            ]
        if budget and role is Role.PART:
            return self._choices(budget.nbytes or math.inf)
        if budget:
            return [self._fit(budget) if self.goal.is_whole else self._form(budget)]
        # Later graphs pile on top of what this one keeps, so let that set the peak.
        is_followed = role is Role.PART and trace.loss_input_bytes
        reserve = self._least_held(0) if is_followed else 0
        tiled = self.swapped + self.candidates.regions(1)
        if reserve and tiled != self.swapped and not self.trace_of(tiled, 0).stopped:
            reserve = min(reserve, self._least_held(0, tiled))  # as those would be tiled too
        return [self._plan(self._levels(0, Surroundings(reserve)).default())]

    @cached_property
    def _eager(self) -> Footprint:
        trace = self.trace_of((), 0)
        kept = sum(storage.nbytes for storage in _saved(trace))
        return NO_FOOTPRINT._replace(own_peak=trace.peak, kept=kept)

    def _least_held(self, probed: float, form: Form | None = None) -> int:
        """What the graph takes at its fullest, however much it recomputes."""
        return max(self.search.problem(form or self.swapped, probed, Surroundings()).during)

    def _plan(self, schedule: Schedule, **fields: object) -> Plan:
        form = self.search.forms[schedule.problem]
        failure = self.search.failure
        notes = [f"A graph cannot be tiled or fused. {failure}"] if failure else []
        notes += [_CUT_SHORT] * self.search.effort.is_spent
        plan = Plan(
            form,
            wire(schedule),
            schedule.footprint,
            eager=self._eager,
            notes=tuple(notes),
            warning=" ".join(["may save less than it could.", *notes]) if notes else None,
            advice=self._advice(schedule.footprint) if self.goal.role is Role.MODEL else None,
            is_provisional=schedule.problem.trace.is_provisional,
            kernels=sum(kernel.repeats for kernel in schedule.problem.trace.kernels),
            largest=_largest_left(schedule, bool(self.goal.budget)),
        )
        return plan._replace(**fields)  # type: ignore[arg-type]

    def _advice(self, footprint: Footprint) -> str | None:
        """If most of the peak is an output from which the graph makes its own loss."""
        eager, size = self.trace_of((), 0), max(footprint.outputs, default=0)
        if eager.loss_input_bytes or size < max(_LARGE_OUTPUT, footprint.own_peak / 2):
            return None
        output = eager.outputs[footprint.outputs.index(size)]
        assert output and output.key
        return _RETURNED.format(format_bytes(size), eager.nodes[output.key.node].subject)

    def _fit(self, budget: Budget) -> Plan:
        """The quickest plan within `budget`, for a graph that is the whole step."""

        def limit_with(probed: float) -> float:
            if self.goal.eager:
                return budget.in_bytes(self.goal.eager.own_peak) or 0
            size = budget.in_bytes(self.trace_of((), probed).peak if budget.share else 0)
            return math.inf if size is None else size

        unknown = self.trace_of((), 0).loss_input_bytes * (self.goal.role is Role.MODEL)
        reserve = LOSS_TENSORS * unknown
        most = 0 if budget.is_resident or self.goal.is_for_bucket else _PROBE_TO_EXPLAIN
        for probed in sorted({guess := limit_with(0), max(guess, most)}):
            levels, limit = (
                self._levels(probed, Surroundings(reserve, SLACK, True)),
                limit_with(probed),
            )
            if limit == math.inf:
                return self._plan(leanest := levels.leanest(), budget=leanest.peak)
            if schedule := levels.within(limit, budget.is_retained):
                return self._plan(schedule, budget=int(limit))
        # Eager takes at least this, whatever its loss is. What it may meet is not refused.
        leanest, eager = levels.leanest(), self.trace_of((), probed).peak - unknown
        if limit < eager:
            least = leanest.peak if unknown else min(leanest.peak, eager)
            if budget.is_resident:  # with more room, probes may find more workspace
                least += leanest.problem.trace.workspace_margin
            if not budget.is_strict:
                return self._plan(leanest, budget=int(limit), minimum=least)
            raise _refusal(leanest, int(limit), least, self.search.effort.is_spent)
        warning = unknown and UNSURE.format(format_bytes(leanest.peak - int(limit)))
        return self._plan(leanest, budget=int(limit), warning=warning or None)

    def _form(self, budget: Budget) -> Plan:
        """No replays, in a form that leaves most of `budget` to the rest of the step.

        A step that is refused cannot be tried again, so this errs on the side of tiles.
        """
        eager = self.goal.eager or self.search.eager()
        levels, limit = self._levels(0, Surroundings()), budget.in_bytes(eager.own_peak)
        best = limit and levels.within(limit)
        if limit and best and not self.candidates.opened:
            best = levels.roomy(best, limit, keeps_all=self.goal.has_trained_data)
        if limit and not best and self.goal.may_offload:  # which a plan's replays would prevent
            return self._plan(simulate(levels.leanest().problem, {}), eager=eager)
        return self._plan(self._for_the_tape(best or levels.leanest()), eager=eager)

    def _for_the_tape(self, schedule: Schedule) -> Schedule:
        """The tape chooses the replays, but only a plan is sure to stay under checkpoints."""
        is_opened = opens_checkpoints(self.search.forms[schedule.problem])
        return schedule if is_opened else simulate(schedule.problem, {})

    def _choices(self, probed: float) -> list[Plan]:
        """How much the graph keeps matters beside its peak, the more so the more graphs follow."""
        eager = self.search.eager(probed)
        is_followed = self.trace_of((), 0).loss_input_bytes
        reserves = [self._least_held(probed), 2 * eager.own_peak, 0] if is_followed else [0]
        searches = [
            self._levels(probed, Surroundings(r), 1 / min(2, len(reserves)), math.inf)
            for r in reserves
        ]
        found = [schedule for levels in searches for schedule in levels.every_rung()]
        lean = min(found, key=lambda schedule: (schedule.footprint.kept, schedule.peak))
        return list(map(self._plan, dict.fromkeys([lean, *_best(found)])))


def _saved(trace: Trace) -> list[Storage]:
    """What the graph makes, and backward still has as it begins."""
    return [s for s in trace.kept.values() if not s.is_external and s.freed > trace.forward_end]


def _largest_left(schedule: Schedule, has_budget: bool) -> Leftover | None:
    problem = schedule.problem
    released = {need.value.storage for need, _ in schedule.served}
    kept = (storage for storage in _saved(problem.trace) if storage not in released)
    storage = max(kept, key=lambda storage: storage.nbytes, default=None)
    if storage is None or storage.key is None:
        return None
    node = problem.trace.nodes[storage.key.node]
    if storage.is_output:
        remedy = "it leaves its graph, so return less or remove the graph break after it"
    elif any(value.op and value.storage is storage for value in problem.values):
        remedy = f"a {'lower limit' if has_budget else '`budget`'} can recompute it"
    else:
        remedy = f"only a smaller batch would shrink it, as that op {node.refusal or 'needs it'}"
    return Leftover(storage.nbytes, node.name, node.subject, remedy)


def _best(schedules: list[Schedule]) -> list[Schedule]:
    """Those that no other beats in every way; if they are too many, an even choice of them."""

    def sizes(footprint: Footprint) -> tuple[int, ...]:
        return footprint.kept, footprint.forward, footprint.backward

    best: list[Schedule] = []
    for schedule in sorted(schedules, key=lambda schedule: (schedule.time, schedule.peak)):
        own = sizes(schedule.footprint)
        if not any(all(map(int.__le__, sizes(other.footprint), own)) for other in best):
            best.append(schedule)
    least = [min(best, key=lambda s, i=i: sizes(s.footprint)[i]) for i in range(3)]  # type: ignore[misc]
    return [*best[:: math.ceil(len(best) / _MOST_CHOICES)], *least]


def _refusal(leanest: Schedule, limit: int, least: int, is_cut_short: bool) -> BudgetError:
    problem, time = leanest.problem, leanest.peak_time
    way, node = "forward" if time < problem.turn else "backward", problem.node_at(time)
    where = f"in the {way} of {node.subject}" if node else "between forward and backward"
    shares = {
        "gradients and tensors in use": problem.during[time],
        "kernel workspace": problem.workspace[time],
        "outputs, and the reserve for the loss": problem.outside[time] - SLACK,
    }
    shares["saved and recomputed tensors"] = leanest.peak - SLACK - sum(shares.values())
    note = f" {_CUT_SHORT}" if is_cut_short else ""
    return refusal(limit, least, where, shares, note)
