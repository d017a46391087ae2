"""Letting Dynamo trace through `DistributedDataParallel`.

The wrapper's `forward` would end the graph, and all that the model returns would exist whole. So
its work before and after the model is done before and after the whole function instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.trace.snapshot import Snapshot


class _Inlined:
    """Stands for the `forward` of one wrapper."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        ids = wrapper.device_ids
        self.device = torch.device(wrapper.device_type, ids[0]) if ids else None
        self.is_synced = False  # whether a call has asked for its gradients to be reduced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self.wrapper.require_backward_grad_sync:
            self.is_synced = True
        if self.device is not None:
            move = lambda tensor: tensor.to(self.device)  # noqa: E731
            args, kwargs = private.pytree.tree_map_only(Tensor, move, (args, kwargs))
        return self.wrapper.module(*args, **kwargs)


class InlinedWrappers:
    """Those that one function may call."""

    def __init__(self, has_one_loss: bool) -> None:
        """With `has_one_loss`, backward will start from the function's loss and nothing else."""
        self._has_one_loss = has_one_loss
        self._forwards: dict[DistributedDataParallel, _Inlined] | None = None
        self._active: dict[DistributedDataParallel, _Inlined] = {}
        self._before_backward = cache(self._before_backward_of)  # as Dynamo guards on it

    def find(self, function: object, arguments: Sequence[Any]) -> None:
        """Once, and again whenever an argument is a new wrapper."""
        given = (each for each in arguments if type(each) is DistributedDataParallel)
        if self._forwards is None or any(each not in self._forwards for each in given):
            modules = Snapshot(function, arguments).modules()
            self._forwards = {m: _Inlined(m) for m in modules if type(m) is DistributedDataParallel}

    @contextlib.contextmanager
    def inlined(self) -> Iterator[None]:
        """For one call of the function. Give its loss to `arm` before the block ends."""
        self._active = {w: own for w, own in (self._forwards or {}).items() if self._may_inline(w)}
        with contextlib.ExitStack() as stack:
            for wrapper, forward in self._active.items():
                forward.is_synced = False
                private.ddp_before_forward(wrapper)
                stack.enter_context(wrapped(wrapper, "forward", lambda _, own=forward: own))  # type: ignore[misc]
            if self._active:
                stack.enter_context(wrapped(torch.autograd, "backward", self._before_backward))
            yield

    def arm(self, loss: object) -> None:
        """Has each wrapper that was called reduce the gradients of the next backward pass."""
        for wrapper, forward in self._active.items():
            if forward.is_synced:
                forward.is_synced = False
                with wrapped(wrapper, "require_backward_grad_sync", lambda _: True):
                    private.ddp_after_forward(wrapper, loss)

    def _before_backward_of(self, backward: Callable[..., None]) -> Callable[..., None]:
        """For a pass that the function runs by itself."""

        @private.never_compiled
        def armed(tensors: object, *args: Any, **kwargs: Any) -> None:
            self.arm(tensors)
            backward(tensors, *args, **kwargs)

        return armed

    def _may_inline(self, wrapper: DistributedDataParallel) -> bool:
        """Not if it could matter how often it is called, as for a batch norm's statistics."""
        if wrapper.find_unused_parameters and not self._has_one_loss:
            return False
        has_state = wrapper.broadcast_buffers and any(map(_has_state, wrapper.modules()))
        return not has_state and "forward" not in vars(wrapper) and private.is_ordinary_ddp(wrapper)


def _has_state(module: nn.Module) -> bool:
    """The buffers that Transformers leaves out of `state_dict` are constants."""
    is_known = type(module).__module__.startswith("transformers.")
    return private.has_saved_buffers(module) if is_known else bool([*module.buffers(False)])
