"""One call of a function that is a whole step, from its first kernel to the end of its backward.

If Dynamo makes one graph of it, that graph is planned like any other, and nothing more is needed.
Otherwise a budget is held by the evicting tape, which sees inside the graphs and between them.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from memsave_fx.capture.dynamo import find_caller
from memsave_fx.compat import modes, private
from memsave_fx.devices.speeds import device_of
from memsave_fx.ir.budget import SLACK, refusal
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.options import Options
from memsave_fx.planner.online_limit import Learned, OnlineLimit
from memsave_fx.runtime import keys
from memsave_fx.runtime.evicting import EvictingTape, noting_exposure
from memsave_fx.runtime.module import running_origin
from memsave_fx.trace import probe, saves
from memsave_fx.trace.forecast import Forecasts, settle

running = ContextVar["StepScope | None"]("running", default=None)
_MOST_MEASURED = 20_000  # kernels. Torch's profiler takes some 5 KB of the host's memory for each.
_UNSEEN = (
    "cannot hold the budget for {} that backward keeps. They were computed before the step, or on "
    "another thread, as under `nn.DataParallel`. Compute them in the step's own thread, and use "
    "`DistributedDataParallel` for several devices."
)


class StepState:
    """What the calls of one function have in common."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.forecasts, self.learned = LRU[Forecasts](4), LRU[Learned](256)
        self.peaks = LRU[list[int]](64)  # by plan: nothing, or its measured peak
        self.is_higher_order = False
        self.shelf = OffloadStore(options.offload) if options.offload else None
        self.is_spilling = False  # whether no plan fits, so that the tape must offload
        self.has_foreign_writes = False  # whether an audit has seen a write that passed no kernel
        self.needs_audit = True  # until a whole step has shown none
        self.most_excess = 0  # over the budget. Each new high is told.
        self._warned: set[Hashable] = set()

    def warn(self, kind: Hashable, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"memsave {message}", stacklevel=2)


