"""From a schedule to the orders that the tape carries out at each site."""

from __future__ import annotations

from collections import defaultdict

from memsave_fx.ir.guards import tolerance_for
from memsave_fx.ir.plan import Replay, Site, Source
from memsave_fx.ir.trace import Node
from memsave_fx.planner.problem import Op, Value
from memsave_fx.planner.simulate import Rerun, Schedule


def _stop(op: Op, reach: Value) -> int | None:
    """After how many saves a replay may end. Tensors that are saved together share a rank."""
    if not reach.is_early:
        return None
    return 1 + max(value.storage.saves[0].index for value in op.values if value.rank <= reach.rank)


def wire(schedule: Schedule) -> tuple[Site, ...]:
    trace = schedule.problem.trace
    tolerance = max(map(tolerance_for, {storage.dtype for storage in trace.storages}), default=0)
    ops = {rerun.op.node.name: rerun.op for rerun in schedule.reruns}
    holders = {need.save.holder for need, _ in schedule.served}
    indices = {name: i for i, name in enumerate(n for n in trace.nodes if n in ops or n in holders)}
    replays: defaultdict[str, list[Replay]] = defaultdict(list)
    releases: defaultdict[str, dict[int, Source]] = defaultdict(dict)
    ports: defaultdict[tuple[str, bool], set[int]] = defaultdict(set)
    numbers: dict[Rerun, int] = {}
    # These start from sums that were added in no fixed order. Where such sums cancel, only
    # rounding is left, and no tolerance would do.
    noisy: set[Rerun] = set()

    def source(value: Value, rerun: Rerun, counter: int, tolerance: float | None = None) -> Source:
        node, is_inner = rerun.op.node, value.port is None
        port = value.storage.saves[0].index if value.port is None else value.port
        skew = 0 if is_inner else counter - node.result_counters[port]
        ports[node.name, is_inner].add(port)
        site = indices[node.name]
        return Source(site, numbers[rerun], is_inner, port, skew, value.can_keep, tolerance)

    for rerun in schedule.reruns:
        op, reach = rerun.op, rerun.reach
        numbers[rerun] = len(replays[op.node.name])
        inputs = zip(op.inputs, rerun.sources, op.node.read_counters, strict=True)
        sources = tuple(source(v, r, counter) if v and r else None for v, r, counter in inputs)
        replays[op.node.name].append(Replay(sources, _stop(op, reach)))
        if any(r in noisy or r.op.node.is_unordered for r in rerun.sources if r):
            noisy.add(rerun)
    for need, rerun in schedule.served:
        is_noisy = rerun in noisy or rerun.op.node.is_unordered
        is_checked = not need.value.storage.may_be_unset and not is_noisy
        found = source(need.value, rerun, need.save.counter, tolerance if is_checked else None)
        releases[need.save.holder][need.save.index] = found

    def site(node: Node, op: Op | None) -> Site:
        name, unused = node.name, node.shortcut or ()
        released = {node.saved[index] for index in releases[name]}
        inner = tuple(sorted(ports[name, True]))
        return Site(
            node=name,
            replays=tuple(replays[name]),
            releases=tuple(map(releases[name].get, range(len(node.saved)))),
            results=tuple(sorted(ports[name, False])),
            inner=inner,
            writes=tuple(position for position in node.writes if position not in unused),
            unused=unused,
            copied=tuple(op.copied if op else ()),
            watched=tuple(op.watched if op else ()),
            memo=None if node.shortcut is None else tuple(s.saves[0].index for s in node.inner),
            is_random=bool(op and op.random_bytes),
            is_switched=node.is_switched,
            needs_grad=node.shortcut is None and bool(inner or not node.is_elementwise),
            released_bytes=sum(storage.nbytes for storage in released if storage),
        )

    return tuple(site(trace.nodes[name], ops.get(name)) for name in indices)
