"""One ladder of plans over all the levels of tiling, each of which is a problem of its own."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from memsave_fx.planner.ladder import Ladder
from memsave_fx.planner.problem import Problem
from memsave_fx.planner.simulate import Plan

LEVELS = 5  # untiled; tiled where that costs little time; and three that are ever tighter
_USUAL = 2  # the levels that are always tried
_MODEST_COST = 0.35  # of the step. Up to here, a plan does not wait for tighter levels to be tried.
_WORTH_OF_TIME = 0.7  # with no budget, 1% of the step's time must buy 0.7% of the peak
_MARGIN = 0.98  # a level must lower the peak, or the price, by this much


class Rung(NamedTuple):
    level: int
    problem: Problem
    plan: Plan


class Levels:
    def __init__(self, problem_at: Callable[[int], Problem | None]) -> None:
        """`problem_at` gives None for a level that is the same as the one before."""

        @cache
        def ladder(level: int) -> Ladder | None:
            problem = problem_at(level)
            return None if problem is None else Ladder(problem)

        untiled = ladder(0)
        assert untiled is not None
        self._ladder, self._untiled = ladder, untiled

    def _ladders(self, count: int) -> dict[int, Ladder]:
        return {level: ladder for level in range(count) if (ladder := self._ladder(level))}

    def _extra_cost(self, rung: Rung) -> float:
        base = self._untiled.problem.cost
        return (rung.problem.cost + rung.plan.cost - base) / max(base, 1)

    @cached_property
    def _all(self) -> dict[int, Ladder]:
        """Tightens for as long as that lowers what no plan can do without."""
        ladders = self._ladders(_USUAL)
        for level in range(_USUAL, LEVELS):
            if ladder := self._ladder(level):
                if ladder.floor > _MARGIN * min(other.floor for other in ladders.values()):
                    break
                ladders[level] = ladder
        return ladders

    def _rungs(self, level: int, ladder: Ladder) -> Iterator[Rung]:
        plans = (plan for plan in ladder.rungs() if plan.own_peak <= self._untiled.top.own_peak)
        return (Rung(level, ladder.problem, plan) for plan in plans)

    def within(self, budget: float, is_retained: bool = False) -> Rung | None:
        """The first rung that fits, in an order that does not depend on `budget`.

        With `is_retained` it also fits under `retain_graph=True`, if any does.
        """
        for peak_of in [attrgetter("retained_peak")] * is_retained + [attrgetter("peak")]:
            if peak_of(self._untiled.top) <= budget:
                return Rung(0, self._untiled.problem, self._untiled.top)
            usual = self._first(self._ladders(_USUAL), peak_of, budget, _MODEST_COST)
            if rung := usual or self._first(self._all, peak_of, budget, math.inf):
                return rung
        return None

    def _first(
        self,
        ladders: dict[int, Ladder],
        peak_of: Callable[[Plan], int],
        budget: float,
        max_cost: float,
    ) -> Rung | None:
        streams = (
            takewhile(lambda rung: self._extra_cost(rung) <= max_cost, self._rungs(level, ladder))
            for level, ladder in ladders.items()
            if ladder.floor <= budget
        )
        rungs = heapq.merge(*streams, key=self._extra_cost)
        return next((rung for rung in rungs if peak_of(rung.plan) <= budget), None)

    def leanest(self) -> Rung:
        best = Rung(0, self._untiled.problem, self._untiled.top)
        for level, ladder in reversed(self._all.items()):
            if ladder.floor <= best.plan.peak:
                rungs = (*self._rungs(level, ladder), best)
                best = min(rungs, key=lambda rung: rung.plan.peak)
        return best

    def default(self) -> Rung:
        """The best of the plans that rerun no heavy op outside a tiled region."""
        top = self._untiled.top

        def price(level: int, problem: Problem, peak: int, cost: int) -> float:
            time = (problem.cost + cost) / max(self._untiled.problem.cost, 1)
            return peak / max(top.peak, 1) + _WORTH_OF_TIME * time + (1 - _MARGIN) * level

        best, lowest = Rung(0, self._untiled.problem, top), math.inf
        for level, ladder in reversed(self._ladders(_USUAL).items()):
            if price(level, ladder.problem, ladder.floor, 0) > lowest:
                continue  # which spares the search
            for plan in ladder.cheap:
                asked = price(level, ladder.problem, plan.peak, plan.cost)
                if asked < lowest and plan.own_peak <= top.own_peak:
                    best, lowest = Rung(level, ladder.problem, plan), asked
        return best
