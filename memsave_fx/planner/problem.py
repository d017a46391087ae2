"""The choice between keeping and recomputing, drawn from a trace."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from memsave_fx.ir.device import Device
from memsave_fx.ir.guards import RANDOM_STATE, copied_share, is_copied
from memsave_fx.ir.trace import FOREVER, Node, Save, Storage, Trace, totals


@dataclass(eq=False)
class Value:
    """One version of a storage. An op that works in place turns one value into the next."""

    storage: Storage
    nbytes: int
    idle_from: int  # until then it lives whatever the plan
    can_keep: bool  # whether the tensor from the forward pass can be relied on later
    op: Op | None = None  # the op that can make it again
    port: int | None = None  # which of the op's results it is; None for one of its inner storages
    rank: int = 0  # a replay that reaches it has also made the op's values of lower rank
    cost: int = 0  # the time of a replay that reaches it
    peak: int = 0  # the most that such a replay allocates
    is_heavy: bool = False
    is_early: bool = False  # whether it is complete once it is saved, so that a replay may stop


@dataclass(eq=False)
class Op:
    """A node that may be replayed."""

    index: int
    node: Node
    inputs: list[Value | None]  # by argument; None for one that a replay does without
    memo: list[Value] = field(default_factory=list)  # from which its shortcut starts
    values: list[Value] = field(default_factory=list)
    # Of the inputs that the user may write to unseen, those that are copied or fingerprinted.
    copied: list[int] = field(default_factory=list)
    watched: list[int] = field(default_factory=list)
    random_bytes: int = 0  # of the generator states that it keeps if it is replayed

    @property
    def sources(self) -> list[Value]:
        return [value for value in self.inputs if value] + self.memo


class Need(NamedTuple):
    """The time for which the backward of a node reads a value."""

    start: int
    end: int
    value: Value
    save: Save


class Surroundings(NamedTuple):
    """What the step holds beside this graph."""

    reserve: int = 0  # between forward and backward, for a loss or for later graphs
    slack: int = 0  # at all times
    holds_outputs: bool = False  # to the end of backward


class Tick(NamedTuple):
    """A stretch of time within which no plan changes what is held. Sizes are the largest in it."""

    time: int  # at which `during` is reached
    before: int  # just before it, when replays run
    during: int
    retained: int  # as `during`, if backward frees nothing that was saved
    outside: int
    output_grads: int  # a part of `during`


class Problem:
    """Its clock is the trace's, with one more moment, the turn, between forward and backward."""

    def __init__(
        self, trace: Trace, device: Device, has_budget: bool, surroundings: Surroundings
    ) -> None:
        self.trace, self.device, self.has_budget = trace, device, has_budget
        reserve, slack, holds_outputs = self.surroundings = surroundings
        self.turn, self.length = trace.forward_end + 1, len(trace.kernels) + 1
        self.ops: list[Op] = []
        self.needs: list[Need] = []
        self._values: dict[tuple[Storage, int | None], Value] = {}  # a copy has no version
        self._times = [0, *accumulate(map(device.time, trace.kernels))]
        self._managed = set(filter(self._is_managed, trace.storages))
        for node in trace.nodes.values():
            self._add_op(node)
        self.needs.sort(key=lambda need: need.start)
        self.values, self.cost = list(self._values.values()), self._times[-1]

        self.saved_inputs = sum(s.nbytes for s in trace.storages if s.is_input and s.saves)
        made = [storage for storage in trace.storages if not storage.is_external]
        lives = [(self._time(s.born), self._idle_from(s) - 1, s.nbytes) for s in made]
        self.workspace = [kernel.workspace for kernel in trace.kernels]
        self.workspace.insert(self.turn, 0)
        # What every plan holds: while each kernel runs, and just before it, when replays run.
        self.during = totals(lives, self.length)
        self.before = totals(((a + 1, b, size) for a, b, size in lives), self.length)
        outputs = {storage for storage in trace.outputs if storage and not storage.is_external}
        held = self._until_the_end([(self._time(s.freed), s.nbytes) for s in outputs])
        self.outside = [slack + size * holds_outputs for size in held]
        self.outside[self.turn] += reserve
        grads = filter(None, trace.output_grads)
        lives_of_grads = ((self._time(s.born), self._time(s.freed), s.nbytes) for s in grads)
        self._output_grads = totals(lives_of_grads, self.length)
        kept = [(last, size) for first, last, size in lives if first < self.turn <= last]
        self._divide(self._until_the_end(kept))

    def _time(self, time: int) -> int:
        return min(time + (time >= self.turn), self.length - 1)

    def _until_the_end(self, ends: list[tuple[int, int]]) -> list[int]:
        """What it would add, at each time, if these (last, size) were never freed."""
        return totals(((last + 1, self.length, size) for last, size in ends), self.length)

    def _divide(self, retained: list[int]) -> None:
        cuts = {0, self.turn, self.turn + 1, *(op.node.start for op in self.ops)}
        cuts.update(value.idle_from for value in self.values)
        cuts.update(time for need in self.needs for time in (need.start, need.end + 1))
        for fixed in self.outside, self._output_grads:
            cuts.update(t for t in range(1, self.length) if fixed[t] != fixed[t - 1])
        self._cuts = [*sorted(cut for cut in cuts if cut < self.length), self.length]
        levels = list(map(int.__add__, self.during, self.workspace))
        with_kept = list(map(int.__add__, levels, retained))
        self.ticks = []
        for first, stop in pairwise(self._cuts):
            level = max(levels[first:stop])
            sizes = self.before[first], level, max(with_kept[first:stop])
            others = self.outside[first], self._output_grads[first]
            self.ticks.append(Tick(levels.index(level, first), *sizes, *others))

    def tick(self, time: int) -> int:
        """The number of the tick that `time` is in; past the end, the number of ticks."""
        return bisect_right(self._cuts, time) - 1

    def node_at(self, time: int) -> Node | None:
        name = None if time == self.turn else self.trace.working[time - (time > self.turn)]
        return self.trace.nodes.get(name or "")

    def _is_managed(self, storage: Storage) -> bool:
        """Whether a plan decides how long `storage` lives: all who hold it are seen and movable."""
        key, nodes = storage.key, self.trace.nodes
        if key is None or storage.is_external or storage.is_output or storage.has_unseen_holder:
            return False
        is_inner = key.output is None
        return not (is_inner and nodes[key.node].shortcut is not None) and all(
            save.version == storage.version
            and (save.first_read or 0) > self.trace.forward_end
            and not nodes[save.holder].pinned
            and (save.holder == key.node if is_inner else storage not in nodes[save.holder].inner)
            for save in storage.saves
        )

    def _idle_from(self, storage: Storage) -> int:
        last = storage.last_use if storage in self._managed else storage.freed
        return self._time(max(last, storage.born)) + 1

    def _value(self, storage: Storage, version: int) -> Value:
        if (storage, version) in self._values:
            return self._values[storage, version]
        is_last = version == storage.version
        # The caller may change what it gives or gets, unless eager would object to that too.
        is_shared = storage.is_input or storage.is_output
        can_keep = is_last and (bool(storage.saves) or not is_shared)
        if storage.is_external:
            value = Value(storage, 0, FOREVER, can_keep and version == 0)
        else:
            value = Value(storage, storage.nbytes, self._idle_from(storage), can_keep)
        self._values[storage, version] = value
        for save in storage.saves if is_last and storage in self._managed else ():
            first = save.first_read or 0
            end = self._time(max(first, save.released))
            self.needs.append(Need(self._time(first), end, value, save))
        return value

    def _add_op(self, node: Node) -> None:
        made, has_shortcut = set(node.made), node.shortcut is not None
        written = {node.reads[position][0]: node.reads[position][1] for position in node.writes}
        ports: dict[Storage, int | None] = {s: None for s in node.inner if s in made}
        for index, storage in enumerate(node.results):
            if storage and (storage in made or (storage in written and not storage.is_external)):
                ports.setdefault(storage, index)
        values = [self._value(s, written.get(s, -1) + 1) for s in ports]
        if not values or node.refusal:
            return
        inputs = [
            None if not read or position in (node.shortcut or ()) else self._value(read, version)
            for position, (read, version) in enumerate(node.reads)
        ]
        self.ops.append(op := Op(len(self.ops), node, inputs))
        unguarded = self._guard_inputs(op, sum(value.nbytes for value in values))
        for value, port in zip(values, ports.values(), strict=True):
            is_exposed = unguarded and value.storage.copy_of in (None, *unguarded, *made)
            if has_shortcut and port is None:
                op.memo.append(value)
            elif (not has_shortcut or port == 0) and not is_exposed:
                value.op, value.port = op, port
                op.values.append(value)
        self._price(op)

    def _guard_inputs(self, op: Op, made_bytes: int) -> list[Storage]:
        """Returns the weights and data on which no replay may depend, as they are not guarded.

        With no budget, a write to them between forward and backward must not be an error.
        """
        # Nor is a heavy kernel rerun then, so little of what its node makes would repay a copy.
        is_heavy = any(kernel.is_heavy for kernel in self.trace.kernels_of(op.node))
        unguarded, share = [], copied_share(self.has_budget or is_heavy)
        for position, value in enumerate(op.inputs):
            if value is None or not (value.storage.is_external or value.storage.is_output):
                continue
            storage = value.storage
            is_checked = self.has_budget or storage.is_input or storage.is_output
            if storage.is_external and is_copied(storage.nbytes, made_bytes, share):
                op.copied.append(position)
            elif is_checked and not storage.is_foreign:
                op.watched.append(position)
            elif is_heavy and not self.has_budget:
                unguarded.append(storage)  # only the casts and copies before that kernel are wanted
            else:  # a copy so large that the search must weigh it against what it gives back
                op.copied.append(position)
                copy = Value(storage, storage.nbytes, op.node.start, value.can_keep)
                op.inputs[position] = self._values.setdefault((storage, None), copy)
        return unguarded

    def _passes(self, count: int, nbytes: int) -> int:
        """The time of one kernel that goes so many times over these bytes."""
        return int(count * nbytes / self.device.bandwidth) + self.device.launch

    def _price(self, op: Op) -> None:
        node, own = op.node, self.trace.kernels_of(op.node)
        lives = ((s.born - node.start, s.freed - node.start, s.nbytes) for s in node.made)
        levels = [size + k.workspace for size, k in zip(totals(lives, len(own)), own, strict=True)]
        reached = node.start
        watched = filter(None, map(op.inputs.__getitem__, op.watched))
        checks = sum(2 * self._passes(1, value.storage.nbytes) for value in watched)
        for value in op.values:
            # An inner storage is there once it is saved, which is before the kernel that reads it.
            # But a kernel may save a storage and then fill it, as RReLU does its noise.
            saved = value.storage.saves[0].time if value.port is None else FOREVER
            value.is_early = value.storage.last_write < saved < FOREVER and reached <= node.end
            reached = max(reached, saved if value.is_early else node.end + 1)
            count = reached - node.start
            value.rank = count + (not value.is_early)
            value.cost = self._times[reached] - self._times[node.start]
            value.peak = max(levels[:count], default=0)
            value.is_heavy = any(kernel.is_heavy or kernel.is_random for kernel in own[:count])
            if node.shortcut is not None:
                value.is_heavy = False
                if not self.device.is_gpu:  # on a GPU, it takes as long as the op itself
                    value.cost = min(value.cost, self._passes(2, value.nbytes))
            value.cost += self.device.replay + checks
        if node.shortcut is None:
            op.random_bytes = RANDOM_STATE * sum(kernel.is_random for kernel in own)
