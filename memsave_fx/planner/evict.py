"""Replays for one limit: walk through the step, and evict whenever memory would overflow.

Every value that no kernel is using sits in a pool. An evicted value is replayed when backward, or
another replay, needs it; it then joins the pool again, so checkpoints nest wherever that is
forced. As the whole step is known, an eviction reaches back to the value's last use.
"""

from __future__ import annotations

import enum
import heapq
import random
from collections import defaultdict
from itertools import count
from typing import NamedTuple

from memsave_fx.ir.trace import FOREVER, totals
from memsave_fx.planner.problem import Op, Problem, Value

Order = dict[int, list[Value]]
"""By index into the needs: the replays just before that need, each as the value that it reaches."""

MAX_WORK = 5_000_000  # steps of all the walks for one graph together


class Effort:
    """Counts steps and not seconds, so that every rank comes to the same plan."""

    def __init__(self) -> None:
        self.left = MAX_WORK

    @property
    def is_spent(self) -> bool:
        return self.left <= 0


class EvictionWeights(NamedTuple):
    """Which value goes first: the one with the least cost for each byte, weighed by these."""

    run_length: float  # how much it counts to join a long run of evicted values
    distance: float  # how much it counts that the value is not needed soon
    seed: int = 0  # unless zero, every value's score is off by a factor, to try other choices


class _Event(enum.IntEnum):
    """What happens to a value, in the order in which things happen at one time."""

    IDLE = enum.auto()  # the forward pass is done with it
    SERVED = enum.auto()  # a need for it is over
    RETIRED = enum.auto()  # no replay can want it any more
    NEEDED = enum.auto()


class _Overflow(Exception):
    """The limit cannot be met, or only at too great a cost."""


class Facts:
    """What is the same for every limit."""

    def __init__(self, problem: Problem, allow_heavy: bool) -> None:
        self.problem = problem
        self.sources = {op: list(dict.fromkeys(op.sources)) for op in problem.ops}
        self.starts: defaultdict[Value, list[int]] = defaultdict(list)
        for need in problem.needs:
            self.starts[need.value].append(need.start)
        self.replayable: set[Value] = set()
        for op in problem.ops:
            if all(value.can_keep or value in self.replayable for value in self.sources[op]):
                self.replayable.update(v for v in op.values if allow_heavy or not v.is_heavy)
        self.readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in problem.ops:
            for source in self.sources[op]:
                self.readers[source] += (value for value in op.values if value in self.replayable)
        self.anchors, self.horizon = self._look_ahead()
        self.events = self._events()
        ceilings = zip(problem.during, problem.workspace, problem.outside, strict=True)
        self.ceiling = [sum(sizes) for sizes in ceilings]
        self.floor = max(map(sum, zip(self.ceiling, self._needed(), strict=True)))

    def _look_ahead(self) -> tuple[set[Value], dict[Value, int]]:
        """Anchors are values that nobody saves, but that give back more bytes than they take.

        The horizon of a value is the last time at which any replay could read it.
        """
        horizon = {v: (self.starts.get(v) or [-1])[-1] for v in self.problem.values}
        credit: defaultdict[Value, float] = defaultdict(float)
        for op in reversed(self.problem.ops):
            made = [value for value in op.values if value in self.replayable]
            worth = sum(v.nbytes if v in self.starts else min(v.nbytes, credit[v]) for v in made)
            unsaved = [v for v in self.sources[op] if v not in self.starts and v.nbytes]
            total = sum(value.nbytes for value in unsaved)
            for value in unsaved:
                credit[value] += worth * value.nbytes / total
            for value in self.sources[op] if made else ():
                horizon[value] = max(horizon[value], *(horizon[v] for v in made))
        return {value for value, size in credit.items() if size > 1.05 * value.nbytes}, horizon

    def _events(self) -> list[tuple[int, _Event, int, Value]]:
        """Each has a time, and for a need its index."""
        problem = self.problem
        events = [(v.idle_from, _Event.IDLE, 0, v) for v in problem.values if v.can_keep]
        for index, need in enumerate(problem.needs):
            events.append((need.start, _Event.NEEDED, index, need.value))
            events.append((need.end + 1, _Event.SERVED, index, need.value))
        events += [
            (t + 1, _Event.RETIRED, 0, v) for v, t in self.horizon.items() if t >= 0 and v.nbytes
        ]
        return sorted((e for e in events if e[0] < problem.length), key=lambda event: event[:3])

    def _needed(self) -> list[int]:
        lives, covered = [], dict[Value, int]()
        for need in self.problem.needs:
            lives.append((max(need.start, covered.get(need.value, 0)), need.end, need.value.nbytes))
            covered[need.value] = max(covered.get(need.value, 0), need.end + 1)
        return totals(lives, self.problem.length)


