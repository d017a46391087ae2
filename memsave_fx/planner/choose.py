"""Choosing among candidates and replays, by one measure: the time that a lower peak costs.

Candidates change the graph, so each form of it has a trace and a ladder of its own. The rungs of
all the ladders are merged by their time.
"""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, Budget, refusal
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidates, Footprint, Form, Kind, Plan
from memsave_fx.ir.trace import Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.planner.evict import Effort
from memsave_fx.planner.ladder import Ladder
from memsave_fx.planner.problem import Problem, Surroundings
from memsave_fx.planner.simulate import LOSS_TENSORS, Schedule, simulate
from memsave_fx.planner.swaps import choose_swaps
from memsave_fx.planner.wiring import wire

_LEVELS = 5  # untiled; tiled where that costs little time; and three that are ever tighter
_USUAL = 2  # the levels that are always tried
_MODEST_COST = 0.35  # of the step. Up to here, a plan does not wait for tighter levels to be tried.
_WORTH_OF_TIME = 0.7  # with no budget, 1% of the step's time must buy 0.7% of the peak
_MARGIN = 0.98  # a level must lower the peak, or the price, by this much
_PROBE_TO_EXPLAIN = 2**30  # how far probes may exceed a budget that is going to be refused
_MOST_CHOICES = 48  # for one of several graphs
_LIFTED = "A graph runs without Inductor, which would lift its peak above eager's."
_CUT_SHORT = "The search reached its limit of work, and took the best plan that it had by then."
_UNSURE = (
    "may go over the budget by {}, if the loss outside the model takes all that is allowed for it. "
    "memsave_fx.step() plans the loss too, and needs no such guess."
)

