"""Trying a step in ever leaner ways until it fits its limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from memsave_fx.analysis.snapshot import Snapshot
from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.runtime.room import Needs, Room
from memsave_fx.step_scope import Experience, StepScope
from memsave_fx.updates.retry import Start
from memsave_fx.updates.updater import Updater

Attempt = Callable[[StepScope], Any]
_MOST_RETRIES = 4
_ORDINARY = "updates the weights after backward, which takes more memory, since {}."


class Fitter:
    """For one function that `step` has wrapped."""

    def __init__(
        self, experience: Experience, room: Room, updater: Updater | None, code: tuple[Any, Any]
    ) -> None:
        """`code` is that function, and its `backward`."""
        self._experience, self._room, self._updater, self._code = experience, room, updater, code
        self._options = experience.options
        self._has_limit = bool(self._options.budget) or self._options.memory is not None
        self._reached: list[Any] | None = None
        self._needs, self._went_over = Needs(), False

    def run(
        self, given: Any, stand_ins: Any, attempt: Attempt, loss_of: Callable[[Any], Any]
    ) -> Any:
        """`given` are the step's arguments, and `stand_ins` the same without their data."""
        options, updater = self._options, self._updater
        if not updater and options.memory is None and not options.offload:
            return attempt(StepScope(self._experience, stand_ins))
        self._begin(given)
        step = partial(self._fitted, given, stand_ins, attempt)
        if not updater:
            return step()
        if updater.needs_closure:
            return updater.run_closure(step, loss_of)
        with updater.naming_the_updated():
            result = step()
            with self._room.bounding():
                updater.finish(self._has_limit)
        return result

    def _begin(self, given: Any) -> None:
        if self._reached is None:
            optimizer = self._updater and self._updater.optimizer
            found = Snapshot(*self._code, given, optimizer).reached.values()
            self._reached = [x for x in found if isinstance(x, nn.Module | torch.amp.GradScaler)]
            tensors = *self._weights(), *tensors_in(given)
            devices = (tensor.device for tensor in tensors if not tensor.is_cpu)
            device = next(devices, torch.device("cpu"))
            if self._options.offload == "cpu" and device.type == "cpu":
                self._reached = None
                raise OptionError(
                    'This step is on the CPU already, so offload="cpu" would free nothing. '
                    "Give a directory."
                )
            self._room.enter(device)
        if self._updater:
            self._updater.begin(self._reached, has_own_backward=bool(self._code[1]))

    def _modules(self) -> list[nn.Module]:
        return [item for item in self._reached or () if isinstance(item, nn.Module)]

    def _weights(self) -> list[torch.Tensor]:
        found = [weight for module in self._modules() for weight in module.parameters(False)]
        for group in self._updater.optimizer.param_groups if self._updater else ():
            found += group["params"]
        return [weight for weight in dict.fromkeys(found) if weight.requires_grad]

    def _available(self, needs: Needs) -> float:
        budget = self._options.budget
        given = math.inf if not budget or budget.share is not None else budget.nbytes or 0
        if self._options.memory is None:
            return given - needs.staying
        return min(given - needs.staying, self._room.left(needs.coming))

    def _new_scope(self, stand_ins: Any) -> StepScope:
        if not (updater := self._updater):
            self._needs = self._room.unseen_update(self._weights())
        elif self._has_limit:
            if self._went_over:
                self._went_over = False
                updater.escalate()
            least = updater.fit(self._available)
            self._needs = updater.needs()
            if self._options.memory is not None and self._room.left(self._needs.coming) < least:
                self._say_why_ordinary()
                raise self._room.refusal(least, is_bound=True)
        scope = StepScope(self._experience, stand_ins, partial(self._room.options, self._needs))
        if updater:
            scope.may_undo = lambda: not updater.has_changed
            updater.updating = scope.updating
        return scope

    def _fitted(self, given: Any, stand_ins: Any, attempt: Attempt) -> Any:
        retries = _MOST_RETRIES * (self._options.memory == "auto")
        while True:
            start = Start(self._modules(), tensors_in(given)) if retries else None
            scope = self._new_scope(stand_ins)
            try:
                with self._room.bounding():
                    result = attempt(scope)
            except BudgetError:
                if not self._give_more_room():
                    self._say_why_ordinary()
                    raise
            except torch.OutOfMemoryError:
                is_untouched = not (self._updater and self._updater.has_changed)
                if not (start and is_untouched and start.restore(scope.has_begun_backward)):
                    raise
                retries -= 1
                self._room.tighten()
            else:
                self._went_over = (scope.peak or 0) > (scope.limit or math.inf)
                self._say_why_ordinary()
                return result

    def _give_more_room(self) -> bool:
        experience, updater = self._experience, self._updater
        if updater.escalate() if updater else self._room.forgo_state(self._needs):
            return True
        was_spilling, experience.is_spilling = experience.is_spilling, bool(experience.shelf)
        return experience.is_spilling and not was_spilling

    def _say_why_ordinary(self) -> None:
        if (updater := self._updater) and updater.obstacle and self._has_limit:
            self._experience.warn("ordinary", _ORDINARY.format(updater.obstacle))
