"""Backward and the update, for the `optimizer`, `accumulate` and `clip` of one `step`."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memsave_fx.analysis import saves
from memsave_fx.compat import private
from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.runtime.room import Needs
from memsave_fx.runtime.shelf import Shelf
from memsave_fx.updates import weights as each
from memsave_fx.updates.order import Gradients, Order, orders

_ROOMY = 4  # times the gradients. With that much room, the ordinary order costs no recomputing.
_MOST_NAMES = 20
_FOREIGN = "a checkpoint or an autograd function may read any weight in backward"


def check_arguments(optimizer: Any, accumulate: Any, clip: Any, backward: Any) -> None:
    is_whole = isinstance(accumulate, numbers.Integral) and not isinstance(accumulate, bool)
    if not is_whole or accumulate < 1:
        raise OptionError(f"`accumulate` must be a whole number from 1 up, not {accumulate!r}.")
    is_number = isinstance(clip, numbers.Real) and not isinstance(clip, bool)
    if clip is not None and not (is_number and clip > 0):
        raise OptionError(f"`clip` must be a positive number or None, not {clip!r}.")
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


class Updater:
    def __init__(
        self, optimizer: Optimizer, accumulate: int, clip: float | None, shelf: Shelf | None
    ) -> None:
        self.optimizer, self.accumulate, self.clip, self._shelf = optimizer, accumulate, clip, shelf
        self.calls = 0  # since the last update
        self.order = Order(Gradients.KEPT)
        self.obstacle: str | None = None  # why there is only the ordinary order
        self.updated: list[Tensor] = []  # in this call
        self.has_changed = False  # whether this call has done what cannot be undone
        self.updating: Callable[[Any], Any] = contextlib.nullcontext  # takes a way to the state
        self._weights: dict[Tensor, dict[str, Any]] = {}
        self._modules: Sequence[nn.Module] = ()
        self._scaler: Any = None
        self._is_foreign = False
        self._places: dict[Tensor, Tensor] = {}  # on the shelf, for the sums of gradients
        self._shelved: set[Tensor] = set()  # the weights whose places hold a sum
        self._norms: dict[Tensor, Tensor] = {}
        self._norm: Tensor | None = None
        self._waiting: list[Tensor] = []
        self._sharers = Counter[int]()

    @cached_property
    def needs_closure(self) -> bool:
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def begin(self, reached: Sequence[Any], has_own_backward: bool) -> None:
        """Call it before each step. `reached` is what the step's code can reach."""
        self._weights, self.updated, self.has_changed = each.weights_of(self.optimizer), [], False
        self._modules = [item for item in reached if isinstance(item, nn.Module)]
        scalers = (item for item in reached if isinstance(item, torch.amp.GradScaler))
        self._scaler = next((scaler for scaler in scalers if scaler.is_enabled()), None)
        if self._scaler:
            self.obstacle = "a GradScaler must see all the gradients first"
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            self.obstacle = "DDP and FSDP finish the gradients after backward has made them"
        elif self._is_foreign:
            self.obstacle = _FOREIGN
        elif has_own_backward:
            self.obstacle = "the function given as `backward` may change the gradients"
        else:
            self.obstacle = each.why_inseparable(self.optimizer)
        if self.order not in self._orders():
            self.order = self._orders()[-1 if self.order.shelves_state else 0]

    # Choosing the order

    def _orders(self) -> list[Order]:
        is_apart = not self._scaler and not each.why_inseparable(self.optimizer)
        may_shelve = bool(self._shelf) and is_apart
        return orders(self.clip is not None, self.accumulate > 1, not self.obstacle, may_shelve)

    def escalate(self) -> bool:
        """Takes the next order that needs less memory, if there is one."""
        later = (known := self._orders())[known.index(self.order) + 1 :]
        self.order = later[0] if later else self.order
        if later and self.order.shelves_state:
            self._shelve_state()
        return bool(later)

    def _shelve_state(self) -> None:
        for weight in self._weights.keys() & self.optimizer.state.keys() if self._shelf else ():
            each.shelve_state(self._shelf, self.optimizer.state[weight], weight)  # type: ignore[arg-type]

    def fit(self, available: Callable[[Needs], float]) -> int:
        """Skips the orders that the room rules out. Returns the least room that this one needs."""
        if self.order.shelves_state:
            self._shelve_state()  # which `load_state_dict` may have replaced
        while True:
            needs, size = self.needs(), self._missing_gradients()
            largest = max((weight.nbytes for weight in self._weights), default=0)
            least = size if needs.update is None else largest
            least += needs.update or each.scratch(self.optimizer, self._weights)
            is_free = (
                self.order.gradients is Gradients.KEPT and Order(Gradients.USED) in self._orders()
            )
            wanted = max(least, _ROOMY * size * is_free)
            if available(needs) >= wanted or not self.escalate():
                return least

    def _missing_gradients(self) -> int:
        return sum(weight.nbytes for weight in self._weights if weight.grad is None)

    def needs(self) -> Needs:
        optimizer, (gradients, shelves_state) = self.optimizer, self.order
        new = [weight for weight in self._weights if weight not in optimizer.state]
        groups = {id(group): group for group in map(self._weights.__getitem__, new)}
        shares = {key: each.state_share(optimizer, group) for key, group in groups.items()}
        state = math.ceil(sum(shares[id(self._weights[w])] * w.nbytes for w in new))
        coming = 0 if shelves_state else state
        if gradients is Gradients.KEPT and self.accumulate == 1:
            return Needs(coming)
        others = {w for module in self._modules for w in module.parameters(recurse=False)}
        staying: set[Tensor] = {w for w in others if w.requires_grad and w not in self._weights}
        self._sharers = Counter(map(private.storage_id, self._weights))
        is_kept = gradients is Gradients.KEPT
        staying.update(w for w in self._weights if is_kept or not self._is_alone(w))
        size = sum(weight.nbytes for weight in staying if weight.grad is None)
        # State that is fetched from the shelf is there beside the update's own temporaries.
        largest = max((weight.nbytes for weight in self._weights), default=0)
        update = each.scratch(optimizer, self._weights) + 2 * largest * shelves_state
        if self._shelf and (shelves_state or gradients is Gradients.SHELVED):
            size += self._shelf.in_flight(largest)
        return Needs(coming, update, gradients is Gradients.MEASURED, size)

    def _is_alone(self, weight: Tensor) -> bool:
        """Whether no saved tensor and no replay lies on its storage, to read its old values."""
        return private.tensors_on(weight) <= self._sharers[private.storage_id(weight)]

    # Backward

    def backward(self, backward: Callable[[Tensor], Any], is_seen: bool, loss: Tensor) -> None:
        """`is_seen` says whether all of the step is one graph."""
        loss = loss / self.accumulate if self.accumulate > 1 else loss
        gradients = self.order.gradients
        if gradients is not Gradients.KEPT and not is_seen and _has_foreign_backward(loss):
            self.obstacle, self._is_foreign, gradients = _FOREIGN, True, Gradients.KEPT
        if gradients is Gradients.KEPT:
            backward(loss)
            return
        if gradients is Gradients.MEASURED:
            earlier = {weight: weight.grad for weight in self._weights if weight.grad is not None}
            for weight, grad in earlier.items():
                weight.grad = grad.clone()
            with self._hooked(self._measure):
                loss.backward(inputs=[*self._weights], retain_graph=True)
            for weight, grad in earlier.items():
                self._norms.setdefault(weight, _norm_of(grad))
                weight.grad = grad
            self._norm = self._total_norm(with_present=False)
        is_last = self.calls + 1 == self.accumulate
        is_used = is_last and (self.clip is None or self._norm is not None)
        with self._hooked(self._use if is_used else self._shelve):
            backward(loss)

    @contextlib.contextmanager
    def _hooked(self, hook: Callable[[Tensor], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for weight in self._weights:
                stack.enter_context(weight.register_post_accumulate_grad_hook(hook))
            yield

    @private.never_compiled
    def _measure(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self._norms[weight], weight.grad = _norm_of(weight.grad), None

    @private.never_compiled
    def _shelve(self, weight: Tensor) -> None:
        if not self._shelf or weight.grad is None or weight.grad.is_sparse:
            return
        self.has_changed = True
        with self.updating(lambda: [self._places[weight]]):
            self._fetch_sum(weight)
            if self.clip is not None:
                self._norms[weight] = _norm_of(weight.grad)
            self._places[weight] = self._shelf.put(weight.grad, self._places.get(weight))
        self._shelved.add(weight)
        weight.grad = None

    def _fetch_sum(self, weight: Tensor) -> None:
        if weight in self._shelved and self._shelf:
            self._shelved.remove(weight)
            total = self._shelf.fetch(place := self._places[weight], weight.device)
            self._shelf.put(place, place)
            weight.grad = total if weight.grad is None else total.add_(weight.grad)

    @private.never_compiled
    def _use(self, weight: Tensor) -> None:
        waiting, self._waiting = [*self._waiting, weight], []
        for each_weight in waiting:
            if self._is_alone(each_weight):
                self._update(each_weight)
            else:
                self._waiting.append(each_weight)

    # The update

    def _total_norm(self, with_present: bool) -> Tensor:
        """Of the gradients that have been measured, and on request of those that are there."""
        for weight in self._weights if with_present else ():
            if weight.grad is not None:
                self._fetch_sum(weight)
                self._norms[weight] = _norm_of(weight.grad)
        return nn.utils.get_total_norm([self._norms[w] for w in self._weights if w in self._norms])

    def _update(self, weight: Tensor) -> None:
        if weight.grad is None and weight not in self._shelved:
            return
        self.updated.append(weight)
        self.has_changed, optimizer, group = True, self.optimizer, self._weights[weight]
        with self.updating(lambda: tensors_in(optimizer.state.get(weight, ()))):
            self._fetch_sum(weight)
            if self.clip is not None and self._norm is not None:
                nn.utils.clip_grads_with_norm_(weight, self.clip, self._norm)
            if self._shelf and self.order.shelves_state:
                each.update_from_shelf(optimizer, weight, group, self._shelf)
            else:
                each.update(optimizer, weight, group)
        weight.grad = None

    def finish(self, has_limit: bool) -> None:
        """After backward. On every `accumulate`-th call it updates what is left."""
        self.calls += 1
        if self.calls < self.accumulate:
            return
        is_apart = has_limit and not self._scaler and not each.why_inseparable(self.optimizer)
        if is_apart:  # which spares the temporaries of all the weights at once
            if self.clip is not None and self._norm is None:
                self._norm = self._total_norm(with_present=True)
            for weight in self._weights:
                self._update(weight)
            self._settle()
            self.optimizer.step()  # with no gradient left, for the hooks and the scheduler
        else:
            self._finish_as_usual()
        self.optimizer.zero_grad()
        self._reset()

    def _finish_as_usual(self) -> None:
        optimizer, scaler = self.optimizer, self._scaler
        for weight in list(self._shelved):
            self._fetch_sum(weight)
        self._settle()
        is_wrapped = scaler and getattr(optimizer, "scaler", None) is scaler  # as by Accelerate
        if scaler and self.clip is not None:
            scaler.unscale_(optimizer.optimizer if is_wrapped else optimizer)  # type: ignore[attr-defined]
        if self.clip is not None:
            nn.utils.clip_grad_norm_([*self._weights], self.clip)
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
        if self._shelf:
            self._shelf.settle()

    def _reset(self) -> None:
        self.calls, self._norm = 0, None
        for collection in (self._norms, self._shelved, self._waiting):
            collection.clear()

    @contextlib.contextmanager
    def naming_the_updated(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._norm = None
            self._waiting.clear()
            if not self.updated:
                raise
            note = self._describe_updated()
            self.optimizer.zero_grad()
            self._reset()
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
        listed, rest = [names[w] for w in self.updated[:_MOST_NAMES]], self.updated[_MOST_NAMES:]
        listed += [f"and {len(rest)} more, up to {names[weight]}" for weight in rest[-1:]]
        return (
            f"The step failed after {len(self.updated)} of {len(self._weights)} weights were "
            f"updated: {', '.join(listed)}. The others were not, and the gradients are cleared. "
            "Go on from a checkpoint if all must be at the same step."
        )


def _norm_of(grad: Tensor) -> Tensor:
    return nn.utils.get_total_norm([grad])


def _has_foreign_backward(loss: Tensor) -> bool:
    homes = (home for node in saves.walk([loss.grad_fn]) for home in private.code_of_backward(node))
    return any(not home.startswith("memsave_fx") for home in homes)
