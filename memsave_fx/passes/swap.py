"""The pass that offers swaps. It runs each replacement alone, to see what that keeps."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import fx

from memsave_fx.ir.calls import canonical
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import OPAQUE, Graph
from memsave_fx.ir.plan import Candidate, Form, Kind, Swap
from memsave_fx.ir.source import origin
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.trace import Storage
from memsave_fx.ops.common import noting_saves
from memsave_fx.options import Options
from memsave_fx.passes.rules import rule_for
from memsave_fx.trace.observe import Call, Traced
from memsave_fx.trace.recorder import Recorder

_Kept = tuple[set[int], bool, int]  # the positions of arguments, whether the result, other bytes


def offer_swaps(
    traced: Traced, options: Options, device: Device
) -> tuple[list[Swap], dict[str, str]]:
    """The swaps, and by node the reason why one is not offered."""
    trace = traced.trace
    swaps, refusals = [], {}
    known: dict[Hashable, _Kept] = {}
    for node in traced.graph.body.nodes:
        rule, record = rule_for(node), trace.nodes.get(node.name)
        if refusal := _refusal(node, options):
            refusals[node.name] = refusal
        elif not rule:
            continue
        elif record is None or node.name not in traced.calls:
            refusals[node.name] = "was not reached by the analysis"
        elif record.is_overwritten:
            refusals[node.name] = "reads in backward what is written through `.data`"
        elif rule.casts and node.name in trace.shared_casts:
            refusals[node.name] = "shares a cast with another op, so a swap would round differently"
        elif record.saved:
            call = traced.calls[node.name]
            tensors = tuple((value.layout, value.requires_grad) for value in call.tensors)
            key = node.target, repr(call.arguments), tensors, call.settings
            known[key] = positions, result, added = known.get(key) or _kept(node, call, device)
            held = {record.reads[position][0] for position in positions}
            held |= {record.results[0]} if result else set()
            swaps.append(Swap(node.name, frozenset(filter(None, {*record.saved} - held)), added))
    return swaps, refusals


def _refusal(node: fx.Node, options: Options) -> str | None:
    if OPAQUE in node.meta:
        return f"is opaque: it {node.meta[OPAQUE]}"
    if options.excludes(origin(node).module):
        return "is excluded"
    if (rule := rule_for(node)) and rule.name not in options.enabled:
        return f"is not swapped, as the rule `{rule.name}` is off"
    return None


def _kept(node: fx.Node, call: Call, device: Device) -> _Kept:
    saved: set[Storage | None] = set()
    with call.stand_ins() as (args, kwargs), Recorder(device) as recorder:
        rule, spelled = rule_for(node), canonical(node, args, kwargs)
        assert rule and spelled
        given = list(map(recorder.storage_of, tensors_in((args, kwargs))))
        with noting_saves(lambda tensor: saved.add(recorder.storage_of(tensor))):
            result = rule.replacements[spelled.op](**spelled.arguments)
        made = set(map(recorder.storage_of, tensors_in(result)))
        recorder.close()
    positions = {position for position, storage in enumerate(given) if storage in saved}
    others = filter(None, saved - {*given, *made})
    return positions, bool(saved & made), sum(storage.nbytes for storage in others)


def suggest_swaps(graph: Graph, options: Options) -> Form:
    """Those that the structure of the graph alone suggests, for when no inputs are known."""

    def is_frozen(argument: Any) -> bool:
        if not isinstance(argument, fx.Node) or argument.op != "get_attr":
            return argument is None
        return not graph.fetch(argument.target).requires_grad

    return tuple(
        Candidate(Kind.SWAP, (node.name,))
        for node in graph.body.nodes
        if (call := canonical(node)) and (rule := rule_for(node))
        if not _refusal(node, options) and rule.looks_useful(call, is_frozen)
    )
