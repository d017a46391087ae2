"""Explaining a whole step through the backend, graph breaks and all, on fake tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx import _torch, source
from memsave_fx.analysis.fake import pretend
from memsave_fx.analysis.recorder import Recorder
from memsave_fx.backend import Fragment
from memsave_fx.capture.dynamo import find_caller
from memsave_fx.options import Options
from memsave_fx.plan.step import Step, Storage
from memsave_fx.report import KeptStorage, Report
from memsave_fx.report.storages import kept_storages, largest_first

_OUTSIDE = "it is made outside the graphs that Dynamo captured"


class _Rehearsal(Recorder):
    """A recorder that is also a backend, and so knows what is made outside every graph."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.branch = None
        self.rows: list[KeptStorage] = []
        self.graphs = 0
        self._options = options
        self._outside: dict[Storage, source.Origin] = {}

    def backend(self, module: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        fragment = Fragment(module, self._options)

        def run(*inputs: Any) -> Any:
            _, program = fragment.plan(inputs)
            self.graphs += 1
            self.rows += kept_storages(program.decisions, find_caller().path())
            self.begin("graph")
            try:
                return program.module.forward(*inputs)
            finally:
                self.begin(None)

        return run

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


def explain_compiled(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    loss_fn: Callable[[Any], Any],
    options: Options,
) -> Report:
    def rehearse(hooks: bool, compiled: bool = False) -> _Rehearsal:
        rehearsal = _Rehearsal(options)
        with contextlib.ExitStack() as stack:
            fakes = stack.enter_context(pretend((model, loss_fn), (args, kwargs), hooks=hooks))
            run = model
            if compiled:
                run = stack.enter_context(_torch.compiled_once(model, rehearsal.backend))
            rehearsal.run(lambda: loss_fn(run(*fakes[0], **fakes[1])))
        return rehearsal

    # Hooks stay silent unless the model cannot do without them, as when they collect features.
    hooks, eager = False, rehearse(False).step
    if eager.stopped and not (hooked := rehearse(True).step).stopped:
        hooks, eager = True, hooked
    with torch.no_grad():
        floor: Step = rehearse(hooks).step
    lean = rehearse(hooks, compiled=True)
    notes = list(eager.notes)
    if not lean.graphs:
        notes.append("Dynamo captured no graph, so the backend changes nothing in this model.")
    rows = largest_first(lean.rows + lean.rows_outside())
    stopped = eager.stopped or lean.step.stopped
    return Report(eager.peak, lean.step.peak, floor.peak, rows, tuple(notes), stopped)
