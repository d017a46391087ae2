"""Whether a backward pass may have updates inside it.

It may if all that it runs is of a known kind: torch's own formulas, and our ops and replays. Any
other Python may read a weight or a gradient, or start another backward pass that adds to one.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.ir.tensors import Layout, is_dense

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


def why_not_early(
    nodes: Iterable[Any], first: int, is_captured: bool, is_twice: bool
) -> str | None:
    """Why the backward pass through `nodes` must be the ordinary one.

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


class Readers:
    """Tells whether anything but a weight itself can still see its values.

    A saved view and a replay each hold another tensor on the weight's storage, which is counted.
    """

    def __init__(self, weights: Collection[Tensor], others: Iterable[Tensor]) -> None:
        """`others` are the model's remaining tensors."""
        tensors = dict.fromkeys((*weights, *others))
        dense = [t for t in tensors if not torch.nn.parameter.is_lazy(t) and is_dense(t)]
        self.read_to_the_end = set(_overlapping(dense))
        self._sharers = Counter(map(private.storage_id, filter(is_dense, weights)))

    def note_saves(self, nodes: Iterable[Any]) -> None:
        """Autograd saves a weight itself, uncounted. That is safe if its gradient has to wait for
        the node, which it need not if the weight was frozen at that moment."""
        for node in nodes:
            for _, _, saved in private.saved_by(node):
                leaves = (getattr(edge, "variable", None) for edge, _ in node.next_functions)
                if saved.requires_grad and saved.is_leaf and all(x is not saved for x in leaves):
                    self.read_to_the_end.add(saved)

    def is_alone(self, weight: Tensor) -> bool:
        if weight in self.read_to_the_end:
            return False
        return private.tensors_on(weight) <= self._sharers[private.storage_id(weight)]


def _overlapping(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """By address, since two storages may lie on one NumPy array."""
    by_device = defaultdict[torch.device, list[Tensor]](list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    for group in by_device.values():
        end, last = 0, group[0]
        for tensor in sorted(group, key=Tensor.data_ptr):
            if tensor.data_ptr() < end:
                yield from (last, tensor)
            if (own_end := tensor.data_ptr() + Layout.of(tensor).nbytes) > end:
                end, last = own_end, tensor
