"""Explaining a whole step through the backend, graph breaks and all, on fake tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.capture.dynamo import Caller, find_caller
from memsave_fx.compat import frames, private
from memsave_fx.devices.speeds import device_of
from memsave_fx.explain import coverage
from memsave_fx.explain.report import KeptStorage, Report, make_report
from memsave_fx.explain.storages import kept_storages
from memsave_fx.ir import source
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.trace import Storage, Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.runtime.module import BoundModule
from memsave_fx.runtime.runner import Plans, Runner
from memsave_fx.runtime.scope import SharedBudget
from memsave_fx.runtime.step_scope import StepScope, StepState
from memsave_fx.runtime.trace_filter import TraceFilter
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.recorder import BRANCHES, Recorder
from memsave_fx.trace.snapshot import Snapshot
from memsave_fx.ways.backend import CompiledGraph

_OUTSIDE = "it is made outside the graphs that Dynamo captured"
_EVICTED = "the step lets go of it when the budget runs short"
_EVICTED_INSIDE = "Of what the graphs keep, {size} is recomputed as the budget runs short."


class _Rehearsal(Recorder):
    """A recorder that is told when a graph runs, and so knows what is made outside them all."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.branch = None
        self.runs: list[tuple[Plans, Plan, BoundModule, str]] = []  # each with its module's path
        self._outside: dict[Storage, source.Origin] = {}
        self._evicted: dict[Storage, str] = {}  # with the kernel that makes it again

    def on_allocation(self, storage: Storage) -> None:
        if self.node is None and storage.born < self.step.forward_end:
            line = source.line_of_stack(sys._getframe(1), Recorder.run.__code__)
            self._outside[storage] = source.Origin(find_caller().path(), line)

    def on_evict(self, tensor: Tensor, kernel: str) -> None:
        if (storage := self.storage_of(tensor)) and storage.born < self.step.forward_end:
            self._evicted[storage] = kernel

    def rows_outside(self) -> list[KeptStorage]:
        rows, end = [], self.step.forward_end
        for s, (path, line) in self._outside.items():
            op = self._evicted.get(s, "")
            fate = ("recomputed", _EVICTED) if op else ("kept", _OUTSIDE)
            if op or (s.born < end <= s.freed and s.shape):
                rows.append(
                    KeptStorage(s.nbytes, s.shape, s.dtype, path, str(line or ""), op, *fate)
                )
        return rows

    def notes_on_evictions(self) -> list[str]:
        size = sum(s.nbytes for s in self._evicted if s not in self._outside)
        return [_EVICTED_INSIDE.format(size=format_bytes(size))] if size else []


class _Stage:
    """The backend, with a shared budget of its own, reporting to a rehearsal."""

    def __init__(self, options: Options, device: Device) -> None:
        self.options, self.device, self.rehearsal = options, device, _Rehearsal(device)
        self.shared: SharedBudget | None = None
        self.has_branch = False

    def backend(self, module: fx.GraphModule, example_inputs: Any) -> CompiledGraph:
        self.has_branch |= private.ends_in_branch(module)
        return _StagedGraph(module, self)


class _StagedGraph(CompiledGraph):
    def __init__(self, module: fx.GraphModule, stage: _Stage) -> None:
        super().__init__(module, stage.options)
        self._stage = stage

    def run(
        self, runner: Runner, plans: Plans, inputs: Sequence[Any], caller: Caller, plan: Plan
    ) -> Any:
        rehearsal, module = self._stage.rehearsal, runner.module(plan)
        rehearsal.runs.append((plans, plan, module, caller.path()))
        rehearsal.begin("graph")
        try:
            return module.forward(*inputs)
        finally:
            rehearsal.begin(None)

    def shared_budget(self, caller: Caller) -> SharedBudget:
        self._stage.shared = self._stage.shared or SharedBudget(self.options.budget or Budget())
        return self._stage.shared

    def make_runner(self, options: Options) -> Runner:
        return Runner(self.graph, options, explains=True, device=self._stage.device)


def _device_of(model: Any, args: Any, kwargs: Any) -> Device:
    return device_of((*tensors_in((args, kwargs)), *Snapshot(model).tensors()))


def rehearse_eager(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    loss_fn: Callable[[Any], Any],
    device: Device | None = None,
) -> tuple[Trace, bool]:
    """Eager's trace, and whether it needs its hooks, as when they collect features."""

    def rehearse(hooks: bool) -> Trace:
        recorder = _Rehearsal(device or _device_of(model, args, kwargs))
        with pretend((model, loss_fn), (args, kwargs), hooks=hooks) as fakes:
            return recorder.run(lambda: loss_fn(model(*fakes[0], **fakes[1])))

    silent = rehearse(False)
    if silent.stopped and not (hooked := rehearse(True)).stopped:
        return hooked, True
    return silent, False


def explain_compiled(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    loss_fn: Callable[[Any], Any],
    options: Options,
    device: Device | None,
    experience: StepState | None = None,
) -> Report:
    """With an `experience`, `model` is the function of a `step`."""
    is_step = experience is not None
    device = device or _device_of(model, args, kwargs)
    eager, hooks = rehearse_eager(model, args, kwargs, loss_fn, device)
    with torch.no_grad():
        floor, _ = rehearse_eager(model, args, kwargs, loss_fn, device)

    stage, limits_hit = _Stage(options, device), private.recompile_limits_hit()
    gaps = list(coverage.known_gaps(model, is_step))
    gate = TraceFilter(options)
    scope: StepScope | None = None

    def forward() -> Any:
        nonlocal scope
        if experience is None:
            return loss_fn(compiled(*fakes[0], **fakes[1]))
        scope = StepScope(experience, fakes)
        if scope.tape:
            scope.tape.on_evict = stage.rehearsal.on_evict
        with scope.forward():
            loss = loss_fn(compiled(*fakes[0], **fakes[1]))
        scope.leave_backward(loss)
        return loss

    with (
        pretend((model, loss_fn), (args, kwargs), hooks=hooks) as fakes,
        frames.compiled_once(model, stage.backend, gate) as compiled,
    ):
        stage.rehearsal.run(forward)
        # The first step is not typical: compiling leaves cycles that hold what the graphs return,
        # and the budget is not shared out yet.
        stage.rehearsal = _Rehearsal(device)
        stage.rehearsal.update = options.budget.update if options.budget else None
        stage.rehearsal.run(forward)

    lean, rows = stage.rehearsal, list[KeptStorage]()
    outside, notes = lean.rows_outside(), [] if lean.runs else [coverage.NO_GRAPH]
    if is_step and options.budget:  # which covers what is not captured too
        notes = lean.notes_on_evictions()
    elif lean.runs and (size := sum(row.bytes for row in outside)) > 0.05 * lean.step.peak:
        notes.append(
            f"Dynamo captured only part of the model: the rest keeps {format_bytes(size)}."
        )
    notes += [coverage.BRANCH] * (stage.has_branch or BRANCHES in (eager.stopped or ""))
    notes += [coverage.RECOMPILES] * (private.recompile_limits_hit() > limits_hit)
    budget = (stage.shared and stage.shared.limit) or (scope.limit if scope else None)
    for plans, plan, _, path in lean.runs:
        assert plans.planned
        rows += kept_storages(plans.planned, plan, path)
        notes, budget = [*notes, *plan.notes], budget or plan.budget
    modules = dict.fromkeys(module for _, _, module, _ in lean.runs)
    traces, notes = (eager, lean.step, floor), [*dict.fromkeys((*notes, *gaps, *gate.failures))]
    return make_report(traces, rows + outside, notes, budget, modules, device)