TraceOf = Callable[[Form, float], Trace]
"""The trace of a form, with the measured workspace of the kernels of up to so many bytes."""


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
        self.candidates, self.trace_of, self.goal, self.effort = (
            candidates,
            trace_of,
            goal,
            Effort(),
        )
        base = candidates.respellings
        swaps = choose_swaps(trace_of(base, 0), candidates.swaps, lambda f: trace_of(base + f, 0))
        self.swapped = base + swaps
        self.forms: dict[Problem, Form] = {}
        self.failure: str | None = None  # why a form could not be traced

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
            return self._choices(budget.nbytes or math.inf)
        if budget:
            return [self._fit(budget) if role in (Role.STEP, Role.MODEL) else self._form(budget)]
        # Later graphs pile on top of what this one keeps, so let that set the peak.
        is_followed = role is Role.PART and trace.loss_input_bytes
        reserve = self._least_held(0) if is_followed else 0
        return [self._plan(_Levels(self, 0, Surroundings(reserve)).default())]

    def problem(self, trace: Trace, surroundings: Surroundings) -> Problem:
        return Problem(trace, self.goal.device, self.goal.budget is not None, surroundings)

    def _least_held(self, probed: float) -> int:
        """What the graph takes at its fullest, however much it recomputes."""
        return max(self.problem(self.trace_of(self.swapped, probed), Surroundings()).during)

    def _plan(self, schedule: Schedule, **fields: object) -> Plan:
        form = self.forms[schedule.problem]
        notes = [f"A graph cannot be tiled or fused. {self.failure}"] if self.failure else []
        notes += [_CUT_SHORT] * self.effort.is_spent
        has_regions = any(candidate.kind in (Kind.TILE, Kind.FUSE) for candidate in form)
        plan = Plan(
            form,
            wire(schedule),
            schedule.footprint._replace(keeps_inputs=has_regions),
            notes=tuple(notes),
            warning=" ".join(["may save less than it could.", *notes]) if notes else None,
            is_provisional=schedule.problem.trace.is_provisional,
        )
        return plan._replace(**fields)  # type: ignore[arg-type]

    def _fit(self, budget: Budget) -> Plan:
        """The quickest plan within `budget`, for a graph that is the whole step."""

        def limit_with(probed: float) -> float:
            size = budget.in_bytes(self.trace_of((), probed).peak if budget.share else 0)
            return math.inf if size is None else size

        unknown = self.trace_of((), 0).loss_input_bytes * (self.goal.role is Role.MODEL)
        reserve = LOSS_TENSORS * unknown
        for probed in sorted({guess := limit_with(0), max(guess, _PROBE_TO_EXPLAIN)}):
            levels, limit = (
                _Levels(self, probed, Surroundings(reserve, SLACK, True)),
                limit_with(probed),
            )
            if limit == math.inf:
                return self._plan(leanest := levels.leanest(), budget=leanest.peak)
            if schedule := levels.within(limit, budget.is_retained):
                return self._plan(schedule, budget=int(limit))
        # Eager takes at least this, whatever its loss is. What it may meet is not refused.
        leanest, eager = levels.leanest(), self.trace_of((), probed).peak - unknown
        if limit < eager:
            raise _refusal(leanest, int(limit), self.effort.is_spent)
        warning = unknown and _UNSURE.format(format_bytes(leanest.peak - int(limit)))
        return self._plan(leanest, budget=int(limit), warning=warning or None)

    def _form(self, budget: Budget) -> Plan:
        """No replays, in the form that would be best if the graph had `budget` to itself."""
        eager = simulate(self.problem(self.trace_of((), 0), Surroundings()), {}).footprint
        levels, limit = _Levels(self, 0, Surroundings()), budget.in_bytes(eager.own_peak)
        best = (limit and levels.within(limit, is_retained=False)) or levels.leanest()
        return self._plan(simulate(best.problem, {}), eager=eager)

    def _choices(self, probed: float) -> list[Plan]:
        """How much the graph keeps matters beside its peak, the more so the more graphs follow."""
        probed = max(probed, _PROBE_TO_EXPLAIN)
        eager = simulate(self.problem(self.trace_of((), probed), Surroundings()), {}).footprint
        reserves = [self._least_held(probed), 2 * eager.own_peak, 0] if eager.loss else [0]
        searches = [
            _Levels(self, probed, Surroundings(r), 1 / min(2, len(reserves)), math.inf)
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


class _Levels:
    """The ladders of a graph's forms, from untiled to tightly tiled, each made when wanted."""

    def __init__(
        self,
        planner: _Planner,
        probed: float,
        surroundings: Surroundings,
        share: float = 1,
        ceiling: float | None = None,
    ) -> None:
        self._planner, self._probed = planner, probed
        self._surroundings, self._share, self._ceiling = surroundings, share, ceiling
        self._ladders: dict[Form, Ladder | None] = {}
        self._untiled = self._ladder(0) or self._make(planner.swapped)  # if fusing has failed
        self._top, self._ceiling = self._untiled.top, self._untiled.ceiling

    def _make(self, form: Form) -> Ladder:
        planner = self._planner
        problem = planner.problem(planner.trace_of(form, self._probed), self._surroundings)
        planner.forms[problem] = form
        return Ladder(problem, planner.effort, self._share, self._ceiling)

    def _ladder(self, level: int) -> Ladder | None:
        form = self._planner.swapped + self._planner.candidates.regions(level)
        if form not in self._ladders:
            failure = self._planner.trace_of(form, 0).stopped
            self._planner.failure = self._planner.failure or failure
            self._ladders[form] = None if failure else self._make(form)
        return self._ladders[form]

    @cached_property
    def _usual(self) -> list[Ladder]:
        return list(dict.fromkeys((self._untiled, *filter(None, map(self._ladder, range(_USUAL))))))

    @cached_property
    def _all(self) -> list[Ladder]:
        """With the tighter levels that lower what no plan can do without, or what is kept."""
        ladders = list(self._usual)
        for ladder in filter(None, map(self._ladder, range(_USUAL, _LEVELS))):
            if all(
                ladder.floor < _MARGIN * other.floor or ladder.top.peak < _MARGIN * other.top.peak
                for other in ladders
            ):
                ladders.append(ladder)
        return ladders

    def every_rung(self) -> Iterator[Schedule]:
        return (rung for ladder in self._all for rung in ladder.rungs())

    def within(self, limit: float, is_retained: bool) -> Schedule | None:
        """The first rung that fits, in an order that does not depend on `limit`.

        With `is_retained` it also fits under `retain_graph=True`, if any does.
        """

        def first(ladders: list[Ladder], longest: float) -> Schedule | None:
            streams = (
                takewhile(lambda rung: rung.time <= longest, each.rungs())
                for each in ladders
                if each.floor <= limit
            )
            rungs = heapq.merge(*streams, key=attrgetter("time"))
            return next((rung for rung in rungs if peak_of(rung.footprint) <= limit), None)

        for peak_of in [attrgetter("retained_peak")] * is_retained + [attrgetter("peak")]:
            if peak_of(self._top.footprint) <= limit:
                return self._top
            modest = (1 + _MODEST_COST) * self._top.time
            if rung := first(self._usual, modest) or first(self._all, math.inf):
                return rung
        return None

    def leanest(self) -> Schedule:
        best = self._top
        for ladder in reversed(self._all):
            if ladder.floor <= best.peak and ladder.lowest.footprint.own_peak <= ladder.ceiling:
                best = min(ladder.lowest, best, key=attrgetter("peak"))
        return best

    def default(self) -> Schedule:
        """The best of the schedules that rerun no heavy op outside a tiled region."""

        def price(ladder: Ladder, peak: int, time: int) -> float:
            shares = peak / max(self._top.peak, 1), time / max(self._top.time, 1)
            return (
                shares[0]
                + _WORTH_OF_TIME * shares[1]
                + (1 - _MARGIN) * (ladder is not self._untiled)
            )

        best, lowest = self._top, math.inf
        for ladder in reversed(self._usual):
            if price(ladder, ladder.floor, ladder.top.time) > lowest:
                continue  # which spares the search
            for rung in ladder.cheap_rungs():
                if (asked := price(ladder, rung.peak, rung.time)) < lowest:
                    best, lowest = rung, asked
        return best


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
