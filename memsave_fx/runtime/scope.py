"""One step, from its first kernel to the end of its backward. Every way in opens one.

Each graph of the step is handed to the scope, which picks its plan. A graph that is all of the step
has one plan for the budget, and needs nothing more. With no budget, each of several graphs takes
its cheap savings, and `cheap_tape.py` takes those between them. Anything else is the job of
`follower.py`.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.compat.breaks import BrokenCalls
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices import checks
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.meter import Measurement
from memsave_fx.options import Options
from memsave_fx.planner.choose import Role
from memsave_fx.runtime.caller import CallersBackward
from memsave_fx.runtime.cheap_tape import CheapTape
from memsave_fx.runtime.evicting import is_followed
from memsave_fx.runtime.follower import Follower
from memsave_fx.runtime.module import BoundModule
from memsave_fx.runtime.payoff import Payoff
from memsave_fx.runtime.runner import Plans, Runner, records_gradients
from memsave_fx.runtime.state import Limits

T = TypeVar("T")

running = ContextVar["Scope | None"]("running", default=None)
has_begun_step = threading.Event()  # through any way in

_MOST_MEASURED = 20_000  # kernels. Torch's profiler takes some 5 KB of the host's memory for each.


class GraphCall(NamedTuple):
    runner_for: Callable[[Options], Runner]
    inputs: Sequence[Any]
    may_be_whole: bool = True  # whether it returns from the model, and no code of that came before
    path: Callable[[], str] = str  # of the module from which the paths in the graph start
    sharded: nn.Module | None = None  # the model, if FSDP shards it


_waiting = weakref.WeakValueDictionary[Limits, "Scope"]()  # the latest that was left to its caller


class Scope:
    def __init__(self, limits: Limits, arguments: object = ()) -> None:
        checks.raise_late_failure()
        self.state = state = limits.state
        self.options = limits.options(held=0)
        self.peak: int | None = None  # once the step is over, if it was measured
        self.latest_module: BoundModule | None = None
        self.on_return = contextlib.ExitStack()  # of the call that is running
        outer = running.get()
        is_step = state.sees_loss and torch.is_grad_enabled()
        self.is_in_step: bool = is_step or bool(outer and outer.is_in_step)
        self.follower: Follower | None = None
        self.broken_calls: BrokenCalls = {}
        self.on_evict: Callable[[Any, str | None], None] | None = None  # for the tape
        self._payoff: Payoff | None = None
        self._cheap_tape: CheapTape | None = None
        self._limits = limits
        self._graphs = 0
        self._whole: Plans | None = None  # while one graph is all of the step
        self._measurement = Measurement(state.measures_next, tensors_in(arguments))
        state.measures_next = False
        has_own_ways = self.options.budget or self.options.compiler == "inductor"
        if outer and outer._cheap_tape and has_own_ways and records_gradients():
            outer._cheap_tape.close()
        # Another tape, or a checkpoint round the model, would decide what is kept.
        is_taken = is_followed() or (not state.sees_loss and private.saved_tensor_hooks())
        if is_taken or not (records_gradients() or state.enables_gradients):
            return
        has_begun_step.set()
        state.summary.begin_step()
        if self.options.budget:
            self._follow(arguments)
        elif records_gradients() and not (private.saved_tensor_hooks() or modes.is_capturing()):
            with private.no_subclass_overrides():
                size = sum(tensor.numel() for tensor in tensors_in(arguments))
            self._payoff = state.payoffs.get(size.bit_length(), Payoff)
            state.resident.renew()

    def _follow(self, arguments: object) -> Follower:
        self.follower = Follower(self._limits, self.options, tensors_in(arguments))
        self._callers_backward = CallersBackward(self.follower)
        return self.follower

    @staticmethod
    def open(limits: Limits, arguments: object) -> Scope:
        """For one call. It joins the step of an earlier one whose backward has yet to begin."""
        if (scope := _waiting.get(limits)) and scope._callers_backward.may_be_joined():
            limits.state.has_many_calls = True
            return scope
        return Scope(limits, arguments)

    @property
    def is_one_graph(self) -> bool:
        return self._whole is not None and not (self.follower and self.follower.follows_backward)

    def forward(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Runs one call of the user's code."""
        token = running.set(self)
        try:
            with self.closed_on_error(), self.on_return as stack:
                if self.state.sees_loss:
                    stack.enter_context(private.capturing_more())
                if self.follower:
                    self.follower.tape.on_evict = self.on_evict
                    stack.enter_context(self.follower.following((args, kwargs)))
                    if not self.state.sees_loss:
                        stack.enter_context(wrapped(torch.autograd, "backward", _noticing))
                elif payoff := self._payoff:
                    is_trial = payoff.begin()
                    if is_trial or payoff.is_followed:
                        with private.no_subclass_overrides():
                            tape = CheapTape(self.options, self.state, tensors_in((args, kwargs)))
                        self._cheap_tape = tape
                        tape.on_evict = self.on_evict
                        stack.enter_context(tape.following(payoff if is_trial else None))
                    if not (is_trial or payoff.is_traced):
                        function = private.uncompiled(function)
                return self._measurement.run(partial(function, *args, **kwargs))
        finally:
            running.reset(token)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.follower:
                self.follower.close()
            raise

    def run(self, call: GraphCall) -> Any:
        """Runs one graph of the step."""
        follower, state = self.follower, self.state
        if follower and follower.tape.is_closed:  # by a backward inside the call: a new step begins
            follower = self._follow(call.inputs)
            self.on_return.enter_context(follower.following(call.inputs))
        self._graphs += 1
        self._whole = None
        is_first = self._graphs == 1 and not state.has_many_calls
        may_be_whole = call.may_be_whole and is_first and (not follower or follower.is_untouched)
        if may_be_whole and (found := self.plans_as_whole(call)):
            return self._run_whole(*found, call.inputs)
        options = self._settle()
        if state.is_higher_order or (follower and follower.tape.is_higher_order):
            # Under gradients of gradients, swaps save nothing and tiles double the arithmetic.
            enabled = options.enabled & {"recompute", *["tile"] * bool(options.budget)}
            options = replace(options.without_inductor(), enabled=enabled)
        runner, plans = self.plans_for(call, options, Role.FOLLOWED if follower else Role.PART)
        run = partial(self._run_plan, runner, call.inputs)
        if follower and plans.plans[0].footprint:
            return follower.run_part(plans, run, call.inputs, call.sharded, call.may_be_whole)
        return self._run_unfollowed(plans.plans[0], partial(run, plans.plans[0]))

    def _run_unfollowed(self, plan: Plan, run: Callable[[], T]) -> T:
        """A graph that no follower runs."""
        if tape := self._cheap_tape:
            return tape.run_plan(plan, bool(self._whole), run)
        return run()

    def evaluate(self, call: GraphCall) -> Any:
        """Runs a graph without gradients. It is tiled to suit the limit, and never refused."""
        options = self.state.options
        if options.memory is not None:
            options = replace(options, memory=None, budget=Budget(self.state.limit or None))
        runner, plans = self.plans_for(call, options, Role.EVALUATION)
        run = partial(self._run_plan, runner, call.inputs, plans.plans[0])
        return self._run_unfollowed(plans.plans[0], run)

    def plans_for(self, call: GraphCall, options: Options, role: Role) -> tuple[Runner, Plans]:
        with private.no_mode(self.follower.tape if self.follower else self._cheap_tape):
            runner = call.runner_for(options)
            return runner, runner.plans_for(call.inputs, role, call.path)

    def plans_as_whole(self, call: GraphCall) -> tuple[Runner, Plans] | None:
        """None if the budget must be held by following the graph."""
        state = self.state
        role = Role.STEP if state.sees_loss else Role.MODEL
        while not state.is_offloading:
            try:
                runner, plans = self.plans_for(call, self._settle(), role)
            except BudgetError:
                if self._find_room():
                    continue
                raise
            if least := (plan := plans.plans[0]).minimum:
                if self._find_room():
                    continue
                self._limits.warn_of_shortfall(BudgetError("", least))
            state.limit = plan.budget or state.limit
            return (runner, plans) if plan.footprint or not self.follower else None
        return None

    def _find_room(self) -> bool:
        """For a graph that no plan fits. The last resort is to follow it, and offload."""
        if self._limits.find_room():
            return True
        self.state.is_offloading = bool(self.follower and self._limits.store)
        return self.state.is_offloading

    def _settle(self) -> Options:
        """Call it before each graph. Tracing that one may have taken some of the memory."""
        self.options = self.follower.settle() if self.follower else self._limits.options(held=0)
        return self.options

    def _run_whole(self, runner: Runner, plans: Plans, inputs: Sequence[Any]) -> Any:
        self._whole = plans
        plan = plans.plans[0]
        run = partial(self._run_plan, runner, inputs, plan)
        is_due = plans.is_exact and plans.measured_peak is None and not self._measurement.is_on
        if is_due and self._is_measurable(plan.kernels):
            self._measurement = Measurement(True, tensors_in(inputs[:8]))
            run = partial(self._measurement.run, run)
        if self.follower:
            return self.follower.run_whole(plan, run)
        return self._run_unfollowed(plan, run)

    def _run_plan(self, runner: Runner, inputs: Sequence[Any], plan: Plan) -> Any:
        self.latest_module = runner.module(plan)
        self.state.summary.note_plan(runner.graph, plan)
        output = runner.run(plan, inputs)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if plan.warning:
            self.state.warn(plan.warning, plan.warning)
        if plan.advice:
            self.state.warn("advice", plan.advice)
        return output

    def backward(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        """Runs the backward pass, and ends the step."""
        follower = self.follower
        with contextlib.closing(follower) if follower else contextlib.nullcontext():
            if follower and follower.begin_backward(loss):
                self.peak = follower.follow_backward(partial(backward, loss))
            else:
                self._measurement.run(partial(backward, loss))
                self._note_peak()

    def leave_backward(self, result: object) -> None:
        """For a caller who runs backward from `result`."""
        if self.follower and self.follower.is_in_forward:
            self._callers_backward.add_call(result, self, has_loss=self.state.sees_loss)
            if not self.state.sees_loss:
                _waiting[self._limits] = self

    def measure_backward(self, backward: Callable[[], object]) -> None:
        """For a pass that was left to a caller, who has handed it back."""
        self._measurement.run(backward)
        if self.follower and self.follower.follows_backward:
            self.peak = self.follower.tape.limit.peak
        else:
            self._note_peak()

    def backward_inside(self, roots: object, backward: Callable[[], None]) -> None:
        """For a compiled function that runs `backward` itself. That ends its step."""
        assert self.follower
        with private.no_mode(self.follower.tape):
            self._callers_backward.add_call(roots, self, has_loss=True)
            backward()

    def _is_measurable(self, kernels: int) -> bool:
        state = self.state
        return state.sees_loss and state.options.memory is None and kernels <= _MOST_MEASURED

    def _note_peak(self) -> None:
        """For the report. One step is measured under each plan, and one on each known path."""
        path = self.follower.path if self.follower else None
        if self.follower and self.follower.repeat:
            self.peak = self.follower.repeat.peak
        if known := self._whole or path:
            self.peak = known.measured_peak = known.measured_peak or self._measurement.peak
        if path:
            self.state.measures_next = self.peak is None and self._is_measurable(path.kernels)


@cache  # so that Dynamo finds the same function in every step
def _noticing(backward: Callable[..., None]) -> Callable[..., None]:
    """Wraps `torch.autograd.backward` while a compiled function runs."""

    @wraps(backward)
    @private.never_compiled
    def noticing(tensors: object, *args: Any, **kwargs: Any) -> None:
        run = partial(backward, tensors, *args, **kwargs)
        scope = running.get()
        # The planner's own passes run with the tape set aside.
        is_open = scope and scope.follower and scope.follower.is_in_forward and is_followed()
        given = inspect.signature(backward).bind(tensors, *args, **kwargs).arguments
        is_last = not (given.get("retain_graph") or given.get("create_graph"))
        if scope and is_open and is_last and not scope.state.sees_loss:
            scope.backward_inside(tensors, run)
        else:
            run()

    return noticing
