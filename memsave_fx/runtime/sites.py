"""Sending through the tape the nodes that a plan replays, or that let go of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from memsave_fx.ir.calls import describe
from memsave_fx.ir.graph import COMMENT, Graph
from memsave_fx.ir.plan import Site
from memsave_fx.ir.source import origin
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.shortcuts import SHORTCUTS
from memsave_fx.runtime import tape
from memsave_fx.trace.effects import shortcut_call


def add_sites(graph: Graph, sites: Sequence[Site], has_budget: bool) -> Graph:
    if not sites:
        return graph
    graph = graph.copy()
    body, nodes = graph.body, {node.name: node for node in graph.body.nodes}
    with body.inserting_before(next(node for node in body.nodes if node.op.startswith("call"))):
        start = body.create_node("call_function", tape.start_tape, name="tape")
    for index, site in enumerate(sites):
        node = nodes[site.node]
        shortcut = None if site.memo is None else _shortcut(node)
        warns = has_budget and site is sites[-1]
        taped = tape.Taped(index, site, _function(node), shortcut, describe(node), warns)
        path, args = origin(node).module, node.args
        if node.op == "call_module":
            with body.inserting_before(node):
                path, args = "", (body.create_node("get_attr", node.target), *args)
        op = getattr(node.target, "__name__", node.target)
        name = graph.add(taped, "recompute" if site.replays else "release", path, op)
        node.op, node.target, node.args = "call_module", name, (start, *args)
        node.meta[COMMENT] = "; ".join(filter(None, (node.meta.get(COMMENT), _comment(site))))
    return graph


def _comment(site: Site) -> str:
    times = {1: "", 2: " twice"}.get(len(site.replays), f" {len(site.replays)} times")
    released = site.released_bytes and f"lets go of {format_bytes(site.released_bytes)}"
    replayed = site.replays and f"runs again{times} in backward"
    return " and ".join(filter(None, (released, replayed)))  # type: ignore[arg-type]


def _function(node: fx.Node) -> Any:
    if node.op == "call_module":
        return tape.call_module
    if node.op == "call_method":
        method = operator.attrgetter(str(node.target))
        return lambda self, /, *args, **kwargs: method(self)(*args, **kwargs)
    return node.target


def _shortcut(node: fx.Node) -> Callable[..., Any]:
    """It takes the saved tensors, and then the arguments as `node` spells them."""
    call = shortcut_call(node)
    assert call
    again, names = SHORTCUTS[call.op], list(call.arguments)[: len(node.args)]

    def shortcut(saved: Any, *args: Any, **kwargs: Any) -> Any:
        return again(saved, **dict(zip(names, args, strict=False)), **kwargs)

    return shortcut
