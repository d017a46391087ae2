"""The engine behind every report: it rehearses a whole step on fake tensors, with and without."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from memsave_fx.capture.dynamo import find_caller
from memsave_fx.compat import frames, private
from memsave_fx.devices.speeds import device_of
from memsave_fx.explain import coverage
from memsave_fx.explain.report import KeptStorage, Report, make_report
from memsave_fx.explain.storages import kept_storages
from memsave_fx.ir import source
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import OPAQUE, Graph
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.trace import Node, Storage, Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.pipeline import Planned
from memsave_fx.planner.choose import Goal, Role
from memsave_fx.runtime.graph import CompiledGraph
from memsave_fx.runtime.module import BoundModule, emit, readable
from memsave_fx.runtime.runner import Runner
from memsave_fx.runtime.scope import Scope
from memsave_fx.runtime.state import Limits
from memsave_fx.runtime.trace_filter import TraceFilter
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.observe import call_opaque
from memsave_fx.trace.recorder import BRANCHES, Recorder
from memsave_fx.trace.snapshot import Snapshot

_OUTSIDE = "it is made outside the graphs that Dynamo captured"
_EVICTED = "the step lets go of it as it runs"
_LIGHT = "backward needs at most one bit per element"
_EVICTED_INSIDE = "Of what the graphs keep, the step lets go of {} as it runs."
_IN_PART = "Dynamo captured only part of the model: the rest keeps {}."


class _Run(NamedTuple):
    """Of one graph."""

    planned: Planned
    plan: Plan
    module: BoundModule
    path: str  # of the module from which the paths in the graph start


class _Rehearsal(Recorder):
    """A recorder that is told when a graph runs, and so knows what is made outside them all."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.branch = None
        self.runs: list[_Run] = []
        self._outside: dict[Storage, source.Origin] = {}
        self._evicted: dict[Storage, str | None] = {}  # with any kernel that makes it again

    def run_graph(self, run: _Run, *inputs: Any) -> Any:
        self.runs.append(run)
        self.begin("graph")
        try:
            return run.module.forward(*inputs)
        finally:
            self.begin(None)

    def on_allocation(self, storage: Storage) -> None:
        if self.node is None and storage.born < self.step.forward_end:
            line = source.line_of_stack(sys._getframe(1), Recorder.run.__code__)
            self._outside[storage] = source.Origin(find_caller().path(), line)

    def on_evict(self, tensor: Tensor, kernel: str | None) -> None:
        if (storage := self.storage_of(tensor)) and storage.born < self.step.forward_end:
            self._evicted[storage] = kernel

    def rows_outside(self) -> list[KeptStorage]:
        rows = []
        for s, (path, line) in self._outside.items():
            op = self._evicted.get(s) or ""
            fate = ("recomputed", _EVICTED) if op else ("kept", _OUTSIDE)
            if s in self._evicted and not op:
                fate = "compressed", _LIGHT
            if s in self._evicted or (s.born < self.step.forward_end <= s.freed and s.shape):
                rows.append(
                    KeptStorage(s.nbytes, s.shape, s.dtype, path, str(line or ""), op, *fate)
                )
        return rows

    def notes_on_evictions(self) -> list[str]:
        size = sum(s.nbytes for s in self._evicted if s not in self._outside)
        return [_EVICTED_INSIDE.format(format_bytes(size))] if size else []


class Subject:
    """A call to rehearse, with its loss."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_fn: Callable[[Any], Any],
        guesses: bool = False,
    ) -> None:
        """If it `guesses`, a branch on a value is not taken. Otherwise the rehearsal ends there."""
        self.model = model
        self._branch = False if guesses else None
        self.device = device_of((*tensors_in((args, kwargs)), *Snapshot(model).tensors()))
        self.rehearsal = _Rehearsal(self.device)  # the latest
        self._arguments = args, kwargs
        self._loss_fn = loss_fn
        self._needs_hooks = False  # as when they collect features

    @contextlib.contextmanager
    def _pretending(self) -> Iterator[Any]:
        roots = self.model, self._loss_fn
        host = torch.device("cpu")
        with pretend(roots, self._arguments, hooks=self._needs_hooks, for_meta=host) as fakes:
            yield fakes

    def _rehearse(self, function: Callable[..., Any], fakes: Any, update: int | None) -> Trace:
        self.rehearsal = _Rehearsal(self.device)
        self.rehearsal.update, self.rehearsal.branch = update, self._branch
        return self.rehearsal.run(lambda: self._loss_fn(function(*fakes[0], **fakes[1])))

    def eager(self) -> Trace:
        """The user's hooks fire only if the step cannot do without them."""
        traces = []
        for self._needs_hooks in (False, True):
            with self._pretending() as fakes:
                traces.append(self._rehearse(self.model, fakes, None))
            if not traces[-1].stopped:
                return traces[-1]
        self._needs_hooks = False
        return traces[0]

    def report(
        self,
        lean: contextlib.AbstractContextManager[Callable[..., Any]],
        options: Options,
        turns: int,
        conclude: Callable[[Trace], tuple[list[str], int | None]],
    ) -> Report:
        """On the last of some `turns` of the function that `lean` gives.

        `conclude` takes eager's trace, and gives further notes and the budget in bytes.
        """
        update = options.budget.update if options.budget else None
        with torch.no_grad():
            floor = self.eager()
        with torch.enable_grad():
            eager = self.eager()
            with self._pretending() as fakes, lean as function:
                for _ in range(turns):
                    final = self._rehearse(function, fakes, update)
        notes, budget = conclude(eager)
        rows = self.rehearsal.rows_outside()
        for run in self.rehearsal.runs:
            rows += kept_storages(run.planned, run.plan, run.path)
            notes += run.plan.notes
        modules = dict.fromkeys(run.module for run in self.rehearsal.runs)
        traces = eager, final, floor
        return make_report(traces, rows, dict.fromkeys(notes), budget, modules, self.device)


