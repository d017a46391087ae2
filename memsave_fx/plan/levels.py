"""One ladder of plans over all the levels of tiling, each of which is a problem of its own."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import chain, takewhile
from typing import NamedTuple

from memsave_fx.plan.problem import Problem
from memsave_fx.plan.search import Ladder
from memsave_fx.plan.simulate import Plan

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

    def _merged(self, ladders: dict[int, Ladder]) -> Iterator[Rung]:
        def rungs(level: int) -> Iterator[Rung]:
            return (Rung(level, ladders[level].problem, plan) for plan in ladders[level].rungs())

        return heapq.merge(*map(rungs, ladders), key=self._extra_cost)

    @cached_property
    def _all(self) -> dict[int, Ladder]:
        """Tightens for as long as that helps."""
        ladders = self._ladders(_USUAL)
        for level in range(_USUAL, LEVELS):
            goal = _MARGIN * min(ladder.leanest().peak for ladder in ladders.values())
            if ladder := self._ladder(level):
                if ladder.floor > goal or ladder.leanest().peak > goal:
                    break
                ladders[level] = ladder
        return ladders

    def rungs(self) -> Iterator[Rung]:
        """Each is lower than the one before. Their order does not depend on any budget."""
        yield (last := Rung(0, self._untiled.problem, self._untiled.top))

        def stages() -> Iterator[Iterator[Rung]]:
            usual = self._merged(self._ladders(_USUAL))
            yield takewhile(lambda rung: self._extra_cost(rung) <= _MODEST_COST, usual)
            yield self._merged(self._all)

        for rung in chain.from_iterable(stages()):
            if rung.plan.peak < last.plan.peak and rung.plan.own_peak <= self._untiled.top.own_peak:
                yield (last := rung)

    def within(self, budget: float) -> Rung | None:
        return next((rung for rung in self.rungs() if rung.plan.peak <= budget), None)

    def leanest(self) -> Rung:
        return list(self.rungs())[-1]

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
