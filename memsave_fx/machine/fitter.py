"""Fitting a step to its limit, by the order of its update. The user's function runs once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.machine.limit import MemoryLimit, Needs
from memsave_fx.machine.scalers import is_bound_scale
from memsave_fx.machine.updater import Updater
from memsave_fx.machine.weights import listed_weights
from memsave_fx.runtime.step_scope import StepScope, StepState
from memsave_fx.trace.snapshot import Snapshot

Call = Callable[[StepScope], Any]
_LOWERED = "memsave has lowered its limit, so the next call of this step will take less memory."


class Fitter:
    """For one function that `step` has wrapped."""

    def __init__(
        self,
        experience: StepState,
        room: MemoryLimit,
        updater: Updater | None,
        code: tuple[Any, Any],
    ) -> None:
        """`code` is that function, and its `backward`."""
        self._experience, self._room, self._updater, self._code = experience, room, updater, code
        self._options = experience.options
        self._reached: list[Any] | None = None
        self._needs = Needs()

    def run(self, given: Any, stand_ins: Any, call: Call, loss_of: Callable[[Any], Any]) -> Any:
        """`given` are the step's arguments, and `stand_ins` the same without their data."""
        options, updater = self._options, self._updater
        if not updater and options.memory is None and not options.offload:
            return call(StepScope(self._experience, stand_ins))
        self._begin(given)
        step = partial(self._fitted, stand_ins, call)
        if not updater:
            return step()
        if updater.needs_closure:
            result = updater.run_closure(step, loss_of)
        else:
            with updater.naming_the_updated():
                result = step()
                with self._room.bounding():
                    updater.finish()
        self._say_why_ordinary()
        return result

    def backward(self, scope: StepScope, backward: Callable[[Tensor], Any], loss: Tensor) -> None:
        """Runs the backward pass of a step that has an optimizer."""
        updater, budget = self._updater, self._options.budget
        assert updater
        tape = None if scope.is_one_graph else scope.tape
        if tape and budget and (share := budget.share) is not None:
            # Only now is there an idea of eager's peak, and so of the budget in bytes.
            updater.fit(lambda _: share * max(tape.allowance.eager, updater.missing_gradients()))
        updater.backward(backward, loss, scope.is_one_graph)

    def _begin(self, given: Any) -> None:
        if self._reached is None:
            optimizer = self._updater and self._updater.optimizer
            found = Snapshot(*self._code, given, optimizer).reached.values()
            self._reached = [
                x for x in found if issubclass(type(x), nn.Module) or is_bound_scale(x)
            ]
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
            self._updater.begin(self._reached)

    def _weights(self) -> list[Tensor]:
        modules = (item for item in self._reached or () if isinstance(item, nn.Module))
        found: list[Tensor] = [w for module in modules for w in module.parameters(recurse=False)]
        if self._updater:
            found += listed_weights(self._updater.optimizer)
        return [w for w in dict.fromkeys(found) if w.requires_grad and not nn.parameter.is_lazy(w)]

    def _available(self, needs: Needs) -> float:
        budget = self._options.budget
        given = math.inf if not budget or budget.share is not None else budget.nbytes or 0
        if self._options.memory is None:
            return given - needs.staying
        return min(given - needs.staying, self._room.left(needs.coming))

    def _note_needs(self) -> None:
        if not self._updater:
            self._needs = self._room.unseen_update(self._weights())
        elif self._updater.has_limit:
            self._needs = self._updater.needs()

    def _new_scope(self, stand_ins: Any) -> StepScope:
        updater = self._updater
        least = updater.fit(self._available) if updater and updater.has_limit else None
        self._note_needs()
        is_resident = self._options.memory is not None
        if least is not None and is_resident and self._room.left(self._needs.coming) < least:
            self._say_why_ordinary()
            raise self._room.refusal(least, is_bound=True)
        scope = StepScope(
            self._experience, stand_ins, lambda held: self._room.options(self._needs, held)
        )
        scope.find_room = self._find_room
        if updater:
            scope.may_undo = lambda: not updater.has_changed
            updater.updating = scope.updating
        return scope

    def _fitted(self, stand_ins: Any, call: Call) -> Any:
        scope = self._new_scope(stand_ins)
        try:
            with self._room.bounding():
                if not self._updater:
                    return call(scope)
                with self._updater.watching():
                    return call(scope)
        except BudgetError:
            self._say_why_ordinary()
            raise
        except torch.OutOfMemoryError as error:
            if self._options.memory == "auto":
                self._room.tighten()
                error.add_note(_LOWERED)
            raise

    def _find_room(self) -> bool:
        updater = self._updater
        is_found = updater.escalate() if updater else self._room.forgo_state(self._needs)
        self._note_needs()
        return is_found

    def _say_why_ordinary(self) -> None:
        if self._updater and (note := self._updater.why_ordinary()):
            self._experience.warn(self._updater.obstacle, note)
