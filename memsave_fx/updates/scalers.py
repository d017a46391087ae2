"""Finding the `GradScaler` with which a loss was scaled."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode

from memsave_fx.analysis import saves
from memsave_fx.compat import private
from memsave_fx.ops.tensors import tensors_in


def scaler_behind(roots: Iterable[Any], scalers: Collection[GradScaler]) -> GradScaler | None:
    """The one of `scalers` whose very scale is a factor in the backward pass from `roots`."""
    scales = ((private.scale_of(scaler), scaler) for scaler in scalers)
    by_storage = {private.storage_id(scale): s for scale, s in scales if scale is not None}
    for node in saves.walk(roots) if by_storage else ():
        for _, _, factor in private.saved_by(node) if node.name() == "MulBackward0" else ():
            if not factor.dim() and (scaler := by_storage.get(private.storage_id(factor))):
                return scaler
    return None


class ScalerWatch(TorchFunctionMode):
    """Looks for a scaler behind each backward pass that its block starts."""

    def __init__(self, scalers: Collection[GradScaler]) -> None:
        super().__init__()
        self._scalers = scalers
        self.found: GradScaler | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            roots = [root.grad_fn for root in tensors_in(args[0])]
            self.found = self.found or scaler_behind(roots, self._scalers)
        return func(*args, **kwargs or {})
