"""For an op whose backward runs its forward again, though the user may write to its inputs.

After a write through `.data` or NumPy, eager's backward has the old activations and the new
weights. So the forward runs again on copies, and saves the tensors themselves in their place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.devices import checks
from memsave_fx.ir.guards import COPIED_SHARE, is_copied
from memsave_fx.ir.tensors import copy_of, is_foreign

_TOLERANCE = 6e-2  # data that needs no gradient may itself have been replayed, in any precision


class GuardPolicy(NamedTuple):
    """How a region guards its inputs."""

    subject: str = "region"  # with the user's line, for messages
    share: float = COPIED_SHARE

    def small(self, sizes: Iterable[int], made_bytes: int) -> list[int]:
        """The positions of the inputs, of these `sizes` in bytes, that are cheap to copy."""
        return [i for i, size in enumerate(sizes) if is_copied(size, made_bytes, self.share)]


class Guard:
    """Of the weights and data among `inputs`, copies the `small` or foreign and checks the rest."""

    def __init__(self, inputs: Sequence[Tensor | None], small: Iterable[int], subject: str) -> None:
        self.copies: dict[int, Tensor] = {}
        self.weights: set[int] = set()  # the positions of those among the copies
        self._checks: dict[int, checks.Claim] = {}
        if private.backward_pass_id() >= 0:  # this is a replay, after which no user's code runs
            return
        small = set(small)
        for position, tensor in enumerate(inputs):
            if tensor is None or not (base := private.base_of(tensor)).is_leaf:
                continue
            is_weight = base.requires_grad or isinstance(base, nn.Parameter)
            if position in small or is_foreign(tensor):
                self.copies[position] = copy_of(tensor)
                if is_weight:
                    self.weights.add(position)
            elif is_weight:
                self._checks[position] = checks.on_input(tensor, subject)
            else:
                claim = checks.on_result(tensor, _TOLERANCE, subject, is_whole=True)
                self._checks[position] = claim

    def as_they_were(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call it once in each backward pass, with the saved `inputs`."""
        for position, claim in self._checks.items():
            claim.check(inputs[position])
        found = [self.copies.get(position, tensor) for position, tensor in enumerate(inputs)]
        if not private.keeps_graph():
            self.copies, self._checks = {}, {}
        return found


def keep_weight(weight: Tensor, cast: Tensor, input: Tensor) -> tuple[Tensor, checks.Claim | None]:
    """What to save for the `cast` of a frozen weight, and a fingerprint if backward casts again.

    A small cast is kept, so that a write to the weight before backward does what it does in eager.
    """
    if cast is weight or is_copied(weight.nbytes, input.nbytes, COPIED_SHARE):
        return cast, None
    return weight, checks.on_input(weight, f"cast of a weight of {weight.shape}")


def cast_again(saved: Tensor, fingerprint: checks.Claim | None, like: Tensor) -> Tensor:
    if fingerprint is not None:
        fingerprint.check(saved)
    return saved.to(like.dtype)


def saving_instead(
    pairs: Iterable[tuple[Tensor, Tensor]],
) -> contextlib.AbstractContextManager[Any]:
    """Hooks that save the second tensor of each pair where an op would save the first."""
    instead = {id(old): (old.storage_offset(), new) for old, new in pairs}

    def pack(tensor: Tensor) -> Tensor:
        if id(tensor) in instead:
            return instead[id(tensor)][1].detach()
        offset, new = instead.get(id(private.base_of(tensor)), (None, tensor))
        if offset is None:
            return tensor.detach()
        start = new.storage_offset() + tensor.storage_offset() - offset
        return new.detach().as_strided(tensor.shape, tensor.stride(), start)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


class WithValues(private.Function):
    """The history of the first tensor, with the values of the second."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
