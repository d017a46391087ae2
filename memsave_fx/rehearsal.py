"""Explaining a whole step through the backend, graph breaks and all, on fake tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.analysis.fake import pretend
from memsave_fx.analysis.recorder import BRANCHES, Recorder
from memsave_fx.backend import Fragment
from memsave_fx.compat import private
from memsave_fx.frontend import coverage
from memsave_fx.frontend.dynamo import Caller, find_caller
from memsave_fx.ir import source
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.trace import Step, Storage
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.pipeline import Program
from memsave_fx.report import KeptStorage, Report, make_report
from memsave_fx.report.storages import kept_storages
from memsave_fx.runner import Runner
from memsave_fx.runtime.scope import Account

_OUTSIDE = "it is made outside the graphs that Dynamo captured"


class _Rehearsal(Recorder):
    """A recorder that is told when a graph runs, and so knows what is made outside them all."""

    def __init__(self) -> None:
        super().__init__()
        self.branch = None
        self.programs: list[tuple[Program, str]] = []
        self._outside: dict[Storage, source.Origin] = {}

    def track(self, tensor: Tensor) -> Storage:
        storage = super().track(tensor)
        if self.node is None and storage.born < self.step.forward_end:
            line = source.line_of_stack(sys._getframe(1), Recorder.run.__code__)
            self._outside[storage] = source.Origin(find_caller().path(), line)
        return storage

    def rows_outside(self) -> list[KeptStorage]:
        return [
            KeptStorage(s.nbytes, s.shape, s.dtype, path, str(line or ""), "", "kept", _OUTSIDE)
            for s, (path, line) in self._outside.items()
            if s.born < self.step.forward_end <= s.freed and s.shape
        ]


class _Stage:
    """The backend, with an account of its own, reporting to a rehearsal."""

    def __init__(self, options: Options) -> None:
        self.options, self.rehearsal = options, _Rehearsal()
        self.account: Account | None = None
        self.has_branch = False

    def backend(self, module: fx.GraphModule, example_inputs: Any) -> Fragment:
        self.has_branch |= private.ends_in_branch(module)
        return _StagedFragment(module, self)


class _StagedFragment(Fragment):
    def __init__(self, module: fx.GraphModule, stage: _Stage) -> None:
        super().__init__(module, stage.options)
        self._stage = stage

    def run(self, runner: Runner, program: Program, inputs: Sequence[Any], caller: Caller) -> Any:
        rehearsal = self._stage.rehearsal
        rehearsal.programs.append((program, caller.path()))
        rehearsal.begin("graph")
        try:
            return program.module.forward(*inputs)
        finally:
            rehearsal.begin(None)

    def account(self, compiled: Any, budget: Budget) -> Account:
        self._stage.account = self._stage.account or Account(budget)
        return self._stage.account


def rehearse_eager(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    loss_fn: Callable[[Any], Any],
) -> tuple[Step, bool]:
    """Eager's step, and whether it needs its hooks, as when they collect features."""

    def rehearse(hooks: bool) -> Step:
        with pretend((model, loss_fn), (args, kwargs), hooks=hooks) as fakes:
            return _Rehearsal().run(lambda: loss_fn(model(*fakes[0], **fakes[1])))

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
) -> Report:
    eager, hooks = rehearse_eager(model, args, kwargs, loss_fn)
    with torch.no_grad():
        floor, _ = rehearse_eager(model, args, kwargs, loss_fn)

    stage, limits_hit = _Stage(options), private.recompile_limits_hit()
    gaps = list(coverage.known_gaps(model))
    with (
        pretend((model, loss_fn), (args, kwargs), hooks=hooks) as fakes,
        private.compiled_once(model, stage.backend) as compiled,
    ):
        stage.rehearsal.run(lambda: loss_fn(compiled(*fakes[0], **fakes[1])))
        # With graph breaks the first step is not typical: Dynamo holds what passes between the
        # graphs while it compiles them, and the plan for a budget is not made yet.
        if stage.account or len(stage.rehearsal.programs) > 1:
            stage.rehearsal = _Rehearsal()
            stage.rehearsal.run(lambda: loss_fn(compiled(*fakes[0], **fakes[1])))

    lean = stage.rehearsal
    rows = [
        row for program, path in lean.programs for row in kept_storages(program.decisions, path)
    ]
    budget = next((program.decisions.budget for program, _ in lean.programs), None)
    outside, notes = lean.rows_outside(), [] if lean.programs else [coverage.NO_GRAPH]
    if lean.programs and (size := sum(row.bytes for row in outside)) > 0.05 * lean.step.peak:
        notes.append(
            f"Dynamo captured only part of the model: the rest keeps {format_bytes(size)}."
        )
    notes += [coverage.BRANCH] * (stage.has_branch or BRANCHES in (eager.stopped or ""))
    notes += [coverage.RECOMPILES] * (private.recompile_limits_hit() > limits_hit)
    notes += (note for program, _ in lean.programs for note in program.decisions.notes)
    notes = list(dict.fromkeys((*notes, *gaps)))
    graphs = dict.fromkeys(program.module for program, _ in lean.programs)
    return make_report(eager, lean.step, floor, rows + outside, notes, budget, graphs)
