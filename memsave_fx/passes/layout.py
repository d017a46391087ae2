"""Running a CPU's convolutions channels-last, as Inductor would, so that none has to reorder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from memsave_fx.analysis.observe import observe
from memsave_fx.frontend.functions import autograd_function
from memsave_fx.ir.calls import canonical
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step, Storage
from memsave_fx.ops.layout import channels_last, with_strides
from memsave_fx.options import Options

_RESHAPES = {"view": "reshape", "view_as": "reshape_as"}
_READ_STRIDES = ("stride", "contiguous", "as_strided", "view_as_complex")


def to_channels_last(
    module: BoundGraph, inputs: Sequence[Any], eager: Step, options: Options
) -> BoundGraph:
    """`module` itself if the other layout could show."""
    graph, moved = module.copy_graph(), set[fx.Node]()
    for node in list(graph.nodes):
        call = canonical(node)
        if call and call.op == "conv2d" and not options.excludes(origin(node).module):
            with graph.inserting_before(node):
                converted = graph.call_function(channels_last, (call.arguments["input"],))
            converted.meta = node.meta
            node.replace_input_with(call.arguments["input"], converted)
            moved.add(node)
        elif not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            if node.op == "call_method" and not any(isinstance(a, torch.dtype) for a in node.args):
                node.target = _RESHAPES.get(str(node.target), node.target)
    if not moved:
        return module
    step = observe(module.with_graph(graph), inputs)
    if step.stopped or _changed_views(step, eager) != _changed_views(eager, eager):
        return module

    def differs(node: fx.Node) -> bool:
        return node in moved and step.nodes[node.name].strides != eager.nodes[node.name].strides

    output = graph.output_node()
    readers = (node for node in moved - {output} if any(map(differs, node.all_input_nodes)))
    if any(_may_notice(node, eager) for node in readers):
        return module
    for node in filter(differs, output.all_input_nodes):
        record = eager.nodes[node.name]
        if len(record.strides) > 1 or eager.outputs.count(record.results[0]) > 1:
            return module
        with graph.inserting_before(output):
            restored = graph.call_function(with_strides, (node, *record.strides))
        output.replace_input_with(node, restored)
    return module.with_graph(graph)


def _may_notice(node: fx.Node, step: Step) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    reads_strides = name != "contiguous" and any(word in name for word in _READ_STRIDES)
    is_unknown = node.op == "call_module" or node.target is autograd_function
    return reads_strides or is_unknown or bool(step.nodes[node.name].hazard)


def _changed_views(step: Step, names: Step) -> set[frozenset[str]]:
    """For each storage that is changed in place, the nodes of `names` that give a view of it."""
    views: defaultdict[Storage, set[str]] = defaultdict(set)
    for name in names.nodes:
        for storage in step.nodes[name].results:
            if storage and storage.version:
                views[storage].add(name)
    return set(map(frozenset, views.values()))