class _VerboseRunner(Runner):
    def make_plans(
        self, inputs: Sequence[Any], options: Options, goal: Goal, prefix: str
    ) -> list[Plan]:
        planned = self.compile(inputs, options, goal)
        run = _Run(planned, planned.plans[0], self.module(planned.plans[0]), prefix)
        print(readable(run.module), _explain_run(run, inputs, options), sep="\n\n")
        return planned.plans


def make_runner(graph: Graph, options: Options) -> Runner:
    return (_VerboseRunner if options.verbose else Runner)(graph, options)


class _RehearsedRunner(Runner):
    """Keeps the traces, and tells the rehearsal of each run."""

    def __init__(self, subject: Subject, graph: Graph, options: Options) -> None:
        super().__init__(graph, options)
        self._subject = subject
        self._planned: dict[int, Planned] = {}  # by the id of a plan

    def on_failure(self, error: Exception) -> Plan:
        raise error

    def make_plans(
        self, inputs: Sequence[Any], options: Options, goal: Goal, prefix: str
    ) -> list[Plan]:
        planned = self.compile(inputs, options, goal)
        self._planned.update(dict.fromkeys(map(id, planned.plans), planned))
        if options.verbose:
            print(readable(self.module(planned.plans[0])))
        return planned.plans

    def run(self, plan: Plan, inputs: Sequence[Any]) -> Any:
        run = _Run(self._planned[id(plan)], plan, self.module(plan), find_caller().path())
        return self._subject.rehearsal.run_graph(run, *inputs)


def explain_compiled(subject: Subject, limits: Limits) -> Report:
    """Under Dynamo, as through the backend, or as through `step` if the state sees the loss."""
    state = limits.state
    trace_filter = TraceFilter(state)
    gaps = list(coverage.known_gaps(subject.model, state.sees_loss))
    branches = []

    def backend(module: fx.GraphModule, example_inputs: object) -> CompiledGraph:
        branches.append(private.ends_in_branch(module))
        return CompiledGraph(module, partial(_RehearsedRunner, subject))

    def call(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = Scope(limits, (args, kwargs))
        scope.on_evict = subject.rehearsal.on_evict
        result = scope.forward(compiled, args, kwargs)
        scope.leave_backward(result)
        return result

    @contextlib.contextmanager
    def lean() -> Iterator[Callable[..., Any]]:
        with frames.compiled_once(subject.model, backend, trace_filter) as compiled:
            yield partial(call, compiled)

    def conclude(eager: Trace) -> tuple[list[str], int | None]:
        rehearsal, notes = subject.rehearsal, []
        notes += rehearsal.notes_on_evictions()
        outside = sum(row.bytes for row in rehearsal.rows_outside() if row.action == "kept")
        if not state.options.budget:  # which would cover what is not captured too
            if not rehearsal.runs and not branches:
                notes.append(coverage.NO_GRAPH)
            elif outside > 0.05 * rehearsal.step.peak:
                notes.append(_IN_PART.format(format_bytes(outside)))
        if any(branches) or BRANCHES in (eager.stopped or ""):
            notes.append(coverage.BRANCH)
        return [*notes, *gaps, *trace_filter.failures], state.limit

    # In the first step, compiling leaves cycles that hold what the graphs return, and the path is
    # new. If the first record rules plans out, the second step is followed too.
    return subject.report(lean(), state.options, 3 if state.options.budget else 2, conclude)


def explain_graph(
    graph: Graph,
    inputs: Sequence[Any],
    options: Options,
    loss_fn: Callable[[Any], Any],
) -> Report:
    """For a graph that is all of a model, as through `rewrite`."""
    runner = Runner(graph, options)
    goal = Goal(options.budget, runner.device_for(inputs), Role.MODEL)
    planned = runner.compile(inputs, options, goal)
    run = _Run(planned, planned.plans[0], runner.module(planned.plans[0]), "")
    return _explain_run(run, inputs, options, loss_fn)


def _explain_run(
    run: _Run,
    inputs: Sequence[Any],
    options: Options,
    loss_fn: Callable[[Any], Any] = lambda output: output,
) -> Report:
    graph = run.planned.traces[()].graph
    eager = emit(graph, Plan(), options)
    subject = Subject(partial(_forward, eager, graph.model, graph.extras), inputs, {}, loss_fn)
    opaque = [node for node in graph.body.nodes if OPAQUE in node.meta]
    notes = [f"`{source.origin(n).module}` is left whole: it {n.meta[OPAQUE]}." for n in opaque]

    def guarded(name: str, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_opaque(
            subject.rehearsal, Node(name, name, 0), module, forward, args, kwargs, name
        )

    with contextlib.ExitStack() as stack:
        for name in {str(node.target) for node in opaque}:
            module = graph.fetch(name)
            forward = partial(guarded, name, module, module.forward)
            stack.enter_context(private.replacing_forward(module, forward))
        lean = contextlib.nullcontext(lambda *given: subject.rehearsal.run_graph(run, *given))
        return subject.report(lean, options, 1, lambda _: (notes, run.plan.budget))


def _forward(module: BoundModule, model: object, extras: object, /, *inputs: Any) -> Any:
    """`model` and `extras` are named so that their tensors are found, and replaced by fakes."""
    return module.forward(*inputs)
