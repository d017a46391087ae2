"""Applying candidates to a graph."""

import inspect
from collections.abc import Callable

from torch import fx

from memsave_fx.ir.calls import canonical
from memsave_fx.ir.graph import COMMENT, Graph
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.passes.emit.regions import outline
from memsave_fx.passes.respell import (
    attention,
    checkpoints,
    layout,
    multihead,
    norms,
    picks,
    recurrent,
    statistics,
    tied,
    unbind,
    unread,
)
from memsave_fx.passes.rules import rule_for
from memsave_fx.tiling.remake import emit_remake
from memsave_fx.tiling.sink import emit_sink


def apply(graph: Graph, form: Form, options: Options) -> Graph:
    """A copy of `graph` in this form. A node that is edited keeps its name."""
    if not form:
        return graph
    graph = graph.copy()
    regions = [candidate for candidate in form if candidate.kind in (Kind.TILE, Kind.FUSE)]
    in_regions = {name for region in regions for name in region.nodes}
    nodes: dict[str, fx.Node] = {}
    for candidate in form:
        if (name := candidate.nodes[0]) not in nodes:  # it may be one that an earlier edit made
            nodes = {node.name: node for node in graph.body.nodes}
        if candidate.kind is Kind.OPEN:
            checkpoints.emit(graph, nodes[name])
        elif candidate.kind in _EDITS and not (candidate.kind is Kind.SWAP and name in in_regions):
            with graph.body.inserting_before(nodes[name]):
                _EDITS[candidate.kind](nodes[name], candidate)
    outline(graph, regions, options)
    return graph


def _swap(node: fx.Node, candidate: Candidate) -> None:
    call, rule = canonical(node), rule_for(node)
    assert call and rule
    bound = inspect.signature(rule.replacements[call.op]).bind(**call.arguments)
    node.op, node.target = "call_function", rule.replacements[call.op]
    node.args, node.kwargs = bound.args, bound.kwargs
    saving = f", which saves {format_bytes(candidate.nbytes)}" if candidate.nbytes > 0 else ""
    node.meta[COMMENT] = f"keeps {rule.keeps}{saving}"


_EDITS: dict[Kind, Callable[[fx.Node, Candidate], None]] = {
    Kind.SWAP: _swap,
    Kind.UNBIND: unbind.emit,
    Kind.DROP: unread.emit,
    Kind.TIE: tied.emit,
    Kind.SINK: emit_sink,
    Kind.PIECES: recurrent.emit,
    Kind.PICKS: picks.emit,
    Kind.SPLIT_MULTIHEAD: multihead.emit,
    Kind.SPLIT_ATTENTION: attention.emit,
    Kind.CHANNELS_LAST: layout.emit_channels_last,
    Kind.RESHAPE: layout.emit_reshape,
    Kind.RESTORE_STRIDES: layout.emit_old_strides,
    Kind.DEFER_STATISTICS: statistics.emit,
    Kind.SPLIT_NORM: norms.emit,
    Kind.REMAKE: emit_remake,
}
