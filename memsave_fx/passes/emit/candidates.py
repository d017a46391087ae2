"""Applying candidates to a graph."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from memsave_fx.ir.calls import canonical, embedding_arguments, picked
from memsave_fx.ir.graph import BODY, COMMENT, Graph
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.layout import channels_last, with_strides
from memsave_fx.ops.moved import in_modes
from memsave_fx.ops.statistics import normalise_batch, update_statistics
from memsave_fx.ops.tied import tied_embedding
from memsave_fx.options import Options
from memsave_fx.passes.emit.attention import split_at_dropout, split_multihead
from memsave_fx.passes.emit.recurrent import call_beside, split_recurrent
from memsave_fx.passes.emit.regions import outline
from memsave_fx.passes.rules import rule_for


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
            _open(graph, nodes[name])
        elif candidate.kind in _EDITS and not (candidate.kind is Kind.SWAP and name in in_regions):
            with graph.body.inserting_before(nodes[name]):
                _EDITS[candidate.kind](nodes[name], candidate)
    outline(graph, regions, options)
    return graph


def _open(graph: Graph, call: fx.Node) -> None:
    fetch, *arguments = call.all_input_nodes[0], *call.args[1:]
    inner: fx.Graph = graph.fetch(fetch.target).meta[BODY]
    copies: dict[fx.Node, Any] = dict(
        zip(inner.find_nodes(op="placeholder"), arguments, strict=True)
    )
    with graph.body.inserting_before(call):
        results: Any = graph.body.graph_copy(inner, copies)
    for node in inner.find_nodes(op="get_attr"):
        copies[node].target = f"{fetch.target}.{node.target}"
    for pick in list(call.users):
        pick.replace_all_uses_with(results[pick.args[1]])
        graph.body.erase_node(pick)
    graph.body.erase_node(call)
    if not fetch.users:
        graph.body.erase_node(fetch)


def _swap(node: fx.Node, candidate: Candidate) -> None:
    call, rule = canonical(node), rule_for(node)
    assert call and rule
    bound = inspect.signature(rule.replacements[call.op]).bind(**call.arguments)
    node.op, node.target = "call_function", rule.replacements[call.op]
    node.args, node.kwargs = bound.args, bound.kwargs
    saving = f", which saves {format_bytes(candidate.nbytes)}" if candidate.nbytes > 0 else ""
    node.meta[COMMENT] = f"keeps {rule.keeps}{saving}"


def _unbind(node: fx.Node, candidate: Candidate) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        slices = call_beside(node, torch.unbind, node, candidate.numbers[0])
    slices.meta[COMMENT] = "spares backward a whole tensor for each slice"
    for user in users:
        user.args = slices, picked(user)[1]  # type: ignore[index]


def _tie(node: fx.Node, _: Candidate) -> None:
    given: Any = embedding_arguments(node)
    (other,) = given[1].users.keys() - {node}
    both = call_beside(node, tied_embedding, *given)
    both.meta[COMMENT] = "adds the weight's two gradients in place"
    other.replace_input_with(given[1], call_beside(node, operator.getitem, both, 1))
    node.target, node.args, node.kwargs = operator.getitem, (both, 0), {}


def _sink(first: fx.Node, candidate: Candidate) -> None:
    nodes = {node.name: node for node in first.graph.nodes}
    last = nodes[candidate.nodes[-1]]
    for name, code in zip(candidate.nodes[:-1], candidate.numbers, strict=False):
        last.prepend(node := nodes[name])
        if code:
            node.op, node.target = "call_function", in_modes(node.target, code)


def _channels_last(node: fx.Node, _: Candidate) -> None:
    call = canonical(node)
    assert call
    input = call.arguments["input"]
    node.replace_input_with(input, call_beside(node, channels_last, input))


def _reshape(node: fx.Node, _: Candidate) -> None:
    node.target = str(node.target).replace("view", "reshape")


def _restore_strides(node: fx.Node, candidate: Candidate) -> None:
    with node.graph.inserting_before(output := node.graph.output_node()):
        output.replace_input_with(node, call_beside(node, with_strides, node, candidate.numbers))


def _defer_statistics(node: fx.Node, candidate: Candidate) -> None:
    call = canonical(node)
    assert call
    given = call.arguments
    eps, momentum = given.get("eps", 1e-5), given.get("momentum", 0.1)
    affine = given.get("weight"), given.get("bias")
    parts = call_beside(node, normalise_batch, given["input"], *affine, eps, name="normalised")
    statistics = [
        call_beside(node, operator.getitem, parts, index, name=name)
        for index, name in enumerate(("mean", "inverse", "count"), 1)
    ]
    if len(candidate.nodes) > 1:  # its count of batches, which is a few nodes back
        counter = parts
        while counter.name != candidate.nodes[1]:
            counter = counter.prev
        node.graph.output_node().prepend(counter)
    with node.graph.inserting_before(node.graph.output_node()):
        running = given["running_mean"], given["running_var"]
        call_beside(node, update_statistics, *running, *statistics, momentum, eps, name="update")
    node.op, node.target, node.args, node.kwargs = "call_function", operator.getitem, (parts, 0), {}


_EDITS: dict[Kind, Callable[[fx.Node, Candidate], None]] = {
    Kind.SWAP: _swap,
    Kind.UNBIND: _unbind,
    Kind.DROP: lambda node, _: node.graph.erase_node(node),
    Kind.TIE: _tie,
    Kind.SINK: _sink,
    Kind.PIECES: split_recurrent,
    Kind.SPLIT_MULTIHEAD: split_multihead,
    Kind.SPLIT_ATTENTION: split_at_dropout,
    Kind.CHANNELS_LAST: _channels_last,
    Kind.RESHAPE: _reshape,
    Kind.RESTORE_STRIDES: _restore_strides,
    Kind.DEFER_STATISTICS: _defer_statistics,
}
