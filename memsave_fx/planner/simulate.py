"""What a schedule holds and when. It shares no code with the search that it checks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from memsave_fx.ir.guards import sample_size
from memsave_fx.ir.trace import totals
from memsave_fx.planner.problem import Need, Op, Problem, Value


@dataclass(eq=False)
class Replay:
    op: Op
    reach: Value
    sources: list[Replay | None] = field(default_factory=list)  # None: kept from the forward pass


@dataclass(frozen=True)
class Plan:
    replays: Sequence[Replay]
    servers: Sequence[tuple[Need, Replay]]  # the needs that a replay serves
    peak: int
    own_peak: int  # without what the caller is taken to hold, the reserve and the checks
    peak_time: int
    cost: int
    is_heavy: bool
    retained_peak: int  # with `retain_graph=True`, under which nothing that is kept goes


def simulate(problem: Problem, schedule: Mapping[int, Sequence[Value]]) -> Plan:
    """Each read is of the latest copy of its value, and each copy lives until its last read."""
    # Replays are slipped in before the kernel that needs them, on a finer clock.
    slipped = [0] * problem.length
    for index, reaches in schedule.items():
        slipped[problem.needs[index].start] += len(reaches)
    first_slot, slot = [], 0
    for extra in slipped:
        first_slot.append(slot)
        slot += extra + 1
    first_slot.append(slot)

    levels, times = [], []
    for time, extra in enumerate(slipped):
        levels += [problem.before[time]] * extra + [problem.during[time] + problem.workspace[time]]
        times += [time] * (extra + 1)

    latest: dict[Value, Replay] = {}
    slots: dict[Replay, int] = {}
    last_read: dict[tuple[Value, Replay | None], int] = {}
    reads: Counter[tuple[Value, Replay | None]] = Counter()

    def read(value: Value, until: int) -> Replay | None:
        source = latest.get(value)
        assert source is not None or value.can_keep, "a plan reads a value that is gone"
        last_read[value, source] = max(until, last_read.get((value, source), 0))
        reads[value, source] += 1
        return source

    servers, used = [], [0] * problem.length
    for index, need in enumerate(problem.needs):
        for reach in schedule.get(index, ()):
            assert reach.op is not None
            replay = Replay(reach.op, reach)
            slots[replay] = slot = first_slot[need.start] + used[need.start]
            used[need.start] += 1
            levels[slot] += reach.peak
            replay.sources = [read(value, slot) if value else None for value in reach.op.inputs]
            for value in reach.op.extra_inputs:
                read(value, slot)
            latest.update((v, replay) for v in reach.op.values if v.rank <= reach.rank)
        if source := read(need.value, first_slot[need.end + 1] - 1):
            servers.append((need, source))

    for replay, slot in slots.items():
        for position in replay.op.node.writes:  # in place only on a copy that nobody else reads
            changed = replay.op.inputs[position]
            if changed and reads[changed, replay.sources[position]] > 1:
                levels[slot] += changed.nbytes
    end, lives, retained = len(levels) - 1, [], []
    for (value, source), last in last_read.items():
        first = slots[source] + 1 if source else first_slot[min(value.idle_from, problem.length)]
        lives.append((first, last, value.nbytes))
        if not source and value.idle_from <= problem.turn + 1:
            retained.append((last + 1, end, value.nbytes))
    checks = totals(_checks(problem, slots, servers, first_slot), len(levels))
    own = [a + b for a, b in zip(levels, totals(lives, len(levels)), strict=True)]
    rows = zip(own, checks, times, strict=True)
    timeline = [level + checked + problem.outside[time] for level, checked, time in rows]
    peak = max(timeline)
    extras = zip(timeline, totals(retained, len(levels)), times, strict=True)
    return Plan(
        list(slots),
        servers,
        peak,
        max(own),
        times[timeline.index(peak)],
        sum(replay.reach.cost for replay in slots),
        any(replay.reach.is_heavy for replay in slots),
        max(level + kept + problem.retained[time] for level, kept, time in extras),
    )


def _checks(
    problem: Problem,
    slots: Mapping[Replay, int],
    servers: Sequence[tuple[Need, Replay]],
    first_slot: Sequence[int],
) -> list[tuple[int, int, int]]:
    """The lives of the copies, generator states, fingerprints and samples that replays keep."""
    lives, copies, end = [], dict[Value | Op, tuple[int, int, int]](), first_slot[-1] - 1

    def add_check(replay: Replay, nbytes: int) -> None:
        size = -(-nbytes // problem.granule) * problem.granule
        # One is taken in each direction, and at the end both are gathered, twice on a GPU.
        lives.extend([(first_slot[replay.op.time], end, size), (slots[replay], end, size)])
        lives.append((end, end, 4 * nbytes))

    for replay, slot in slots.items():
        op = replay.op
        held: list[tuple[Any, int]] = [(op, op.random_bytes)]
        copied = filter(None, map(op.inputs.__getitem__, op.copied))
        held += ((value, value.storage.nbytes - value.nbytes) for value in copied)
        for key, nbytes in held:
            first = min(first_slot[op.time], copies.get(key, (end,))[0])
            copies[key] = first, slot, nbytes
        for _ in op.watched:
            add_check(replay, 8)
    for value, replay in {(need.value, replay) for need, replay in servers}:
        elements = max(1, math.prod(value.storage.shape))
        add_check(replay, sample_size(elements) * min(8, -(-value.nbytes // elements)))
    return [*lives, *copies.values()]
