"""Choosing the plans for a graph, to suit its budget and its place in the step."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, Budget, refusal
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidates, Footprint, Form, Kind, Plan, opens_checkpoints
from memsave_fx.ir.units import format_bytes
from memsave_fx.planner.evict import Effort
from memsave_fx.planner.growth import Growth
from memsave_fx.planner.levels import CheckpointedLevels, Levels, Search, TraceOf
from memsave_fx.planner.problem import Surroundings
from memsave_fx.planner.simulate import LOSS_TENSORS, Schedule, simulate
from memsave_fx.planner.wiring import wire

_SPANS = 3  # plans for each doubling of the length
_SHORTEST = 1 / 8  # of the first length. Shorter batches share one plan.
_PROBE_TO_EXPLAIN = 2**30  # how far probes may exceed a budget that is going to be refused
_MOST_CHOICES = 48  # for one of several graphs
_LIFTED = "A graph runs without Inductor, which would lift its peak above eager's."
_CUT_SHORT = "The search reached its limit of work, and took the best plan that it had by then."
_UNSURE = (
    "may go over the budget by {}, if the loss outside the model takes all that is allowed for it. "
    "memsave_fx.step() plans the loss too, and needs no such guess."
)


class Role(enum.Enum):
    """What a graph is in its step."""

    STEP = enum.auto()  # all of it
    MODEL = enum.auto()  # all but a loss that may follow
    PART = enum.auto()  # one of several, among which a scope shares any budget
    EVICTED = enum.auto()  # one of several, under a tape that chooses the replays as it goes
    EVALUATION = enum.auto()  # without gradients. It is tiled to suit a budget, and never refused.


class Goal(NamedTuple):
    budget: Budget | None
    device: Device
    role: Role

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


def choose_for_lengths(
    candidates: Candidates,
    trace_of: TraceOf,
    growth_of: Callable[[Form], Growth],
    factor: int,
    goal: Goal,
) -> list[Plan]:
    """Plans within a limit for spans of lengths, up to `factor` times the present one.

    `candidates` and `trace_of` are for the longest. There are none if the present length has none.
    """
    planner, plans = _Planner(candidates, trace_of, goal), list[Plan]()
    steps = range(round(_SPANS * math.log2(_SHORTEST)), math.floor(_SPANS * math.log2(factor)) + 1)
    if trace_of(planner.swapped, 0).stopped or candidates.obstacle:
        return []
    if opened := candidates.opened:
        planner.search.swapped(opened)  # by the longest, like those of the graph as it is
    scales = [2 ** (step / _SPANS) for step in steps]
    # Tighter tiles take more traces, so they are tried only if the present length needs them.
    present = partial(planner.for_span, growth_of, 2 ** (-1 / _SPANS), 1)
    is_tight = not present(may_tighten=False)
    if is_tight and not present(may_tighten=True):
        return []
    for shortest, longest in pairwise([0, *scales]):
        if plan := planner.for_span(growth_of, shortest, longest, is_tight):
            plans.append(plan)
        elif longest > 1:
            break
    return plans


class _Planner:
    def __init__(self, candidates: Candidates, trace_of: TraceOf, goal: Goal) -> None:
        self.candidates, self.trace_of, self.goal = candidates, trace_of, goal
        self.search = Search(trace_of, goal.device, bool(goal.budget), not goal.is_whole)
        self.swapped = self.search.swapped(candidates)

    def _levels(
        self, probed: float, surroundings: Surroundings, *rest: float, search: Search | None = None
    ) -> Levels:
        kind = CheckpointedLevels if self.candidates.opened else Levels
        return kind(search or self.search, self.candidates, probed, surroundings, *rest)

    def plans(self) -> list[Plan]:
        budget, role, trace = self.goal.budget, self.goal.role, self.trace_of(self.swapped, 0)
        if obstacle := trace.stopped or self.candidates.obstacle:
            # The evicting tape holds the budget of a step.
            if role is Role.EVALUATION or (budget and role in (Role.STEP, Role.EVICTED)):
                return [Plan(self.swapped, notes=(obstacle,))]
            warning = f"The budget is not enforced. {obstacle}" if budget else trace.stopped
            return [
                Plan(
                    self.swapped, warning=warning and f"left part of the model as it is. {warning}"
                )
            ]
        if budget and role is Role.PART:
            return self._choices(
                max(budget.nbytes or math.inf, _PROBE_TO_EXPLAIN * (not budget.is_resident))
            )
        if budget:
            return [self._fit(budget) if self.goal.is_whole else self._form(budget)]
        # Later graphs pile on top of what this one keeps, so let that set the peak.
        is_followed = role is Role.PART and trace.loss_input_bytes
        reserve = self._least_held(0) if is_followed else 0
        return [self._plan(self._levels(0, Surroundings(reserve)).default())]

    def _least_held(self, probed: float) -> int:
        """What the graph takes at its fullest, however much it recomputes."""
        return max(self.search.problem(self.swapped, probed, Surroundings()).during)

    def _plan(self, schedule: Schedule, **fields: object) -> Plan:
        form = self.search.forms[schedule.problem]
        failure = self.search.failure
        notes = [f"A graph cannot be tiled or fused. {failure}"] if failure else []
        notes += [_CUT_SHORT] * self.search.effort.is_spent
        has_regions = any(candidate.kind in (Kind.TILE, Kind.FUSE) for candidate in form)
        plan = Plan(
            form,
            wire(schedule),
            schedule.footprint._replace(keeps_inputs=has_regions),
            notes=tuple(notes),
            warning=" ".join(["may save less than it could.", *notes]) if notes else None,
            is_provisional=schedule.problem.trace.is_provisional,
            kernels=sum(kernel.repeats for kernel in schedule.problem.trace.kernels),
        )
        return plan._replace(**fields)  # type: ignore[arg-type]

    def _fit(self, budget: Budget) -> Plan:
        """The quickest plan within `budget`, for a graph that is the whole step."""

        def limit_with(probed: float) -> float:
            size = budget.in_bytes(self.trace_of((), probed).peak if budget.share else 0)
            return math.inf if size is None else size

        unknown = self.trace_of((), 0).loss_input_bytes * (self.goal.role is Role.MODEL)
        reserve = LOSS_TENSORS * unknown
        most = 0 if budget.is_resident else _PROBE_TO_EXPLAIN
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
            raise _refusal(leanest, int(limit), self.search.effort.is_spent)
        warning = unknown and _UNSURE.format(format_bytes(leanest.peak - int(limit)))
        return self._plan(leanest, budget=int(limit), warning=warning or None)

    def _form(self, budget: Budget) -> Plan:
        """No replays, in the form that would be best if the graph had `budget` to itself."""
        eager = self.search.eager()
        levels, limit = self._levels(0, Surroundings()), budget.in_bytes(eager.own_peak)
        best = (limit and levels.within(limit)) or levels.leanest()
        return self._plan(self._for_the_tape(best), eager=eager)

    def _for_the_tape(self, schedule: Schedule) -> Schedule:
        """The tape chooses the replays, but only a plan is sure to stay under checkpoints."""
        is_opened = opens_checkpoints(self.search.forms[schedule.problem])
        return schedule if is_opened else simulate(schedule.problem, {})

    def for_span(
        self,
        growth_of: Callable[[Form], Growth],
        shortest: float,
        longest: float,
        may_tighten: bool,
    ) -> Plan | None:
        """As `_fit` or `_form` would make it, for every length between two scales."""
        budget, is_evicted, eager = self.goal.budget, self.goal.role is Role.EVICTED, None
        assert budget is not None
        if budget.share is not None or is_evicted:
            scale = shortest or longest / 4
            eager = replace(self.search, trace_of=lambda f, _: growth_of(f).likely(scale)).eager()
            shortest = scale if budget.share is not None else shortest
        limit = budget.in_bytes(eager.own_peak if eager else 0) or 0
        trace_of = cache(lambda form: growth_of(form).at_most(longest))
        search = replace(self.search, trace_of=lambda form, _: trace_of(form), effort=Effort())
        unknown = trace_of(self.swapped).loss_input_bytes * (self.goal.role is Role.MODEL)
        surroundings = Surroundings(LOSS_TENSORS * unknown, SLACK, not is_evicted)
        found = self._levels(0, surroundings, search=search).aimed_at(limit, may_tighten)
        if found is None:
            return None
        if is_evicted:
            return self._plan(self._for_the_tape(found), eager=eager, span=(shortest, longest))
        return self._plan(found, budget=limit, span=(shortest, longest))

    def _choices(self, probed: float) -> list[Plan]:
        """How much the graph keeps matters beside its peak, the more so the more graphs follow."""
        eager = self.search.eager(probed)
        reserves = [self._least_held(probed), 2 * eager.own_peak, 0] if eager.loss else [0]
        searches = [
            self._levels(probed, Surroundings(r), 1 / min(2, len(reserves)), math.inf)
            for r in reserves
        ]
        lean = searches[0].leanest()
        found = [lean, *(schedule for levels in searches for schedule in levels.every_rung())]
        return [
            self._plan(schedule, eager=eager) for schedule in dict.fromkeys([lean, *_best(found)])
        ]


def _best(schedules: list[Schedule]) -> list[Schedule]:
    """Those that no other beats in every way; if they are too many, an even choice of them."""

    def sizes(footprint: Footprint) -> tuple[int, ...]:
        return footprint.kept, footprint.forward, footprint.backward, footprint.backward_held

    best: list[Schedule] = []
    for schedule in sorted(schedules, key=lambda schedule: (schedule.time, schedule.peak)):
        own = sizes(schedule.footprint)
        if not any(all(map(int.__le__, sizes(other.footprint), own)) for other in best):
            best.append(schedule)
    least = [min(best, key=lambda s, i=i: sizes(s.footprint)[i]) for i in range(4)]  # type: ignore[misc]
    return [*best[:: math.ceil(len(best) / _MOST_CHOICES)], *least]


def _refusal(leanest: Schedule, limit: int, is_cut_short: bool) -> BudgetError:
    problem, time = leanest.problem, leanest.peak_time
    way, node = "forward" if time < problem.turn else "backward", problem.node_at(time)
    where = f"in the {way} of {node.subject}" if node else "between forward and backward"
    shares = {
        "gradients and tensors in use": problem.during[time],
        "kernel workspace": problem.workspace[time],
        "outputs, and the reserve for the loss": problem.outside[time] - SLACK,
    }
    shares["saved and recomputed tensors"] = leanest.peak - SLACK - sum(shares.values())
    return refusal(limit, leanest.peak, where, shares, f" {_CUT_SHORT}" * is_cut_short)
