"""Letting Dynamo trace through `DistributedDataParallel`.

The wrapper's `forward` would end the graph, and all that the model returns would exist whole. So
its work before and after the model is done before and after the whole function instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped


class _Inlined:
    """Stands for the `forward` of one wrapper."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.module = wrapper.module
        ids = wrapper.device_ids
        self.device = torch.device(wrapper.device_type, ids[0]) if ids else None
        self.has_trained = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.has_trained = True
        if self.device is not None:
            move = lambda tensor: tensor.to(self.device)  # noqa: E731
            args, kwargs = private.pytree.tree_map_only(Tensor, move, (args, kwargs))
        return self.module(*args, **kwargs)


class InlinedWrappers:
    """Those that one function may call."""

    def __init__(self, modules: Iterable[nn.Module], has_one_loss: bool) -> None:
        """With `has_one_loss`, backward will start from the function's loss and nothing else."""
        wrappers = (module for module in modules if type(module) is DistributedDataParallel)
        self._forwards = {
            wrapper: _Inlined(wrapper)
            for wrapper in wrappers
            if has_one_loss or not wrapper.find_unused_parameters
        }

    @contextlib.contextmanager
    def inlined(self) -> Iterator[Callable[[object], None]]:
        """For one call of the function. Give the loss to what this yields."""
        active = {w: forward for w, forward in self._forwards.items() if _may_inline(w)}

        def end(loss: object) -> None:
            for wrapper, forward in active.items():
                if forward.has_trained:
                    private.ddp_after_forward(wrapper, loss)

        with contextlib.ExitStack() as stack:
            for wrapper, forward in active.items():
                forward.has_trained = False
                private.ddp_before_forward(wrapper)
                stack.enter_context(wrapped(wrapper, "forward", lambda _, own=forward: own))  # type: ignore[misc]
            yield end


def _may_inline(wrapper: DistributedDataParallel) -> bool:
    """Not if it could matter how often the wrapper is called, as for a batch norm's statistics."""
    has_state = wrapper.broadcast_buffers and any(map(private.has_saved_buffers, wrapper.modules()))
    return not has_state and "forward" not in vars(wrapper) and private.is_ordinary_ddp(wrapper)
