"""A followed step that repeats an earlier one, whose backward pass then need not be followed.

The same kernels on the same sizes leave the same tensors for backward. If that pass evicted nothing
once, it has nothing to evict now. If it did evict, the next such step does so ahead of it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from torch.autograd.graph import Node

from memsave_fx.runtime.obstacles import why_unknown
from memsave_fx.runtime.staged_tape import StagedTape
from memsave_fx.runtime.undo import leaves_of
from memsave_fx.trace import saves

_MOST_FAILURES = 3
_MOST_AHEAD = 1 / 2  # of what forward has left. More is evicted only where replays nest.


@dataclass
class Repeat:
    """What backward has needed of the tape, after one and the same forward pass."""

    evict_ahead: int = 0  # bytes
    failures: int = 0  # the passes that evicted all the same
    held: int = 0  # as a pass began that evicted nothing
    peak: int | None = None  # of that step

    def covers(self, tape: StagedTape) -> bool:
        """Whether the backward pass that is about to begin is known to fit without the tape."""
        if self.peak is None or tape.held_for_backward > self.held:
            return False
        return tape.limit.asked is None or self.peak <= tape.limit.asked

    def learn(self, tape: StagedTape) -> None:
        """From a pass that `tape` has followed."""
        self.held = tape.held_for_backward
        if not (evicted := tape.evicted - tape.evicted_before_backward):
            self.peak = tape.limit.peak
            return
        self.peak = None
        self.failures += 1 if evicted < _MOST_AHEAD * self.held else _MOST_FAILURES
        self.evict_ahead = self.evict_ahead + evicted if self.failures < _MOST_FAILURES else 0


def key_of_step(tape: StagedTape, root: Node | None, first: int) -> Hashable | None:
    """None unless all that backward will run is known. The step began at the node `first`."""
    budget = tape.limit.budget
    is_seen = not (tape.has_planned_graphs or tape.ledger.is_audited)
    if not is_seen or budget.update is not None or budget.is_streamed:
        return None
    nodes = list(saves.walk([root]))
    if why_unknown(nodes, first, is_captured=False, is_twice=True):
        return None
    gradients = tuple((leaf.shape, leaf.dtype, leaf.grad is None) for leaf in leaves_of(nodes))
    return tape.forward_hash, len(nodes), hash(gradients)
