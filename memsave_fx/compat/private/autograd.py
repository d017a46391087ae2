"""Autograd's graph, its hooks and its engine, and the transforms of `torch.func`."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat.private.dynamo import never_compiled
from memsave_fx.compat.private.missing import found

no_transforms = found(lambda: torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack)
backward_pass_id = found(lambda: torch._C._current_graph_task_id)  # below zero outside backward
SAVED_PREFIX = "_raw_saved_"  # of the attributes of a node that hold what it has saved
running_node = found(lambda: torch._C._current_autograd_node)
push_saved_tensor_hooks = found(lambda: torch._C._autograd._push_saved_tensors_default_hooks)
pop_saved_tensor_hooks = found(lambda: torch._C._autograd._pop_saved_tensors_default_hooks)


class Function(torch.autograd.Function):
    """The base of our autograd functions."""

    def __init_subclass__(cls) -> None:
        never_compiled(cls.backward)


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in effect."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def transform_level() -> int | None:
    """Tells apart the `torch.func` transforms that are nested in each other."""
    return torch._C._functorch.maybe_current_level()


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a batch of tensors, as under `is_grads_batched=True`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_transform_target(target: object) -> bool:
    """Whether Dynamo emits `target` to enter or leave a `torch.func` transform."""
    module = getattr(target, "__module__", None) or ""
    return "functorch" in module or module == "torch.autograd.forward_ad"


def can_mutate(tensor: Tensor) -> bool:
    """Whether autograd allows an in-place op on `tensor`, which requires a gradient."""
    if tensor._base is None:
        return not tensor.is_leaf
    made = torch._C._autograd._get_creation_meta(tensor)
    return made == torch._C._autograd.CreationMeta.DEFAULT and not tensor._base.is_leaf


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_leaf_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_autograd_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, or inference mode."""
    return not torch._C._is_fwd_grad_enabled()


def next_sequence_number() -> int:
    """The number that the next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that leads to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient `torch.autograd.grad` is to return
        return True


def keeps_graph() -> bool:
    """Whether the backward pass in progress, if any, leaves the graph fit for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_situation() -> tuple[int, ...] | None:
    """Changes with the backward pass, and with this thread's grad mode, autocast or transform."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    task = backward_pass_id()
    return None if task < 0 else (task, torch.is_grad_enabled(), *[k.raw_repr() for k in keys])


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the backward pass in progress, which raises what it does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_roots() -> list[Any]:
    """The nodes from which the backward passes in progress began, on whichever thread."""
    code = torch.autograd.graph._engine_run_backward.__code__
    # A variable that held this very frame would keep the callers' tensors alive in a cycle.
    roots = [
        root
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code is code
        for root in frame.f_locals.get("t_outputs", ())
    ]
    return [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(SAVED_PREFIX)]


def saved_by(node: Any) -> Iterator[tuple[str, Any, Tensor]]:
    """What `node` still has and no hooks have taken: a name, the record and the tensor."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            found = getattr(node, name)
        except RuntimeError:  # backward has freed them
            continue
        for saved in found if type(found) is tuple else (found,):
            if saved is not None and saved.unpack_hook is None and saved.data is not None:
                yield name, saved, saved.data


def is_unchanged(node: Any, name: str) -> bool:
    """Whether autograd is known to accept the version of what `node` saved under `name`."""
    try:
        return getattr(node, name.removeprefix("_raw"), None) is not None
    except RuntimeError:
        return False


def code_of_backward(node: Any) -> Iterator[str]:
    """The modules whose Python runs in the backward of `node`, in a function or in a hook."""
    if function := getattr(node, "_forward_cls", None):
        yield function.__module__
    elif type(node).__name__ == "CppFunction":  # an extension's
        yield ""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError):  # backward has freed them
            found = getattr(node, name)
            for saved in found if type(found) is tuple else (found,):
                if saved is not None and (hook := saved.unpack_hook) is not None:
                    yield getattr(hook, "__module__", None) or ""


def homes_of_hooks(node: Any) -> list[str]:
    """The modules of the hooks on `node` itself. Only the handle of another hook leads to them."""
    homes = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        hooks = handle.hooks_dict_ref()
        handle.remove()
        functions = (hook.func if type(hook) is partial else hook for hook in hooks.values())
        homes += [getattr(function, "__module__", None) or "" for function in functions]
    return homes
