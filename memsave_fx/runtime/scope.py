"""One step, from its first kernel to the end of its backward. Every way in opens one.

A step that is one graph runs under that graph's plan, and needs nothing more. Any other step with a
budget is in one of two states:

- On a known path, each graph runs under the plan that `paths.py` chose for it, and the evicting
  tape follows only the code between the graphs. That shows whether the step keeps to the path.
- Otherwise the tape follows every kernel, which holds the budget at once. The record of such a
  step makes its path known.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from memsave_fx.capture.dynamo import find_caller
from memsave_fx.capture.sharding import gathered_bytes
from memsave_fx.compat import modes, private
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, Budget, refusal
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.planner.choose import UNSURE, Role
from memsave_fx.planner.online_limit import Learned, OnlineLimit
from memsave_fx.planner.simulate import LOSS_TENSORS
from memsave_fx.runtime import keys, paths
from memsave_fx.runtime.evicting import EvictingTape, Store, is_followed, noting_exposure
from memsave_fx.runtime.module import BoundModule, running_origin
from memsave_fx.runtime.record import Visit
from memsave_fx.runtime.runner import Plans, Runner, records_gradients
from memsave_fx.runtime.state import StepState
from memsave_fx.runtime.undo import Undo, leaves_of
from memsave_fx.trace import probe, saves
from memsave_fx.trace.forecast import Forecasts
from memsave_fx.trace.loss import loss_input_bytes, roots_of

T = TypeVar("T")

running = ContextVar["Scope | None"]("running", default=None)

_MOST_MEASURED = 20_000  # kernels. Torch's profiler takes some 5 KB of the host's memory for each.
_UNSEEN = (
    "cannot hold the budget for {} that backward keeps. They were computed before the step, or on "
    "another thread, as under `nn.DataParallel`. Compute them in the step's own thread, and use "
    "`DistributedDataParallel` for several devices."
)
_RETAINED = (
    "may go over the budget by {} in this step. Backward retains the graph (retain_graph=True or "
    "create_graph=True), so it frees nothing that was kept. Later steps leave room for that."
)
_NO_INDUCTOR = (
    "runs this step without Inductor. No plans for its graphs fit the budget together, so every "
    "kernel is followed, and Inductor's cannot be."
)


class Limits:
    """What a scope asks of the way in that opened it. This one has a budget and nothing else."""

    store: Store | None = None  # for activations

    def __init__(self, state: StepState) -> None:
        self.state = state
        self._waiting: Callable[[], _Waiting | None] = lambda: None

    def options(self, held: int) -> Options:
        """With the budget as it is by now, when the step holds so many bytes."""
        return self.state.options

    def find_room(self) -> bool:
        """Frees what it can of the room that the update takes, and says whether there was any."""
        return False

    def may_undo(self) -> bool:
        return True

    def reworded(self, error: BudgetError) -> BudgetError:
        """A refusal of the budget, in the terms of the limit that the user gave."""
        return error

    def open(self, arguments: object) -> Scope:
        """For one call. It joins the step of an earlier one whose backward has yet to begin."""
        waiting = self._waiting()
        if waiting and waiting.scope.awaits_backward and waiting.thread == threading.get_ident():
            self.state.has_many_calls = True
            return waiting.scope
        return Scope(self, arguments)

    def wait_for(self, scope: Scope) -> _Waiting:
        """Later calls join `scope` for as long as the result is held."""
        self._waiting = weakref.ref(waiting := _Waiting(scope))
        return waiting


class _Waiting:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.thread = threading.get_ident()


class GraphCall(NamedTuple):
    runner_for: Callable[[Options], Runner]
    inputs: Sequence[Any]
    may_be_whole: bool = True  # whether it returns from the model, and no code of that came before
    path: Callable[[], str] = str  # of the module from which the paths in the graph start
    sharded: nn.Module | None = None  # the model, if FSDP shards it


class Scope:
    def __init__(self, limits: Limits, arguments: object) -> None:
        self.state = state = limits.state
        self._limits = limits
        self.options = self._options_at(0)
        self.peak: int | None = None  # once the step is over, if it was measured
        self.limit: int | None = None
        self.latest_module: BoundModule | None = None
        self.awaits_backward = False
        self.on_return = contextlib.ExitStack()  # of the call that is running
        outer = running.get()
        is_step = state.sees_loss and torch.is_grad_enabled()
        self.is_in_step: bool = is_step or bool(outer and outer.is_in_step)
        self._graphs = self._calls = self._calls_reached = self._gathered = 0
        self._whole: Plan | None = None  # while one graph is all of the step
        self._fork: paths.Fork | None = None  # that the step has reached, while its path is known
        self._path: paths.Path | None = None  # once forward is over, if it was known to the end
        self._is_followed: bool | None = None  # whether backward is, once that has begun
        self._is_recorded = True
        self._is_retained = self._may_go_on = False
        self._mark = object()  # of the nodes whose backward is followed, or is not this step's
        self._changes: list[int] | None = None  # of the bytes held, if the step is measured
        self._on_gpu = False
        self.tape = self._new_tape(tensors_in(arguments))

    def _options_at(self, held: int) -> Options:
        options = self._limits.options(held)
        if self.state.is_retained and options.budget:
            return replace(options, budget=replace(options.budget, is_retained=True))
        return options

    def _new_tape(self, arguments: list[Tensor]) -> EvictingTape | None:
        state, budget = self.state, self.options.budget
        if not budget or not (records_gradients() or state.enables_gradients) or is_followed():
            return None
        if not state.sees_loss and private.saved_tensor_hooks() is not None:
            return None  # a checkpoint round the model decides what is kept
        sizes = keys.sizes_of(arguments)
        self._kind = sizes if budget.share is not None else None  # of the paths that it may take
        self._on_gpu = any(tensor.is_cuda for tensor in arguments)
        tape = EvictingTape(
            OnlineLimit(budget, device_of(arguments), state.learned.get(sizes, Learned)),
            state.forecasts.get(probe.situation(), Forecasts),
            _pinning(self.options),
            self._limits.store,
            state.needs_audit,
        )
        self._undo = Undo(tape.ledger)
        return tape

    def _settle(self) -> Options:
        """Call it before each graph. Tracing that one may have taken some of the memory."""
        self.options = self._options_at(self.tape.ledger.held if self.tape else 0)
        if self.tape and self.options.budget:
            self.tape.limit.budget = self.options.budget
        return self.options

    # Forward

    def forward(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Runs one call of the user's code."""
        tape, state = self.tape, self.state
        self.awaits_backward = False
        self._calls += 1
        if tape and not state.sees_loss:  # what made the arguments is no part of the step
            for tensor in tensors_in((args, kwargs)):
                tape.stop_at(tensor.grad_fn, self._mark)
        if state.measures_next:
            state.measures_next = False
            self._changes = []
        token = running.set(self)
        try:
            with self.closed_on_error(), self.on_return as stack:
                if state.sees_loss:
                    stack.enter_context(private.capturing_more())
                if tape:
                    stack.enter_context(tape)
                    stack.enter_context(noting_exposure())
                return self._measured(partial(function, *args, **kwargs))
        finally:
            running.reset(token)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close()
            raise

    def run(self, call: GraphCall) -> Any:
        """Runs one graph of the step."""
        tape = self.tape
        self._graphs += 1
        if self._whole:
            self._whole = None
            self._is_recorded = False  # as its first graph did not run as one of several
        is_untouched = not tape or tape.ledger.held <= SLACK // 2
        is_first = self._graphs == 1 and is_untouched and not self.state.has_many_calls
        if is_first and call.may_be_whole and (found := self.plans_as_whole(call)):
            return self._run_whole(*found, call.inputs)
        options = self._settle()
        if self.state.is_higher_order or (tape and tape.is_higher_order):
            # Swaps and tiles save nothing under gradients of gradients.
            options = replace(options.without_inductor(), enabled=options.enabled & {"recompute"})
        runner, plans = self.plans_for(call, options, Role.FOLLOWED if tape else Role.PART)
        if tape and plans.plans[0].footprint:
            return self._run_part(tape, runner, plans, call)
        return self._run_plan(runner, plans.plans[0], call.inputs)

    def evaluate(self, call: GraphCall) -> Any:
        """Runs a graph without gradients. It is tiled to suit the limit, and never refused."""
        options = self.state.options
        if options.memory is not None:
            options = replace(options, memory=None, budget=Budget(self.state.limit or None))
        runner, plans = self.plans_for(call, options, Role.EVALUATION)
        return self._run_plan(runner, plans.plans[0], call.inputs)

    def plans_for(self, call: GraphCall, options: Options, role: Role) -> tuple[Runner, Plans]:
        with private.no_mode(self.tape):
            runner = call.runner_for(options)
            return runner, runner.plans_for(call.inputs, role, call.path)

    def _run_plan(self, runner: Runner, plan: Plan, inputs: Sequence[Any]) -> Any:
        self.latest_module = runner.module(plan)
        output = runner.run(plan, inputs)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if plan.warning:
            self.state.warn(plan.warning, plan.warning)
        return output

    def plans_as_whole(self, call: GraphCall) -> tuple[Runner, Plans] | None:
        """None if the tape must hold the budget."""
        state = self.state
        role = Role.STEP if state.sees_loss else Role.MODEL
        while not state.is_offloading:
            try:
                runner, plans = self.plans_for(call, self._settle(), role)
                return (runner, plans) if plans.plans[0].footprint or not self.tape else None
            except BudgetError:
                if self._limits.find_room():
                    continue
                if not (self.tape and self._limits.store):
                    raise
                state.is_offloading = True
        return None

    def _run_whole(self, runner: Runner, plans: Plans, inputs: Sequence[Any]) -> Any:
        state = self.state
        self._whole = plan = plans.plans[0]
        self.limit = plan.budget
        state.limit = plan.budget or state.limit
        run = partial(self._run_plan, runner, plan, inputs)
        is_measurable = plan.kernels <= _MOST_MEASURED and state.options.memory is None
        if state.sees_loss and is_measurable and plans.is_exact and self._changes is None:
            self._on_gpu = any(tensor.is_cuda for tensor in tensors_in(inputs[:8]))
            if not state.peaks.get(id(plan), list):
                self._changes = []
                run = partial(self._measured, run)
        if not self.tape or not plan.footprint:
            return run()
        self._undo.is_possible = False
        return self.tape.run_graph(plan.footprint, inputs, run)

    def _run_part(self, tape: EvictingTape, runner: Runner, plans: Plans, call: GraphCall) -> Any:
        plan = plans.plans[0]
        eager = plan.eager
        if call.sharded is not None:
            self._note_sharding(tape, call.sharded, call.inputs)
        with private.no_mode(tape):
            self._fork = self._fork_at(tape, tape.visit(plans))
            # FSDP frees a layer's weights after its forward, so only a plan can replay it.
            is_planned = bool(self._fork) or call.sharded is not None
            if is_planned:
                plan = self._fork.plan if self._fork else plans.choices()[0]
        assert eager and plan.footprint
        tape.limit.note_graph(tape.ledger.held, eager, plan.footprint)
        self._may_go_on = not call.may_be_whole
        if is_planned and plan.footprint.writes_outside:
            self._undo.is_possible = False
        run = partial(self._run_plan, runner, plan, call.inputs)
        return tape.run_graph(plan.footprint if is_planned else None, call.inputs, run)

    def _note_sharding(self, tape: EvictingTape, model: nn.Module, inputs: Sequence[Any]) -> None:
        """FSDP gathers weights by resizing their storages, which no kernel shows."""
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter) and is_plain(tensor):
                tape.ledger.add(tensor, is_external=True)
        if not self._gathered:
            self._undo.note_weights(model.parameters())
        more = max(0, gathered_bytes(model) - self._gathered)
        self._gathered += more
        tape.ledger.add_bytes(more, is_between=True)

    def _fork_at(self, tape: EvictingTape, visit: Visit) -> paths.Fork | None:
        """None once the step has left the known paths."""
        if tape.has_evicted or not self._is_recorded:
            return None
        if visit is tape.record.visits[0]:
            fork = self.state.paths.first(self._kind, visit)
        else:
            fork = paths.within(self._fork and self._fork.next.get(visit.key), visit)
        if fork:
            tape.limit.allow(fork.peak)
        return fork

    def _measured(self, work: Callable[[], T]) -> T:
        """The first step under each plan is measured, unless the user is profiling."""
        if self._changes is None or private.is_profiling():
            self._changes = None
            return work()
        results: list[T] = []
        with modes.no_garbage_collection():  # or whatever it freed would lower the peak
            changes = private.allocations(lambda: results.append(work()), self._on_gpu)
        if self._changes is not None:
            self._changes += changes
        return results.pop()

    # Backward

    @property
    def is_one_graph(self) -> bool:
        return self._whole is not None

    @property
    def is_followed(self) -> bool:
        """Whether the tape follows the backward pass that has begun."""
        return bool(self._is_followed)

    def backward(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        """Runs the backward pass, and ends the step."""
        try:
            if self.tape and loss.grad_fn:
                loss.grad_fn.register_prehook(self._note_pass)
            if tape := self._end_forward([loss.grad_fn]):
                self._follow(tape, [loss.grad_fn])
                with tape:
                    backward(loss)
                self._judge(tape, lambda: True)
            else:
                self._measured(partial(backward, loss))
                self._note_peak()
        finally:
            self._close()

    def leave_backward(self, result: object) -> None:
        """For a caller who runs backward from `result`, perhaps after a loss and further calls."""
        tape = self.tape
        nodes = {tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn}
        if not tape or not nodes:
            self.awaits_backward = self._calls > 1
            if not self.awaits_backward:
                self._close()
            return
        reserve = 0
        if not self.state.sees_loss and not self._whole:
            reserve = LOSS_TENSORS * loss_input_bytes(roots_of(result))
            if (excess := tape.reserve(reserve)) and not tape.has_planned_graphs:
                self.state.warn(UNSURE, UNSURE.format(format_bytes(excess)))
        tape.pause(nodes)
        self.awaits_backward = not self.state.sees_loss
        reserves = [reserve]  # until backward first reaches this call

        @private.never_compiled
        def on_backward(gradients: Sequence[Tensor | None], _: object = None) -> None:
            self._on_backward(gradients, reserves)

        hook = partial(on_backward, _=self._limits.wait_for(self) if self._calls == 1 else None)
        for node in nodes:
            node.register_prehook(hook)

    def _on_backward(self, gradients: Sequence[Tensor | None], reserves: list[int]) -> None:
        """The caller's backward has reached a result. Each node then enters the tape by itself."""
        roots: list[Node | None] = [private.running_node()]
        if not (tape := self._end_forward(roots)):
            self._note_pass(gradients)
            self._close()
            return
        if tape.record.task != private.backward_pass_id():
            private.after_backward(partial(self._end_backward, tape))
        self._note_pass(gradients)
        if reserves:
            self._calls_reached += 1
            tape.reserve(-reserves.pop())
        tape.note_gradients(gradients)

        @private.never_compiled
        def enter(_: object) -> None:
            if self.tape and not is_followed():
                self.tape.__enter__()  # autograd puts the modes back after each node

        for node in self._follow(tape, roots):
            if node.next_functions and node is not roots[0]:  # a leaf's node outlives the step
                node.register_prehook(enter)
        enter(None)

    @private.never_compiled
    def _end_backward(self, tape: EvictingTape) -> None:
        self._is_recorded &= self._calls_reached == self._calls
        try:
            # One of several calls may never get a backward, so none is refused.
            self._judge(tape, lambda: self._calls == 1 and self._undo.covers_backward())
        except BudgetError as error:
            self._close()
            raise self._limits.reworded(error) from None
        if not private.keeps_graph():
            self._close()

    def _end_forward(self, roots: list[Node | None]) -> EvictingTape | None:
        """Returns the tape if it has to follow backward."""
        tape, state = self.tape, self.state
        self.awaits_backward = False
        if not tape or self._is_followed is not None:
            return tape if self._is_followed else None
        last = tape.visit(None)
        if self._whole and last.forward.in_code <= tape.held_by_results + SLACK:
            self._is_followed = False
            return None
        self._is_recorded &= not tape.is_higher_order and not self._whole
        self._whole = None
        with private.no_mode(tape):
            fork = self._fork_at(tape, last)
        self._path = fork.path if fork else None
        self._is_followed = self._path is None
        self.limit = tape.limit.asked or (self._path.peak if self._path else None)
        if self._path:
            return None
        state.is_higher_order |= tape.is_higher_order
        state.needs_audit = True  # unless backward gets through all its checks
        tape.begin_backward()
        is_checked = state.sees_loss and tape.ledger.is_audited and not tape.has_planned_graphs
        if is_checked and (unseen := tape.unseen_bytes(roots)) > SLACK:
            state.warn(_UNSEEN, _UNSEEN.format(format_bytes(unseen)))
        return tape

    def _follow(self, tape: EvictingTape, roots: list[Node | None]) -> list[Node]:
        """Returns the nodes of the step that `roots` lead to, and that no earlier roots did."""
        nodes = list(saves.walk(roots, self._mark))
        tape.roots += roots
        tape.record.note_old_gradients(nodes)
        self._undo.note_weights(leaves_of(nodes))
        return nodes

    @private.never_compiled
    def _note_pass(self, _: object) -> None:
        """Call it as a backward pass reaches the step. Only then does `retain_graph` show."""
        tape, budget = self.tape, self.options.budget
        if not tape or not budget:
            return
        tape.record.task = private.backward_pass_id()
        if not private.keeps_graph():
            return
        self._is_retained = True
        if self._whole and self._whole.footprint:
            peak = self._whole.footprint.retained_peak
        else:
            peak = self._path.retained_peak if self._path else 0
        excess = peak - (self.limit or 0)
        if excess > 0 and budget.is_limit and not budget.is_retained:
            self.state.is_retained = True
            self.state.warn(_RETAINED, _RETAINED.format(format_bytes(excess)))

    def _note_peak(self) -> None:
        """For a backward pass that was not followed."""
        measured = None if self._changes is None else max(accumulate(self._changes), default=0)
        if self._whole:
            known = self.state.peaks.get(id(self._whole), list)
            known += [] if known or measured is None else [measured]
            self.peak = known[0] if known else None
        elif path := self._path:
            self.peak = path.measured_peak = path.measured_peak or measured
            self.state.measures_next = self.peak is None and path.kernels <= _MOST_MEASURED
            self.state.measures_next &= self.state.options.memory is None

    def _judge(self, tape: EvictingTape, may_refuse: Callable[[], bool]) -> None:
        """After a backward pass that was followed: records the path, and refuses or warns."""
        state, limit = self.state, tape.limit
        tape.measure_workspaces()
        limit.remember()
        state.has_foreign_writes |= tape.ledger.has_seen_foreign_write
        state.needs_audit = state.has_foreign_writes
        self.peak = limit.peak
        self.limit = state.limit = limit.asked or limit.minimum
        if self._is_recorded:
            self._record(tape)
        if limit.asked is None or limit.peak <= limit.asked:
            return
        excess = limit.peak - limit.asked
        advice = f"It fits in {limit.minimum} bytes ({format_bytes(limit.minimum)})."
        if self._limits.find_room():
            self._settle()
            if limit.peak <= limit.asked:
                return
            advice = "Later steps have more room, as less is set aside for the update."
        elif tape.has_planned_graphs and not self._gathered:
            advice = "Its first graphs were planned for another path. Later steps allow for both."
        elif self._limits.may_undo() and may_refuse() and self._undo.run():
            shares = {"tensors that are in use, or that cannot be made again": limit.peak}
            raise refusal(limit.asked, limit.minimum, f"in {limit.peak_kernel}", shares)
        state.warn_of_excess(
            excess,
            f"went over the budget by {format_bytes(excess)}, in {limit.peak_kernel}. "
            f"The step's results are right. {advice}",
        )

    def _record(self, tape: EvictingTape) -> None:
        limit, visits = tape.limit, tape.record.visits
        path = paths.Path(
            tape.record.backward_levels(limit.budget.update),
            limit.usable if limit.budget.is_limit else None,
            limit.peak,
            self._is_retained,
            self._may_go_on or self._calls > 1 or bool(visits[-1].code),
            tape.kernels,
            measured_peak=limit.peak if len(visits) == 1 else None,
        )
        self.state.paths.add(self._kind, visits, path)
        is_for_good = not path.is_first_record and not tape.has_planned_graphs
        if is_for_good and len(visits) > 1 and self.options.compiler == "inductor":
            self.state.warn(_NO_INDUCTOR, _NO_INDUCTOR)

    @contextlib.contextmanager
    def updating(self, state: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        """What the block overwrites is gone for good, and its `state` is outside the budget."""
        if not self.tape or not self._is_followed:
            yield
            return
        ledger = self.tape.ledger
        ledger.keeps_copies = False
        try:
            yield
        finally:
            ledger.keeps_copies = True
        for tensor in filter(ledger.is_new, filter(is_plain, state())):
            ledger.add(tensor, is_external=True)

    def _close(self) -> None:
        self.awaits_backward = False
        if self.tape:
            self.tape.close()
            self.tape = None
            del self._undo


def _pinning(options: Options) -> Callable[[], bool] | None:
    """What tells the tape whether the code that is running may not be replayed."""

    def is_excluded() -> bool:
        path = f"{find_caller().path()}.{running_origin(sys._getframe()).module}"
        return options.excludes(path.strip("."))

    if "recompute" not in options.enabled:
        return lambda: True
    return is_excluded if options.exclude else None
