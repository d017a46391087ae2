"""The ladder of schedules for one problem, which does not depend on the budget.

Each rung has a lower peak and takes more time than the one above it, and a budget takes the first
rung that fits. So a smaller budget never gives a higher peak, and the last rung is the minimum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from memsave_fx.planner.evict import Effort, EvictionWeights, Facts, Order, find_order
from memsave_fx.planner.problem import Problem
from memsave_fx.planner.simulate import Schedule, simulate

_TASTES = (EvictionWeights(0.05, 0.25), EvictionWeights(0.3, 0.5), EvictionWeights(1.0, 1.0))
_WALKS_BY_SIZE = 40_000  # for each of the two searches
_SPARE_BY_SIZE = 2_500  # of that, for walks that choose partly by chance
_MIN_WALKS, _MAX_WALKS = 6, 400
_MAX_LIMITS, _MAX_HALVINGS = 36, 7
_MAX_CHEAP_COST, _MAX_COST = 0.5, 2.0  # of the kernels that are replayed, as a share of the step


class Ladder:
    def __init__(
        self, problem: Problem, effort: Effort, share: float = 1, ceiling: float | None = None
    ) -> None:
        """`share` is the part of the usual number of walks that it may take.

        No rung has a higher `own_peak` than `ceiling`, which by default is that of the top one.
        """
        self.problem, self.top, self.effort = problem, simulate(problem, {}), effort
        self.ceiling = self.top.footprint.own_peak if ceiling is None else ceiling
        size = len(problem.ops) + sum(max(0, len(op.inputs) - 4) for op in problem.ops) + 1
        self._walks = max(_MIN_WALKS, int(share * min(_MAX_WALKS, _WALKS_BY_SIZE // size)))
        self.spare = int(share * _SPARE_BY_SIZE // size)

    @cached_property
    def _cheap(self) -> _Search:
        walks = min(self._walks // 2, 90 + 2 * self.spare)
        facts = Facts(self.problem, allow_heavy=False)
        return _Search(self, facts, self.top, walks, _MAX_CHEAP_COST)

    @cached_property
    def _heavy(self) -> _Search:
        top, facts = self._cheap.lowest, Facts(self.problem, allow_heavy=True)
        return _Search(self, facts, top, self._walks, _MAX_COST)

    @property
    def floor(self) -> int:
        """No schedule has a lower peak."""
        return self._cheap.facts.floor

    @property
    def lowest(self) -> Schedule:
        return self._heavy.lowest

    def aimed_at(self, limit: float) -> Schedule | None:
        """The quickest of a few schedules that are sought for this limit alone."""

        def tries() -> Iterator[list[Schedule]]:
            yield [self.top]
            for allow_heavy, most in (False, _MAX_CHEAP_COST), (True, _MAX_COST):
                if (facts := Facts(self.problem, allow_heavy)).floor > limit:
                    return
                cost = most * self.problem.cost
                orders = (find_order(facts, int(limit), t, cost, self.effort) for t in _TASTES)
                yield [simulate(self.problem, order) for order in orders if order is not None]

        for found in tries():
            if fit := [
                s for s in found if s.peak <= limit and s.footprint.own_peak <= self.ceiling
            ]:
                return min(fit, key=lambda schedule: schedule.time)
        return None

    def cheap_rungs(self) -> list[Schedule]:
        return self._cheap.rungs[self.top.footprint.own_peak > self.ceiling :]

    def rungs(self) -> Iterator[Schedule]:
        """Every schedule that replays only cheap ops comes before any that replays a heavy one."""
        yield from self.cheap_rungs()
        yield from self._heavy.rungs[1:]


class _Search:
    """Finds the lowest limit under `top` that can be met, and on request the rungs between."""

    def __init__(
        self, ladder: Ladder, facts: Facts, top: Schedule, walks: int, max_cost: float
    ) -> None:
        self.facts, self._top = facts, top
        self._effort, self._ceiling = ladder.effort, ladder.ceiling
        self._max_cost, self._found = max_cost * facts.problem.cost, dict[Schedule, Order]()
        self._tastes = _TASTES if walks >= 30 else _TASTES[1:2]
        limits = min(walks // len(self._tastes), _MAX_LIMITS)
        self._halvings = min(_MAX_HALVINGS, limits // 2 + 1)
        self._spread = limits - self._halvings
        self._spare = min(ladder.spare, (walks - limits * len(self._tastes)) // 2)
        self._is_futile = not facts.replayable or top.peak <= facts.floor

    def _meets(self, limit: float, tastes: Sequence[EvictionWeights]) -> bool:
        orders = (
            find_order(self.facts, int(limit), t, self._max_cost, self._effort) for t in tastes
        )
        found = {simulate(self.facts.problem, o): o for o in orders if o is not None}
        self._found |= found
        return bool(found)

    def _try_under(self, schedule: Schedule, seed: int) -> None:
        """A small graph has walks to spare. They try other choices, partly by chance."""
        taste = self._tastes[seed % 2 % len(self._tastes)]._replace(seed=seed)
        self._meets(max(schedule.peak - 1, self.facts.floor), [taste])

    def _try_fewer(self, schedule: Schedule) -> None:
        """A walk may evict a value that is back by the time of the peak, which gains nothing."""
        order = self._found.get(schedule, {})
        for index in list(order)[: self._spare]:
            ops = [reach.op for reach in order[index] if reach.op]
            if all(value.can_keep for op in ops for value in op.values):
                fewer = {i: replays for i, replays in order.items() if i != index}
                if (found := simulate(self.facts.problem, fewer)).peak <= schedule.peak:
                    self._found[found] = order = fewer

    def _descent(self, lowest: int = 0) -> list[Schedule]:
        rungs = [self._top]
        for found in sorted(self._found, key=lambda schedule: (schedule.time, schedule.peak)):
            is_lower = lowest <= found.peak < rungs[-1].peak
            if is_lower and found.footprint.own_peak <= self._ceiling:
                rungs.append(found)
        return rungs

    @cached_property
    def lowest(self) -> Schedule:
        if self._is_futile:
            return self._top
        low, high = float(max(self.facts.floor, 1)), float(self._top.peak)
        for _ in range(self._halvings):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if self._meets(middle, self._tastes) else (middle, high)
        for seed in range(1, self._spare // 2):
            self._try_under(self._descent()[-1], seed)
        self._try_fewer(self._descent()[-1])
        return self._descent()[-1]

    @cached_property
    def rungs(self) -> list[Schedule]:
        """They end at the peak of `lowest`, so that the minimum is known without them."""
        if (lowest := self.lowest.peak) == self._top.peak:
            return [self._top]
        for rung in range(1, self._spread + 1):
            limit = lowest * (self._top.peak / lowest) ** (rung / (self._spread + 1))
            self._meets(limit, self._tastes)
        seeds = iter(range(1, 2 * self._spare))
        while True:
            for schedule in self._descent(lowest)[:-1]:
                if (seed := next(seeds, None)) is None:
                    return self._descent(lowest)
                self._try_under(schedule, seed)
