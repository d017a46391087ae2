"""Putting back what a step has changed, so that it can be refused once it has shown its peak."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import private
from memsave_fx.runtime.ledger import Ledger
from memsave_fx.trace import saves


class Undo:
    def __init__(self, ledger: Ledger) -> None:
        """Make it before the step. The `ledger` keeps what the step's kernels overwrite."""
        self._ledger = ledger
        self._host_stream = torch.default_generator.clone_state()  # which holds no tensor
        self._gpu_streams = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._lacked_gradient: dict[Tensor, bool] = {}

    def note_weights(self, weights: Iterable[Tensor]) -> None:
        """Call it before they get their gradients."""
        for weight in weights:
            self._lacked_gradient.setdefault(weight, weight.grad is None)

    def covers_backward(self) -> bool:
        """For a backward pass in progress that is the caller's, of which the ledger sees a part.

        It has changed nothing else if all that it did to the leaves was to give them gradients.
        """
        return all(
            self._lacked_gradient.get(leaf) and not private.has_leaf_hooks(leaf)
            for leaf in leaves_of(saves.walk(private.backward_roots()))
        )

    def run(self) -> bool:
        """Changes nothing, and returns False, unless it can put back all."""
        with torch.no_grad():
            if not self._ledger.undo():
                return False
        for weight, lacked_gradient in self._lacked_gradient.items():
            if lacked_gradient:
                weight.grad = None
        torch.set_rng_state(self._host_stream.get_state())
        torch.cuda.set_rng_state_all(self._gpu_streams)
        return True

    def clear(self) -> None:
        self._lacked_gradient.clear()


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