class Chain:
    """Ops that await replay and feed each other, so that they will be replayed together."""

    __slots__ = ("cost", "due", "parent")

    def __init__(self, cost: float, due: int) -> None:
        self.cost, self.due, self.parent = cost, due, self

    def root(self) -> Chain:
        run = self
        while run.parent is not run:
            run.parent = run = run.parent.parent
        return run


class _Walk:
    def __init__(
        self, facts: Facts, limit: int, taste: EvictionWeights, max_cost: float, effort: Effort
    ) -> None:
        self.effort = effort
        self.facts, self.limit, self.taste, self.allowance = facts, limit, taste, max_cost
        self.order: Order = {}
        self.now = 0
        self.held = 0  # by resident values whose life in the forward pass is over
        self.resident = {value for value in facts.problem.values if value.can_keep}
        self.charged: set[Value] = set()
        self.locks: defaultdict[Value, int] = defaultdict(int, dict.fromkeys(self.resident, 1))
        self.served: defaultdict[Value, int] = defaultdict(int)
        # An op is pending once it is sure to be replayed; it then wants its sources.
        self.pending: dict[Op, tuple[Value, Chain]] = {}
        self.wanted: defaultdict[Value, set[Op]] = defaultdict(set)
        self.heap: list[tuple[float, int, Value]] = []
        self.stamps: dict[Value, int] = {}
        self.clock = count()
        self.anchors, self.bias = facts.anchors, dict[Value, float]()
        if taste.seed:
            chance = random.Random(taste.seed)
            self.bias = {v: chance.lognormvariate(0, 0.7) for v in facts.problem.values}
            self.anchors = self.anchors | {v for v in facts.problem.values if chance.random() < 0.5}

    def run(self) -> Order:
        facts, problem = self.facts, self.facts.problem
        for time, kind, index, value in facts.events:
            if time > self.now:
                self.make_room(max(facts.ceiling[self.now : time]))
                self.now = time
            if kind is _Event.NEEDED:
                self.locks[value] += 1
                if value not in self.resident:
                    self.order[index] = self.replay(value)
                self.served[value] += 1
            elif kind is not _Event.RETIRED:
                if kind is _Event.IDLE:
                    self.charge(value)
                self.unlock(value)
            elif value in self.charged and not self.locks[value] and not self.wanted[value]:
                self.drop(value)
        self.make_room(max(facts.ceiling[self.now : problem.length]))
        return self.order

    def charge(self, value: Value) -> None:
        self.resident.add(value)
        self.charged.add(value)
        self.held += value.nbytes

    def drop(self, value: Value) -> None:
        self.resident.remove(value)
        self.charged.remove(value)
        self.stamps.pop(value, None)
        self.held -= value.nbytes

    def unlock(self, value: Value) -> None:
        self.locks[value] -= 1
        if not self.locks[value]:
            self.release(value)

    def release(self, value: Value) -> None:
        if self.facts.horizon[value] < self.now and not self.wanted[value]:
            self.drop(value)
        else:
            self.offer(value, 0.0)

    def offer(self, value: Value, score: float) -> None:
        self.stamps[value] = stamp = next(self.clock)
        heapq.heappush(self.heap, (score, stamp, value))

    def due(self, value: Value) -> int:
        """When `value` is next needed, by backward or by a replay."""
        starts, served = self.facts.starts.get(value, ()), self.served[value]
        due = starts[served] if served < len(starts) else FOREVER
        for op in self.wanted[value]:
            due = min(due, self.pending[op][1].root().due)
        return due

    def missing(self, value: Value, known: dict[Op, tuple[Value, Chain]]) -> dict[Op, Value] | None:
        """The replays, beyond those `known`, that make `value`; None if it cannot be made."""
        found: dict[Op, Value] = {}
        stack = [value]
        while stack:
            value = stack.pop()
            op = value.op
            if op is None or value not in self.facts.replayable:
                return None
            if op not in found and op not in known:
                stack += (v for v in self.facts.sources[op] if v not in self.resident)
            reach = found.get(op) or (known[op][0] if op in known else None)
            if reach is None or reach.rank < value.rank:
                found[op] = value
        self.effort.left -= len(found)
        return found

    def neighbours(self, value: Value, added: dict[Op, Value]) -> set[Chain]:
        ops = {*self.wanted[value], value.op}
        for op in added:
            ops.update(v.op for v in self.facts.sources[op] if v not in self.resident)
        return {self.pending[op][1].root() for op in ops if op in self.pending}

    def score(self, value: Value) -> float:
        due = self.due(value)
        if due == FOREVER and value not in self.anchors:
            return 0.0
        added = self.missing(value, self.pending)
        if added is None:
            # It cannot come back. An anchor may still go, but last, for then much else must stay.
            return _LAST if due == FOREVER else float("inf")
        cost = sum(reach.cost for reach in added.values()) + 1.0
        cost += self.taste.run_length * sum(run.cost for run in self.neighbours(value, added))
        distance = max(1, min(due, self.facts.horizon[value]) - self.now)
        return self.bias.get(value, 1) * cost / max(value.nbytes, 1) / distance**self.taste.distance

    def make_room(self, base: int) -> None:
        while self.held + base > self.limit:
            self.effort.left -= 1
            if not self.heap or self.effort.left < 0:
                raise _Overflow
            _, stamp, value = heapq.heappop(self.heap)
            if self.stamps.get(value) != stamp or self.locks[value]:
                continue
            # Scores mostly rise, so a stale one is checked only when it comes to the top.
            score = self.score(value)
            if score == float("inf"):
                continue
            if self.heap and score > 1.02 * self.heap[0][0]:
                self.offer(value, score)
            else:
                self.evict(value)

    def evict(self, value: Value) -> None:
        due = self.due(value)
        if due < FOREVER:
            added = self.missing(value, self.pending) or {}
            merged = Chain(0, due)
            for run in self.neighbours(value, added):
                run.parent = merged
                merged.cost += run.cost
                merged.due = min(merged.due, run.due) if run.due >= self.now else merged.due
            for op, reach in added.items():
                merged.cost += reach.cost
                self.pending[op] = reach, merged
                for source in self.facts.sources[op]:
                    self.wanted[source].add(op)
        self.drop(value)

    def replay(self, target: Value) -> list[Value]:
        facts, problem = self.facts, self.facts.problem
        steps = self.missing(target, {})
        if steps is None:
            raise _Overflow
        order = sorted(steps, key=lambda op: op.index)
        for op in order:
            for source in facts.sources[op]:
                self.locks[source] += 1
        base = problem.before[self.now] + problem.outside[self.now]
        for op in order:
            reach = steps[op]
            self.allowance -= reach.cost - problem.device.replay
            if self.allowance < 0:
                raise _Overflow
            copied = (op.inputs[position] for position in op.node.writes)
            copies = sum(v.nbytes for v in copied if v and len(facts.readers[v]) > len(op.values))
            self.make_room(base + reach.peak + copies)
            made = [v for v in op.values if v.rank <= reach.rank and v not in self.resident]
            for value in made:
                self.charge(value)
            self.settle(op, reach)
            for value in made:
                if not self.locks[value]:
                    self.release(value)
            for source in facts.sources[op]:
                self.unlock(source)
        return [steps[op] for op in order]

    def settle(self, op: Op, reach: Value) -> None:
        """`op` has been replayed as far as `reach`."""
        if op in self.pending and self.pending[op][0].rank <= reach.rank:
            planned, run = self.pending.pop(op)
            run.root().cost -= planned.cost
            for source in self.facts.sources[op]:
                self.wanted[source].discard(op)


_LAST = 1e30


def find_order(
    facts: Facts, limit: int, taste: EvictionWeights, max_cost: float, effort: Effort
) -> Order | None:
    """Replays that keep the step within about `limit` bytes, or None if it finds none."""
    try:
        return None if effort.is_spent else _Walk(facts, limit, taste, max_cost, effort).run()
    except _Overflow:
        return None
