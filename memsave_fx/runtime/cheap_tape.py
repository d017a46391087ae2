"""The evicting tape for a step with no budget. It takes only the savings that cost little time.

It reaches what no plan does: code that Dynamo leaves out, tensor subclasses, and tensors that pass
from one graph to the next. It follows only the forward pass, and never holds what eager does not.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import modes, private
from memsave_fx.devices import checks
from memsave_fx.devices.speeds import device_of
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import Layout
from memsave_fx.ops import bits
from memsave_fx.options import Options
from memsave_fx.planner.online_limit import Learned, OnlineLimit
from memsave_fx.runtime.evicting import is_users, noting_exposure
from memsave_fx.runtime.follower import pinning
from memsave_fx.runtime.ledger import SMALL
from memsave_fx.runtime.lineage import Eviction, Hold, KernelCall, LiveValue
from memsave_fx.runtime.payoff import Payoff
from memsave_fx.runtime.staged_tape import StagedTape
from memsave_fx.runtime.state import StepState
from memsave_fx.trace import probe
from memsave_fx.trace.forecast import Forecast, Forecasts

T = TypeVar("T")

_LONGEST_REPLAY = 8  # kernels. It also bounds the copies that the history of a value keeps alive.
_COPIED = 1 / 32  # of a kernel's largest tensor
_STEP_PER_FORWARD = 3  # in time
_PRICE = 1.0  # the share of the step's time that freeing all of its memory may cost
_LEAST_GAIN = 0.04  # of eager's peak, for which it is worth following or tracing a step
_MANY_GRAPHS = 16  # in one call. Dynamo's own Python then shows in the step's time.
_REPLAYS_PER_KERNEL = 4  # following a kernel takes the Python of so many replays
_MOST_PYTHON = 0.2  # of the step's time, for following the kernels of one graph
# The saves that are read only for their layout, or for a mask, by the rule that swaps that op.
_RULES = {
    ("ReluBackward0", "result"): "relu",
    ("ConvolutionBackward0", "input"): "conv",  # if its weight is frozen
    ("FftR2CBackward0", "self"): "fft",
    **{(f"AvgPool{n}DBackward0", "self"): "pool" for n in (2, 3)},
    **{(f"MaxPool{n}DWithIndicesBackward0", "self"): "pool" for n in (2, 3)},
}


class _LightHold(Hold):
    """For a node that reads only the layout of its tensor, or also where that is zero."""

    __slots__ = ("needs_mask",)
    needs_mask: bool


class CheapTape(StagedTape):
    def __init__(self, options: Options, state: StepState, arguments: list[Tensor]) -> None:
        limit = OnlineLimit(Budget(), device_of(arguments), Learned())
        forecasts = state.forecasts.get(probe.situation(), Forecasts)
        super().__init__(limit, forecasts, pinning(options), None, state.needs_audit)
        for tensor in arguments:  # what made them is no part of the step
            self.stop_at(tensor.grad_fn)
        # A node does not show which module made it.
        self._rules = frozenset() if options.exclude else options.enabled
        self._state = state
        self._highest = 0
        self._graphs = 0
        self._freed = 0  # bytes
        self._young: list[weakref.ref[LiveValue]] = []  # the large values that are still in use

    @contextlib.contextmanager
    def following(self, trial: Payoff | None) -> Iterator[None]:
        """For the forward pass. A `trial` is told what has paid."""
        with contextlib.closing(self):
            with self, noting_exposure():
                yield
            self._sweep()
            self._watch_origins()
        state, limit = self._state, self.limit
        state.has_foreign_writes |= self.ledger.has_seen_foreign_write
        state.needs_audit = state.has_foreign_writes
        state.is_higher_order |= self.is_higher_order
        state.summary.note_peaks(limit.peak, limit.eager)
        state.resident.set(limit.peak, limit.eager)
        if trial:
            least = _LEAST_GAIN * limit.eager
            price = _PRICE * self._step_time * self._freed / max(limit.eager, 1)
            is_worth_it = self._freed > least and self._python(self.kernels) <= price
            by_plans = limit.eager - limit.peak - self._freed
            trial.conclude(
                is_followed=is_worth_it and not self.is_higher_order,
                is_traced=self._graphs < _MANY_GRAPHS or by_plans > least,
            )

    def _python(self, kernels: int) -> int:
        """The time that it takes to follow so many."""
        return _REPLAYS_PER_KERNEL * self.limit.device.replay * kernels

    @property
    def _step_time(self) -> int:
        """An estimate, from the forward pass so far."""
        return _STEP_PER_FORWARD * self.limit.work

    def run_plan(self, plan: Plan, is_whole: bool, run: Callable[[], T]) -> T:
        """A graph of a few large kernels is followed, under its plan, like the code round it."""
        self._graphs += 1
        limit, footprint = self.limit, plan.footprint
        if self.is_closed or not footprint or not plan.eager:
            return run()
        limit.note(self.ledger.held + footprint.own_peak)
        limit.note_graph(self.ledger.held, plan.eager, footprint)
        self._state.resident.set(limit.peak, limit.eager)
        python = self._python(plan.kernels // _STEP_PER_FORWARD)
        is_quick = python <= _MOST_PYTHON * (footprint.time + self._step_time)
        if is_quick and not (is_whole or plan.uses_inductor):
            return run()
        self._sweep()
        limit.work += footprint.time // _STEP_PER_FORWARD
        return self.run_graph(footprint, run)

    def _noted(
        self, func: Any, arguments: Any, tensors: list[Tensor], written: Any, forecast: Forecast
    ) -> KernelCall | None:
        kernel = forecast.kernel
        if kernel.is_heavy or kernel.is_random or kernel.moved <= SMALL:
            return None
        makers = (self.ledger.present(tensor).maker for tensor in tensors)
        depth = 1 + max((maker.depth for maker in makers if maker), default=0)
        if depth > _LONGEST_REPLAY or not torch.is_grad_enabled():
            return None
        if call := super()._noted(func, arguments, tensors, written, forecast):
            call.depth = depth
        return call

    def _values_of(self, tensors: list[Tensor], forecast: Forecast) -> list[LiveValue]:
        """Copies of the tiny ones, so that anyone may write to those. No other is kept alive."""
        values = list(map(self.ledger.value_of, tensors))
        most = min(SMALL, _COPIED * max([forecast.need, *(value.nbytes for value in values)]))
        return [
            self.ledger.snapshot(v) if v.nbytes <= most and v.kept is None else v for v in values
        ]

    def _credit(self, call: KernelCall, made: list[tuple[int, Tensor, LiveValue]]) -> None:
        super()._credit(call, made)
        self._young += (weakref.ref(value) for _, _, value in made if value.is_written)

    def _add_result(self, tensor: Tensor) -> LiveValue:
        value = self.ledger.add(tensor)
        self._young.append(weakref.ref(value))
        return value

    def _free(self, need: int) -> None:
        """Only before a new high, as a sweep takes time."""
        if need > SMALL and self.ledger.held + need > self._highest:
            self._sweep()
            self._highest = max(self._highest, self.ledger.held + need)

    def _hold(self, node: Node, name: str, tensor: Tensor, value: LiveValue) -> Hold | None:
        if is_users(node) or value.nbytes <= SMALL:
            return None
        rule = _RULES.get((node.name(), name.removeprefix(private.SAVED_PREFIX)))
        is_trained = rule == "conv" and node.next_functions[1][0] is not None
        is_packed = Layout.of(tensor).nbytes == tensor.nbytes == value.nbytes
        if rule not in self._rules or is_trained or not is_packed:
            return Hold(value, tensor.detach(), self._read)
        hold = _LightHold(value, tensor.detach(), self._read)
        hold.needs_mask = rule == "relu"
        return hold

    def _sweep(self) -> None:
        """Decides on each large value that only autograd still holds."""
        values = (value for reference in self._young if (value := reference()))
        young = [value for value in values if value.nbytes > SMALL and value.storage() is not None]
        self._young = []
        # Gradients of gradients would replay each value many times.
        if not young or self.is_closed or self.is_higher_order:
            return
        with private.as_outside_kernels(), private.no_subclass_overrides(), modes.no_autocast():
            self._take_over_saves()
            for value in young:
                if not value.is_idle(holds := value.full_holds()):
                    self._young.append(weakref.ref(value))
                elif self._lighten(value, holds) or self._evict_if_cheap(value):
                    self._freed += value.nbytes
                else:
                    value.maker = None

    def _watch_origins(self) -> None:
        """Those that the caller can reach, and so may write to unseen before backward."""
        for value in filter(None, (reference() for reference in self._young)):
            if any(hold.chain for hold in value.full_holds()):
                value.fingerprint = checks.on_input(value.tensor(), "step")

    def _lighten(self, value: LiveValue, holds: list[Hold]) -> bool:
        light = [hold for hold in holds if isinstance(hold, _LightHold)]
        if len(light) < len(holds):
            return False
        if self.on_evict:
            self.on_evict(holds[0].tensor, None)
        for hold in light:
            assert hold.tensor is not None
            if hold.needs_mask:
                hold.on_read = partial(
                    _unpacked, *bits.pack_nonzero(hold.tensor), hold.tensor.dtype
                )
            else:
                hold.on_read = partial(_unset, Layout.of(hold.tensor))
            hold.tensor = None
        self.limit.spared += value.nbytes
        return True

    def _evict_if_cheap(self, value: LiveValue) -> bool:
        eviction = Eviction.of(value)
        if not eviction or not all(map(_is_fit_origin, eviction.reads()[1:])):
            return False
        limit = self.limit
        most = _PRICE * self._step_time * value.nbytes / (self.ledger.held + limit.spared)
        return self._cost(eviction) <= most and self._evict(eviction)


def _is_fit_origin(value: LiveValue) -> bool:
    """Whether a replay may start from it: it is our own copy, or eager's backward reads it too."""
    is_saved = any(type(hold) is Hold and not hold.chain for hold in value.full_holds())
    return is_saved or value.kept is not None


def _unpacked(packed: Tensor, layout: bits.Strided, dtype: torch.dtype, _: Hold) -> Tensor:
    return bits.unpack(packed, layout, dtype)


def _unset(layout: Layout, _: Hold) -> Tensor:
    shape, stride, dtype, device = layout
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return (
        tensor.zero_() if torch.is_grad_enabled() else tensor
    )  # as a second derivative may read it
