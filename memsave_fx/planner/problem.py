"""The choice between keeping and recomputing, as plain data, drawn from observed steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from memsave_fx.ir.guards import copied_share, is_copied
from memsave_fx.ir.trace import FOREVER, Node, Save, Step, Storage, totals

_RANDOM_STATE = 5056  # the bytes of a generator's state, which a random op keeps for its replay


@dataclass(eq=False)
class Value:
    """One version of a storage. An op that works in place turns one value into the next."""

    storage: Storage
    nbytes: int
    idle_from: int  # until then it lives whatever the plan
    can_keep: bool  # whether the tensor from the forward pass can be relied on later
    op: Op | None = None  # the op that can make it again
    port: int = 0  # which of the op's results it is; below zero, which of its inner storages
    rank: int = 0  # a replay that reaches it has also made the op's values of lower rank
    cost: int = 0  # of a replay that reaches it
    peak: int = 0  # the most that such a replay allocates
    is_heavy: bool = False
    is_early: bool = False  # whether it is complete once it is saved, so that a replay may stop


@dataclass(eq=False)
class Op:
    index: int
    part: int
    node: Node
    inputs: list[Value | None]  # by argument; None for one that a replay does without
    extra_inputs: list[Value] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    is_random: bool = False
    time: int = 0
    # Of the inputs that the user may write to unseen, those that are copied or fingerprinted.
    copied: list[int] = field(default_factory=list)
    watched: list[int] = field(default_factory=list)
    random_bytes: int = 0  # of the generator states that it keeps if it is replayed

    @property
    def sources(self) -> list[Value]:
        return [value for value in self.inputs if value] + self.extra_inputs


class Need(NamedTuple):
    """The time for which the backward of a node reads a value."""

    start: int
    end: int
    value: Value
    part: int
    holder: Node
    save: Save


class Shortcut(NamedTuple):
    """A cheaper way to replay a node, from its inner storages, which are then always kept."""

    unused: tuple[int, ...] = ()  # the arguments that it neither reads nor writes


@dataclass(frozen=True)
class Part:
    """One graph of a step. With `n` parts there are `2n` phases: forward, then backward."""

    step: Step
    untouchable: Mapping[str, str] = field(default_factory=dict)  # by node, with the reason
    shortcuts: Mapping[str, Shortcut] = field(default_factory=dict)
    held_until: Sequence[int] = ()  # for each output, the last phase in which it is alive
    last_reader: Sequence[int] = ()  # for each output that has a gradient, the last part to read it
    keeps_inputs: bool = False  # even those that eager lets go of
    has_budget: bool = False  # with none, no write between forward and backward may be an error
    shards: int = 1  # after its backward, one of so many parts of each weight's gradient stays


def refusal(part: Part, node: Node) -> str | None:
    """Why `node` cannot be replayed."""
    unused = part.shortcuts.get(node.name, Shortcut(())).unused
    written = [node.reads[position][0] for position in node.writes if position not in unused]
    if any(storage is None or storage.is_external for storage in written):
        return "changes a tensor from outside the graph"
    return part.untouchable.get(node.name) or node.hazard


class Problem:
    """The parts on one clock: each one's forward, the turn, then each one's backward in reverse."""

    def __init__(self, parts: Sequence[Part], reserve: int = 0, slack: int = 0) -> None:
        self.parts = parts
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self.needs: list[Need] = []
        self._lives: list[tuple[int, int, int]] = []
        self._outside: list[tuple[int, int, int]] = []
        self._retained: list[tuple[int, int, int]] = []

        forwards = [part.step.forward_end + 1 for part in parts]
        backwards = [len(p.step.kernels) - n for p, n in zip(parts, forwards, strict=True)]
        forwards[-1] += 1
        self._phases = [0, *accumulate(forwards + backwards[::-1])]
        self.turn, self.length = self._phases[len(parts)] - 1, self._phases[-1]
        self.working: list[tuple[int, str | None]] = [(0, None)] * self.length
        self.workspace = [0] * self.length
        for index, part in enumerate(parts):
            self._add(index, part)
        self.needs.sort(key=lambda need: need.start)
        self._outside += [(self.turn, self.turn, reserve), (0, self.length, slack)]

        self.cost = sum(kernel.cost for part in parts for kernel in part.step.kernels)
        # What every plan holds: while each kernel runs, and just before it, when replays run.
        self.during = totals(self._lives, self.length)
        self.before = totals(((a + 1, b, size) for a, b, size in self._lives), self.length)
        self.retained = totals(self._retained, self.length)  # beside those, if the graph is kept
        self.granule = max(part.step.granule for part in parts)
        # What the caller is taken to hold, and the reserve.
        self.outside = totals(self._outside, self.length)

    def _time(self, index: int, time: int) -> int:
        turn = self.parts[index].step.forward_end + 1
        if time < turn:
            return self._phases[index] + time
        return min(self._phases[-index - 2] + time - turn, self.length - 1)

    def _add(self, index: int, part: Part) -> None:
        step = part.step
        for time, kernel in enumerate(step.kernels):
            self.working[self._time(index, time)] = index, step.working[time]
            self.workspace[self._time(index, time)] = kernel.workspace
        values = _Values(self, index, part)
        for node in step.nodes.values():
            values.add_op(node)
        for storage in step.storages:
            if not storage.is_external:
                first, last = self._time(index, storage.born), values.idle_from(storage) - 1
                if part.shards > 1 and storage.born > step.forward_end and storage.freed == FOREVER:
                    end = self._phases[-index - 1] - 1
                    self._lives.append((end + 1, last, storage.nbytes // part.shards))
                    last = end
                self._lives.append((first, last, storage.nbytes))
                if storage.born <= step.forward_end < storage.freed and last >= self.turn:
                    self._retained.append((last + 1, self.length, storage.nbytes))
        self._add_outputs(index, part)

    def _add_outputs(self, index: int, part: Part) -> None:
        phases, seen = self._phases, set()
        for number, phase in enumerate(part.held_until):
            storage = part.step.outputs[number]
            readers = range(index + 1, part.last_reader[number] + 1 if part.last_reader else 0)
            keepers = (reader for reader in readers if self.parts[reader].keeps_inputs)
            phase = max([phase, *(2 * len(self.parts) - 1 - reader for reader in keepers)])
            if storage and not storage.is_external and storage not in seen:
                seen.add(storage)
                first = self._time(index, storage.freed) + 1
                self._outside.append((first, phases[phase + 1] - 1, storage.nbytes))
        for storage, reader in zip(part.step.outputs, part.last_reader, strict=False):
            if (
                storage and reader > index
            ):  # its gradient waits while the parts between run their backward
                self._outside.append((phases[-reader - 1], phases[-index - 2] - 1, storage.nbytes))


class _Values:
    """Turns the storages and nodes of one part into values, ops and needs."""

    def __init__(self, problem: Problem, index: int, part: Part) -> None:
        self._problem, self._index, self._part = problem, index, part
        self._values: dict[tuple[Storage, int], Value] = {}
        self._copies: dict[Value, Value] = {}
        self._idle: dict[Storage, int] = {}
        self._costs = [0, *accumulate(kernel.cost for kernel in part.step.kernels)]

    def _time(self, time: int) -> int:
        return self._problem._time(self._index, time)

    def _is_managed(self, storage: Storage) -> bool:
        """Whether a plan decides how long `storage` lives: all who hold it are seen and movable."""
        part, saves = self._part, storage.saves
        last = max([storage.last_use, *(save.released for save in saves)])
        is_inner = storage.key is not None and storage.key.output is None
        return (
            storage.key is not None
            and not (storage.is_external or storage.is_output)
            and storage.freed <= last < FOREVER
            and not (is_inner and storage.key.node in part.shortcuts)
            and all(
                save.version == storage.version
                and (save.first_read or 0) > part.step.forward_end
                and save.holder not in part.untouchable
                and (not is_inner or save.holder == storage.key.node)
                and (is_inner or storage not in part.step.nodes[save.holder].inner)
                for save in saves
            )
        )

    def idle_from(self, storage: Storage) -> int:
        if storage not in self._idle:
            last = storage.last_use if self._is_managed(storage) else storage.freed
            self._idle[storage] = self._time(max(last, storage.born)) + 1
        return self._idle[storage]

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
            value = Value(storage, storage.nbytes, self.idle_from(storage), can_keep)
        self._values[storage, version] = value
        self._problem.values.append(value)
        if is_last and self._is_managed(storage):
            for save in storage.saves:
                first = save.first_read or 0
                start, end = self._time(first), self._time(max(first, save.released))
                holder = self._part.step.nodes[save.holder]
                self._problem.needs.append(Need(start, end, value, self._index, holder, save))
        return value

    def add_op(self, node: Node) -> None:
        made = set(node.made)
        written = {node.reads[position][0]: node.reads[position][1] for position in node.writes}
        ports = {s: ~i for i, s in enumerate(node.inner) if s in made}
        for port, storage in enumerate(node.results):
            if storage in made or (storage in written and storage and not storage.is_external):
                ports.setdefault(storage, port)
        values = [self._value(s, written.get(s, -1) + 1) for s in ports]
        if not values or refusal(self._part, node):
            return
        shortcut = self._part.shortcuts.get(node.name)
        inputs = [
            None if storage is None or (shortcut and position in shortcut.unused)
            else self._value(storage, version)
            for position, (storage, version) in enumerate(node.reads)
        ]  # fmt: skip
        op = Op(len(self._problem.ops), self._index, node, inputs, time=self._time(node.start))
        self._problem.ops.append(op)
        unguarded = self._guard_inputs(op, sum(value.nbytes for value in values))
        for value, port in zip(values, ports.values(), strict=True):
            is_exposed = unguarded and value.storage.copy_of in (None, *unguarded, *made)
            if shortcut and port < 0:
                op.extra_inputs.append(value)
            elif (not shortcut or port == 0) and not is_exposed:
                value.op, value.port = op, port
                op.values.append(value)
        self._price(op, shortcut is not None)

    def _guard_inputs(self, op: Op, made_bytes: int) -> list[Storage]:
        """Returns the weights and data on which no replay may depend, as they are not guarded."""
        part, unguarded = self._part, []
        kernels = part.step.kernels[op.node.start : op.node.end + 1]
        for position, value in enumerate(op.inputs):
            if value is None or not (value.storage.is_external or value.storage.is_output):
                continue
            storage, share = value.storage, copied_share(part.has_budget)
            if storage.is_external and is_copied(storage.nbytes, made_bytes, share):
                op.copied.append(position)
            elif part.has_budget or storage.is_input or storage.is_output:
                op.watched.append(position)
            elif any(kernel.is_heavy for kernel in kernels):
                unguarded.append(storage)  # only the casts and copies before that kernel are wanted
            else:
                op.copied.append(position)
                op.inputs[position] = self._copy_of(value, op.time)
        return unguarded

    def _copy_of(self, value: Value, time: int) -> Value:
        """A copy so large that the search must weigh it against what it gives back."""
        if value not in self._copies:
            self._copies[value] = Value(value.storage, value.storage.nbytes, time, value.can_keep)
            self._problem.values.append(self._copies[value])
        return self._copies[value]

    def _price(self, op: Op, is_shortcut: bool) -> None:
        node, kernels = op.node, self._part.step.kernels
        own = kernels[node.start : node.end + 1]
        lives = ((s.born - node.start, s.freed - node.start, s.nbytes) for s in node.made)
        levels = [size + k.workspace for size, k in zip(totals(lives, len(own)), own, strict=True)]
        reached = node.start
        for value in op.values:
            # An inner storage is there once it is saved, which is before the kernel that reads it.
            # But a kernel may save a storage and then fill it, as RReLU does its noise.
            saved = value.storage.saves[0].time if value.port < 0 else FOREVER
            value.is_early = value.storage.last_write < saved < FOREVER and reached <= node.end
            reached = max(reached, saved if value.is_early else node.end + 1)
            count = value.rank = reached - node.start
            value.rank += not value.is_early
            value.cost = self._costs[reached] - self._costs[node.start]
            value.peak = max(levels[:count], default=0)
            value.is_heavy = any(kernel.is_heavy or kernel.is_random for kernel in own[:count])
            if is_shortcut:
                value.cost = min(value.cost, 2 * value.nbytes + own[0].cost)
                value.is_heavy = False
        if not is_shortcut:
            op.random_bytes = _RANDOM_STATE * sum(kernel.is_random for kernel in own)
            op.is_random = op.random_bytes > 0
