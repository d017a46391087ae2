"""Running a model on fake tensors without leaving a mark on it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.ir.tensors import is_dense, is_foreign
from memsave_fx.ops.common import Computed
from memsave_fx.trace.snapshot import Snapshot, preserved


def is_activation(tensor: Tensor) -> bool:
    """Whether `tensor` was computed, so that its caller will probably let go of it."""
    if private.saved_tensor_hooks() is None:
        return not tensor.is_leaf
    # A checkpoint may rerun a call on detached inputs, and both runs must get the same plan.
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


class _Fakes:
    """Makes one fake for each real tensor, with the same aliasing but none of its history."""

    def __init__(self, device: torch.device | None = None) -> None:
        """Meta tensors stand for those of `device`, if it is given."""
        self._device = device
        self.mode = private.new_fake_mode()
        self._made: dict[int, Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, real: Tensor) -> Tensor:
        if id(real) not in self._made:
            self._made[id(real)] = self._make(real)
        return self._made[id(real)]

    def _make(self, real: Tensor) -> Tensor:
        if nn.parameter.is_lazy(real):
            raise RuntimeError("a lazy module has no shapes before its first call")
        fake = self._detached(real).requires_grad_(real.requires_grad)
        if isinstance(real, nn.Parameter):
            private.mark_as_parameter(fake)
        elif is_activation(real):
            with torch.enable_grad():
                return Computed.apply(fake)
        return fake

    def _detached(self, real: Tensor) -> Tensor:
        if not is_dense(real):
            return self.mode.from_tensor(real.detach())
        if real.dim() == 0 and real.is_cpu and not private.is_fake(real):
            # Dynamo passes Python floats this way, and the graph reads them back.
            value = real.item()
            with self.mode:
                return torch.tensor(value, dtype=real.dtype, device="cpu")
        key, dtype = private.storage_id(real), real.dtype
        layout = real.storage_offset(), real.shape, real.stride()
        if key not in self._storages:
            nbytes = real.untyped_storage().nbytes()
            self._storages[key] = torch.UntypedStorage(nbytes, device="meta")
            if is_foreign(real):
                vars(self._storages[key]).update(stands_for_foreign=True)
        meta = torch.empty(0, dtype=dtype, device="meta").set_(self._storages[key], *layout)
        device = self._device if self._device and real.is_meta else real.device
        return private.FakeTensor(self.mode, meta, device)


def stand_ins(inputs: Sequence[Any]) -> list[Any]:
    """For planning later, without keeping a batch or a model alive. A number keeps its value."""
    fakes = _Fakes()

    def stand_in(tensor: Tensor) -> Tensor:
        return tensor if not tensor.dim() and tensor.is_leaf else fakes(tensor)

    with private.no_dispatch_modes():
        return private.pytree.tree_map_only(Tensor, stand_in, list(inputs))


def fill_with_fakes(holder: Any, device: torch.device) -> None:
    """Makes the meta tensors in `holder` stand for those of `device`, which picks other kernels."""
    fakes = _Fakes(device)
    Snapshot(holder).replace_tensors(lambda tensor: fakes(tensor) if tensor.is_meta else tensor)


@contextlib.contextmanager
def pretend(
    model: Any, inputs: Any, *, hooks: bool = False, for_meta: torch.device | None = None
) -> Iterator[Any]:
    """Yields `inputs` with fake tensors, and fills `model` with them too until the block ends.

    Without `hooks`, the user's hooks do not fire. Those of torch, which compute weights, do.
    Meta tensors stand for those of the device `for_meta`.
    """
    inputs = private.pytree.tree_map(lambda leaf: leaf, inputs)  # the caller's lists stay its own
    with private.no_dispatch_modes(), preserved(model, inputs) as state, modes.restored():
        fakes = _Fakes(for_meta)
        fake_inputs = private.pytree.tree_map_only(Tensor, fakes, inputs)
        state.replace_tensors(fakes)
        for module in () if hooks else state.modules():
            for table in private.hook_tables(module):
                for key, hook in list(table.items()):
                    if not type(hook).__module__.startswith("torch.nn.utils"):
                        table[key] = lambda *_: None
        with (
            fakes.mode,
            warnings.catch_warnings(),
            private.no_tracer_logs(),
            torch.autograd.set_detect_anomaly(False),
        ):
            warnings.simplefilter("ignore")
            yield fake_inputs
