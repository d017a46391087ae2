"""Backward and the update, for the `optimizer`, `accumulate` and `clip` of one `step`."""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from memsave_fx.compat import modes, private
from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine import scalers
from memsave_fx.machine import weights as each
from memsave_fx.machine.limit import Needs
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.order import Gradients, Order, orders
from memsave_fx.machine.readers import Readers
from memsave_fx.machine.state_offload import fetch_state, offload_state, update_offloaded
from memsave_fx.machine.state_size import Coming, StateMeter
from memsave_fx.machine.sums import OffloadedSums
from memsave_fx.runtime import obstacles
from memsave_fx.trace import saves

_ROOMY = 4  # times the gradients. With that much room, the ordinary order costs no recomputing.
_IN_OWN_STEP = (
    "The step failed inside the optimizer's update, so any weight may be updated in part. The "
    "gradients are cleared. Go on from a checkpoint."
)
_MOST_NAMES = 20


def check_clip(clip: Any) -> None:
    is_number = isinstance(clip, numbers.Real) and not isinstance(clip, bool)
    if clip is not None and not (is_number and clip > 0):
        raise OptionError(f"`clip` must be a positive number or None, not {clip!r}.")


def check_arguments(optimizer: Any, accumulate: Any, clip: Any, backward: Any) -> None:
    is_whole = isinstance(accumulate, numbers.Integral) and not isinstance(accumulate, bool)
    if not is_whole or accumulate < 1:
        raise OptionError(f"`accumulate` must be a whole number from 1 up, not {accumulate!r}.")
    check_clip(clip)
    if optimizer is None and (accumulate != 1 or clip is not None):
        raise OptionError(
            "`accumulate` and `clip` are part of the update, so give `optimizer` too."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise OptionError(
            f"`optimizer` must be a torch.optim.Optimizer, such as "
            f"torch.optim.AdamW(model.parameters()), not {optimizer!r}."
        )
    if optimizer is not None and backward is False:
        raise OptionError("With backward=False there is nothing to update yet. Drop `optimizer`.")


@dataclass(eq=False)
class Updater:
    optimizer: Optimizer
    accumulate: int
    clip: float | None
    _store: OffloadStore | None
    has_limit: bool
    _has_own_backward: bool
    tells_of_obstacles = True  # even if the step fits in the ordinary order

    def __post_init__(self) -> None:
        self.calls = 0  # since the last update
        self.order = Order(Gradients.KEPT)
        self.obstacle: str | None = None  # why this call has only the ordinary order
        self.updated: dict[Tensor, None] = {}  # in this call
        self._in_update: Tensor | None = None
        self.has_changed = False  # whether this call has done what cannot be undone
        self.updating: Callable[[Any], Any] = contextlib.nullcontext  # as in `StepScope`
        self._sums = OffloadedSums(self._store) if self._store else None
        self.has_fallen_back = False  # whether a forward pass has ever shown an obstacle
        self.is_split = False  # as in `Budget`
        self._meter = StateMeter()
        self._in_own_step = False  # whether the optimizer is updating all the weights at once
        self._weights: dict[Tensor, dict[str, Any]] = {}
        self._reached: Sequence[Any] = ()
        self._is_separable = False
        self._may_update_early = True  # as far as the latest graph goes
        self._first_node = 0
        self._states = 0  # how many weights had state as this call began
        self._scaler: GradScaler | None = None  # that the latest loss was scaled with
        self._norms: dict[Tensor, Tensor] = {}
        self._norm: Tensor | None = None
        self._waiting: dict[Tensor, None] = {}
        self._held_outside: set[Tensor] = set()  # since before the step, as by a `state_dict()`

    @cached_property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    @property
    def _modules(self) -> list[nn.Module]:
        return [item for item in self._reached if isinstance(item, nn.Module)]

    def begin(self, reached: Sequence[Any]) -> None:
        """Call it before each step. `reached` is what the step's code can reach."""
        self._reached = reached
        self.has_changed = False
        self._norm = self._in_update = None
        self._states = len(self.optimizer.state)
        for collection in (self.updated, self._norms, self._waiting):
            collection.clear()
        self._inspect()
        if self._sums:
            self._sums.begin(self._weights)
        if self.order not in self._orders():
            self.order = self._orders()[-1 if self.order.offloads_state else 0]

    def _inspect(self, loss: Tensor | None = None, is_captured: bool = False) -> None:
        """Runs before the user's code, and again after it, as that may freeze or hook weights."""
        self._weights = each.weights_of(self.optimizer)
        vars(self).pop("_readers", None)
        if loss is not None:
            self._scaler = scalers.scaler_of(loss, self._reached)
        if not self.has_limit:
            return
        inseparable = each.why_inseparable(self.optimizer)
        self._is_separable = not inseparable
        self.obstacle = self._obstacle_outside_graph() or inseparable
        leanest = self._orders()[-1].gradients
        is_settled = self.order.gradients is Gradients.KEPT and is_captured  # by a plan that fits
        if loss is not None and leanest is not Gradients.KEPT and not is_settled:
            root = torch.autograd.graph.get_gradient_edge(loss).node  # the loss may be a leaf
            nodes = list(saves.walk([root]))
            is_twice = leanest is Gradients.MEASURED
            self.obstacle = obstacles.why_unknown(nodes, self._first_node, is_captured, is_twice)
            self._readers.note_saves(nodes)
            self._may_update_early = self.obstacle is None
            if self.obstacle == obstacles.READER and self._store:
                self.obstacle = None  # an offloaded gradient is still there for it

    def _obstacle_outside_graph(self) -> str | None:
        if self._scaler:
            return "a GradScaler must see all the gradients first"
        if modes.is_distributed():
            return "DDP and FSDP finish the gradients after backward has made them"
        if self._has_own_backward:
            return "the function given as `backward` may change the gradients"
        return obstacles.HOOK if any(map(private.has_leaf_hooks, self._weights)) else None

    @cached_property
    def _readers(self) -> Readers:
        """For the weights as they were last inspected. The ordinary order does not need it."""
        others = (t for m in self._modules for t in (*m.parameters(False), *m.buffers(False)))
        return Readers(self._weights, others)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the user's function, so that `backward` can tell what it has put in the graph."""
        self._first_node = private.next_sequence_number()
        is_early = self.order.gradients is not Gradients.KEPT
        self._held_outside = {
            w for w in self._weights if is_early and not self._readers.is_alone(w)
        }
        marking = obstacles.marking_hooks() if self.has_limit else contextlib.nullcontext()
        with marking, scalers.noting_scaled():
            yield

    def why_ordinary(self) -> str | None:
        if not self.obstacle:
            return None
        size = format_bytes(self.gradient_bytes())
        return (
            f"updates the weights after backward, since {self.obstacle}. So all {size} of their "
            "gradients are held at once"
        ) + (", even if that breaks the limit." if self.has_fallen_back else ".")

    # Choosing the order

    @property
    def _is_apart(self) -> bool:
        """Whether weights are updated one by one, which spares all their temporaries at once."""
        return self._is_separable and not self._scaler

    def _orders(self) -> list[Order]:
        may_go_early = self.has_limit and not self.obstacle
        may_offload = bool(self._store) and self._is_apart
        return orders(self.clip is not None, self.accumulate > 1, may_go_early, may_offload)

    def escalate(self) -> bool:
        """Takes the next order that needs less memory, if there is one."""
        leaner = [order for order in self._orders() if order.is_leaner_than(self.order)]
        if leaner:
            self.order = leaner[0]
            self._offload_state()
        return bool(leaner)

    def _offload_state(self) -> None:
        if self._store and self.order.offloads_state:
            self._store.has_state = True
            for weight in self._weights.keys() & self.optimizer.state.keys():
                offload_state(self._store, self.optimizer.state[weight], weight)

    def fit(self, available: Callable[[Needs], float]) -> int:
        """Skips the orders that the room rules out. Returns the least room that this one needs."""
        self._offload_state()  # which `load_state_dict` may have replaced
        while True:
            needs, size = self.needs(), self.missing_gradients()
            least = size if needs.update is None else self._largest()
            least += needs.update or each.scratch(self.optimizer, self._weights)
            is_free = (
                self.order.gradients is Gradients.KEPT
                and Order(Gradients.USED) in self._orders()
                and not self.has_fallen_back
            )
            wanted = max(least, _ROOMY * size) if is_free else least
            if available(needs) >= wanted or not self.escalate():
                return least

    def _largest(self) -> int:
        return max((weight.nbytes for weight in self._weights), default=0)

    def missing_gradients(self) -> int:
        """In bytes. One that is offloaded counts as missing."""
        return sum(weight.nbytes for weight in self._weights if self._lacks_gradient(weight))

    def _lacks_gradient(self, weight: Tensor) -> bool:
        return weight.grad is None or bool(self._sums and self._sums.holds(weight))

    def needs(self) -> Needs:
        optimizer = self.optimizer
        gradients, offloads_state = self.order
        coming, is_guess = (
            Coming() if offloads_state else self._meter.coming(optimizer, self._weights)
        )
        if gradients is Gradients.KEPT and self.accumulate == 1 and not self.is_split:
            return Needs(coming, is_guess=is_guess)
        others = {w for module in self._modules for w in module.parameters(recurse=False)}
        others = {w for w in others if w.requires_grad and not nn.parameter.is_lazy(w)}
        staying: set[Tensor] = {w for w in others if w not in self._weights}
        is_kept = gradients is Gradients.KEPT
        staying.update(w for w in self._weights if is_kept or not self._readers.is_alone(w))
        size = sum(weight.nbytes for weight in staying if self._lacks_gradient(weight))
        update = each.scratch(optimizer, self._weights)
        if offloads_state:  # which is fetched, and lies beside the update's own temporaries
            update += 2 * self._largest()
        if self._store and (offloads_state or gradients is Gradients.OFFLOADED):
            size += self._store.in_flight(self._largest())
        return Needs(coming, update, gradients is Gradients.MEASURED, size, is_guess=is_guess)

    # Backward

    def backward(self, backward: Callable[[Tensor], Any], loss: Tensor, is_captured: bool) -> None:
        """`is_captured` says whether all of the step is one graph."""
        loss = self._share_of(loss)
        if self._has_own_backward:  # which always has the ordinary order, and may scale the loss
            backward(loss)
            self._inspect(loss)
            return
        self._inspect(loss, is_captured)
        if self.obstacle and self.order.gradients is not Gradients.KEPT:
            if not self.has_fallen_back:  # so that later steps are planned for it, if they fit so
                self.order = self.order._replace(gradients=Gradients.KEPT)
            self.has_fallen_back = True
        if self.obstacle or self.order.gradients is Gradients.KEPT:
            backward(loss)
            return
        if self.order.gradients is Gradients.MEASURED:
            self._measure_norm(loss)
        is_used = self._is_last and (self.clip is None or self._norm is not None)
        with self._hooked(self._use if is_used and self._may_update_early else self._offload):
            backward(loss)

    def _share_of(self, loss: Tensor) -> Tensor:
        return loss / self.accumulate if self.accumulate > 1 else loss

    @property
    def _is_last(self) -> bool:
        return self.calls + 1 == self.accumulate

    @property
    def _wants_norm(self) -> bool:
        return self.clip is not None

    def _measure_norm(self, loss: Tensor) -> None:
        """Finds the norm by a backward pass of its own, which leaves the gradients as they were."""
        trained = [weight for weight in self._weights if weight.requires_grad]
        earlier = {weight: weight.grad for weight in trained if weight.grad is not None}
        for weight, grad in earlier.items():
            weight.grad = grad.clone()
        try:
            with self._hooked(self._measure):
                if trained:
                    loss.backward(inputs=trained, retain_graph=True)
        finally:
            for weight, grad in earlier.items():
                weight.grad = grad
        self._norm = self._total_norm()

    @contextlib.contextmanager
    def _hooked(self, hook: Callable[[Tensor], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for weight in self._weights:
                if weight.requires_grad:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            yield

    @private.never_compiled
    def _measure(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self._norms[weight], weight.grad = _norm_of(weight.grad), None

    @private.never_compiled
    def _offload(self, weight: Tensor) -> None:
        if not self._sums or weight.grad is None or weight.grad.is_sparse:
            return
        if weight in self._sums.staying:
            return
        self.has_changed = True
        places: list[Tensor] = []
        with self.updating(lambda: places):
            if self._wants_norm and self._is_last and self._may_update_early:
                self._sums.fetch(weight)
                self._norms[weight] = _norm_of(weight.grad)
            places.append(self._sums.put(weight))

    @private.never_compiled
    def _use(self, weight: Tensor) -> None:
        if weight in self.updated:
            raise MemsaveError(
                "A gradient came for a weight that had been updated, so that update was wrong. "
                "Pass backward=torch.Tensor.backward to update after backward."
            )
        is_held = weight in self._readers.read_to_the_end or weight in self._held_outside
        if not is_held:  # those are left to `finish`
            self._waiting[weight] = None
        # Nothing tells us when a saved view or a replay lets go of a weight, so look at each again.
        for ready in [*filter(self._readers.is_alone, self._waiting)]:
            del self._waiting[ready]
            self._update(ready)
            # A fused update moves no version, by which autograd would refuse a later read.
            torch.autograd.graph.increment_version(ready)

    # The update

    def _total_norm(self) -> Tensor:
        """Of the gradients that have been measured, and of the others that are there."""
        for weight in self._weights:
            if weight.grad is not None and weight not in self._norms:
                is_offloaded = self._sums and self._sums.holds(weight)
                self._norms[weight] = _norm_of(weight.grad)
                if self._sums and is_offloaded:
                    self._sums.put(weight)
        ordered = (weight for weight in self._norm_order() if weight in self._norms)
        return nn.utils.get_total_norm([self._norms[weight] for weight in ordered])

    def _norm_order(self) -> Iterable[Tensor]:
        """The order of a sum decides how it rounds."""
        return self._weights

    def _update(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        self._in_update = weight
        self.has_changed = True
        optimizer, group = self.optimizer, self._weights[weight]
        with self.updating(lambda: tensors_in(optimizer.state.get(weight, ()))):
            if self._sums:
                self._sums.fetch(weight)
            if self._wants_norm and self._norm is None:
                self._norms[weight] = _norm_of(weight.grad)
            if self.clip is not None and self._norm is not None:
                nn.utils.clip_grads_with_norm_(weight, self.clip, self._norm)
            if self._store and self.order.offloads_state:
                update_offloaded(optimizer, weight, group, self._store)
            else:
                each.update(optimizer, weight, group)
        self.updated[weight] = self._in_update = weight.grad = None
        if self._sums:
            self._sums.release(weight)

    def finish(self, room: Callable[[], float]) -> None:
        """After backward. On every `accumulate`-th call it updates what is left.

        `room` gives the bytes that are free beside the gradients and the state.
        """
        if not self._is_last:
            self.calls += 1
            return
        self.calls = 0
        if self.obstacle:  # the user's code may have given a frozen weight a gradient in backward
            self._weights = each.weights_of(self.optimizer)
        is_ordinary = self.order == Order(Gradients.KEPT) and not self.has_changed
        is_ordinary &= not (self._store and self._store.has_state)
        if self._is_apart and not (is_ordinary and self._fits_own_update(room)):
            if self.clip is not None and self._norm is None:
                self._norm = self._total_norm()
            self._update_the_rest()
            self.optimizer.step()  # with no gradient left, for the scheduler
        else:
            self._in_own_step = self._is_apart
            self._finish_as_usual()
            self._in_own_step = False
        self.optimizer.zero_grad()

    def _fits_own_update(self, room: Callable[[], float]) -> bool:
        """The optimizer's own `step` takes far fewer launches than one for each weight."""
        if self._sums and any(map(self._sums.holds, self._weights)):
            return False
        scratch = each.own_scratch(self.optimizer, self._weights)
        return not scratch or scratch <= room()

    def gradient_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

    def _update_the_rest(self) -> None:
        for weight in self._weights:
            self._update(weight)
        state = self.optimizer.state
        for weight in self._weights if len(state) > self._states else ():
            if weight in state:  # in the order of the weights, and not in that of backward
                state[weight] = state.pop(weight)
        self._settle()

    def _fetch_all(self) -> None:
        """For the optimizer's own `step`."""
        if self._store and self._sums:
            for weight in self._weights:
                self._sums.fetch(weight)
                if self._store.has_state:
                    fetch_state(self._store, self.optimizer.state.get(weight, {}), weight)
        self._settle()

    def _finish_as_usual(self) -> None:
        optimizer, scaler = self.optimizer, self._scaler
        self._fetch_all()
        is_wrapped = scaler and getattr(optimizer, "scaler", None) is scaler  # as by Accelerate
        if scaler and self.clip is not None:
            scaler.unscale_(optimizer.optimizer if is_wrapped else optimizer)  # type: ignore[attr-defined]
        if self.clip is not None:
            nn.utils.clip_grad_norm_([*dict.fromkeys(each.listed_weights(optimizer))], self.clip)
        if scaler and not is_wrapped:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    def run_closure(self, step: Callable[[], Any], loss_of: Callable[[Any], Tensor]) -> Any:
        """For an optimizer such as L-BFGS, which runs the step as often as it needs."""
        if self.accumulate > 1 or self.clip is not None:
            raise OptionError(
                f"{type(self.optimizer).__name__} runs the step many times for one update, so it "
                "can neither `accumulate` nor `clip`."
            )
        results: list[Any] = []

        def closure() -> Any:
            self.optimizer.zero_grad()
            results[1:] = [step()]
            return loss_of(results[-1])

        self.optimizer.step(closure)
        self.optimizer.zero_grad()
        return results[0]

    def _settle(self) -> None:
        if self._store:
            self._store.settle()

    @contextlib.contextmanager
    def naming_the_updated(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not (self.updated or self._in_own_step) and self._in_update is None:
                raise
            note = _IN_OWN_STEP if self._in_own_step else self._describe_updated()
            self._in_own_step = False
            self.optimizer.zero_grad()
            self.calls = 0
            if not isinstance(error, Exception):
                error.add_note(note)
                raise
            raise MemsaveError(f"{note} The cause: {type(error).__name__}: {error}") from error
        finally:
            self._settle()

    def _describe_updated(self) -> str:
        names = {weight: f"weight {index}" for index, weight in enumerate(self._weights)}
        for module in reversed(self._modules):  # the outermost has the last word
            names.update((weight, name) for name, weight in module.named_parameters())
        updated = list(self.updated)
        listed, rest = [names[w] for w in updated[:_MOST_NAMES]], updated[_MOST_NAMES:]
        listed += [f"and {len(rest)} more, up to {names[weight]}" for weight in rest[-1:]]
        halfway = "" if self._in_update is None else f" {names[self._in_update]} may be in part."
        return (
            f"The step failed after {len(self.updated)} of {len(self._weights)} weights were "
            f"updated: {', '.join(listed) or 'none'}.{halfway} The others were not, and the "
            "gradients are cleared. Go on from a checkpoint if all must be at the same step."
        )


def _norm_of(grad: Tensor) -> Tensor:
    return nn.utils.get_total_norm([grad])
