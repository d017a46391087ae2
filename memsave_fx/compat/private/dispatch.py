"""Dispatch modes, and the arguments that pass through them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from memsave_fx.compat.private.missing import found

try:
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    from memsave_fx.compat.private.missing import Missing

    pytree = Missing  # type: ignore
    TorchDispatchMode = Missing  # type: ignore

dispatch_modes = found(lambda: torch.utils._python_dispatch._get_current_dispatch_mode_stack)
dispatch_mode_count = found(lambda: torch._C._len_torch_dispatch_stack)
no_dispatch_modes = found(lambda: torch.utils._python_dispatch._disable_current_modes)
no_torch_function = found(lambda: torch._C.DisableTorchFunction)
no_subclass_overrides = found(lambda: torch._C.DisableTorchFunctionSubclass)
are_overrides_on = found(lambda: torch._C._is_torch_function_enabled)
no_torch_function_override = found(lambda: torch._C._disabled_torch_function_impl)
new_wrapper: Any = found(lambda: torch.Tensor._make_wrapper_subclass)


class QuickMode(TorchDispatchMode):
    """A mode that torch does not wrap to keep Dynamo out. Mark its dispatch `never_compiled`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class ThreadMode(TorchDispatchMode):
    """A mode for run time. Torch's own also sets flags for the whole process, with no lock."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def no_mode(mode: ThreadMode | None) -> Iterator[None]:
    """Leaves `mode` for a block, if it is the innermost one."""
    count = dispatch_mode_count()
    if mode is None or not count or torch._C._get_dispatch_stack_at(count - 1) is not mode:
        yield
        return
    mode.__exit__()
    try:
        yield
    finally:
        mode.__enter__()


@contextlib.contextmanager
def as_outside_kernels() -> Iterator[None]:
    """For a mode that makes tensors to keep. In its dispatch, views would share no version."""
    versions = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with torch.inference_mode(False), torch.no_grad(), versions:
        yield


def current_stream_id() -> int:
    """Of the current GPU, or 0 if none is in use."""
    if not torch.cuda.is_initialized():
        return 0
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def innermost_mode() -> Any:
    return dispatch_modes()[-1] if dispatch_mode_count() else None


def insert_outermost_mode(mode: ThreadMode) -> None:
    """Under all the others, so that it sees the kernels that they run."""
    _set_modes([mode, *_own_modes()])


def remove_mode(mode: ThreadMode) -> None:
    _set_modes([other for other in _own_modes() if other is not mode])


def _own_modes() -> list[Any]:
    """Torch keeps its own, such as the fake mode, apart from the stack."""
    return [mode for mode in dispatch_modes() if not mode.is_infra_mode()]


def _set_modes(wanted: list[Any]) -> None:
    for _ in _own_modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in wanted:
        torch._C._push_on_torch_dispatch_stack(mode)


def inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    """Those that a subclass with kernels of its own says that it holds."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(wrapper, name), torch.Tensor)]
