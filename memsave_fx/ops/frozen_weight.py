"""Keeping a frozen weight in place of the cast that autocast makes of it."""

from __future__ import annotations

from torch import Tensor

from memsave_fx.devices.checks import Claim, on_input
from memsave_fx.ir.guards import COPIED_SHARE, is_copied


def keep_weight(weight: Tensor, cast: Tensor, input: Tensor) -> tuple[Tensor, Claim | None]:
    """What to save for `cast`, and a fingerprint if backward has to make it again.

    A small cast is kept, so that a write to the weight before backward does what it does in eager.
    """
    if cast is weight or is_copied(weight.nbytes, input.nbytes, COPIED_SHARE):
        return cast, None
    return weight, on_input(weight, f"cast of a weight of {weight.shape}")


def cast_again(saved: Tensor, fingerprint: Claim | None, like: Tensor) -> Tensor:
    if fingerprint is not None:
        fingerprint.check(saved)
    return saved.to(like.dtype)
