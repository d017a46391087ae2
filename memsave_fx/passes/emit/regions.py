"""Putting one call in the place of each tiled or fused region.

Torch's `split_module` would sort the nodes by their inputs alone, past writes and mode switches.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from torch import fx, nn

from memsave_fx.fusion.inductor import compile_function
from memsave_fx.fusion.region import fused
from memsave_fx.ir.calls import describe
from memsave_fx.ir.graph import COMMENT, NUMBER, Graph
from memsave_fx.ir.guards import copied_share
from memsave_fx.ir.plan import Candidate, Kind
from memsave_fx.ir.source import ORIGIN, origin
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.guard import GuardPolicy
from memsave_fx.options import Options
from memsave_fx.tiling.loop import Tiling
from memsave_fx.tiling.region import TiledModule, TracedGraph, tiled


def outline(graph: Graph, regions: Sequence[Candidate], options: Options) -> None:
    """The results of a region keep the names of the nodes that made them."""
    body, nodes = graph.body, {node.name: node for node in graph.body.nodes}
    for region in regions:
        inside = [nodes[name] for name in region.nodes]
        path, last = _common_path(inside), inside[-1]
        name, fate = ("tiled", "exist whole") if region.kind is Kind.TILE else ("fused", "exist")
        comment = f"{format_bytes(region.nbytes)} never {fate}"
        share = copied_share(bool(options.budget))
        policy = GuardPolicy(f"region from {describe(inside[0])}", share)
        if last.op == "call_module":
            with body.inserting_before(last):
                last.args = body.create_node("get_attr", last.target), *last.args
            last.target = graph.add(TiledModule(policy, Tiling._make(region.numbers)), name, path)
            last.meta[COMMENT] = comment
            continue
        inner, inputs, outputs = _extract(inside)
        target = graph.add(_callable(inner, inputs, policy, region, options), name, path)
        with body.inserting_before(last.next):
            call = body.create_node("call_module", target, tuple(inputs))
            call.meta = {ORIGIN: origin(inside[0])._replace(module=path), COMMENT: comment}
            results = [body.call_function(operator.getitem, (call, i)) for i in range(len(outputs))]
        _move_readers(inside, [call, *results][-1])
        for output, result in zip(outputs, results, strict=True):
            output.replace_all_uses_with(result, propagate_meta=True)
        for node in reversed(inside):
            body.erase_node(node)
        for output, result in zip(outputs, results, strict=True):
            result.name, nodes[output.name] = output.name, result


def _callable(
    inner: fx.Graph, inputs: list[fx.Node], policy: GuardPolicy, region: Candidate, options: Options
) -> nn.Module:
    if region.kind is Kind.FUSE:
        return TracedGraph(inner, partial(fused, options.inductor_mode, policy))
    # A compiled kernel holds its numbers, so one that varies would be compiled at every step.
    is_compiled = options.compiler == "inductor" and not any(n.meta.get(NUMBER) for n in inputs)
    compiler = partial(compile_function, mode=options.inductor_mode) if is_compiled else None
    return TracedGraph(inner, partial(tiled, Tiling._make(region.numbers), compiler, policy))


def _move_readers(inside: Sequence[fx.Node], anchor: fx.Node) -> None:
    """Moves after `anchor` the nodes that lie among those `inside` and depend on them."""
    node, late = inside[0], set(inside)
    while node is not inside[-1]:
        following = node.next
        if node not in late and not late.isdisjoint(node.all_input_nodes):
            late.add(node)
            anchor.append(anchor := node)
        node = following


def _common_path(nodes: Sequence[fx.Node]) -> str:
    levels = zip(*(origin(node).module.split(".") for node in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _extract(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """A graph of `nodes` alone; the nodes that they read; and those of them that others read."""
    inside, graph = set(nodes), fx.Graph()
    inputs = [*{given: 0 for n in nodes for given in n.all_input_nodes if given not in inside}]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {given: graph.placeholder(given.name) for given in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph, inputs, outputs
