"""Torch's switches that have no public pair of functions to read and to set them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memsave_fx.compat.private.missing import found

set_grad_enabled = found(lambda: torch._C._set_grad_enabled)
enter_autocast = found(lambda: torch.amp.autocast_mode._enter_autocast)
exit_autocast = found(lambda: torch.amp.autocast_mode._exit_autocast)
why_hooks_are_forbidden = found(
    lambda: torch._C._autograd._saved_tensors_hooks_get_disabled_error_message
)
AUTOCAST_DEVICES = found(lambda: tuple(torch._C._autocast_supported_devices()), ())
# This key is set under `is_grads_batched=True`.
_VMAP_MODE: Any = found(lambda: torch._C._parse_dispatch_key("VmapMode"))
_is_included = found(lambda: torch._C._dispatch_tls_is_dispatch_key_included)
_set_included = found(lambda: torch._C._dispatch_tls_set_dispatch_key_included)
_get_precision = found(lambda: torch._C._get_fp32_precision_getter)
_FLAGS = """
    mkldnn_enabled mkldnn_deterministic cudnn_enabled cudnn_deterministic cudnn_benchmark
    nnpack_enabled math_sdp_allow_fp16_bf16_reduction cublas_allow_fp16_accumulation
"""
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
SWITCH_NAMES = (
    *((f"_get_{flag}", f"_set_{flag}") for flag in _FLAGS.split()),
    *((f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in _ATTENTION_KERNELS),
)


def _set_precision(backend: str, op: str, value: str) -> None:
    """By inheriting it where that will do, so that the user's wider switches go on working."""
    torch._C._set_fp32_precision_setter(backend, op, "none")
    if _get_precision(backend, op) != value:
        torch._C._set_fp32_precision_setter(backend, op, value)


def _set_deterministic(mode: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


def _forbid_hooks(message: str | None) -> None:
    if message is None:
        torch._C._autograd._saved_tensors_hooks_enable()
    else:
        torch._C._autograd._saved_tensors_hooks_disable(message, False)


SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    *(
        (found(partial(getattr, torch._C, getter)), found(partial(getattr, torch._C, setter)))
        for getter, setter in SWITCH_NAMES
    ),
    (
        lambda: tuple(torch._C._get_sdp_priority_order()),
        found(lambda: torch._C._set_sdp_priority_order),
    ),
    *(
        (partial(_get_precision, *key), partial(_set_precision, *key))
        for key in itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn"))
    ),
    (torch.are_deterministic_algorithms_enabled, _set_deterministic),
    (why_hooks_are_forbidden, _forbid_hooks),
    (partial(_is_included, _VMAP_MODE), partial(_set_included, _VMAP_MODE)),
)
"""How to read and how to set each switch."""


def layout_settings() -> tuple[Any, ...]:
    """The settings that can change the dtype or the strides of a kernel's results."""
    return torch.get_default_dtype(), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device` or `with torch.device(...)`, if one is in effect."""
    if not torch._C._len_torch_function_stack():
        return None
    mode = torch._C._get_function_stack_at(0)
    return mode.device if isinstance(mode, torch.utils._device.DeviceContext) else None
