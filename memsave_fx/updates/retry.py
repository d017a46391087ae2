"""Putting back what a step has changed, to try it again after running out of memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

_MOST_BYTES = 2**24  # of buffers to copy before every step


class Start:
    """The gradients, the buffers and the random stream, as a step finds them."""

    def __init__(self, modules: Sequence[nn.Module], others: Sequence[torch.Tensor]) -> None:
        """`others` are the tensors among the step's arguments."""
        weights = (weight for module in modules for weight in module.parameters(recurse=False))
        self._leaves = [t for t in (*weights, *others) if t.requires_grad and t.is_leaf]
        buffers = [
            (module, name, buffer)
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        is_small = sum(buffer.nbytes for *_, buffer in buffers) <= _MOST_BYTES
        self._buffers = [(*row, row[2].clone()) for row in buffers] if is_small else None
        self._has_gradients = any(leaf.grad is not None for leaf in self._leaves)
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._streams = torch.get_rng_state(), gpus

    def restore(self, has_begun_backward: bool) -> bool:
        """Does nothing, and returns False, unless it can put all of it back."""
        if self._buffers is None or (self._has_gradients and has_begun_backward):
            return False
        for leaf in () if self._has_gradients else self._leaves:
            leaf.grad = None
        with torch.no_grad():
            for module, name, buffer, values in self._buffers:
                setattr(module, name, buffer.copy_(values))
        torch.set_rng_state(self._streams[0])
        torch.cuda.set_rng_state_all(self._streams[1])
        return True
