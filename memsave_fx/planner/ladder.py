"""Choosing a plan: from a ladder of plans that does not depend on the budget.

Each rung has a lower peak and a higher cost than the one above it, and a budget takes the first
rung that fits. So a smaller budget never gives a higher peak, and the last rung is the minimum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from memsave_fx.planner.evict import Facts, Taste, schedule
from memsave_fx.planner.problem import Problem
from memsave_fx.planner.simulate import Plan, simulate

_TASTES = (Taste(0.05, 0.25), Taste(0.3, 0.5), Taste(1.0, 1.0))
_EFFORT = 40_000  # walks times ops, for each of the two searches
_SPARE_EFFORT = 5_000  # of that, for walks that choose partly by chance
_MIN_WALKS, _MAX_WALKS = 6, 400
_MAX_LIMITS = 36
_MAX_CHEAP_COST = 0.5  # of the step
_MAX_COST = 2.0


class Ladder:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.top = simulate(problem, {})
        self._walks = max(_MIN_WALKS, min(_MAX_WALKS, _EFFORT // max(len(problem.ops), 1)))

    @cached_property
    def floor(self) -> int:
        """No plan has a lower peak."""
        return Facts(self.problem, allow_heavy=False).floor

    @cached_property
    def cheap(self) -> list[Plan]:
        return self._search(self.top, False, min(self._walks // 2, 90), _MAX_CHEAP_COST)

    @cached_property
    def _heavy(self) -> list[Plan]:
        return self._search(self.cheap[-1], True, self._walks, _MAX_COST)

    def rungs(self) -> Iterator[Plan]:
        """Every plan that replays only cheap ops comes before any that replays a heavy one."""
        yield self.top
        yield from self.cheap[1:]
        yield from self._heavy[1:]

    def _search(self, top: Plan, allow_heavy: bool, walks: int, max_cost: float) -> list[Plan]:
        """The rungs from `top` down: finds the lowest limit that can be met, then fills in."""
        facts = Facts(self.problem, allow_heavy)
        if not facts.replayable or top.peak <= facts.floor:
            return [top]
        tastes = _TASTES if walks >= 30 else _TASTES[1:2]
        found: list[Plan] = []

        def meets(limit: float, tastes: Sequence[Taste]) -> bool:
            tries = (schedule(facts, int(limit), t, max_cost * self.problem.cost) for t in tastes)
            plans = [simulate(self.problem, replays) for replays in tries if replays is not None]
            found.extend(plans)
            return bool(plans)

        limits = min(walks // len(tastes), _MAX_LIMITS)
        halvings = min(7, limits // 2 + 1)
        low, high = float(max(facts.floor, 1)), float(top.peak)
        for _ in range(halvings):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if meets(middle, tastes) else (middle, high)
        spread = limits - halvings
        for rung in range(spread):
            meets(high * (top.peak / high) ** ((rung + 1) / (spread + 1)), tastes)

        # A small graph has walks to spare. They try, by other choices, to get under each rung.
        spare = min(walks - limits * len(tastes), _SPARE_EFFORT // len(self.problem.ops))
        seeds = iter(range(1, spare))
        while True:
            for plan in _rungs(top, found):
                if (seed := next(seeds, None)) is None:
                    return _rungs(top, found)
                meets(
                    max(plan.peak - 1, facts.floor),
                    [tastes[seed % 2 % len(tastes)]._replace(seed=seed)],
                )


def _rungs(top: Plan, plans: Sequence[Plan]) -> list[Plan]:
    rungs = [top]
    for plan in sorted(plans, key=lambda plan: (plan.cost, plan.peak)):
        if plan.peak < rungs[-1].peak and plan.own_peak <= rungs[-1].own_peak:
            rungs.append(plan)
    return rungs
