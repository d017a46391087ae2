"""A second device, "sim", in Python alone: real values, and backward on autograd's device thread.

Import it before the first backward pass of the process. A sim tensor is a plain tensor whose
storage points at host memory, and every kernel is the CPU's. It rests on private torch names.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COMPOSITE = {"convolution", "convolution_backward", "copy_"}  # which look at the device's type


class _Module(backend_registration._DummyBackendModule):
    """`torch.sim`. The device shares the host's generator."""

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []  # a checkpoint asks


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """Torch asks this while an error from a hook is pending, which would abort the process."""
        try:
            threading.get_ident()  # any C call trips over that error
        except SystemError as error:
            hook_errors.append(error.__cause__)
        return torch._C._autograd.DeviceType.PrivateUse1


hook_errors: list[BaseException | None] = []  # backward raises a bare SystemError in their place
backend_registration._setup_privateuseone_for_python_backend("sim", _Module(), None, _Guard())
SIM = torch.device("sim", 0)


def _host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the memory of the sim `tensor`."""
    memory: Any = tensor.untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(memory.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor: Tensor, host: Tensor) -> Tensor:
    """Moves the sim `tensor` to the memory and layout of `host`."""
    memory = host.untyped_storage()
    own: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), SIM, len(memory))
    own.host = memory  # which keeps it alive
    own.resizable = memory.resizable  # as a device's own memory is
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, own, *layout)


def _place(host: Tensor) -> tuple[Any, ...]:
    return host.data_ptr(), host.shape, host.stride()


def _run_on_host(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `op` on host aliases of its sim arguments, and returns its results on sim."""
    given: dict[int, tuple[Tensor, Tensor, tuple[Any, ...]]] = {}

    def down(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        host = _host(value) if value.device.type == "sim" else value
        given[id(host)] = value, host, _place(host)
        return host

    def up(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in given:
            return given[id(value)][0]
        return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    # A number that torch had wrapped in a tensor arrives bare, and needs another overload.
    pairs = zip(args, op._schema.arguments, strict=False)
    is_bare = any(isinstance(a, int | float) and str(p.type) == "Tensor" for a, p in pairs)
    args, kwargs = tree_map(down, (args, kwargs))
    result = (op.overloadpacket if is_bare else op)(*args, **kwargs)
    for tensor, host, place in given.values():
        if tensor is not host and _place(host) != place:  # the kernel resized it
            _point(tensor, host)
    return tree_map(up, result)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if space == "aten" and (has_kernel or name in _COMPOSITE):
            op = getattr(getattr(aten, packet), overload or "default")
            is_metadata = op.is_view or packet in ("set_", "is_set_to")
            kernel = partial(op.redispatch, _CPU_KEY) if is_metadata else partial(_run_on_host, op)
            library.impl(name, kernel, "PrivateUse1")
    return library


def _clone_storage(storage: Any, clone: Any = torch.UntypedStorage.clone) -> Any:
    """For `copy.deepcopy`, which would ask for sim's allocator. There is none: a segfault."""
    if storage.device.type != "sim":
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8).set_(storage.host).to(SIM).untyped_storage()


_library = _register()
torch.UntypedStorage.clone = _clone_storage  # type: ignore[method-assign,assignment]
