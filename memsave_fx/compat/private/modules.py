"""The tables and the calls of modules, and the hooks of optimizers."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

try:
    from torch.nn.modules.batchnorm import _NormBase as NormBase
except ImportError:
    from memsave_fx.compat.private.missing import Missing as NormBase  # type: ignore

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_TABLES = ("_parameters", "_buffers")
CHILDREN = "_modules"
MEMBER_TABLES = (*TENSOR_TABLES, CHILDREN)
SHARED_TABLES = (*MEMBER_TABLES, "_non_persistent_buffers_set")
GLOBAL_STATE: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = (
    (vars(nn.modules.module), tuple(f"_global{name}" for name in HOOK_TABLES)),
    (vars(nn.utils.parametrize), ("_cache", "_cache_enabled")),
)
"""The globals of torch that change what calling a module does."""

DIVERSION = "_compiled_call_impl"  # if a module has one, its calls go there
RANK_CHECK = "_check_input_dim"
forward_hooks = operator.attrgetter("_forward_hooks")
call_undiverted = operator.attrgetter("_call_impl")


def hook_tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The tables of every hook that a call of `module` fires, the global ones included."""
    own = [getattr(module, name) for name in HOOK_TABLES]
    return own + [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


def has_own_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOK_TABLES)


def has_step_hooks(optimizer: Any) -> bool:
    home = sys.modules["torch.optim.optimizer"]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks))


def load_hooks(optimizer: Any) -> list[Any] | None:
    """Those before and after `load_state_dict`. None for a wrapper that can have none."""
    if "_optimizer_load_state_dict_pre_hooks" not in vars(optimizer):
        return None
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return [*before.values(), *optimizer._optimizer_load_state_dict_post_hooks.values()]


def call_with_forward(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `module`, so that its hooks fire and get `module` itself, with another `forward`."""
    own = vars(module).get("forward")

    def put_back() -> None:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own

    def once(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return forward(*args, **kwargs)

    vars(module)["forward"] = once
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        put_back()


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own, vars(module)["forward"] = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})


def divert_calls(module: nn.Module, to: Callable[..., Any] | None) -> bool:
    """By the means of `module.compile()`, unless they are in use. None ends it."""
    if to is None:
        return bool(vars(module).pop(DIVERSION, None))
    if DIVERSION in vars(module):
        return False
    vars(module)[DIVERSION] = to
    return True


def called_module(frame: FrameType) -> nn.Module | None:
    """The module that `frame` is calling, if it is a frame of `Module.__call__`."""
    if frame.f_code in (nn.Module._wrapped_call_impl.__code__, nn.Module._call_impl.__code__):
        return frame.f_locals["self"]
    return None


def accepts_rank(norm: NormBase, rank: int) -> bool:
    try:
        norm._check_input_dim(torch.empty([1] * rank, device="meta"))
    except ValueError:
        return False
    return True


def uncompiled(model: Any) -> Any:
    """`model` without the wrapper that `torch.compile` put round it."""
    if isinstance(model, nn.Module):
        return model._modules.get("_orig_mod", model)
    if isinstance(model, functools.partial):
        inner = uncompiled(model.func)
        return (
            model
            if inner is model.func
            else functools.partial(inner, *model.args, **model.keywords)
        )
    return getattr(model, "_torchdynamo_orig_callable", model)


def has_saved_buffers(module: nn.Module) -> bool:
    """Of its own, that `state_dict` has."""
    return bool(module._buffers.keys() - module._non_persistent_buffers_set)


def is_ordinary_ddp(wrapper: Any) -> bool:
    """Whether its work round a forward pass needs nothing of that pass but the loss."""
    is_special = wrapper.static_graph or wrapper.mixed_precision or wrapper._join_config.enable
    is_special = is_special or wrapper._use_python_reducer or wrapper._delay_all_reduce_params
    return not (is_special or hasattr(wrapper, "buffer_hook"))


def ddp_before_forward(wrapper: Any) -> None:
    torch.nn.parallel.DistributedDataParallel._pre_forward(wrapper, None)


def ddp_after_forward(wrapper: Any, loss: object) -> None:
    torch.nn.parallel.DistributedDataParallel._post_forward(wrapper, loss)


def global_forward_hooks() -> dict[int, Any]:
    return torch.nn.modules.module._global_forward_hooks
