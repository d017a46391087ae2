"""The trace of a step: its kernels in order, and every storage, with who reads and holds it.

Time is counted in kernels. Every interval includes both of its ends. The recorder writes a trace,
and no later stage changes it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

FOREVER = 2**62


class Key(NamedTuple):
    """Names a storage alike in two traces of a graph, even if some nodes were swapped between."""

    node: str  # the node that allocated it, or through which it came in
    output: int | None  # None if it stays inside the node
    detail: tuple[int, ...] = ()  # tells apart those that stay inside


@dataclass(eq=False)
class Storage:
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    born: int
    freed: int = FOREVER
    last_use: int = -1  # when the forward pass itself is done with it
    version: int = 0  # how many nodes have changed it in place
    key: Key | None = None  # None outside the forward pass of a graph
    saves: list[Save] = field(default_factory=list)
    is_external: bool = False  # it was there before the step, so no peak counts it
    is_input: bool = False  # external, but an activation that the caller may let go of
    is_foreign: bool = False  # external, and in memory that code outside torch can write to
    is_output: bool = False
    last_write: int = -1  # the time of the last kernel that changed it in place
    may_be_unset: bool = False  # whether parts of it may hold whatever was in that memory
    copy_of: Storage | None = None  # if it is no more than a copy or a cast of that

    @property
    def holders(self) -> list[str]:
        return [save.holder for save in self.saves]

    @property
    def has_unseen_holder(self) -> bool:
        """Whether it outlives the graph's own use of it and every hold of autograd's."""
        last = max([self.last_use, *(save.released for save in self.saves)])
        return not self.freed <= last < FOREVER


@dataclass(eq=False)
class Save:
    """A node's hold on a storage, for its backward."""

    holder: str
    version: int
    time: int  # of the first kernel after it was saved
    index: int  # how many tensors the holder saved before it
    counter: int  # autograd's version of the tensor, which misses a write through `.data`
    first_read: int | None = None
    released: int = FOREVER


@dataclass(eq=False)
class Node:
    """What one node of the graph did in the forward pass."""

    name: str
    subject: str  # its op, module and line, for messages
    start: int
    end: int = -1
    reads: list[tuple[Storage | None, int]] = field(default_factory=list)  # with their versions
    writes: list[int] = field(default_factory=list)  # positions in `reads`
    results: list[Storage | None] = field(default_factory=list)  # returned, then written
    strides: list[tuple[int, ...]] = field(default_factory=list)  # of the tensors returned
    inner: list[Storage] = field(default_factory=list)  # saved, but neither read nor a result
    made: list[Storage] = field(default_factory=list)
    saved: list[Storage | None] = field(default_factory=list)
    read_counters: list[int] = field(default_factory=list)  # as in `Save`
    result_counters: list[int] = field(default_factory=list)
    hazard: str | None = None  # why running it twice could show
    pinned: str | None = None  # why it may neither be replayed nor let go of what it saves
    # If a replay can start from its inner storages, the reads that such a replay does without.
    shortcut: tuple[int, ...] | None = None
    is_switched: bool = False  # whether it runs under other settings than the first node
    is_unordered: bool = False  # whether its results may round otherwise each time
    is_elementwise: bool = False
    # Whether its backward reads a tensor that was changed without autograd's knowledge.
    is_overwritten: bool = False

    @property
    def refusal(self) -> str | None:
        """Why it cannot be replayed."""
        written = (self.reads[i][0] for i in self.writes if i not in (self.shortcut or ()))
        if any(storage is None or storage.is_external for storage in written):
            return "changes a tensor from outside the graph"
        return self.pinned or self.hazard


class Kernel(NamedTuple):
    """What a kernel has to do, on any device."""

    name: str
    moved: int = 0  # bytes read and written; none for a view
    flops: int = 0  # counted only for a heavy one
    is_heavy: bool = False  # a convolution, a matrix product or the like
    is_random: bool = False
    is_half: bool = False  # whether it computes in half precision
    workspace: int = 0
    signature: Any = None  # from which a probe can run it
    repeats: int = 1  # one tile may stand for many
    is_interpreted: bool = False  # whether a loop over tiles calls it from Python


@dataclass(eq=False)
class Trace:
    storages: list[Storage] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    working: list[str | None] = field(default_factory=list)  # for each time, the node at work
    nodes: dict[str, Node] = field(default_factory=dict)
    outputs: list[Storage | None] = field(default_factory=list)
    output_grads: list[Storage | None] = field(default_factory=list)
    loss_input_bytes: int = 0  # of the results that a loss has yet to read, in float32 at least
    forward_end: int = FOREVER
    shared_casts: set[str] = field(default_factory=set)  # nodes that share a cast by autocast
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    stopped: str | None = None  # where and why the step could not be followed further
    has_failed: bool = False  # whether it stopped at an error, and not for want of a value
    is_provisional: bool = False  # whether a probe that was due could not run
    workspace_margin: int = 0  # how much more a kernel might take that was too large to probe

    @property
    def now(self) -> int:
        return len(self.kernels) - 1

    @property
    def timeline(self) -> list[int]:
        """For each time, the bytes held above those that were held before the step."""
        lives = ((s.born, s.freed, s.nbytes) for s in self.storages if not s.is_external)
        held = totals(lives, len(self.kernels))
        return [size + kernel.workspace for size, kernel in zip(held, self.kernels, strict=True)]

    @cached_property
    def peak(self) -> int:
        return max(self.timeline, default=0)

    @cached_property
    def kept(self) -> dict[Key, Storage]:
        """The storages that outlive the forward pass, whether or not we saw who holds them."""
        return {s.key: s for s in self.storages if s.key and s.nbytes and self._is_kept(s)}

    def _is_kept(self, storage: Storage) -> bool:
        if storage.is_external:
            return storage.is_input and bool(storage.saves)
        return storage.freed >= self.forward_end

    def kernels_of(self, node: Node) -> list[Kernel]:
        """Those of its forward."""
        return self.kernels[node.start : node.end + 1]


def totals(lives: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """For each time below `length`, the total size of the (first, last, size) that span it."""
    changes = [0] * (length + 1)
    for first, last, size in lives:
        if first <= last and first < length:
            changes[first] += size
            changes[last + 1 if last < length else length] -= size
    return list(accumulate(changes[:-1]))
