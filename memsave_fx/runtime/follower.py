"""Holding the budget of a step that may be more than one graph.

Such a step is in one of two states:

- On a known path, each graph runs under the plan that `paths.py` chose for it, and the evicting
  tape follows only the code between the graphs. That shows whether the step keeps to the path.
  If it does so to the end of forward, backward is not followed at all.
- On a new path the tape follows every kernel, which holds the budget at once. The record of that
  step makes the path known. If no plans fit it, later steps are followed too, but for a backward
  pass that `repeat.py` knows to need nothing.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from memsave_fx.capture.dynamo import find_caller
from memsave_fx.capture.sharding import gathered_bytes
from memsave_fx.compat import private
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import SLACK, refusal
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.planner.online_limit import Learned, OnlineLimit
from memsave_fx.runtime import keys, paths
from memsave_fx.runtime.evicting import noting_exposure
from memsave_fx.runtime.ledger import Ledger
from memsave_fx.runtime.module import running_origin
from memsave_fx.runtime.obstacles import marking_hooks
from memsave_fx.runtime.record import Visit
from memsave_fx.runtime.repeat import Repeat, key_of_step
from memsave_fx.runtime.runner import Plans
from memsave_fx.runtime.staged_tape import StagedTape
from memsave_fx.runtime.state import Limits
from memsave_fx.runtime.undo import Undo, leaves_of
from memsave_fx.trace import probe, saves
from memsave_fx.trace.forecast import Forecasts

T = TypeVar("T")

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


class Follower:
    """For one step."""

    def __init__(self, limits: Limits, options: Options, arguments: list[Tensor]) -> None:
        assert options.budget
        state = limits.state
        sizes = keys.sizes_of(arguments)
        learned = state.learned.get(sizes, Learned)
        self.tape = StagedTape(
            OnlineLimit(options.budget, device_of(arguments), learned),
            state.forecasts.get(probe.situation(), Forecasts),
            pinning(options),
            limits.store,
            state.needs_audit,
        )
        self.follows_backward: bool | None = None  # until forward is over
        self.path: paths.Path | None = None  # if forward has kept to a known one to its end
        self.repeat: Repeat | None = None  # if it has not, and another step may repeat it
        self.limits = limits
        self.state = state
        self.undo = Undo(self.tape.ledger)
        self._kind = sizes if options.budget.share is not None else None  # of its paths
        self.whole: Plan | None = None  # while one graph is all of the step
        self._fork: paths.Fork | None = None  # that the step has reached, while its path is known
        self._unrecorded = 0  # the bytes between the graphs that only their plans keep
        self._first_node = private.next_sequence_number()
        self._may_repeat = state.has_plain_backward and not limits.store
        self._walked = object()  # of the nodes whose backward is followed, or is not this step's
        self._hooks = contextlib.ExitStack()
        self._gathered = 0  # the bytes that are counted for FSDP's weights
        self._is_recorded = True  # whether the record will do for planning
        self._is_retained = False
        self._may_go_on = False  # whether the latest graph ended before the model did

    def __del__(self) -> None:
        self.close()  # after a backward pass that retained the graph, failed or never came

    @property
    def is_in_forward(self) -> bool:
        return self.follows_backward is None and not self.tape.is_closed

    @property
    def is_untouched(self) -> bool:
        """Whether the step holds nothing yet, so that one graph could be all of it."""
        return self.tape.ledger.held <= SLACK // 2

    def settle(self) -> Options:
        """The options with the budget as it is by now, which the tape then holds."""
        options = self.limits.options(self.tape.ledger.held)
        assert options.budget
        self.tape.limit.budget = options.budget
        return options

    def close(self) -> None:
        self._hooks.close()
        self.undo.clear()
        self.tape.close()

    # Forward

    @contextlib.contextmanager
    def following(self, arguments: object) -> Iterator[None]:
        """For one call of the user's code."""
        if not self.state.sees_loss:  # what made the arguments is no part of the step
            for tensor in tensors_in(arguments):
                self.tape.stop_at(tensor.grad_fn, self._walked)
        marking = marking_hooks() if self._may_repeat else contextlib.nullcontext()
        with self.tape, noting_exposure(), marking:
            yield

    def run_whole(self, plan: Plan, run: Callable[[], T]) -> T:
        self.whole = plan
        self._is_recorded = False  # if more should follow, this graph has not run as a part
        self.tape.ledger.can_undo = False
        return self.tape.run_graph(plan.footprint, run)

    def run_part(
        self,
        plans: Plans,
        run: Callable[[Plan], T],
        inputs: Sequence[Any],
        sharded: nn.Module | None,
        may_be_whole: bool,
    ) -> T:
        tape, followed = self.tape, plans.plans[0]
        self.whole = None
        self._may_go_on = not may_be_whole
        if sharded is not None:
            self._note_sharding(sharded, inputs)
        with private.no_mode(tape):
            self._fork = self._fork_at(visit := tape.visit(plans))
            if self._fork:
                plan = self._fork.plan
            else:  # FSDP frees a layer's weights after its forward, so only a plan can replay it
                plan = followed if sharded is None else plans.choices()[0]
        assert followed.eager and followed.footprint and plan.footprint
        own = plan.footprint.relative_to(followed.footprint)
        self._unrecorded += own.kept_inside - plan.footprint.kept_inside
        tape.limit.note_graph(tape.ledger.held, followed.eager, plan.footprint)
        footprint = None if plan is followed else plan.footprint
        if footprint and footprint.writes_outside:
            tape.ledger.can_undo = False
        output = tape.run_graph(footprint, partial(run, plan))
        visit.watch_gradients(tensors_in(output))
        return output

    def _note_sharding(self, model: nn.Module, inputs: Sequence[Any]) -> None:
        """FSDP gathers weights by resizing their storages, which no kernel shows."""
        ledger = self.tape.ledger
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter) and is_plain(tensor):
                ledger.add(tensor, is_external=True)
        if not self._gathered:
            self.undo.note_weights(model.parameters())
        more = max(0, gathered_bytes(model) - self._gathered)
        self._gathered += more
        ledger.add_bytes(more, is_between=True)

    def _fork_at(self, visit: Visit) -> paths.Fork | None:
        """None once the step has left the known paths."""
        tape = self.tape
        if tape.has_evicted or not self._is_recorded or self.state.is_higher_order:
            return None
        if visit is tape.record.visits[0]:
            fork = self.state.paths.first(self._kind, visit)
        else:
            fork = paths.within(
                self._fork and self._fork.next.get(visit.key), visit, self._unrecorded
            )
        if fork:
            tape.limit.allow(fork.peak)
        return fork

    def end_forward(self, root: Node | None) -> bool:
        """Says whether backward has to be followed."""
        tape, state = self.tape, self.state
        if self.follows_backward is not None:
            return self.follows_backward
        last = tape.visit(None)
        if self.whole and last.forward.in_code <= tape.held_by_results + SLACK:
            self.follows_backward = False
            assert self.whole.footprint and self.whole.eager
            state.summary.note_peaks(self.whole.footprint.own_peak, self.whole.eager.own_peak)
            return False
        self.whole = None
        state.is_higher_order |= tape.is_higher_order
        with private.no_mode(tape):
            fork = self._fork_at(last)
        self.path = fork.path if fork else None
        self.follows_backward = self.path is None
        if self.path:
            state.limit = tape.limit.asked or self.path.peak
            state.summary.note_peaks(self.path.peak, tape.limit.eager)
            return False
        state.needs_audit = True  # unless backward gets through all its checks
        tape.begin_backward()
        is_checked = state.sees_loss and tape.ledger.is_audited and not tape.has_planned_graphs
        if is_checked and (unseen := tape.unseen_bytes([root])) > SLACK:
            state.warn(_UNSEEN, _UNSEEN.format(format_bytes(unseen)))
        return True

    # A backward pass that the step runs itself

    def begin_backward(self, loss: Tensor) -> bool:
        """Says whether it has to be followed."""
        if loss.grad_fn:
            loss.grad_fn.register_prehook(self.note_pass)
        if not self.end_forward(loss.grad_fn):
            return False
        self.tape.roots.append(loss.grad_fn)
        if self._may_repeat and self._repeats(loss.grad_fn):
            self.follows_backward = False
            return False
        self.add_nodes(loss.grad_fn)
        return True

    def _repeats(self, root: Node | None) -> bool:
        """Evicts ahead as earlier such steps suggest, and says whether that will do."""
        tape, state = self.tape, self.state
        if not (key := key_of_step(tape, root, self._first_node)):
            return False
        self.repeat = repeat = state.repeats.get(key, Repeat)
        tape.evict_ahead(repeat.evict_ahead)
        if not (repeat.peak and repeat.covers(tape)):
            return False
        state.needs_audit = False
        state.limit = tape.limit.asked or state.limit
        state.summary.note_peaks(repeat.peak, tape.limit.eager)
        return True

    def follow_backward(self, backward: Callable[[], object]) -> int:
        """Returns the peak of the step."""
        with self.tape:
            backward()
        self.judge(is_in_order=True, may_refuse=lambda: True)
        return self.tape.limit.peak

    @contextlib.contextmanager
    def updating(self, state: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        """What the block overwrites is gone for good, and its `state` is outside the budget."""
        ledger = self.tape.ledger
        ledger.keeps_copies = False
        try:
            yield
        finally:
            ledger.keeps_copies = True
        for tensor in filter(ledger.is_new, filter(is_plain, state())):
            ledger.add(tensor, is_external=True)

    # Any backward pass

    def owns(self, node: Node) -> bool:
        """Whether `node` is not one that made an argument, which is no part of the step."""
        return self._walked not in node.metadata  # type: ignore[operator]

    def add_nodes(self, root: Node | None) -> list[Node]:
        """Returns the nodes of the step that `root` leads to, and that no earlier root did."""
        if root is not None:  # a result of one call may be an argument of the next
            root.metadata.pop(self._walked, None)  # type: ignore[attr-defined]
        nodes = list(saves.walk([root], self._walked))
        self.tape.record.note_old_gradients(nodes)
        self.undo.note_weights(leaves_of(nodes))
        for leaf in leaves_of(nodes) if self.tape.limit.budget.is_split else ():
            edge = torch.autograd.graph.get_gradient_edge(leaf).node
            self._hooks.enter_context(
                edge.register_hook(partial(_set_aside, self.tape.ledger, leaf))
            )
        return nodes

    @private.never_compiled
    def note_pass(self, _: object = None) -> None:
        """Call it as a backward pass reaches the step. Only then does `retain_graph` show."""
        state, budget = self.state, self.tape.limit.budget
        self.tape.record.task = private.backward_pass_id()
        if not private.keeps_graph():
            return
        self._is_retained = True
        state.is_higher_order |= torch.is_grad_enabled() and not self.whole
        planned = self.whole.footprint if self.whole else self.path
        excess = planned.retained_peak - (state.limit or 0) if planned else 0
        if excess > 0 and budget.is_limit and not budget.is_retained:
            state.is_retained = True
            state.warn(_RETAINED, _RETAINED.format(format_bytes(excess)))

    def judge(self, is_in_order: bool, may_refuse: Callable[[], bool]) -> None:
        """After a backward pass that was followed: records the path, and refuses or warns."""
        state, tape, limit = self.state, self.tape, self.tape.limit
        tape.measure_workspaces()
        limit.remember()
        state.has_foreign_writes |= tape.ledger.has_seen_foreign_write
        state.needs_audit = state.has_foreign_writes
        state.limit = limit.asked or limit.minimum
        state.summary.note_peaks(limit.peak, limit.eager)
        if self._is_recorded and is_in_order and not state.is_higher_order:
            self._record_path()
        if limit.asked is None or limit.peak <= limit.asked:
            if self.repeat:
                self.repeat.learn(tape)
            return
        if not limit.budget.is_strict:
            if not self.limits.find_room():
                self.limits.warn_of_shortfall(BudgetError("", limit.minimum))
            return
        excess = limit.peak - limit.asked
        advice = f"It fits in {limit.minimum} bytes ({format_bytes(limit.minimum)})."
        if self.limits.find_room():
            self.settle()
            if limit.peak <= limit.asked:
                return
            advice = "Later steps have more room, as less is set aside for the update."
        elif tape.has_planned_graphs and not self._gathered:
            advice = "Its first graphs were planned for another path. Later steps allow for both."
        elif self.limits.may_undo() and may_refuse() and self.undo.run():
            shares = {"tensors that are in use, or that cannot be made again": limit.peak}
            raise refusal(limit.asked, limit.minimum, f"in {limit.peak_kernel}", shares)
        state.warn_of_excess(
            excess,
            f"went over the budget by {format_bytes(excess)}, in {limit.peak_kernel}. "
            f"The step's results are right. {advice}",
        )

    def _record_path(self) -> None:
        tape, limit, visits = self.tape, self.tape.limit, self.tape.record.visits
        path = paths.Path(
            backward=tape.record.backward_levels(limit.budget.update),
            limit=limit.usable if limit.budget.is_limit else None,
            followed_peak=limit.peak,
            is_retained=self._is_retained,
            may_go_on=self._may_go_on or self.state.has_many_calls,
            kernels=tape.kernels,
            measured_peak=limit.peak if len(visits) == 1 else None,
        )
        self.state.paths.add(self._kind, visits, path)
        is_for_good = not path.is_first_record and not tape.has_planned_graphs
        if is_for_good and len(visits) > 1 and self.state.options.compiler == "inductor":
            self.state.warn(_NO_INDUCTOR, _NO_INDUCTOR)


@private.never_compiled
def _set_aside(ledger: Ledger, weight: Tensor, *_: object) -> None:
    """Takes the gradient of `weight` out of the budget."""
    if weight.grad is not None and is_plain(weight.grad) and ledger.is_new(weight.grad):
        ledger.add(weight.grad, is_external=True)


def pinning(options: Options) -> Callable[[], bool] | None:
    """What tells the tape whether the code that is running may not be replayed."""

    def is_excluded() -> bool:
        path = f"{find_caller().path()}.{running_origin(sys._getframe()).module}"
        return options.excludes(path.strip("."))

    if "recompute" not in options.enabled:
        return lambda: True
    return is_excluded if options.exclude else None
