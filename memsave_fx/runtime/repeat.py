"""A followed step that repeats an earlier one, whose backward pass then need not be followed.

The same kernels on the same sizes leave the same tensors for backward. If that pass evicted nothing
once, it has nothing to evict now. If it did evict, the next such step does so ahead of it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from torch.autograd.graph import Node

from memsave_fx.compat import private
from memsave_fx.runtime.undo import leaves_of
from memsave_fx.trace import saves

_MOST_TRIES = 3


@dataclass
class Repeat:
    """What backward has needed of the tape, after one and the same forward pass."""

    room: int = 0  # the bytes to evict ahead of it
    peak: int | None = None  # of the step, once backward has needed nothing more
    tries: int = 0

    def note(self, evicted: int, held: int, peak: int) -> None:
        """After a followed pass that began with `held` bytes, and `evicted` so many."""
        self.tries += 1
        self.peak = None if evicted else peak
        if self.tries < _MOST_TRIES and 2 * evicted < held:
            self.room += evicted
        elif evicted:  # which its own replays have made, as when checkpoints nest
            self.room, self.tries = 0, _MOST_TRIES


def key_of_backward(root: Node | None) -> Hashable | None:
    """What the forward kernels do not show of it. None if a weight has a hook, which may update
    that weight in some steps only."""
    nodes = list(saves.walk([root]))
    leaves = leaves_of(nodes)
    if any(map(private.has_leaf_hooks, leaves)):
        return None
    return len(nodes), hash(tuple((leaf.nbytes, leaf.grad is None) for leaf in leaves))
