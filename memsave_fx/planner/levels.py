"""The forms of one graph, from untiled to tightly tiled, and the best schedule among them.

Candidates change the graph, so each form has a trace and a ladder of its own. The rungs of all the
ladders are merged by their time.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile, takewhile
from operator import attrgetter

from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidates, Footprint, Form, opens_checkpoints
from memsave_fx.ir.trace import FOREVER, Trace
from memsave_fx.planner.evict import Effort
from memsave_fx.planner.ladder import Ladder
from memsave_fx.planner.price import price
from memsave_fx.planner.problem import Problem, Surroundings
from memsave_fx.planner.simulate import Schedule, simulate
from memsave_fx.planner.swaps import choose_swaps

# The levels are: untiled; tiled where that costs little time; three that are ever tighter; and
# those in which whole stretches of layers run in tiles, each in twice as many as the last.
_USUAL, _TIGHT, _LEVELS = 2, 5, 16
# Shares of the step's time. Up to these, a plan does not wait for further levels to be tried.
_MODEST_COST, _HIGH_COST = 0.35, 0.6
_SLOWEST = 3  # times the step's own, past which no stretch is cut into more tiles
_MOST_SPEEDUP = 2  # beyond this, the estimate of what respellings spare is not relied on
_LITTLE = 0.3  # of a limit, for one of the graphs that share it
_MARGIN = 0.98  # a level must lower the peak, or the price, by this much
_STEP_DOWN, _MOST_STEPS = 0.9, 8  # by which to go under the peak of the user's checkpoints
_COST_OF_HALVING = 0.1  # of the step's time, that is paid to halve that peak

TraceOf = Callable[[Form, float], Trace]
"""The trace of a form, with the measured workspace of the kernels of up to so many bytes."""


@dataclass
class Search:
    """What all the levels of one graph share."""

    trace_of: TraceOf
    device: Device
    has_budget: bool
    is_followed: bool = False  # whether later graphs may pile on top of what this one keeps
    effort: Effort = field(default_factory=Effort)
    forms: dict[Problem, Form] = field(default_factory=dict)
    swaps: dict[Form, Form] = field(default_factory=dict)  # by the respellings
    failure: str | None = None  # why a form could not be traced

    def swapped(self, candidates: Candidates) -> Form:
        """The form with the swaps that pay, on which every level builds."""
        if (base := candidates.respellings) not in self.swaps:
            self.swaps[base] = choose_swaps(
                candidates.swaps,
                lambda form: self.trace_of(base + form, 0),
                None if self.has_budget else self.device,
            )
        return base + self.swaps[base]

    def time_of(self, form: Form) -> int:
        return sum(map(self.device.time, self.trace_of(form, 0).kernels))

    def problem(self, form: Form, probed: float, surroundings: Surroundings) -> Problem:
        # Checkpoints rerun heavy ops, as a budget does, so they too forbid a write to a weight.
        has_budget = self.has_budget or opens_checkpoints(form)
        problem = Problem(self.trace_of(form, probed), self.device, has_budget, surroundings)
        self.forms[problem] = form
        return problem

    def eager(self, probed: float = 0) -> Footprint:
        return simulate(self.problem((), probed, Surroundings()), {}).footprint


class Levels:
    """The ladders of one spelling of a graph, each made when it is wanted."""

    def __init__(
        self,
        search: Search,
        candidates: Candidates,
        probed: float,
        surroundings: Surroundings,
        share: float = 1,
        ceiling: float | None = None,
    ) -> None:
        """`share` and `ceiling` are as for a `Ladder`."""
        self._search, self._candidates, self._probed = search, candidates, probed
        self._surroundings, self._share, self._ceiling = surroundings, share, ceiling
        self._ladders: dict[Form, Ladder | None] = {}
        self._base = search.swapped(candidates)
        self._untiled = self._ladder(0) or self._make(self._base)  # if fusing has failed
        self._top, self._ceiling = self._untiled.top, self._untiled.ceiling

    def _make(self, form: Form) -> Ladder:
        problem = self._search.problem(form, self._probed, self._surroundings)
        return Ladder(problem, self._search.effort, self._share, self._ceiling)

    def _ladder(self, level: int) -> Ladder | None:
        form = self._base + self._candidates.regions(level)
        if form not in self._ladders:
            failure = self._search.trace_of(form, 0).stopped
            self._search.failure = self._search.failure or failure
            self._ladders[form] = None if failure else self._make(form)
        return self._ladders[form]

    @cached_property
    def _usual(self) -> list[Ladder]:
        return list(dict.fromkeys((self._untiled, *filter(None, map(self._ladder, range(_USUAL))))))

    @cached_property
    def _tight(self) -> list[Ladder]:
        ladders = list(self._usual)
        for ladder in filter(None, map(self._ladder, range(_USUAL, _TIGHT))):
            ladders += [ladder] * _is_lower(ladder, ladders)
        return ladders

    def _stretched(self) -> Iterator[Ladder]:
        """Each takes more time than the last. They end when more tiles gain nothing, or when
        the step has come to be mostly the Python of its tiles."""
        earlier = list[Ladder]()
        for ladder in map(self._ladder, range(_TIGHT, _LEVELS)):
            if not ladder or not _is_lower(ladder, earlier):
                return
            earlier.append(ladder)
            yield ladder
            if ladder.top.time > _SLOWEST * self._step_time:
                return

    @cached_property
    def _all(self) -> list[Ladder]:
        return list(dict.fromkeys((*self._tight, *self._stretched())))

    def _top_fits(self, peak: int, limit: float) -> bool:
        return peak <= limit and self._top.footprint.own_peak <= self._untiled.ceiling

    def every_rung(self) -> Iterator[Schedule]:
        return (rung for ladder in self._all for rung in ladder.rungs())

    def within(self, limit: float, is_retained: bool = False) -> Schedule | None:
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
            if self._top_fits(peak_of(self._top.footprint), limit):
                return self._top
            modest, high = ((1 + cost) * self._top.time for cost in (_MODEST_COST, _HIGH_COST))
            if rung := first(self._usual, modest) or first(self._tight, high):
                return rung
            ladders = list(self._tight)
            for ladder in self._stretched():
                ladders.append(ladder)
                if ladder.top.peak <= limit:
                    break
            if rung := first(ladders, math.inf):
                return rung
        return None

    def roomy(self, schedule: Schedule, limit: float, keeps_all: bool) -> Schedule | None:
        """`schedule` or else the top of the first tighter form, that needs little of `limit`.

        With `keeps_all`, as under gradients of gradients, no replay is counted on.
        """

        def ladders() -> Iterator[Ladder]:
            yield from self._usual
            yield from self._tight[len(self._usual) :]
            yield from self._stretched()

        for ladder in dropwhile(lambda each: each.problem is not schedule.problem, ladders()):
            trace = ladder.problem.trace
            late = (s for s in trace.storages if s.born > trace.forward_end and not s.is_external)
            gradients = sum(s.nbytes for s in late if s.freed == FOREVER)  # which every form has
            if (ladder.top.peak if keeps_all else ladder.floor) - gradients <= _LITTLE * limit:
                return schedule if ladder.problem is schedule.problem else ladder.top
        return None

    def aimed_at(self, limit: float) -> Schedule | None:
        """Like `within`, from a few walks at this very limit, in a fraction of the time."""
        if self._top_fits(self._top.peak, limit):
            return self._top
        return _quickest(ladder.aimed_at(limit) for ladder in self._usual)

    def leanest(self) -> Schedule:
        best = self._top
        for ladder in reversed(self._all):
            if ladder.floor <= best.peak and ladder.lowest.footprint.own_peak <= ladder.ceiling:
                best = min(ladder.lowest, best, key=attrgetter("peak"))
        return best

    @cached_property
    def _plain_time(self) -> int:
        return self._search.time_of(self._candidates.respellings)

    @cached_property
    def _step_time(self) -> float:
        """What extra time is a share of: the step as slow as it was before the respellings.

        Otherwise a respelling that speeds up the step would make every replay look dearer.
        """
        speedup = min(max(self._search.time_of(()) / max(self._plain_time, 1), 1), _MOST_SPEEDUP)
        return max(self._top.time, 1) * speedup

    def _price(self, peak: int, time: int) -> float:
        extra = (time - self._plain_time) / self._step_time
        return price(peak / max(self._top.peak, 1), extra, self._search.device)

    def default(self) -> Schedule:
        """The best of the schedules that rerun no heavy op outside a tiled region."""
        best, lowest = self._top, math.inf
        for ladder in reversed(self._usual):
            extra = (1 - _MARGIN) * (ladder is not self._untiled)
            if extra + self._price(ladder.floor, ladder.top.time) > lowest:
                continue  # which spares the search
            for rung in ladder.cheap_rungs():
                if (asked := extra + self._price(rung.peak, rung.time)) < lowest:
                    best, lowest = rung, asked
        return best


class CheckpointedLevels(Levels):
    """For a graph with the user's own checkpoints. They are a ceiling: a schedule that opens them
    is taken only if it holds no more than one that leaves them as they are."""

    @cached_property
    def _opened(self) -> Levels:
        assert self._candidates.opened
        settings = self._probed, self._surroundings, self._share, self._top.footprint.own_peak
        return Levels(self._search, self._candidates.opened, *settings)

    def _under(self, ceiling: Schedule, found: Iterable[Schedule | None]) -> list[Schedule]:
        sizes = attrgetter("peak", "own_peak", *["kept"] * self._search.is_followed)
        most = sizes(ceiling.footprint)
        return [s for s in found if s and all(map(int.__le__, sizes(s.footprint), most))]

    def _either(self, closed: Schedule | None, opened: Schedule | None) -> Schedule | None:
        """Of two within a limit. If the checkpoints cannot meet it, it is the lower ceiling."""
        return _quickest([closed, *self._under(self._top, [opened])]) if closed else opened

    def every_rung(self) -> Iterator[Schedule]:
        yield from super().every_rung()
        yield from self._under(self._top, self._opened.every_rung())

    def within(self, limit: float, is_retained: bool = False) -> Schedule | None:
        if self._top.peak <= limit and not is_retained:  # so a long search could gain little
            return self._either(super().within(limit), self._opened.aimed_at(self._top.peak))
        opened = self._opened.within(min(limit, self._top.peak), is_retained)
        return self._either(super().within(limit, is_retained), opened)

    def leanest(self) -> Schedule:
        closed = super().leanest()
        return min([closed, *self._under(closed, [self._opened.leanest()])], key=attrgetter("peak"))

    def default(self) -> Schedule:
        """Whoever checkpoints wants memory, so this is the leanest that takes hardly more time."""
        closed = super().default()

        def is_quick(schedule: Schedule | None) -> bool:
            if schedule is None:
                return False
            halvings = math.log2(max(1, closed.peak / max(schedule.peak, 1)))
            return schedule.time <= closed.time * (1 + _COST_OF_HALVING * halvings)

        limits = (closed.peak * _STEP_DOWN**count for count in range(_MOST_STEPS))
        aimed = (self._opened.aimed_at(limit) for limit in limits)
        found = [self._opened.default(), self._opened._usual[-1].top, *takewhile(is_quick, aimed)]
        quick = filter(is_quick, self._under(closed, found))
        return min([closed, *quick], key=attrgetter("peak"))


def _is_lower(ladder: Ladder, others: list[Ladder]) -> bool:
    """Whether it lowers what no plan can do without, or what is kept."""
    return all(
        ladder.floor < _MARGIN * other.floor or ladder.top.peak < _MARGIN * other.top.peak
        for other in others
    )


def _quickest(found: Iterable[Schedule | None]) -> Schedule | None:
    return min(filter(None, found), key=attrgetter("time"), default=None)
