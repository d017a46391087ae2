"""From `memory`, a limit on the whole process or card, to a budget for one step."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from memsave_fx.devices.memory import Gpu, Host, memory_of
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import Budget, unit_hint
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine.state_size import local_bytes
from memsave_fx.options import Options

STARTUP = 72 * 2**20  # what a first step adds for good: plans, and the pages of libraries
_SAFE_SHARE = 0.9  # of what is free, for "auto"
_ALLOWANCE = "the allocator's own use"
_NO_ROOM_FOR_STATE = (
    "memsave fits this step in `memory` only without the {} that it expects of the optimizer's "
    "state. If the optimizer makes that much, the next step will be refused."
)


class Needs(NamedTuple):
    """What the update of the weights asks of a step."""

    state: int = 0  # the bytes of the optimizer's that are yet to come
    update: int | None = None  # as in `Budget`
    is_retained: bool = False
    staying: int = 0  # the bytes of new gradients that stay, in spite of `update`
    weights: int = 0  # the bytes of mapped weights that are yet to become resident
    is_streamed: bool = False
    is_split: bool = False  # as in `Budget`
    is_guess: bool = False  # whether `state` is one, so that no step is refused for its sake

    @property
    def coming(self) -> int:
        return self.state + self.staying + self.weights


@dataclass
class _DeviceLimit:
    device: torch.device
    memory: Host | Gpu
    limit: int
    share: float  # of the trained weights, and so of their gradients and state
    idle: int = 0  # what it held before the latest step

    def beside(self, held: int, coming: int, startup: int) -> dict[str, int]:
        """What is counted beside a step's budget."""
        found = {
            "what the process holds already": held,
            "optimizer state, gradients and mapped weights that are yet to come": int(
                self.share * coming
            ),
            "planning and libraries": startup,
        }
        room = max(0, self.limit - sum(found.values()))
        return found | {_ALLOWANCE: self.memory.allowance(room)}


class MemoryLimit:
    """For one compiled model or function. Each device that it uses has the limit to itself."""

    def __init__(self, options: Options) -> None:
        self.sees_optimizer = False
        self.has_run = False
        self._options = options
        self._devices: list[_DeviceLimit] = []  # the one with the least room comes first
        self._inside = 0  # the bytes that the step held as its budget was last asked for
        self._budgets: dict[tuple[int | None, bool], int] = {}
        self._beside: dict[str, int] = {}  # what was counted beside the latest budget
        self._staying = 0
        self.is_guess_dropped = False
        self._forgone = 0  # the bytes of state that there is no room for, until the user is told

    @property
    def limit(self) -> int:
        return self._devices[0].limit if self._devices else 0

    @property
    def is_split(self) -> bool:
        return len(self._devices) > 1

    def enter(self, devices: Collection[torch.device], trained: Collection[Tensor] = ()) -> None:
        if (limit := self._options.memory) is None or self._devices:
            return
        total = max(1, sum(map(local_bytes, trained)))
        for device, memory in [(device, memory_of(device)) for device in devices]:
            elsewhere = (w for w in trained if w.device != device and w.device in devices)
            share = 1 - sum(map(local_bytes, elsewhere)) / total
            own = memory.held() + _SAFE_SHARE * memory.free() if limit == "auto" else limit
            self._devices.append(_DeviceLimit(device, memory, int(own), share))

    def available(self, coming: int = 0, inside: int = 0) -> int:
        """For the tensors of a step, of which it holds `inside` bytes already.

        A plan does not know on which device each of them lies, so all must fit on any one.
        """
        besides = {}
        for each in self._devices:
            held = each.memory.held() - inside
            if not inside:
                each.idle = held
            held = max(held, each.idle) if self.is_split else held
            besides[each.device] = each.beside(held, coming, 0 if self.has_run else STARTUP)
        self._devices.sort(key=lambda each: each.limit - sum(besides[each.device].values()))
        self._beside = besides[self._devices[0].device]
        return self.limit - sum(self._beside.values())

    def leave(self) -> None:
        """Before any step has run, the devices can be chosen anew."""
        if not self.has_run:
            self._devices = []

    def _give_back(self) -> None:
        for each in self._devices:
            each.memory.give_back()

    def left(self, coming: int) -> int:
        """What is available once freed pages have been given back, if there is not plenty."""
        if 2 * self.available(coming) < self.limit:
            self._give_back()
        return self.available(coming)

    def options(self, needs: Needs, inside: int = 0) -> Options:
        """With a budget in the place of `memory`. It stays the same for as long as that is safe."""
        options, given = self._options, self._options.budget
        if options.memory is None:
            if not given or not any(needs._replace(is_guess=False)):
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
            self._give_back()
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
        self._give_back()
        old = self._budgets[kind]
        self._budgets[kind] = max(old, _rounded_down(self.available(needs.coming, self._inside)))
        return self._budgets[kind] > old

    def tighten(self) -> None:
        """After the device ran out of memory within the limit."""
        for each in self._devices:
            each.limit -= max(self._budgets.values(), default=0) // 4

    @contextlib.contextmanager
    def bounding(self) -> Iterator[None]:
        """Holds the limit, and words a refusal in its terms."""
        try:
            with contextlib.ExitStack() as stack:
                for each in self._devices:
                    # On a GPU it is a cap, past which the allocator raises.
                    if self._options.strict or isinstance(each.memory, Host):
                        stack.enter_context(each.memory.bounded(each.limit))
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
        tightest = self._devices[0]
        where = f" on {tightest.device}" if self.is_split else ""
        shares[_ALLOWANCE] = tightest.memory.allowance(int(1.25 * room) + 2**27)
        least, ranked = sum(shares.values()), sorted(shares.items(), key=lambda item: -item[1])
        parts = "; ".join(f"{format_bytes(size)} for {what}" for what, size in ranked if size)
        return BudgetError(
            f"The step does not fit in {format_bytes(self.limit)} of memory{where}. It needs "
            f"{'at least ' * is_bound}{least} bytes ({format_bytes(least)}): {parts}. "
            f"{self._advice()}{unit_hint(self.limit)}",
            least,
        )

    def _advice(self) -> str:
        wanted = [] if self._options.offload else ["a place to `offload` to"]
        wanted += [] if self.sees_optimizer else ["the `optimizer`, through memsave_fx.step"]
        more = f" Or give memsave {' and '.join(wanted)}." if wanted else ""
        return f"Raise `memory`, or use a smaller batch.{more}"

    def forgo_state(self, needs: Needs) -> bool:
        """After a refusal. No step is refused for the sake of a guess at the state."""
        if needs.is_guess and needs.state and not self.is_guess_dropped:
            self.is_guess_dropped = True
            self._forgone = needs.state if self._options.strict else 0
            return True
        return False


def _for(budget: Budget, needs: Needs) -> Budget:
    names = "update", "is_retained", "is_streamed", "is_split"
    return replace(budget, **{name: getattr(needs, name) for name in names})


def _rounded_down(size: int) -> int:
    """To five bits, a little below `size`, so that small changes need no new plan."""
    size = max(1, size - size // 64)
    return size >> (shift := max(0, size.bit_length() - 5)) << shift
