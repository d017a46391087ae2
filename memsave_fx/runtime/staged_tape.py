"""The evicting tape, as it sees a step in stages: uncaptured code, graphs and the caller's code."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import modes, private
from memsave_fx.devices import checks
from memsave_fx.ir.plan import Footprint
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.runtime.evicting import EvictingTape
from memsave_fx.runtime.lineage import LiveValue
from memsave_fx.runtime.record import Record, Visit
from memsave_fx.runtime.runner import Plans
from memsave_fx.trace.forecast import Forecast

T = TypeVar("T")

_WHOLE = 2**20  # bytes. A larger origin is only sampled, as what is made from it is checked too.


class StagedTape(EvictingTape):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.record = Record()
        self.kernels = 0  # that it has followed, without its replays
        self.held_by_results = 0  # the bytes between the graphs, as the latest one ended
        self.has_planned_graphs = False
        self.forward_hash = 0  # of those kernels, with what each found held and took
        self.held_for_backward = self.evicted_before_backward = 0

    def _before_kernel(self, func: Any, tensors: list[Tensor], forecast: Forecast) -> None:
        record = self.record
        self.kernels += 1
        between = self.ledger.between + self._reserved
        need = forecast.need + forecast.workspace_margin
        if self._is_forward:
            self.forward_hash = hash((self.forward_hash, id(func), need, self.ledger.held))
            if not record.is_in_graph:
                record.note_code((func, *[t.requires_grad for t in tensors]), between + need)
        elif (visit := record.note_backward(between, need)) and (footprint := visit.footprint):
            # From here on the ledger sees what the graph makes, but not when it frees what it kept.
            visit.footprint = None
            # It has the gradients of the graph's outputs already, and will see any copy of them.
            self._make_room_for_graph(footprint.backward - footprint.output_grads - footprint.kept)
            self.ledger.add_bytes(-footprint.kept_inside)

    def _add_result(self, tensor: Tensor) -> LiveValue:
        is_inside = self._is_forward and self.record.is_in_graph
        return self.ledger.add(tensor) if is_inside else self.ledger.add_between(tensor)

    def _make_room_for_graph(self, need: int) -> None:
        self._free(need)
        self.limit.note(self.ledger.held + need, "a graph that ran under a plan")

    def visit(self, graph: Plans | None) -> Visit:
        """The stage that the step is in, as it reaches `graph` or else the end of forward."""
        visit = self.record.visits[-1]
        visit.graph = graph
        visit.forward = visit.forward._replace(at_graph=self.ledger.between + self._reserved)
        return visit

    def run_graph(self, footprint: Footprint | None, run: Callable[[], T]) -> T:
        """With a `footprint` the graph has a plan of its own, and counts as one large kernel."""
        ledger, record = self.ledger, self.record
        visit = record.visits[-1]
        visit.footprint = footprint
        first = private.next_sequence_number()
        if footprint and visit.graph:
            self._make_room_for_graph(footprint.forward)
        record.is_in_graph = True
        try:
            with private.no_mode(self if footprint else None):
                output = run()
        finally:
            record.is_in_graph = False
        visit.nodes = range(first, private.next_sequence_number())
        record.visits.append(Visit())
        results = tensors_in(output)
        if footprint:
            self._forget_lineage(results)
            self.has_planned_graphs = True
            ledger.add_bytes(footprint.kept_inside)
            results = [t for t, size in zip(results, footprint.outputs, strict=False) if size]
        for tensor in filter(is_plain, results):
            if footprint or ledger.is_new(tensor):
                ledger.add_between(tensor)
        self.held_by_results = ledger.between
        return output

    def _forget_lineage(self, results: list[Tensor]) -> None:
        """After a graph that ran unseen, and may have changed whatever a replay would read."""
        self.ledger.forget_copies()
        if self._has_lineage:
            self._has_lineage = False
            for value in list(self.ledger.values.values()):
                if not (value.maker and value.maker.replay()):
                    value.maker = None
                value.audit = value.snapshot = None
        if not self.has_evicted:
            self.roots.clear()
            for tensor in results:
                self.stop_at(tensor.grad_fn)

    def stop_at(self, node: Node | None, *marks: object) -> None:
        """No walk of the tape's, or with one of `marks`, will go past `node`."""
        if node is not None:
            node.metadata.update(dict.fromkeys((self._mark, *marks)))  # type: ignore[attr-defined]

    def loose_tensors(self) -> list[Tensor]:
        """Those with a history that the step has made, and that are alive, wherever they are."""
        tensors = (root() for root in self.roots if isinstance(root, weakref.ref))
        return [t for t in tensors if t is not None and t.grad_fn]

    def reserve(self, size: int) -> int:
        """Leaves room for a loss that the caller computes. Returns the bytes that do not fit."""
        self._reserved += size
        if size <= 0:
            return 0
        self._free(0)
        held, asked = self.ledger.held, self.limit.asked
        return max(0, held + self._reserved - asked) if asked and held <= asked else 0

    def pause(self, nodes: Iterable[Node]) -> None:
        """For when the caller's code runs before backward, and may write to what a replay reads."""
        self.record.note_code(None, 0)
        self.ledger.forget_copies()
        if not (self._has_lineage or self.has_evicted):
            self.roots.clear()
            return
        self.roots += nodes
        with modes.no_autocast(), torch.no_grad(), private.no_subclass_overrides():
            self._take_over_saves()
            for value in list(self.ledger.values.values()):
                if value.storage() is not None and not value.is_idle(value.full_holds()):
                    is_whole = value.nbytes <= _WHOLE
                    value.fingerprint = checks.on_input(value.tensor(), "step", is_whole)
                    if not value.is_weight:  # for a further call, which may find it changed
                        self.ledger.audit(value)

    def begin_backward(self) -> None:
        self._is_forward = False
        self.limit.end_forward()

    def evict_ahead(self, nbytes: int) -> None:
        """Call it between forward and backward."""
        if nbytes:
            with modes.no_autocast():
                self._free(self.limit.target - self.ledger.held + nbytes)
        self.held_for_backward, self.evicted_before_backward = self.ledger.held, self.evicted

    def note_gradients(self, gradients: Iterable[Tensor | None]) -> None:
        """Those that the caller's loss has made."""
        for gradient in gradients:
            if gradient is not None and is_plain(gradient):
                self.ledger.add_between(gradient)
