"""The pass that offers runs of cheap nodes for Inductor to fuse."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from memsave_fx.ir.graph import NUMBER
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.tiling.rules import has_rule
from memsave_fx.tiling.survey import Survey, stays_outside
from memsave_fx.trace.dataflow import Op
from memsave_fx.trace.traits import Trait, traits_of

_SMALLEST = 256  # elements. A group of smaller tensors is not worth the seconds that it compiles.


def offer_groups(survey: Survey, tiled: Form) -> Form:
    taken = {name for region in tiled for name in region.nodes}
    # A compiled kernel holds its numbers, so one that varies would be compiled at every step.
    varying = (node for node in survey.nodes if node.meta.get(NUMBER))
    taken.update(user.name for node in varying for user in node.users if not stays_outside(user))
    return tuple(filter(None, (_group(survey, run) for run in _runs(survey, taken))))


def _is_fusable(op: Op) -> bool:
    if op.kernel.is_heavy or op.kernel.is_random or Trait.UNFUSED in traits_of(op.func):
        return False
    if any(value.dtype.is_complex for value in op.inputs + op.results):
        return False  # for which Inductor writes no kernels
    return not op.inputs or has_rule(op) or op.func is torch.ops.aten.native_batch_norm.default


def _runs(survey: Survey, taken: set[str]) -> Iterator[range]:
    start = 0
    for position, node in enumerate(survey.nodes):
        ops = None if node.name in taken else survey.ops.get(position)
        if ops is None or not all(_is_fusable(op) and not op.writes_before(start) for op in ops):
            yield range(start, position)
            start = position + 1


def _group(survey: Survey, run: range) -> Candidate | None:
    """The nodes of `run`, but for the views at either edge, which cost nothing outside."""
    work = [op for position in run for op in survey.ops[position] if not op.is_view]
    size = max((value.numel for op in work for value in op.inputs + op.results), default=0)
    is_worth_it = len(work) > 1 or any(Trait.NORM in traits_of(op.func) for op in work)
    computing = {op.position for op in work}
    # Without an input it would be compiled and run for real, even in an analysis.
    makers = (value.root.op for op in work for value in op.inputs)
    is_worth_it &= any(maker is None or maker.position < run.start for maker in makers)
    if size < _SMALLEST or not is_worth_it or survey.is_changed_later(run, computing):
        return None

    fed = {}  # by the nodes that compute
    for position in run:
        node = survey.nodes[position]
        is_fed = any(given in fed for given in node.all_input_nodes)
        if not stays_outside(node) and (position in computing or is_fed):
            fed[node] = position
    trailing = set()
    for node, position in reversed(fed.items()):
        if position not in computing and all(u in trailing or u not in fed for u in node.users):
            trailing.add(node)
    for node in fed:  # a size is read inside, or else its tensor would have to come out
        if not survey.records[fed[node]].results and trailing.isdisjoint(node.all_input_nodes):
            trailing.discard(node)
    made = (value for op in work for value in op.results if value.last_read < run.stop)
    names = tuple(node.name for node in fed if node not in trailing)
    return Candidate(Kind.FUSE, names, (), sum(value.nbytes for value in made))
