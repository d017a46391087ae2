"""The kernels that backward runs in place, except when a dispatch mode is watching.

Under any mode, and so in every trace, torch plays safe in two places. Autograd adds two gradients
into a third tensor, and the formulas of ops that pick elements fill a copy of their zeros. A plan
runs with no mode, so its trace would count one tensor too many.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout, is_plain
from memsave_fx.trace.saves import walk

aten = torch.ops.aten
_PICKING = {
    *("Max", "Min", "Median", "Nanmedian", "Mode", "Kthvalue", "Topk", "Sort", "Cummax", "Cummin"),
    *("Gather", "Index", "IndexSelect", "MaskedSelect", "Take"),
}
_SCATTERS = {
    *(aten.scatter.src, aten.scatter_add.default, aten.index_put.default, aten.index_add.default),
    *(aten.masked_scatter.default, aten.put.default),
}


class InPlaceKernels:
    """Tells those kernels from others of the same name, by what autograd is doing at the time."""

    def __init__(self) -> None:
        self._kernels: Collection[Any] = ()
        self._node: int | None = None  # the sequence number of the node for which they hold
        self.has_other_mode = False

    @contextlib.contextmanager
    def watching(self, loss: Tensor, recorder: private.TorchDispatchMode) -> Iterator[None]:
        """For the backward pass from `loss`."""

        @private.never_compiled
        def expect(kernels: Collection[Any], *_: object) -> None:
            # A mode above the recorder, such as the evicting tape, is there in a real step too.
            # It may enter each node after this hook, so once it is seen it counts for the pass.
            self.has_other_mode |= private.dispatch_modes()[-1] is not recorder
            self._kernels = () if self.has_other_mode else kernels
            self._node = private.running_sequence_number()

        with contextlib.ExitStack() as hooks:
            for node in walk([loss.grad_fn]):
                if node.name().rpartition("Backward")[0] in _PICKING:
                    hooks.enter_context(node.register_prehook(partial(expect, _SCATTERS)))
                if node.next_functions:  # once its formula has returned, any sum is autograd's own
                    hooks.enter_context(node.register_hook(partial(expect, {aten.add.Tensor})))
            yield

    def may_overwrite(self, func: Any, args: tuple[Any, ...], result: Any) -> bool:
        """Whether a real step would write `result` over `args[0]`, unless that is still in use."""
        if func not in self._kernels or self._node != private.running_sequence_number():
            return False
        target, *others = args
        return (
            all(is_plain(tensor) for tensor in args if isinstance(tensor, Tensor))
            and Layout.of(target) == Layout.of(result)  # so it has neither gaps nor overlaps
            and private.tensors_on(target) == 1  # which a view is not, as it holds its base
            and all(other is not target for other in others)
        )