class StepScope:
    def __init__(
        self,
        experience: StepState,
        arguments: Any,
        options_for: Callable[[int], Options] | None = None,
    ) -> None:
        """`options_for` takes the bytes that the step holds, and gives its budget by then."""
        self.experience, self._options_for = experience, options_for
        self.options = options_for(0) if options_for else experience.options
        # Frees what it can of the room that the update takes, and says whether there was any.
        self.find_room: Callable[[], bool] = lambda: False
        self.may_undo: Callable[[], bool] = lambda: True
        self.tape: EvictingTape | None = None
        self.peak: int | None = None  # once the step is over, if it was measured
        self.limit: int | None = None
        self._graphs_spare, self._changes = 0, list[int]()
        self._is_planned = self._on_gpu = False
        self._peak_of_plan: list[int] | None = None
        if budget := self.options.budget:
            gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            self._stream = torch.get_rng_state(), gpus
            tensors = tensors_in(arguments)
            learned = experience.learned.get(keys.sizes_of(tensors), Learned)
            has_fitted = learned.eager and 2 * learned.eager < (budget.nbytes or 0)
            if has_fitted and experience.options.memory is not None:
                return  # with room to spare, so its kernels need not be followed
            self.tape = EvictingTape(
                OnlineLimit(budget, device_of(tensors), learned),
                experience.forecasts.get(probe.situation(), Forecasts),
                self._pinning(),
                experience.shelf,
                experience.needs_audit,
            )

    def settle(self) -> Options:
        """Call it before each graph. Tracing that one may have taken some of the memory."""
        if self._options_for:
            self.options = self._options_for(self.tape.ledger.held if self.tape else 0)
            if self.tape and self.options.budget:
                self.tape.allowance.budget = self.options.budget
        return self.options

    def make_way(self) -> bool:
        """After a plan was refused, before anything has run. Says whether another try may fit."""
        experience = self.experience
        if self.find_room():
            return True
        was_spilling, experience.is_spilling = experience.is_spilling, bool(experience.shelf)
        return experience.is_spilling and not was_spilling

    @contextlib.contextmanager
    def updating(self, state: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        """What the block overwrites is gone for good, and its `state` is outside the budget."""
        if self.tape is None:
            yield
            return
        ledger, self.tape.ledger.keeps_copies = self.tape.ledger, False
        try:
            yield
        finally:
            ledger.keeps_copies = True
        for tensor in filter(ledger.is_new, filter(is_plain, state())):
            ledger.add(tensor, is_external=True)

    @property
    def is_one_graph(self) -> bool:
        return self._is_planned

    def _pinning(self) -> Callable[[], bool] | None:
        options = self.options

        def is_excluded() -> bool:
            path = f"{find_caller().path()}.{running_origin(sys._getframe()).module}"
            return options.excludes(path.strip("."))

        if "recompute" not in options.enabled:
            return lambda: True
        return is_excluded if options.exclude else None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        token = running.set(self)
        try:
            with (
                self.closed_on_error(),
                private.capturing_more(),
                self.tape or contextlib.nullcontext(),
                noting_exposure() if self.tape else contextlib.nullcontext(),
            ):
                yield
        finally:
            running.reset(token)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close()
            raise

    @property
    def is_untouched(self) -> bool:
        """Whether the step holds nothing yet, so that one graph could be all of it."""
        return self.tape is None or self.tape.ledger.held <= SLACK // 2

    @property
    def is_higher_order(self) -> bool:
        """Whether the step takes gradients of gradients. Swaps and tiles then save nothing."""
        return self.experience.is_higher_order or bool(self.tape and self.tape.is_higher_order)

    def run_whole(self, plan: Plan, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
        """Runs the graph that is the whole step. Its plan holds the budget."""
        self._is_planned, self.limit = True, plan.budget
        is_short = not plan.span and plan.kernels <= _MOST_MEASURED
        is_measured = is_short and self.experience.options.memory is None
        self._peak_of_plan = self.experience.peaks.get(id(plan), list) if is_measured else None
        self._on_gpu = any(tensor.is_cuda for tensor in tensors_in(inputs[:8]))
        with private.no_mode(self.tape):
            return self._measured(run)

    def _measured(self, work: Callable[[], Any]) -> Any:
        """The first step under each plan is measured, unless the user is profiling."""
        if self._peak_of_plan is None or self._peak_of_plan or private.is_profiling():
            self._peak_of_plan = self._peak_of_plan or None
            return work()
        results: list[Any] = []
        with modes.no_garbage_collection():  # or whatever it freed would lower the peak
            self._changes += private.allocations(lambda: results.append(work()), self._on_gpu)
        return results.pop()

    def add_part(self, plan: Plan) -> None:
        """Call it before one of several graphs. The tape may evict what that saves."""
        self._is_planned = False
        if self.tape and plan.eager and plan.footprint:
            allowance = self.tape.allowance
            before = self.tape.ledger.held + allowance.spared
            allowance.eager = max(allowance.eager, before + plan.eager.own_peak)
            spared = max(0, plan.eager.kept - plan.footprint.kept)
            allowance.spared += spared
            self._graphs_spare += spared

    def backward(self, loss: Tensor, backward: Callable[[Tensor], Any]) -> None:
        try:
            if (tape := self._end_forward(loss)) is None:
                self._measured(partial(backward, loss))
                if self._peak_of_plan is not None:
                    self._peak_of_plan[:] = self._peak_of_plan or [
                        max(accumulate(self._changes), default=0)
                    ]
                    self.peak = self._peak_of_plan[0]
                return
            with tape:
                backward(loss)
            self._judge(tape, partial(self._undo, tape, loss))
        finally:
            self._close()

    def leave_backward(self, loss: Tensor | None) -> None:
        """For a caller who runs backward. Each node then enters the tape for its own kernels."""
        if loss is None or (tape := self._end_forward(loss)) is None or loss.grad_fn is None:
            self._close()
            return
        tape.take_over_saves()
        tape.watch_values()
        passes: set[int] = set()

        @private.never_compiled
        def enter(_: Any) -> None:
            if (task := private.backward_pass_id()) not in passes:
                passes.add(task)
                private.after_backward(finish)
            tape.__enter__()  # autograd puts the modes back after each node

        @private.never_compiled
        def finish() -> None:
            self._judge(tape, lambda: False)
            if not private.keeps_graph():
                self._close()

        for node in saves.walk([loss.grad_fn]):
            if node.next_functions:  # the node of a leaf outlives the step
                node.register_prehook(enter)

    def _end_forward(self, loss: Tensor) -> EvictingTape | None:
        if self._is_planned or (tape := self.tape) is None:
            return None
        self.experience.is_higher_order |= tape.is_higher_order
        self.experience.needs_audit = True  # unless backward gets through all its checks
        tape.is_forward, tape.roots = False, [loss.grad_fn, *tape.roots]
        tape.allowance.spared -= self._graphs_spare
        if tape.ledger.is_audited and (unseen := tape.unseen_bytes(loss)) > SLACK:
            self.experience.warn("unseen", _UNSEEN.format(format_bytes(unseen)))
        return tape

    def _judge(self, tape: EvictingTape, undo: Callable[[], bool]) -> None:
        """Only now is there room to measure the workspace of the kernels that were new."""
        allowance, held = tape.allowance, tape.ledger.held
        # Probes take time, so only for those that could have set the peak, with a wide margin.
        doubted = [
            f for f, at in tape.doubted.items() if at + 2 * (f.need + f.doubt) > allowance.peak
        ]
        settle(doubted, max(1, allowance.limit - held))
        for forecast in doubted:
            allowance.note(tape.doubted[forecast] + forecast.need, forecast.kernel.name)
        allowance.remember()
        self.experience.has_foreign_writes |= tape.ledger.has_seen_foreign_write
        self.experience.needs_audit = self.experience.has_foreign_writes
        self.peak, self.limit = allowance.peak, allowance.asked or allowance.minimum
        if allowance.asked is None or allowance.peak <= allowance.asked:
            return
        excess = allowance.peak - allowance.asked
        advice = f"It fits in {allowance.minimum} bytes ({format_bytes(allowance.minimum)})."
        if self.find_room():
            self.settle()
            advice = "Later steps have more room, as less is set aside for the update."
            if allowance.peak <= allowance.asked:
                return
        elif undo():
            shares = {"tensors that are in use, or that cannot be made again": allowance.peak}
            raise refusal(allowance.asked, allowance.minimum, f"in {allowance.peak_kernel}", shares)
        self.experience.most_excess = max(excess, self.experience.most_excess)
        self.experience.warn(
            ("over", self.experience.most_excess),
            f"went over the budget by {format_bytes(excess)}, in {allowance.peak_kernel}. "
            f"The step's results are right. {advice}",
        )

    def _undo(self, tape: EvictingTape, loss: Tensor) -> bool:
        with torch.no_grad():
            if not self.may_undo() or not tape.ledger.undo():
                return False
        for node in saves.walk([loss.grad_fn]):
            grad = node.variable.grad if hasattr(node, "variable") else None
            if grad is not None and (grad.is_sparse or tape.ledger.is_new(grad)):
                node.variable.grad = None
        torch.set_rng_state(self._stream[0])
        torch.cuda.set_rng_state_all(self._stream[1])
        return True

    def _close(self) -> None:
        if self.tape:
            self.tape.roots.clear()
            self.tape.ledger.close()
