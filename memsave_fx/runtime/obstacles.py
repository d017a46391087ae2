"""Whether a backward pass may have updates inside it, or run unseen by the evicting tape.

It may if all that it runs is of a known kind: torch's own formulas, and our ops and replays. Any
other Python may read or write a weight or a gradient, or start another backward pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped

_HOOKED, _RETAINED = "memsave_hooked", "memsave_retained"  # keys of a node's `metadata`
_CHECKPOINT, _TRACED_FUNCTION = "torch.utils.checkpoint", "memsave_fx.capture.functions"
HOOK = "a hook in backward may read any weight or gradient"
READER = "a checkpoint or an autograd function may read any weight in backward"


@contextlib.contextmanager
def marking_hooks() -> Iterator[None]:
    """For the forward pass. A node does not show the hooks of its tensor, so they are marked."""

    def marking(key: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @private.never_compiled
        def mark(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[key] = None  # type: ignore[index]
            return method(tensor, *args, **kwargs)

        return mark

    with (
        wrapped(Tensor, "register_hook", lambda method: marking(_HOOKED, method)),
        wrapped(Tensor, "retain_grad", lambda method: marking(_RETAINED, method)),
    ):
        yield


def why_unknown(nodes: Iterable[Any], first: int, is_captured: bool, is_twice: bool) -> str | None:
    """Why the backward pass through `nodes` is not all of a known kind.

    Args:
        first: The sequence number at which the step began.
        is_captured: Whether all the nodes come from one graph, so that its checkpoints hold no
            Python of the user's.
        is_twice: Whether backward would run twice, so that it may have no effect at all.
    """
    if torch.is_anomaly_enabled():
        return "anomaly detection may stop backward halfway"
    has_known_checkpoints = is_captured and private.saved_tensor_hooks() is None
    captured = (_TRACED_FUNCTION, _CHECKPOINT) if has_known_checkpoints else (_TRACED_FUNCTION,)
    found = None  # which comes last, as gradients may still be offloaded
    for node in nodes:
        leaf = getattr(node, "variable", None)
        is_hooked = _HOOKED in node.metadata or (leaf is not None and private.has_leaf_hooks(leaf))
        if is_hooked or not all(map(_is_ours, private.homes_of_hooks(node))):
            return HOOK
        if private.sequence_number(node) < first:
            return "the loss depends on a tensor that was computed before the step"
        if is_twice and _RETAINED in node.metadata:
            return "a second backward would add to a gradient that `retain_grad` keeps"
        for home in private.code_of_backward(node):
            if is_twice and home in captured:
                return "a checkpoint or an autograd function may not be run twice"
            if not (home in captured or _is_ours(home)):
                found = READER
    return found


def _is_ours(module: str) -> bool:
    return module.startswith("memsave_fx.")
