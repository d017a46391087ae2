"""What a schedule of replays holds, and when. It checks the search, so it does not trust it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add, sub
from typing import Any

from memsave_fx.ir.guards import GPU_FINGERPRINT, sample_size
from memsave_fx.ir.plan import Footprint
from memsave_fx.ir.trace import totals
from memsave_fx.planner.problem import Need, Op, Problem, Value

LOSS_TENSORS = 4  # the reserve for a loss outside the graph, in float32 copies of the outputs

Life = tuple[int, int, int]  # first, last, bytes


@dataclass(eq=False)
class Rerun:
    """One replay of an op, as far as the value that it reaches."""

    op: Op
    reach: Value
    sources: list[Rerun | None] = field(default_factory=list)  # None: kept from the forward pass


@dataclass(frozen=True, eq=False)
class Schedule:
    """Replays for one problem, with what they come to."""

    problem: Problem
    reruns: Sequence[Rerun]
    served: Sequence[tuple[Need, Rerun]]
    footprint: Footprint
    peak_time: int

    @property
    def peak(self) -> int:
        return self.footprint.peak

    @property
    def time(self) -> int:
        return self.footprint.time


def simulate(problem: Problem, order: Mapping[int, Sequence[Value]]) -> Schedule:
    """`order` has, by index into the needs, the values that replays reach just before that need.

    Each read is of the latest copy of its value, and each copy lives until its last read.
    """
    # Replays are slipped in before the tick that needs them, on a finer clock of slots.
    slipped = [0] * len(problem.ticks)
    for index, reaches in order.items():
        slipped[problem.tick(problem.needs[index].start)] += len(reaches)
    firsts = [0, *accumulate(count + 1 for count in slipped)]

    def slot_of(time: int) -> int:
        return firsts[problem.tick(time)]

    extra = [0] * firsts[-1]  # what a replay allocates
    latest: dict[Value, Rerun] = {}
    slots: dict[Rerun, int] = {}
    last_read: dict[tuple[Value, Rerun | None], int] = {}
    reads: Counter[tuple[Value, Rerun | None]] = Counter()

    def read(value: Value, until: int) -> Rerun | None:
        key = value, latest.get(value)
        assert key[1] is not None or value.can_keep, "a plan reads a value that is gone"
        last_read[key] = max(until, last_read.get(key, 0))
        reads[key] += 1
        return key[1]

    served, slot = [], 0
    for index, need in enumerate(problem.needs):
        for reach in order.get(index, ()):
            assert reach.op is not None
            slot = max(slot + 1, slot_of(need.start))
            slots[rerun := Rerun(reach.op, reach)] = slot
            extra[slot] = reach.peak
            rerun.sources = [read(value, slot) if value else None for value in reach.op.inputs]
            for value in reach.op.memo:
                read(value, slot)
            latest.update((v, rerun) for v in reach.op.values if v.rank <= reach.rank)
        if source := read(need.value, slot_of(need.end + 1) - 1):
            served.append((need, source))

    for rerun, slot in slots.items():
        for position in rerun.op.node.writes:  # in place only on a copy that nobody else reads
            changed = rerun.op.inputs[position]
            if changed and reads[changed, rerun.sources[position]] > 1:
                extra[slot] += changed.nbytes
    lives, retained = [], []
    for (value, source), last in last_read.items():
        if value.nbytes:
            lives.append(
                (slots[source] + 1 if source else slot_of(value.idle_from), last, value.nbytes)
            )
            if not source and value.idle_from <= problem.turn + 1:
                retained.append((last + 1, len(extra), value.nbytes))
    planned = list(map(add, extra, totals(lives, len(extra))))
    checks = totals(_checks(problem, slots, served, firsts), len(extra))
    time = problem.cost + sum(rerun.reach.cost for rerun in slots)
    footprint, peak_time = _measure(problem, slipped, planned, checks, totals(retained, len(extra)))
    return Schedule(problem, list(slots), served, footprint._replace(time=time), peak_time)


def _measure(
    problem: Problem, slipped: list[int], planned: list[int], checks: list[int], kept: list[int]
) -> tuple[Footprint, int]:
    """The last three have a size for each slot. Also returns the time of the peak."""
    rows = []
    for tick, count in zip(problem.ticks, slipped, strict=True):
        if count:
            with_kept = tick.before + tick.retained - tick.during
            rows += [tick._replace(during=tick.before, retained=with_kept)] * count
        rows.append(tick)
    times, _, fixed, retained, outside, grads = zip(*rows, strict=True)
    chosen = list(map(add, planned, checks))
    levels, turn = list(map(add, fixed, chosen)), times.index(problem.turn)
    timeline = list(map(add, levels, outside))
    retained_levels = list(map(add, map(add, retained, chosen), kept))
    trace, seen, outputs = problem.trace, set(), []
    for storage in trace.outputs:
        is_own = storage and not storage.is_external and storage not in seen
        outputs.append(storage if is_own else None)
        seen.add(storage)
    backward = max(levels[turn:])
    footprint = Footprint(
        peak=max(timeline),
        own_peak=max(map(add, fixed, planned)),
        retained_peak=max(map(add, retained_levels, outside)),
        time=0,
        forward=max(levels[: turn + 1]),
        kept=levels[turn],
        backward=backward,
        output_grads=backward - max(map(sub, levels[turn:], grads[turn:])),
        outputs=tuple(s.nbytes if s else 0 for s in outputs),
        saved_outputs=sum(s.nbytes for s in outputs if s and s.freed >= problem.turn),
        saved_inputs=problem.saved_inputs,
        writes_outside=any(s.is_external and s.last_write >= 0 for s in trace.storages),
    )
    return footprint, times[timeline.index(footprint.peak)]


def _checks(
    problem: Problem,
    slots: Mapping[Rerun, int],
    served: Sequence[tuple[Need, Rerun]],
    firsts: Sequence[int],
) -> list[Life]:
    """The lives of the copies, generator states, fingerprints and samples that replays keep."""
    lives, copies, end = list[Life](), dict[Any, Life](), firsts[-1] - 1
    starts = {rerun.op: firsts[problem.tick(rerun.op.node.start)] for rerun in slots}

    def add_check(rerun: Rerun, nbytes: int) -> None:
        size = problem.device.rounded(nbytes)
        # One is taken in each direction, and at the end both are gathered, twice on a GPU.
        lives.extend([(starts[rerun.op], end, size), (slots[rerun], end, size)])
        lives.append((end, end, 4 * nbytes))

    for rerun, slot in slots.items():
        op = rerun.op
        held: list[tuple[Any, int]] = [(op, op.random_bytes)] if op.random_bytes else []
        for value in filter(None, map(op.inputs.__getitem__, op.copied)):
            held.append((value, value.storage.nbytes - value.nbytes))
        for key, nbytes in held:
            copies[key] = min(starts[op], copies.get(key, (end,))[0]), slot, nbytes
        for _ in op.watched:
            add_check(rerun, GPU_FINGERPRINT if problem.device.is_gpu else 8)
    for value, rerun in {(need.value, rerun) for need, rerun in served}:
        elements = max(1, math.prod(value.storage.shape))
        add_check(rerun, sample_size(elements) * min(8, -(-value.nbytes // elements)))
    return [*lives, *copies.values()]
