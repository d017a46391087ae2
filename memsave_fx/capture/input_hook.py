"""The hook by which Transformers makes a model's embeddings require a gradient.

It comes with gradient checkpointing. Dynamo breaks the graph at its `requires_grad_()`, for the
sake of backends that make their own backward. So an equal hook that it can capture takes its place.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import private

_THEIRS = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
is_tracing = ContextVar("is_tracing", default=False)  # for our backend


def requiring_grad(tensor: Tensor) -> Tensor:
    """Dynamo takes this for one op."""
    return tensor.requires_grad_()


def _is_tracing() -> bool:
    return is_tracing.get()


def _hook(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    if output.requires_grad:
        return output
    return requiring_grad(output) if _is_tracing() else output.requires_grad_()


@cache
def _introduce() -> None:
    torch.compiler.allow_in_graph(requiring_grad)
    torch.compiler.assume_constant_result(_is_tracing)


def replace_input_hooks(modules: Iterable[nn.Module]) -> None:
    """Puts one of ours in place of all of theirs. Transformers adds one whenever checkpointing is
    switched on, which TRL does at every step, and each new one would make Dynamo trace again."""
    for hooks in filter(None, map(private.forward_hooks, modules)):
        names = {key: getattr(hook, "__qualname__", None) for key, hook in hooks.items()}
        keys = [key for key, name in names.items() if name == _THEIRS or hooks[key] is _hook]
        for key in keys[1:]:
            del hooks[key]
        if keys:
            _introduce()
            hooks[keys[0]] = _hook
