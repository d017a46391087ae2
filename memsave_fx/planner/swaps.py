"""Which swaps pay: those that, with the other holders of a storage, free more than they add."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from memsave_fx.ir.trace import Key, Step


@dataclass(frozen=True)
class Group:
    """Swaps that free something only together."""

    nodes: frozenset[str]
    freed: frozenset[Key]
    added: frozenset[Key]


def paying_groups(eager: Step, swapped: Step, candidates: Collection[str]) -> list[Group]:
    """`swapped` is the step with every one of `candidates` swapped."""
    freed: defaultdict[str, set[Key]] = defaultdict(set)
    added: defaultdict[str, set[Key]] = defaultdict(set)
    for found, step, other in ((freed, eager, swapped), (added, swapped, eager)):
        for key in step.kept.keys() - other.kept.keys():
            for holder in step.kept[key].holders:
                if holder in candidates:
                    found[holder].add(key)

    def pays(group: Group) -> bool:
        # The caller may go on holding an input, so letting go of one is worth no added byte.
        gain = sum(eager.kept[key].nbytes for key in group.freed if not eager.kept[key].is_input)
        cost = sum(swapped.kept[key].nbytes for key in group.added)
        return gain > cost or not cost

    return list(filter(pays, _groups(eager, freed, added)))


def _groups(eager: Step, freed: dict[str, set[Key]], added: dict[str, set[Key]]) -> Iterator[Group]:
    remaining = dict(freed)
    while remaining:
        node, keys = remaining.popitem()
        nodes, pending = {node}, list(keys)
        while pending:
            for holder in eager.kept[pending.pop()].holders:
                if holder in remaining:
                    nodes.add(holder)
                    pending += remaining.pop(holder)
        yield Group(
            frozenset(nodes),
            frozenset().union(*(freed[node] for node in nodes)),
            frozenset().union(*(added[node] for node in nodes)),
        )


def blameless(groups: list[Group], swapped: Step) -> list[Group]:
    """`groups` without those that lift the peak of `swapped` above eager's.

    A mask costs its bytes from the moment it is made, but the storage that it replaces goes only
    after its last use in the forward pass. The peak can lie between.
    """
    time = swapped.timeline.index(swapped.peak)
    live = {s.key for s in swapped.storages if s.born <= time <= s.freed}

    def is_to_blame(group: Group) -> bool:
        return swapped.working[time] in group.nodes or bool(
            group.added & live and group.freed & live
        )

    remaining = [group for group in groups if not is_to_blame(group)]
    return remaining if len(remaining) < len(groups) else []
