"""From `memory`, a limit on the whole process or card, to a budget for one step."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.memory import Gpu, Host, memory_of
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import Budget, unit_hint
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options

STARTUP = 72 * 2**20  # what a first step adds for good: plans, and the pages of libraries
_SAFE_SHARE = 0.9  # of what is free, for "auto"
_STATE_COPIES = 2  # of the trained weights, for an optimizer that is out of sight, as Adam needs
_NO_ROOM_FOR_STATE = (
    "memsave fits this step in `memory` only without the {} that Adam's state would take. If the "
    "optimizer makes that much, the next step will be refused."
)


class Needs(NamedTuple):
    """What the update of the weights asks of a step."""

    state: int = 0  # the bytes of the optimizer's that are yet to come
    update: int | None = None  # as in `Budget`
    is_retained: bool = False
    staying: int = 0  # the bytes of new gradients that stay, in spite of `update`
    weights: int = 0  # the bytes of mapped weights that are yet to become resident
    is_streamed: bool = False

    @property
    def coming(self) -> int:
        return self.state + self.staying + self.weights


class MemoryLimit:
    """For one compiled model or function."""

    def __init__(self, options: Options) -> None:
        self.limit = 0
        self.sees_optimizer = False
        self._options = options
        self._inside = 0  # the bytes that the step held as its budget was last asked for
        self._budgets: dict[tuple[int | None, bool], int] = {}
        self._memory: Host | Gpu = memory_of(torch.device("cpu"))
        self._beside: dict[str, int] = {}  # what was counted beside the latest budget
        self.has_run = False
        self._staying = 0
        self._versions: list[int] | None = None  # of the weights, until an optimizer has run
        self._expects_state = True
        self._forgone = 0  # the bytes of state that there is no room for, until the user is told

    def enter(self, device: torch.device) -> None:
        if self._options.memory is not None and not self.limit:
            self._memory, limit = memory_of(device), self._options.memory
            if limit == "auto":
                limit = self._memory.held() + int(_SAFE_SHARE * self._memory.free())
            self.limit = int(limit)

    def available(self, coming: int = 0, inside: int = 0) -> int:
        """For the tensors of a step, of which it holds `inside` bytes already."""
        self._beside = {
            "what the process holds already": self._memory.held() - inside,
            "optimizer state, gradients and mapped weights that are yet to come": coming,
            "planning and libraries": 0 if self.has_run else STARTUP,
        }
        room = self.limit - sum(self._beside.values())
        self._beside["the allocator's own use"] = allowance = self._memory.allowance(max(room, 0))
        return room - allowance

    def left(self, coming: int) -> int:
        """What is available once freed pages have been given back, if there is not plenty."""
        if 2 * self.available(coming) < self.limit:
            self._memory.give_back()
        return self.available(coming)

    def options(self, needs: Needs, inside: int = 0) -> Options:
        """With a budget in the place of `memory`. It stays the same for as long as that is safe."""
        options, given = self._options, self._options.budget
        if options.memory is None:
            if not given or not any(needs):
                return options
            if given.nbytes is not None:
                self._staying = needs.staying
                given = replace(given, nbytes=max(1, given.nbytes - needs.staying))
            elif needs.staying:
                needs = needs._replace(update=None)
            return replace(options, budget=_for(given, needs))
        self._inside = inside
        kind = needs.update, needs.is_retained
        known = self._budgets.get(kind, 0)
        if not 0 < known <= (available := self.available(needs.coming, inside)) < 2 * known:
            if not self.has_run:
                gc.collect()
            self._memory.give_back()
            available = self.available(needs.coming, inside)
            if not 0 < known <= available < 2 * known:
                known = self._budgets[kind] = _rounded_down(available)
        if given and given.nbytes is not None:
            known = min(known, given.nbytes - needs.staying)
        return replace(options, budget=_for(Budget(known, is_resident=True), needs), memory=None)

    def raise_budget(self, needs: Needs) -> bool:
        """After a refusal. Says whether the budget, which is kept steady, could be higher."""
        kind = needs.update, needs.is_retained
        if kind not in self._budgets:
            return False
        self._memory.give_back()
        old = self._budgets[kind]
        self._budgets[kind] = max(old, _rounded_down(self.available(needs.coming, self._inside)))
        return self._budgets[kind] > old

    def tighten(self) -> None:
        """After the device ran out of memory within the limit."""
        self.limit -= max(self._budgets.values(), default=0) // 4

    @contextlib.contextmanager
    def bounding(self) -> Iterator[None]:
        """Holds the limit, and words a refusal in its terms."""
        # On a GPU it is a cap, past which the allocator raises.
        is_harmless = self._options.strict or isinstance(self._memory, Host)
        is_bounded = self._options.memory is not None and is_harmless
        try:
            with self._memory.bounded(self.limit) if is_bounded else contextlib.nullcontext():
                yield
        except BudgetError as error:
            raise self.reworded(error) from None
        self.has_run = True
        if forgone := self._forgone:
            self._forgone = 0
            warnings.warn(_NO_ROOM_FOR_STATE.format(format_bytes(forgone)), stacklevel=1)

    def reworded(self, error: BudgetError) -> BudgetError:
        given = self._options.budget
        if self._options.memory is not None:
            is_the_budgets = given and error.minimum > (given.nbytes or 0)
            return error if is_the_budgets else self.refusal(error.minimum)
        if not self._staying:
            return error
        least = error.minimum + self._staying
        sums = f"With {format_bytes(self._staying)} of gradients that stay, that is {least}."
        return BudgetError(f"{error} {sums}", least)

    def refusal(self, least_budget: int, is_bound: bool = False) -> BudgetError:
        """With `is_bound`, no plan has been made, and `least_budget` is only the update's."""
        room = int(1.09 * least_budget)  # as budgets are rounded down
        shares = self._beside | {"the step itself": room}
        shares["the allocator's own use"] = self._memory.allowance(int(1.25 * room) + 2**27)
        least, ranked = sum(shares.values()), sorted(shares.items(), key=lambda item: -item[1])
        parts = "; ".join(f"{format_bytes(size)} for {what}" for what, size in ranked if size)
        return BudgetError(
            f"The step does not fit in {format_bytes(self.limit)} of memory. It needs "
            f"{'at least ' * is_bound}{least} bytes ({format_bytes(least)}): {parts}. "
            f"{self._advice()}{unit_hint(self.limit)}",
            least,
        )

    def _advice(self) -> str:
        wanted = [] if self._options.offload else ["a place to `offload` to"]
        wanted += [] if self.sees_optimizer else ["the `optimizer`, through memsave_fx.step"]
        more = f" Or give memsave {' and '.join(wanted)}." if wanted else ""
        return f"Raise `memory`, or use a smaller batch.{more}"

    def unseen_update(self, weights: Sequence[Tensor]) -> Needs:
        """For an optimizer that is out of sight. Its state has come once the weights change."""
        if self._options.memory is None:
            return Needs()
        versions = list(map(private.version, weights))
        self._versions = self._versions or versions
        self._expects_state &= versions == self._versions
        coming = _STATE_COPIES * sum(map(_local_bytes, weights)) * self._expects_state
        is_summed = bool(weights) and all(weight.grad is not None for weight in weights)
        return Needs(coming, 0 if is_summed else None)

    def forgo_state(self, needs: Needs) -> bool:
        """After a refusal. The room for state is a guess, so no step is refused for its sake."""
        if self._expects_state and needs.state:
            self._expects_state = False
            self._forgone = needs.state if self._options.strict else 0
            return True
        return False


def _for(budget: Budget, needs: Needs) -> Budget:
    names = "update", "is_retained", "is_streamed"
    return replace(budget, **{name: getattr(needs, name) for name in names})


def _local_bytes(weight: Tensor) -> int:
    return getattr(weight, "to_local", weight.detach)().nbytes


def _rounded_down(size: int) -> int:
    """To five bits, a little below `size`, so that small changes need no new plan."""
    size = max(1, size - size // 64)
    return size >> (shift := max(0, size.bit_length() - 5)) << shift
