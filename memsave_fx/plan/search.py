"""Choosing a plan: from a ladder of plans that does not depend on the budget.

Each rung has a lower peak and a higher cost than the one above it, and a budget takes the first
rung that fits. So a smaller budget never gives a higher peak, and the last rung is the minimum.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from memsave_fx.plan.evict import Facts, Taste, schedule
from memsave_fx.plan.problem import Problem
from memsave_fx.plan.simulate import Plan, simulate

_TASTES = (Taste(0.05, 0.25), Taste(0.3, 0.5), Taste(1.0, 1.0))
_EFFORT = 60_000  # walks times ops, for each of the two searches
_MAX_WALKS, _MIN_WALKS = 120, 6
_MAX_CHEAP_COST = 0.5  # of the step
_MAX_COST = 2.0
_WORTH_OF_TIME = 0.7  # with no budget, 1% of the step's time must buy 0.7% of the peak


class Ladder:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.top = simulate(problem, {})
        self._walks = max(_MIN_WALKS, min(_MAX_WALKS, _EFFORT // max(len(problem.ops), 1)))

    @cached_property
    def _cheap(self) -> list[Plan]:
        return _rungs(self.top, self._search(False, self._walks // 2, _MAX_CHEAP_COST))

    @cached_property
    def _heavy(self) -> list[Plan]:
        return _rungs(self._cheap[-1], self._search(True, self._walks, _MAX_COST))

    def rungs(self) -> Iterator[Plan]:
        """Every plan that replays only cheap ops comes before any that replays a heavy one."""
        yield self.top
        yield from self._cheap[1:]
        yield from self._heavy[1:]

    def within(self, budget: float) -> Plan | None:
        return next((plan for plan in self.rungs() if plan.peak <= budget), None)

    def leanest(self) -> Plan:
        return self._heavy[-1]

    def default(self) -> Plan:
        def price(plan: Plan) -> float:
            return plan.peak / self.top.peak + _WORTH_OF_TIME * plan.cost / self.problem.cost

        return min(self._cheap, key=price) if self.top.peak else self.top

    def _search(self, allow_heavy: bool, walks: int, max_cost: float) -> Iterator[Plan]:
        """Finds the lowest limit that can be met, then spreads the other walks above it."""
        facts = Facts(self.problem, allow_heavy)
        top = (self._cheap[-1] if allow_heavy else self.top).peak
        if not facts.replayable or top <= facts.floor:
            return
        tastes = _TASTES if walks >= 30 else _TASTES[1:2]

        def plans(limit: float) -> list[Plan]:
            found = (schedule(facts, int(limit), t, max_cost * self.problem.cost) for t in tastes)
            return [simulate(self.problem, replays) for replays in found if replays is not None]

        limits = walks // len(tastes)
        halvings = min(7, limits // 2 + 1)
        low, high = float(max(facts.floor, 1)), float(top)
        for _ in range(halvings):
            middle = (low * high) ** 0.5
            yield from (found := plans(middle))
            low, high = (low, middle) if found else (middle, high)
        spread = limits - halvings
        for rung in range(spread):
            yield from plans(high * (top / high) ** ((rung + 1) / (spread + 1)))


def _rungs(top: Plan, plans: Iterator[Plan]) -> list[Plan]:
    rungs = [top]
    for plan in sorted(plans, key=lambda plan: (plan.cost, plan.peak)):
        if plan.peak < rungs[-1].peak and plan.own_peak <= rungs[-1].own_peak:
            rungs.append(plan)
    return rungs
