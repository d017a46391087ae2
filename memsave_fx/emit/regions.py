"""The pass that puts one call in the place of each tiled or fused region."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from torch import fx, nn

from memsave_fx.ir.calls import describe
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.guards import copied_share
from memsave_fx.ir.source import ORIGIN, origin
from memsave_fx.ops.guard import Care
from memsave_fx.options import Options
from memsave_fx.passes.tile import Region
from memsave_fx.runtime.fused import FusedGraph
from memsave_fx.runtime.inductor import compile_function
from memsave_fx.runtime.regions import TiledGraph, TiledModule


def outline(
    module: BoundGraph, captured: BoundGraph, regions: Sequence[Region], options: Options
) -> BoundGraph:
    """`module` with calls for `regions`, whose own nodes are those of `captured`, unswapped."""
    graph, taken = module.copy_graph(), Counter[str]()
    nodes, originals = ({node.name: node for node in g.nodes} for g in (graph, captured.graph))
    callables: dict[str, nn.Module] = {}
    for region in regions:
        inside = [originals[name] for name in region.nodes]
        path = _common_path(inside)
        name = re.sub(r"\W+", "_", f"{'tiled' if region.size else 'fused'}_{path}".rstrip("_"))
        taken[name] += 1
        name += f"__{taken[name]}" * (taken[name] > 1)
        last = nodes[region.nodes[-1]]
        care = Care(f"The region from {describe(inside[0])}", copied_share(bool(options.budget)))
        if last.op == "call_module" and region.size:
            callables[name] = TiledModule(care, region.size)
            with graph.inserting_before(last):
                opaque = graph.create_node("get_attr", last.target)
            last.target, last.args = name, (opaque, *last.args)
            continue

        body, inputs, outputs = _extract(inside)
        callables[name] = _callable(body, care, region, options)
        with graph.inserting_before(last.next):
            call = graph.create_node("call_module", name, tuple(nodes[n.name] for n in inputs))
            call.meta[ORIGIN] = origin(inside[0])._replace(module=path)
            results = [
                graph.call_function(operator.getitem, (call, i)) for i in range(len(outputs))
            ]
        _move_readers([nodes[name] for name in region.nodes], [call, *results][-1])
        for original, result in zip(outputs, results, strict=True):
            nodes[original.name].replace_all_uses_with(result, propagate_meta=True)
        for original in reversed(inside):
            graph.erase_node(nodes.pop(original.name))
        for original, result in zip(outputs, results, strict=True):
            result.name, nodes[original.name] = original.name, result
    graph.lint()
    return module.with_graph(graph, **callables)


def _callable(body: fx.Graph, care: Care, region: Region, options: Options) -> nn.Module:
    if region.size is None:
        return FusedGraph(body, care, options.inductor_mode)
    is_compiled = options.compiler == "inductor"
    compiler = partial(compile_function, mode=options.inductor_mode) if is_compiled else None
    return TiledGraph(body, care, region.size, compiler)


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
