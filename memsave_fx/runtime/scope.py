"""One budget for a step that graph breaks have cut into fragments.

Later fragments are unknown until the earlier ones have run. So the first step runs each with its
leanest plan and notes what passes between them. In its backward, all are planned as one.
"""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.fit import Graph, fit
from memsave_fx.frontend.dynamo import Caller, ModelCall
from memsave_fx.frontend.sharding import sharding_of
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.trace import FOREVER
from memsave_fx.ops.tensors import storage_id, tensors_in
from memsave_fx.pipeline import Program, carry_out
from memsave_fx.runtime.recent import Recent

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
    is_tiled: bool = False  # whether a fragment with a tiled region has read it


@dataclass
class _Visit:
    program: Program
    outputs: list[_Output]


@dataclass
class _Record:
    """One call of the model."""

    model: Callable[[], nn.Module | None] = lambda: None  # a weak reference
    visits: list[_Visit] = field(default_factory=list)
    outputs: dict[int | None, _Output] = field(default_factory=dict)  # those alive, by storage
    phase: int = 0
    is_closed: bool = False  # once backward has started
    is_planned: bool = False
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
        self, caller: Caller, lean: Program, inputs: Sequence[Any], run: Callable[[Program], Any]
    ) -> Any:
        """Runs one fragment."""
        call = caller.call()
        if self._record.is_closed or self._call is None or self._call() is not call:
            self._call, self._record = weakref.ref(call), _Record()
            if caller.model is not None:
                self._record.model = weakref.ref(caller.model)
        record = self._record
        record.phase = len(record.visits)
        record.visits.append(visit := _Visit(lean, []))
        program = self._planned(record) or lean
        self._note_inputs(record, call, inputs, bool(program.decisions.variant.regions))
        result = run(program)
        visit.outputs = [self._watch(record, tensor) for tensor in tensors_in(result)]
        after = private.next_sequence_number()
        call.on_return = lambda: self._note_tail(record, after)
        return result

    def _note_tail(self, record: _Record, after: int) -> None:
        record.has_unseen_tail = not record.is_closed and private.next_sequence_number() > after

    def _planned(self, record: _Record) -> Program | None:
        seen = [visit.program for visit in record.visits]
        plan = self._plans.items.get(seen[0])
        return (
            plan.programs[len(seen) - 1] if plan and plan.fragments[: len(seen)] == seen else None
        )

    def _note_inputs(
        self, record: _Record, call: ModelCall, inputs: Sequence[Any], is_tiled: bool
    ) -> None:
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is None:
                continue
            if output := record.outputs.get(storage_id(tensor)):
                output.last_reader = record.phase
                output.is_tiled |= is_tiled
            elif storage_id(tensor) not in call.argument_storages:
                self._warn()

    def _watch(self, record: _Record, tensor: Tensor) -> _Output:
        key, index = storage_id(tensor), record.phase
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda _: self._on_backward(record, index))
        if key is None or key in record.outputs:
            return _Output(held_until=0)
        output = record.outputs[key] = _Output()

        def on_free(_: object) -> None:
            if record.phase < 2 * len(record.visits) - 1 - index:
                output.held_until = record.phase
            del record.outputs[key]

        output.storage = weakref.ref(tensor.untyped_storage(), on_free)
        return output

    @private.never_compiled
    def _on_backward(self, record: _Record, index: int) -> None:
        fragments, end = [visit.program for visit in record.visits], 2 * len(record.visits) - 1
        if record.is_planned or end - index <= record.phase:
            return
        if private.keeps_graph() and not self._budget.is_retained:
            self._budget = replace(self._budget, is_retained=True)
            self._plans.items.clear()
        old = self._plans.items.get(fragments[0])
        if old is None or old.fragments != fragments:
            old = None
            gc.collect()  # compiling leaves cycles that hold the tensors of this step
        if record.has_unseen_tail and old:  # in the first step, compiling makes nodes too
            self._warn()
        record.is_closed, record.phase = True, end - index
        # Whether the caller holds what a tiled region keeps shows only once that has let go.
        if any(
            o.is_tiled and o.held_until == FOREVER for v in record.visits[:index] for o in v.outputs
        ):
            return
        record.is_planned = True
        # What is still alive may be the caller's, so it is taken to stay to the end.
        held = [[min(o.held_until, end) for o in visit.outputs] for visit in record.visits]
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
        readers = ([output.last_reader for output in visit.outputs] for visit in record.visits)
        reserve, shards = sharding_of(record.model())
        graphs = [
            Graph(d.baseline, d.variants.__getitem__, until, last, shards)
            for d, until, last in zip(decisions, held, readers, strict=True)
        ]
        choice = fit(graphs, self._budget, reserve)
        return [carry_out(d, d.variants[choice.level], choice, i) for i, d in enumerate(decisions)]

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(UNSEEN, stacklevel=2)
