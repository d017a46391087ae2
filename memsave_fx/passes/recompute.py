"""The pass that carries out a plan: it wraps the nodes that are replayed or let go of a tensor."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx

from memsave_fx import ops
from memsave_fx.capture.canonical import Call, canonical
from memsave_fx.capture.graph import BoundGraph
from memsave_fx.ops import shortcuts, tape
from memsave_fx.ops.tape import Site, Source, Wiring
from memsave_fx.options import Options
from memsave_fx.plan.problem import Part, Shortcut, Value
from memsave_fx.plan.simulate import Plan, Replay
from memsave_fx.plan.step import Step
from memsave_fx.source import origin

_TENSORS = ("input", "weight", "bias", "running_mean", "running_var")


def _shortcut(node: fx.Node, step: Step) -> tuple[Call, Callable[..., Any]] | None:
    if node.target is ops.dropout_bitmask and not step.nodes[node.name].writes:
        names = ("input", "p", "training", "inplace")
        arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
        return Call(node, "dropout", arguments), shortcuts.dropout_again
    call = canonical(node)
    if call and call.op == "batch_norm" and call.arguments.get("training") is True:
        return call, shortcuts.batch_norm_again
    return None


def as_part(module: BoundGraph, step: Step, options: Options) -> Part:
    """What the planner may do with each node of `module`."""
    untouchable, found = {}, {}
    for node in module.graph.nodes:
        if node.name not in step.nodes or not node.op.startswith("call"):
            continue
        if "recompute" not in options.enabled:
            untouchable[node.name] = "is not recomputed, as `recompute` is off"
        elif options.excludes(origin(node).module):
            untouchable[node.name] = "is excluded"
        elif "checkpoint" in getattr(node.target, "__name__", ""):
            untouchable[node.name] = "is the model's own checkpoint"
        elif shortcut := _shortcut(node, step):
            arguments = shortcut[0].arguments
            tensors = [name for name, value in arguments.items() if name in _TENSORS and value]
            unused = (i for i, name in enumerate(tensors) if name.startswith("running"))
            found[node.name] = Shortcut(tuple(unused))
    return Part(step, untouchable, found)


def _wire(plan: Plan, part_index: int, part: Part) -> dict[str, Wiring]:
    sites = {name: index for index, name in enumerate(part.step.nodes)}
    wirings: defaultdict[str, Wiring] = defaultdict(Wiring)
    numbers: dict[Replay, int] = {}

    def source(value: Value | None, replay: Replay) -> Source:
        assert value is not None
        return Source(sites[replay.op.node.name], numbers[replay], value.port)

    for replay in plan.replays:
        if replay.op.part == part_index:
            wiring, pairs = (
                wirings[replay.op.node.name],
                zip(replay.op.inputs, replay.sources, strict=True),
            )
            numbers[replay] = len(wiring.replays)
            wiring.replays.append({i: source(v, r) for i, (v, r) in enumerate(pairs) if r})
            wiring.is_random = replay.op.is_random
    for need, replay in plan.servers:
        if need.part == part_index:
            holder, wiring = need.holder, wirings[need.holder.name]
            if replay.op.node is holder:
                saves = wiring.saved_ports.setdefault(need.value.port, {})
            else:
                position = [storage for storage, _ in holder.reads].index(need.value.storage)
                saves = wiring.saved_arguments.setdefault(position, {})
            saves[need.ordinal] = source(need.value, replay)
    for name, wiring in wirings.items():
        wiring.unused = part.shortcuts.get(name, Shortcut()).unused
        wiring.writes = [i for i in part.step.nodes[name].writes if i not in wiring.unused]
    return wirings


def recompute(module: BoundGraph, part: Part, plan: Plan | None, index: int = 0) -> BoundGraph:
    """`module` with the replays that `plan` has for `part`, which is its part number `index`."""
    wirings = plan and _wire(plan, index, part)
    if not wirings:
        return module
    graph, sites, taken = module.copy_graph(), {}, Counter[str]()
    start = None
    for position, node in enumerate(list(graph.nodes)):
        if node.name not in wirings:
            continue
        name = _site_name(node, wirings[node.name], taken)
        with graph.inserting_before(node):
            start = start or graph.create_node("call_function", tape.start_tape, name="tape")
            function, args = _callable(node, graph)
        if node.name in part.shortcuts and (shortcut := _shortcut(node, part.step)):
            wirings[node.name].shortcut = _by_name(*shortcut)
        sites[name] = Site(position, node.name, function, wirings[node.name])
        node.op, node.target, node.args = "call_module", name, (start, *args)
    graph.lint()
    return module.with_graph(graph, **sites)


def _callable(node: fx.Node, graph: fx.Graph) -> tuple[Any, tuple[Any, ...]]:
    target: Any = node.target
    if node.op == "call_module":
        return tape.call_module, (graph.create_node("get_attr", target), *node.args)
    if node.op == "call_method":
        return lambda self, /, *args, **kwargs: getattr(self, target)(*args, **kwargs), node.args
    return target, node.args


def _by_name(call: Call, again: Callable[..., Any]) -> Callable[..., Any]:
    """`again`, taking its arguments as the node spells them."""
    names = list(call.arguments)[: len(call.node.args)]

    def shortcut(saved: Any, *args: Any, **kwargs: Any) -> Any:
        return again(saved, **dict(zip(names, args, strict=False)), **kwargs)

    return shortcut


def _site_name(node: fx.Node, wiring: Wiring, taken: Counter[str]) -> str:
    """Such as `recompute_layer1_0_bn1_batch_norm`, or `release_...` for one that only lets go."""
    path = "" if node.op == "call_module" else origin(node).module
    op = getattr(node.target, "__name__", node.target)
    words = "recompute" if wiring.replays else "release", path, str(op)
    name = re.sub(r"\W+", "_", "_".join(filter(None, words)))
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}__{taken[name]}"
