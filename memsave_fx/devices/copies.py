"""Copies between a GPU and the host that overlap with the step's kernels."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from memsave_fx.compat import private


class Copy:
    """From a GPU or to one it runs on a side stream, after the kernels that are queued by now.

    It holds both tensors, so that the allocator lends neither to another kernel meanwhile.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self.source, self.target = source, target
        self._done: torch.cuda.Event | None = None
        with private.no_dispatch_modes():
            if gpu := next((t.device for t in (source, target) if t.is_cuda), None):
                side = _side_stream(gpu, source.is_cuda)
                side.wait_stream(torch.cuda.current_stream(gpu))
                with torch.cuda.stream(side):
                    target.copy_(source, non_blocking=True)
                self._done = side.record_event()
            else:
                target.copy_(source)

    def wait(self) -> None:
        """Call it before the target is read or either tensor is changed, and before letting go."""
        if self._done is not None:
            self._done.synchronize()


@cache
def _side_stream(gpu: torch.device, is_outward: bool) -> torch.cuda.Stream:
    """The bus carries both directions at once."""
    return torch.cuda.Stream(gpu)
