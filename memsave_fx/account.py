"""One budget for a step that graph breaks have cut into fragments.

Later fragments are unknown until the earlier ones have run. So the first step runs each with its
leanest plan and notes what passes between them. In its backward, all are planned as one.
"""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memsave_fx import _torch
from memsave_fx.analysis.recorder import storage_id, tensors_in
from memsave_fx.capture.dynamo import ModelCall
from memsave_fx.fit import Graph, fit
from memsave_fx.pipeline import Program, carry_out
from memsave_fx.plan.budget import Budget
from memsave_fx.plan.step import FOREVER
from memsave_fx.recent import Recent

UNSEEN = (
    "memsave cannot see all that this model keeps for backward: some of it runs outside the graphs "
    "that Dynamo captured. The budget covers those graphs and the tensors that pass between them. "
    "memsave_fx.explain() lists what is kept outside."
)


@dataclass
class _Output:
    storage: weakref.ref[Any] | None = None
    held_until: int = FOREVER  # the last phase, as in `Part`, in which it was alive
    last_reader: int = 0


@dataclass
class _Visit:
    program: Program
    outputs: list[_Output]


@dataclass
class _Record:
    """One call of the model."""

    visits: list[_Visit] = field(default_factory=list)
    outputs: dict[int | None, _Output] = field(default_factory=dict)  # those alive, by storage
    phase: int = 0
    first_with_backward: int = FOREVER
    is_closed: bool = False  # once backward has started
    has_unseen_tail: bool = False


@dataclass
class _JointPlan:
    fragments: list[Program]  # as they were planned alone
    held_until: list[list[int]]
    programs: list[Program]


class Account:
    """Belongs to one compiled model."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._plans = Recent[_JointPlan](64)
        self._call: weakref.ref[Any] | None = None
        self._record = _Record(is_closed=True)
        self._has_warned = False

    def run(
        self, call: ModelCall, lean: Program, inputs: Sequence[Any], run: Callable[[Program], Any]
    ) -> Any:
        """Runs one fragment of `call`."""
        if self._record.is_closed or self._call is None or self._call() is not call:
            self._call, self._record = weakref.ref(call), _Record()
        record = self._record
        self._note_inputs(record, call, inputs)
        record.phase = len(record.visits)
        record.visits.append(visit := _Visit(lean, []))
        result = run(self._planned(record) or lean)
        visit.outputs = [self._watch(record, tensor) for tensor in tensors_in(result)]
        after = _torch.next_sequence_number()
        call.on_return = lambda: self._note_tail(record, after)
        return result

    def _note_tail(self, record: _Record, after: int) -> None:
        record.has_unseen_tail = not record.is_closed and _torch.next_sequence_number() > after

    def _planned(self, record: _Record) -> Program | None:
        seen = [visit.program for visit in record.visits]
        plan = self._plans.items.get(seen[0])
        return (
            plan.programs[len(seen) - 1] if plan and plan.fragments[: len(seen)] == seen else None
        )

    def _note_inputs(self, record: _Record, call: ModelCall, inputs: Sequence[Any]) -> None:
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is None:
                continue
            if output := record.outputs.get(storage_id(tensor)):
                output.last_reader = len(record.visits)
            elif storage_id(tensor) not in call.argument_storages:
                self._warn()

    def _watch(self, record: _Record, tensor: Tensor) -> _Output:
        key, index = storage_id(tensor), record.phase
        if tensor.grad_fn is not None:
            record.first_with_backward = min(record.first_with_backward, index)
            tensor.grad_fn.register_prehook(lambda _: self._on_backward(record, index))
        if key is None or key in record.outputs:
            return _Output(held_until=0)
        output = record.outputs[key] = _Output()

        def on_free(_: object) -> None:
            # Into its own graph's backward, it may be the caller's, and is taken to stay.
            if record.phase < 2 * len(record.visits) - 1 - index:
                output.held_until = record.phase
            del record.outputs[key]

        output.storage = weakref.ref(tensor.untyped_storage(), on_free)
        return output

    def _on_backward(self, record: _Record, index: int) -> None:
        """Plans as backward starts, so as to refuse early, and as it ends, having seen all."""
        fragments, end = [visit.program for visit in record.visits], 2 * len(record.visits) - 1
        if end - index <= record.phase:
            return
        old = self._plans.items.get(fragments[0])
        if old is None or old.fragments != fragments:
            old = None
            gc.collect()  # compiling leaves cycles that hold the tensors of this step
        if record.has_unseen_tail and old and not record.is_closed:
            self._warn()  # not in the first step, in which compiling makes nodes too
        was_closed, record.is_closed, record.phase = record.is_closed, True, end - index
        if was_closed and index > record.first_with_backward:
            return

        def last_phase(output: _Output, maker: int) -> int:
            is_pending = output.held_until == FOREVER and maker < min(index, output.last_reader)
            return end - output.last_reader if is_pending else min(output.held_until, end)

        held = [[last_phase(o, i) for o in visit.outputs] for i, visit in enumerate(record.visits)]
        held[-1] = [end] * len(held[-1])  # as for a single graph
        if old:
            held = [list(map(max, *pair)) for pair in zip(held, old.held_until, strict=True)]
        if old is None or held != old.held_until:
            self._plans.items.pop(fragments[0], None)
            self._plans.get(
                fragments[0], lambda: _JointPlan(fragments, held, self._plan(record, held))
            )

    def _plan(self, record: _Record, held: list[list[int]]) -> list[Program]:
        decisions = [visit.program.decisions for visit in record.visits]
        graphs = [
            Graph(d.eager, d.variants.__getitem__, until, [o.last_reader for o in visit.outputs])
            for d, until, visit in zip(decisions, held, record.visits, strict=True)
        ]
        choice = fit(graphs, self._budget)
        return [carry_out(d, d.variants[choice.level], choice, i) for i, d in enumerate(decisions)]

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(UNSEEN, stacklevel=2)
