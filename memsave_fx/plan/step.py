"""One observed training step: every storage, when it lives, and who holds it."""

from __future__ import annotations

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
    """Time is counted in kernels. A storage lives from `born` to `freed`, both included."""

    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    born: int
    freed: int = FOREVER
    key: Key | None = None  # None outside the forward pass of a graph
    holders: list[str] = field(default_factory=list)  # nodes that saved it for backward
    is_input: bool = False  # an activation that the caller made, and may let go of
    is_output: bool = False


@dataclass
class Step:
    storages: list[Storage] = field(default_factory=list)
    nodes: list[str | None] = field(default_factory=list)  # for each time, the node at work
    forward_end: int = FOREVER
    shared_casts: set[str] = field(default_factory=set)  # nodes that share a cast by autocast
    observed: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # what had to be assumed
    stopped: str | None = None  # where and why the step could not be followed further

    @cached_property
    def timeline(self) -> list[int]:
        """For each time, the bytes held above those that were held before the step."""
        changes = [0] * (len(self.nodes) + 1)
        for storage in self.storages:
            if not storage.is_input:
                changes[storage.born] += storage.nbytes
                changes[min(storage.freed + 1, len(self.nodes))] -= storage.nbytes
        return list(accumulate(changes[:-1]))

    @property
    def peak(self) -> int:
        return max(self.timeline, default=0)

    @cached_property
    def kept(self) -> dict[Key, Storage]:
        """The storages that outlive the forward pass, whether or not we saw who holds them."""
        return {
            storage.key: storage
            for storage in self.storages
            if storage.key and storage.nbytes and self._is_kept(storage)
        }

    def _is_kept(self, storage: Storage) -> bool:
        return bool(storage.holders) if storage.is_input else storage.freed >= self.forward_end
