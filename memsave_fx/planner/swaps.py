"""Which swaps pay: those that, with the other holders of a storage, free enough for their time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidate, Form, Kind, Swap
from memsave_fx.ir.trace import Storage, Trace
from memsave_fx.planner.price import price

_SHORTEST_STEP = 5_000_000  # nanoseconds, with the loading of data and the update round a graph


class _Group(NamedTuple):
    """Swaps that free something only together."""

    swaps: dict[str, Swap]
    freed: set[Storage]

    @property
    def added(self) -> int:
        return sum(swap.added for swap in self.swaps.values())

    @property
    def gain(self) -> int:
        # The caller may go on holding an input, so letting go of one is worth no added byte.
        return sum(storage.nbytes for storage in self.freed if not storage.is_input) - self.added


def freed_by(swaps: Sequence[Swap]) -> set[Storage]:
    """The storages that go if all of `swaps` are made: those that every holder lets go of."""
    releases = {swap.node: swap.releases for swap in swaps}
    return {
        storage
        for swap in swaps
        for storage in swap.releases
        if (storage.is_input or not (storage.is_external or storage.has_unseen_holder))
        and storage.nbytes
        and not storage.is_output
        and all(storage in releases.get(holder, ()) for holder in storage.holders)
    }


def choose_swaps(
    swaps: Sequence[Swap], trace_of: Callable[[Form], Trace], timed_on: Device | None
) -> Form:
    """Takes the groups that pay, but never lets the peak rise above eager's.

    Under a budget they are not timed, as what a mask frees would otherwise take a replay.
    """
    eager, groups = trace_of(()), [g for g in _groups(swaps) if g.gain > 0 or not g.added]
    while groups:
        saved = {
            node: sum(storage.nbytes for storage in swap.releases & group.freed) - swap.added
            for group in groups
            for node, swap in group.swaps.items()
        }
        form = tuple(Candidate(Kind.SWAP, (n,), (), saved[n]) for n in eager.nodes if n in saved)
        swapped = trace_of(form)
        if (swapped.stopped, len(swapped.nodes)) != (eager.stopped, len(eager.nodes)):
            break
        if timed_on and (quick := _worth_their_time(groups, eager, swapped, timed_on)) != groups:
            groups, timed_on = quick, None
        elif swapped.peak <= eager.peak:
            return form
        else:
            groups = _blameless(groups, swapped)
    return ()


def _worth_their_time(
    groups: list[_Group], eager: Trace, swapped: Trace, device: Device
) -> list[_Group]:
    def times(trace: Trace) -> Counter[str | None]:
        by_node = Counter[str | None]()
        for node, kernel in zip(trace.working, trace.kernels, strict=True):
            by_node[node] += device.time(kernel)
        return by_node

    def extra(group: _Group) -> float:
        return sum(after[node] - before[node] for node in group.swaps) / step

    before, after = times(eager), times(swapped)
    step, spent, slow = max(before.total(), _SHORTEST_STEP), 0.0, set[int]()
    # A swap that adds no bytes only lets go of a tensor, and so takes no time either.
    for group in sorted((g for g in groups if g.added), key=lambda g: extra(g) / g.gain):
        freed = group.gain / max(eager.peak, 1)
        if price(-freed, spent + extra(group), device) < price(0, spent, device):
            spent += extra(group)
        else:
            slow.add(id(group))
    return [group for group in groups if id(group) not in slow]


def _groups(swaps: Sequence[Swap]) -> Iterator[_Group]:
    freed = freed_by(swaps)
    remaining = {swap.node: swap for swap in swaps if not freed.isdisjoint(swap.releases)}
    while remaining:
        group, pending = _Group({}, set()), [remaining.popitem()[1]]
        while pending:
            swap = pending.pop()
            group.swaps[swap.node] = swap
            for storage in swap.releases & freed:
                group.freed.add(storage)
                pending += [remaining.pop(n) for n in set(storage.holders) if n in remaining]
        yield group


def _blameless(groups: list[_Group], swapped: Trace) -> list[_Group]:
    """`groups` without those that lift the peak of `swapped` above eager's.

    A mask costs its bytes from the moment it is made, but the storage that it replaces goes only
    after its last use in the forward pass. The peak can lie between.
    """
    time = swapped.timeline.index(swapped.peak)
    live = {storage.key for storage in swapped.storages if storage.born <= time <= storage.freed}
    keeping = {key.node for key in live if key and key.output is None}

    def is_to_blame(group: _Group) -> bool:
        has_both = keeping & group.swaps.keys() and any(s.key in live for s in group.freed)
        return swapped.working[time] in group.swaps or bool(has_both)

    remaining = [group for group in groups if not is_to_blame(group)]
    return remaining if len(remaining) < len(groups) else []
