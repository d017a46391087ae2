"""One observed training step: every storage, when it lives, and who reads and holds it.

Time is counted in kernels. Every interval includes both of its ends.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

FOREVER = 2**62


class Key(NamedTuple):
    """Names a storage alike in two runs of a graph, even if some nodes were swapped between."""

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
    is_output: bool = False
    last_write: int = -1  # the time of the last kernel that changed it in place
    may_be_unset: bool = False  # whether parts of it may hold whatever was in that memory
    copy_of: Storage | None = None  # if it is no more than a copy or a cast of that

    @property
    def holders(self) -> list[str]:
        return [save.holder for save in self.saves]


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
    start: int
    end: int = -1
    reads: list[tuple[Storage | None, int]] = field(default_factory=list)  # with their versions
    writes: list[int] = field(default_factory=list)  # positions in `reads`
    results: list[Storage | None] = field(default_factory=list)  # returned, then written
    strides: list[tuple[int, ...]] = field(default_factory=list)  # of the tensors returned
    inner: list[Storage] = field(default_factory=list)  # saved, but neither read nor a result
    made: list[Storage] = field(default_factory=list)
    hazard: str | None = None  # why running it twice could show
    saves: int = 0
    read_counters: list[int] = field(default_factory=list)  # as in `Save`
    result_counters: list[int] = field(default_factory=list)
    is_switched: bool = False  # whether it runs under other settings than the first node
    is_unordered: bool = False  # whether its results may round otherwise each time


class Kernel(NamedTuple):
    name: str
    cost: int  # time, in the bytes that memory could move meanwhile
    is_heavy: bool  # a convolution, a matrix product or the like
    is_random: bool
    workspace: int
    signature: Hashable | None  # from which a probe can run it


@dataclass(eq=False)
class Step:
    storages: list[Storage] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    working: list[str | None] = field(default_factory=list)  # for each time, the node at work
    nodes: dict[str, Node] = field(default_factory=dict)
    outputs: list[Storage | None] = field(default_factory=list)
    loss_input_bytes: int = 0  # of the results that a loss has yet to read, in float32 at least
    forward_end: int = FOREVER
    shared_casts: set[str] = field(default_factory=set)  # nodes that share a cast by autocast
    # Nodes whose backward reads a tensor that was changed without autograd's knowledge.
    overwritten: set[str] = field(default_factory=set)
    granule: int = 1  # the allocator rounds sizes up to this
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    stopped: str | None = None  # where and why the step could not be followed further
    has_failed: bool = False  # whether it stopped at an error, and not for want of a value

    @property
    def now(self) -> int:
        return len(self.kernels) - 1

    @property
    def timeline(self) -> list[int]:
        """For each time, the bytes held above those that were held before the step."""
        lives = ((s.born, s.freed, s.nbytes) for s in self.storages if not s.is_external)
        held = totals(lives, len(self.kernels))
        return [size + kernel.workspace for size, kernel in zip(held, self.kernels, strict=True)]

    @property
    def peak(self) -> int:
        return max(self.timeline, default=0)

    def does_the_same(self, other: Step, name: str) -> bool:
        """Whether the node `name` runs the same kernels here as in `other`."""
        ours, theirs = self.nodes[name], other.nodes[name]
        return (
            self.kernels[ours.start : ours.end + 1] == other.kernels[theirs.start : theirs.end + 1]
        )

    @cached_property
    def kept(self) -> dict[Key, Storage]:
        """The storages that outlive the forward pass, whether or not we saw who holds them."""
        return {s.key: s for s in self.storages if s.key and s.nbytes and self._is_kept(s)}

    def _is_kept(self, storage: Storage) -> bool:
        if storage.is_external:
            return storage.is_input and bool(storage.saves)
        return storage.freed >= self.forward_end


def totals(lives: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """For each time below `length`, the total size of the (first, last, size) that span it."""
    changes = [0] * (length + 1)
    for first, last, size in lives:
        if first <= last and first < length:
            changes[first] += size
            changes[min(last + 1, length)] -= size
    return list(accumulate(changes[:-1]))
