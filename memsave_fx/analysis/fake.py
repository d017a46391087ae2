"""Running a model on fake tensors without leaving a mark on it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx import _torch, modes
from memsave_fx.state import preserved


class _Activation(torch.autograd.Function):
    """Gives a fake the standing of a computed tensor, which in-place ops may change."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def is_activation(tensor: Tensor) -> bool:
    """Whether `tensor` was computed, so that its caller will probably let go of it."""
    if _torch.saved_tensor_hooks() is None:
        return not tensor.is_leaf
    # A checkpoint may rerun a call on detached inputs, and both runs must get the same plan.
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


class _Fakes:
    """Makes one fake for each real tensor, with the same aliasing but none of its history."""

    def __init__(self) -> None:
        self.mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
        self._made: dict[int, Tensor] = {}

    def __call__(self, real: Tensor) -> Tensor:
        if id(real) not in self._made:
            self._made[id(real)] = self._make(real)
        return self._made[id(real)]

    def _make(self, real: Tensor) -> Tensor:
        if nn.parameter.is_lazy(real):
            raise RuntimeError("a lazy module has no shapes before its first call")
        if real.dim() == 0 and real.is_cpu and type(real) in (Tensor, nn.Parameter):
            # Dynamo passes Python floats this way, and the graph reads them back.
            value = real.item()
            with self.mode:
                fake = torch.tensor(value, dtype=real.dtype, device="cpu")
        else:
            fake = self.mode.from_tensor(real.detach())
        with self.mode, torch.enable_grad():
            if isinstance(real, nn.Parameter):
                return nn.Parameter(fake, real.requires_grad)
            fake.requires_grad_(real.requires_grad)
            return _Activation.apply(fake) if is_activation(real) else fake


@contextlib.contextmanager
def pretend(model: Any, inputs: Any, *, hooks: bool = False) -> Iterator[Any]:
    """Yields `inputs` with fake tensors, and fills `model` with them too until the block ends.

    Without `hooks`, the user's hooks do not fire. Those of torch, which compute weights, do.
    """
    boxed = [_torch.pytree.tree_map(lambda leaf: leaf, inputs)]
    with _torch.no_dispatch_modes(), preserved(model, boxed) as state, modes.restored():
        fakes = _Fakes()
        fake_inputs = _torch.pytree.tree_map_only(Tensor, fakes, boxed[0])
        state.replace_tensors(fakes)
        for module in () if hooks else state.modules():
            for table in _torch.hook_tables(module):
                for key, hook in list(table.items()):
                    if not type(hook).__module__.startswith("torch.nn.utils"):
                        del table[key]
        with fakes.mode, warnings.catch_warnings(), torch.autograd.set_detect_anomaly(False):
            warnings.simplefilter("ignore")
            yield fake_inputs
