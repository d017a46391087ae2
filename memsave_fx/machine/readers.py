"""Whether a weight may be updated yet, during backward."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout, is_dense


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
