"""Fitting a step to its limit, by the order of its update. The user's function runs once."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.machine.limit import MemoryLimit, Needs
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.residency import Residency
from memsave_fx.machine.scalers import is_bound_scale
from memsave_fx.machine.state_offload import StateLoader
from memsave_fx.machine.state_size import UnseenState, local_bytes
from memsave_fx.machine.updater import Updater
from memsave_fx.machine.weights import listed_weights
from memsave_fx.options import Options
from memsave_fx.runtime.runner import records_gradients
from memsave_fx.runtime.scope import Scope
from memsave_fx.runtime.state import Limits, StepState
from memsave_fx.trace.snapshot import Snapshot

T = TypeVar("T")

_LOWERED = "memsave has lowered its limit, so the next call of this step will take less memory."


class Fitter(Limits):
    """Opens the scopes of one model or function, under its `memory`, `offload` and optimizer."""

    store: OffloadStore | None

    def __init__(self, state: StepState, code: object) -> None:
        """From `code`, which is the user's, it finds the weights."""
        super().__init__(state)
        self.memory = MemoryLimit(state.options)
        self.store = OffloadStore(state.options.offload) if state.options.offload else None
        self.updater: Updater | None = None
        self.residency = Residency(self.store if state.options.memory is not None else None)
        self._code = code
        self._device = torch.device("cpu")
        self._reached: list[object] | None = None
        self._needs = Needs()
        self._unseen = UnseenState()
        self._stop_loading: Callable[[], object] = lambda: None

    def call(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """One call of a model whose loss and backward are the caller's."""

        def step(scope: Scope) -> T:
            result = scope.forward(function, args, kwargs)
            self.leave_backward(scope, result)
            return result

        if records_gradients() or self.state.enables_gradients:
            return self.run((args, kwargs), step)
        with self.evaluating((args, kwargs)):
            return step(Scope(Limits(self.state)))

    def leave_backward(self, scope: Scope, result: object) -> None:
        """For a caller who runs backward from `result`."""
        scope.leave_backward(result)
        self.residency.stream.follow_backward(result)

    @contextlib.contextmanager
    def evaluating(self, arguments: object) -> Iterator[None]:
        """For a call without gradients, in which weights stream as they do in a step."""
        if self.store and self.state.options.memory is not None and not self.memory.has_run:
            self._begin(arguments)
            self._stream_if_short(0)
        with self.residency.stream.running():
            yield

    def run(
        self, arguments: object, step: Callable[[Scope], T], loss_of: Callable[[T], Any] = id
    ) -> T:
        """`step` runs the user's function, and any backward, in the scope that it is given."""
        options, updater = self.state.options, self.updater
        if not updater and options.memory is None and not options.offload:
            return step(Scope.open(self, arguments))
        self._begin(arguments)
        fitted = partial(self._fitted, arguments, step)
        if not updater:
            return fitted()
        if updater.needs_closure:
            result = updater.run_closure(fitted, loss_of)
        else:
            with updater.naming_the_updated():
                result = fitted()
                with self.memory.bounding():
                    updater.finish(self._room_for_update)
        if updater.tells_of_obstacles:
            self._say_why_ordinary()
        return result

    def _room_for_update(self) -> float:
        assert self.updater
        room, options = math.inf, self.state.options
        if options.budget:
            room = (self.state.limit or 0) - self.updater.gradient_bytes()
        if options.memory is not None:
            room = min(room, self.memory.available(self._needs.state))
        return room

    def prepare(self, device: torch.device | None, weights: Iterable[Tensor] = ()) -> None:
        """Makes room before any step, for state or `weights` that are about to go to `device`."""
        self.residency.unplaced = {weight for weight in weights if weight.is_cpu}
        self._begin((), device)
        self._fit()
        self.residency.unplaced = set()

    def drive(self, updater: Updater | None) -> None:
        """From now on. A trainer makes its optimizer late, and may replace it."""
        self.updater, self._reached = updater, None
        self.memory.sees_optimizer = bool(updater)
        self._stop_loading()
        if updater and self.store and private.load_hooks(updater.optimizer) is not None:
            is_offloaded = partial(_offloads_state, weakref.ref(self))
            loader = StateLoader(updater.optimizer, self.store, is_offloaded)
            self._stop_loading = weakref.finalize(self, loader.remove)

    def offloads_state(self) -> bool:
        """For state that is about to be loaded, perhaps before any step."""
        if self._reached is None:
            is_on_host = all(weight.is_cpu for weight in self._weights())
            if is_on_host and self.state.options.offload == "cpu":
                return False  # the model has yet to be moved
            self.prepare(None)
            self._reached = None  # as the step's arguments may lead to more
            self.memory.leave()  # and the model may yet be moved
        return bool(self.updater and self.updater.order.offloads_state)

    def backward(self, scope: Scope, backward: Callable[[Tensor], Any], loss: Tensor) -> None:
        """Runs the backward pass of a step that has an optimizer."""
        updater, budget = self.updater, self.state.options.budget
        assert updater
        follower = scope.follower
        if (
            follower
            and follower.follows_backward
            and budget
            and (share := budget.share) is not None
        ):
            # Only now is there an idea of eager's peak, and so of the budget in bytes.
            eager = follower.tape.limit.eager
            updater.fit(lambda _: share * max(eager, updater.missing_gradients()))
        updater.backward(backward, loss, scope.is_one_graph)
        if updater.has_fallen_back:
            self._say_why_ordinary()

    def _given_options(self, held: int) -> Options:
        return self.memory.options(self._with_weights(self._needs), held)

    def _with_weights(self, needs: Needs) -> Needs:
        """Adds the mapped weights that are yet to be read. They come in during a step."""
        residency = self.residency
        needs = needs._replace(is_split=self.memory.is_split)
        return needs._replace(weights=residency.coming(), is_streamed=residency.is_streamed)

    def find_room(self) -> bool:
        updater = self.updater
        if is_found := self.residency.start_streaming():
            self.residency.stream.enter()
        else:
            is_found = bool(updater and updater.escalate()) or self.memory.forgo_state(self._needs)
        self._note_needs()
        return self.memory.raise_budget(self._with_weights(self._needs)) or is_found

    def may_undo(self) -> bool:
        return not (self.updater and self.updater.has_changed)

    def reworded(self, error: BudgetError) -> BudgetError:
        return self.memory.reworded(error)

    def _begin(self, arguments: object, device: torch.device | None = None) -> None:
        if self._reached is None:
            try:
                self._survey(arguments, device)
            except OptionError:
                self._reached = None
                raise
        if self.state.options.memory is not None:
            self.residency.begin(self._modules(), self._device, is_first=not self.memory.has_run)
        if self.updater:
            self.updater.is_split = self.memory.is_split
            self.updater.begin(self._reached or ())

    def _survey(self, arguments: object, device: torch.device | None) -> None:
        """Finds the modules and the devices of the step."""
        optimizer = self.updater and self.updater.optimizer
        found = Snapshot(self._code, arguments, optimizer).reached.values()
        self._reached = [x for x in found if issubclass(type(x), nn.Module) or is_bound_scale(x)]
        devices = self._devices(arguments, device)
        self._device = device = devices[0]
        if self.state.options.offload == "cpu" and device.type == "cpu":
            raise OptionError(
                'This step is on the CPU already, so offload="cpu" would free nothing. '
                "Give a directory."
            )
        self.memory.enter(devices, self._weights())

    def _devices(self, arguments: object, given: torch.device | None) -> list[torch.device]:
        """The step's accelerators, or else the CPU."""
        others = (weight for module in self._modules() for weight in module.parameters(False))
        own = [tensor.device for tensor in (*self._weights(), *tensors_in(arguments))]
        own = [device for device in own if device.type not in ("cpu", "meta")]
        # A model that is merely within reach does not make it a step on an accelerator.
        own += [weight.device for weight in others if own and weight.device.type == own[0].type]
        if given and given.type != "cpu":
            own.insert(0, torch.empty(0, device=given).device)  # which has its index
        return list(dict.fromkeys(own)) or [torch.device("cpu")]

    def _modules(self) -> list[nn.Module]:
        return [item for item in self._reached or () if isinstance(item, nn.Module)]

    def _weights(self) -> list[Tensor]:
        found: list[Tensor] = [w for m in self._modules() for w in m.parameters(recurse=False)]
        if self.updater:
            found += listed_weights(self.updater.optimizer)
        trained = (w for w in dict.fromkeys(found) if w.requires_grad and w.is_leaf)
        return [weight for weight in trained if not nn.parameter.is_lazy(weight)]

    def _available(self, needs: Needs) -> float:
        budget = self.state.options.budget
        given = math.inf if not budget or budget.share is not None else budget.nbytes or 0
        if self.state.options.memory is None:
            return given - needs.staying
        return min(given - needs.staying, self._left(needs))

    def _left(self, needs: Needs) -> int:
        return self.memory.left(self._with_weights(needs).coming)

    def _stream_if_short(self, state: int) -> None:
        residency = self.residency
        if residency.may_start and residency.is_short_of(self._left(Needs(state))):
            residency.start_streaming()

    def _note_needs(self) -> None:
        if not self.updater:
            self._needs = self._unseen_update()
        elif self.updater.has_limit:
            self._needs = self.updater.needs()
        if self._needs.is_guess and self.memory.is_guess_dropped:
            self._needs = self._needs._replace(state=0)

    def _unseen_update(self) -> Needs:
        """The optimizer is the caller's, and may never run."""
        if self.state.options.memory is None:
            return Needs()
        weights = self._weights()
        state = self._unseen.coming(weights, self.memory.has_run)
        missing = sum(local_bytes(weight) for weight in weights if weight.grad is None)
        if self.memory.is_split:
            return Needs(state, 0, staying=missing, is_guess=True)
        return Needs(state, 0 if weights and not missing else None, is_guess=True)

    def _fit(self) -> int | None:
        """Makes room by what costs the least time. Returns the least that the update needs."""
        updater = self.updater
        self._note_needs()
        self._stream_if_short(self._needs.coming + (updater.missing_gradients() if updater else 0))
        if not (updater and updater.has_limit):
            return None
        order, least = updater.order, updater.fit(self._available)
        if updater.order != order:
            self._note_needs()
        return least

    def _fitted(self, arguments: object, step: Callable[[Scope], T]) -> T:
        updater, least = self.updater, self._fit()
        is_resident = self.state.options.memory is not None
        while least is not None and is_resident and self._left(self._needs) < least:
            if self.memory.forgo_state(self._needs):
                self._note_needs()
                continue
            self._say_why_ordinary()
            if self.state.options.strict:
                raise self.memory.refusal(least, is_bound=True)
            break
        scope = Scope.open(self, arguments)
        if updater:
            updater.updating = scope.follower.updating if scope.follower else contextlib.nullcontext
        try:
            with (
                self.memory.bounding(),
                self.residency.stream.running(),
                updater.watching() if updater else contextlib.nullcontext(),
            ):
                return step(scope)
        except BudgetError:
            self._say_why_ordinary()
            raise
        except torch.OutOfMemoryError as error:
            if self.state.options.memory == "auto":
                self.memory.tighten()
                error.add_note(_LOWERED)
            raise

    def _say_why_ordinary(self) -> None:
        if self.updater and (note := self.updater.why_ordinary()):
            self.state.warn(self.updater.obstacle, note)


def _offloads_state(fitter: weakref.ref[Fitter]) -> bool:
    return bool((alive := fitter()) and alive.offloads_state())
