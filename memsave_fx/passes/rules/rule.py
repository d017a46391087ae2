"""What a swap rule is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from memsave_fx import ops
from memsave_fx.ir.calls import Call

IsFrozen = Callable[[Any], bool]
"""Whether an argument of a node is absent, or a tensor of the model that is not trained."""


@dataclass(frozen=True)
class Rule:
    """Offers a replacement for some ops. Analysis sees what it keeps; the planner decides."""

    name: str
    replacements: Mapping[str, Callable[..., Any]]  # by canonical op
    action: str  # what becomes of a storage that the rule frees: "dropped" or "compressed"
    keeps: str  # what the replacement keeps instead, for the report
    looks_useful: Callable[[Call, IsFrozen], bool]  # a guess, for when there are no inputs yet
    casts: bool = False  # whether the replacement does autocast's casts itself


def in_each_dimension(*names: str) -> dict[str, Callable[..., Any]]:
    return {f"{name}{n}d": getattr(ops, f"{name}{n}d") for name in names for n in (1, 2, 3)}
