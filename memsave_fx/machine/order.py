"""The orders in which a step may update its weights, and what each asks of memory."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Gradients(enum.Enum):
    """What becomes of each gradient as backward makes it."""

    KEPT = enum.auto()
    USED = enum.auto()  # for the update, at once
    MEASURED = enum.auto()  # for the norm, and used in a second backward pass
    OFFLOADED = enum.auto()


class Order(NamedTuple):
    gradients: Gradients
    offloads_state: bool = False

    def is_leaner_than(self, other: Order) -> bool:
        return self._rank() > other._rank()

    def _rank(self) -> tuple[bool, bool]:
        return self.offloads_state, self.gradients is not Gradients.KEPT


def orders(needs_all: bool, is_summed: bool, may_go_early: bool, may_offload: bool) -> list[Order]:
    """The cheapest first. With `needs_all`, no weight can be updated before backward is over."""
    found = [Order(Gradients.KEPT)]
    if may_go_early and not needs_all and not is_summed:
        found.append(Order(Gradients.USED))
    elif may_go_early and may_offload:
        found.append(Order(Gradients.OFFLOADED))
    elif may_go_early and not is_summed:
        found.append(Order(Gradients.MEASURED))
    return [*found, found[-1]._replace(offloads_state=True)] if may_offload else found
