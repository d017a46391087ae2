"""What a running step shows of its path: its graphs in order, and the bytes between them."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import private
from memsave_fx.ir.plan import Footprint
from memsave_fx.ir.tensors import is_plain
from memsave_fx.planner.share import Between
from memsave_fx.runtime.runner import Plans


@dataclass(eq=False)
class Visit:
    """One stage of a step: some uncaptured code, and then a graph unless the step ends there."""

    code: int = 0  # a hash of the kernels that the uncaptured code ran
    graph: Plans | None = None
    nodes: range = range(sys.maxsize, sys.maxsize)  # the sequence numbers of the graph's nodes
    forward: Between = field(default_factory=Between)
    backward: Between = field(default_factory=Between)
    footprint: Footprint | None = None  # if the graph ran under a plan, until its backward begins

    @property
    def key(self) -> Hashable:
        return self.code, self.graph

    def watch_gradients(self, results: Iterable[Tensor]) -> None:
        """Notes how those of the graph's `results` are laid out, once they come."""
        for node in filter(None, {tensor.grad_fn for tensor in results}):
            if private.sequence_number(node) in self.nodes:
                node.register_prehook(self._note_layouts)

    @private.never_compiled
    def _note_layouts(self, gradients: Iterable[Tensor | None]) -> None:
        for grad in gradients:
            if grad is not None and not (is_plain(grad) and grad.is_contiguous()):
                size = grad.numel() * grad.element_size()
                self.backward = self.backward._replace(strided=self.backward.strided + size)


class Record:
    def __init__(self) -> None:
        self.visits = [Visit()]
        self.is_in_graph = False
        self.task: int | None = None  # the backward pass to record, as opposed to one nested in it
        self._at: Visit | None = None  # in backward
        self._gradients: dict[Node, tuple[int, int]] = {}  # by leaf: its last reader and its bytes

    def note_code(self, kernel: Hashable, between: int) -> None:
        """Call it before each kernel of the forward pass that is in no graph."""
        visit = self.visits[-1]
        visit.code = hash((visit.code, kernel))
        if between > visit.forward.in_code:
            visit.forward = visit.forward._replace(in_code=between)

    def note_backward(self, between: int, need: int) -> Visit | None:
        """Call it before each kernel of backward. Returns a visit whose graph begins with it."""
        number = private.running_sequence_number()
        visit = self._at or self.visits[-1]
        begun = None
        # The node of a leaf has no place in the order, so it counts towards the stage at work.
        if private.backward_pass_id() == self.task and number is not None and number < sys.maxsize:
            visit = self.visits[self._index_of(number)]
            is_in_graph = number in visit.nodes
            if is_in_graph and not (self.is_in_graph and visit is self._at):
                visit.backward = visit.backward.merged(Between(at_graph=between))
                begun = visit
            self._at = visit
            self.is_in_graph = is_in_graph
        if not self.is_in_graph and between + need > visit.backward.in_code:
            visit.backward = visit.backward._replace(in_code=between + need)
        return begun

    def _index_of(self, number: int) -> int:
        return bisect.bisect_right(self.visits, number, key=lambda visit: visit.nodes.stop)

    def note_old_gradients(self, nodes: Iterable[Node]) -> None:
        """This step adds to them in place, but another step on its path may have to make them."""
        for node in nodes:
            for leaf, _ in node.next_functions:
                if leaf and hasattr(leaf, "variable") and leaf.variable.grad is not None:
                    size = leaf.variable.numel() * leaf.variable.element_size()
                    found = private.sequence_number(node), size
                    self._gradients[leaf] = max(found, self._gradients.get(leaf, found))

    def backward_levels(self, update: int | None) -> list[Between]:
        """For each visit. `update` is as in `Budget`, and then no gradient stays."""
        made = [0] * len(self.visits)
        for number, size in self._gradients.values() if update is None else ():
            made[self._index_of(number)] += size
        levels = []
        later = update or 0
        for visit, own in zip(reversed(self.visits), reversed(made), strict=True):
            in_code, at_graph, strided = visit.backward
            levels.append(Between(in_code + later + own, at_graph + later, strided))
            later += own
        return levels[::-1]
