"""The update of a trainer, which calls backward, clipping and the optimizer by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from memsave_fx.errors import MemsaveError
from memsave_fx.machine import weights as each
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.updater import Updater


class Driver(Protocol):
    """What a trainer tells of its loop."""

    accumulate: int

    def clip(self) -> float | None:
        """The limit on the norm, which may change from step to step."""

    def is_last(self) -> bool:
        """Whether an update follows this backward pass."""

    def clipped(self) -> Iterable[Tensor]:
        """The weights whose gradients it takes the norm of."""

    def why_unknown(self) -> str | None:
        """Why code that may read gradients could run between backward and `zero_grad`."""


class DrivenUpdater(Updater):
    """In the ordinary order it leaves everything to the trainer."""

    tells_of_obstacles = False

    def __init__(self, optimizer: Optimizer, driver: Driver, store: OffloadStore | None) -> None:
        super().__init__(optimizer, driver.accumulate, driver.clip(), store, True, False)
        self._driver = driver
        self.has_moved = False  # whether the latest backward has used or offloaded gradients

    def begin(self, reached: Sequence[Any]) -> None:
        self.clip, self.has_moved = self._driver.clip(), False
        super().begin(reached)

    def _obstacle_outside_graph(self) -> str | None:
        if {w for w in self._driver.clipped() if w.requires_grad} != self._weights.keys():
            return "the optimizer's weights are not those that the model trains"
        return self._driver.why_unknown() or super()._obstacle_outside_graph()

    def _share_of(self, loss: Tensor) -> Tensor:
        return loss

    @property
    def _is_last(self) -> bool:
        return self._driver.is_last()

    @property
    def _wants_norm(self) -> bool:
        """A trainer logs it even if it does not clip."""
        return self.has_moved

    def _norm_order(self) -> Iterable[Tensor]:
        return self._driver.clipped()

    @contextlib.contextmanager
    def _hooked(self, hook: Callable[[Tensor], None]) -> Iterator[None]:
        self.has_moved = True
        with super()._hooked(hook):
            yield

    def finish(self, room: Callable[[], float]) -> None:
        """Backward has yet to come."""

    def check_untouched(self) -> None:
        """Before a backward pass that does not come from the step."""
        if self.updated:
            raise MemsaveError(
                "A second backward pass came after some weights had been updated, so that update "
                "was wrong. Set `max_grad_norm` to have them updated after backward."
            )
        self.has_moved = False  # so the trainer clips by itself
        self._norms.clear()
        self._norm = None

    def norm(self) -> Tensor:
        """In the place of clipping. Each gradient is scaled just before its update."""
        if self._norm is None:
            self._norm = self._total_norm()
        return self._norm

    def step(self, own_step: Callable[[], Any]) -> Any:
        """In the place of the optimizer's `step`."""
        if not self.has_moved:  # so a callback may have hooked it, or added a gradient
            self._weights = each.weights_of(self.optimizer)
            self._is_separable = not each.why_inseparable(self.optimizer)
        if not self._is_apart or not (self.has_moved or self.order.offloads_state):
            self._fetch_all()
            return own_step()
        kept = {} if self.has_moved else {weight: weight.grad for weight in self._weights}
        with self.naming_the_updated():
            self._update_the_rest()
        self.has_moved = False
        self.updated.clear()
        result = own_step()  # with no gradient left, for the scheduler
        for weight, grad in kept.items():
            weight.grad = grad
        return result
