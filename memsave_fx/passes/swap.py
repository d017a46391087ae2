"""The table of swap rules, and the pass that applies them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from memsave_fx.ir.calls import Call, canonical
from memsave_fx.ir.graph import OPAQUE, BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step
from memsave_fx.options import Options
from memsave_fx.passes.rules import batch_norm, conv, dropout, linear, pad, pool, relu
from memsave_fx.passes.rules.rule import Rule

RULES = (
    conv.RULE,
    linear.RULE,
    batch_norm.RULE,
    relu.RULE,
    dropout.RULE,
    pool.MAX_RULE,
    pool.AVERAGE_RULE,
    pad.RULE,
)
_RULE_OF_OP = {op: rule for rule in RULES for op in rule.replacements}


@dataclass(frozen=True)
class Offers:
    """By node: the rule that could swap it, or why none may."""

    rules: Mapping[str, Rule]
    refusals: Mapping[str, str]


def find_offers(module: BoundGraph, options: Options, eager: Step | None) -> Offers:
    rules, refusals = {}, {}
    for node in module.graph.nodes:
        call = canonical(node)
        rule = call and _RULE_OF_OP[call.op]
        if OPAQUE in node.meta:
            refusals[node.name] = f"is opaque: it {node.meta[OPAQUE]}"
        elif options.excludes(origin(node).module):
            refusals[node.name] = "is excluded"
        elif not rule:
            continue
        elif rule.name not in options.enabled:
            refusals[node.name] = f"is not swapped, as the rule `{rule.name}` is off"
        elif eager and node.name not in eager.nodes:
            refusals[node.name] = "was not reached by the analysis"
        elif eager and node.name in eager.overwritten:
            refusals[node.name] = "reads in backward what is written through `.data`"
        elif eager and rule.casts and node.name in eager.shared_casts:
            refusals[node.name] = "shares a cast with another op, so a swap would round differently"
        else:
            rules[node.name] = rule
    return Offers(rules, refusals)


def looking_useful(module: BoundGraph, offers: Offers) -> set[str]:
    """The offers that the structure of the graph alone suggests."""

    def is_frozen(argument: Any) -> bool:
        if not isinstance(argument, fx.Node) or argument.op != "get_attr":
            return argument is None
        return not operator.attrgetter(str(argument.target))(module).requires_grad

    calls = (canonical(node) for node in module.graph.nodes if node.name in offers.rules)
    return {c.node.name for c in calls if c and _RULE_OF_OP[c.op].looks_useful(c, is_frozen)}


def swap(module: BoundGraph, nodes: Collection[str]) -> BoundGraph:
    """A copy of `module` in which `nodes` call their replacements, under the same names."""
    if not nodes:
        return module
    graph = module.copy_graph()
    for node in graph.nodes:
        if node.name in nodes and (call := canonical(node)):
            _replace(call)
    graph.lint()
    return module.with_graph(graph)


def _replace(call: Call) -> None:
    replacement = _RULE_OF_OP[call.op].replacements[call.op]
    bound = inspect.signature(replacement).bind(**call.arguments)
    node = call.node
    node.op, node.target = "call_function", replacement
    node.args, node.kwargs = bound.args, bound.kwargs
