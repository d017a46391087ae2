"""The pass that carries out a plan: it wraps the nodes that are replayed or let go of a tensor."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx

from memsave_fx import ops
from memsave_fx.ir.calls import Call, canonical, describe
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step
from memsave_fx.ops import shortcuts
from memsave_fx.options import Options
from memsave_fx.planner.problem import Part, Shortcut, Value
from memsave_fx.planner.simulate import Plan, Replay
from memsave_fx.runtime import tape
from memsave_fx.runtime.tape import Rerun, Site, Source, Wiring

_TENSORS = ("input", "weight", "bias", "running_mean", "running_var")
# By the coarsest dtype of a step. A GPU may multiply float32 with the precision of float16.
_TOLERANCES = {"float32": 2e-3, "float16": 8e-3, "bfloat16": 6e-2}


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
    return Part(step, untouchable, found, has_budget=options.budget is not None)


def _tolerance(step: Step) -> float:
    """How far a replay may be off, if a kernel rounds otherwise than in the forward pass."""
    return max((_TOLERANCES.get(storage.dtype, 0) for storage in step.storages), default=0) or 1e-6


def _wire(plan: Plan, part_index: int, part: Part) -> dict[str, Wiring]:
    sites = {name: index for index, name in enumerate(part.step.nodes)}
    wirings: defaultdict[str, Wiring] = defaultdict(Wiring)
    numbers: dict[Replay, int] = {}
    # These start from sums that were added in no fixed order. Where such sums cancel, only
    # rounding is left, and no tolerance would do.
    noisy: set[Replay] = set()
    tolerance = _tolerance(part.step)

    def source(value: Value, replay: Replay, counter: int) -> Source:
        node = replay.op.node
        if value.port < 0:
            port, skew = ~value.storage.saves[0].index, 0
        else:
            port, skew = value.port, counter - node.result_counters[value.port]
        wirings[node.name].ports.add(port)
        return Source(sites[node.name], numbers[replay], port, skew, value.can_keep)

    for replay in plan.replays:
        op, reach = replay.op, replay.reach
        if op.part != part_index:
            continue
        wiring = wirings[op.node.name]
        numbers[replay] = len(wiring.replays)
        inputs = enumerate(zip(op.inputs, replay.sources, op.node.read_counters, strict=True))
        sources = {i: source(v, r, counter) for i, (v, r, counter) in inputs if v and r}
        stop = reach.storage.saves[0].index + 1 if reach.is_early else None
        wiring.replays.append(Rerun(sources, stop))
        wiring.is_random, wiring.copied, wiring.watched = op.is_random, op.copied, op.watched
        if any(r in noisy or r.op.node.is_unordered for r in replay.sources if r):
            noisy.add(replay)
    for need, replay in plan.servers:
        if need.part == part_index:
            found = source(need.value, replay, need.save.counter)
            if not need.value.storage.may_be_unset and replay not in noisy:
                found = found._replace(tolerance=tolerance)
            wirings[need.holder.name].releases[need.save.index] = found
    for name, wiring in wirings.items():
        node = part.step.nodes[name]
        wiring.tensors, wiring.saves = len(node.reads), node.saves
        wiring.is_switched = node.is_switched
        wiring.made_bytes = sum(storage.nbytes for storage in node.results if storage)
        if name in part.shortcuts:
            wiring.unused = part.shortcuts[name].unused
            wiring.memo = [storage.saves[0].index for storage in node.inner]
        wiring.writes = [i for i in node.writes if i not in wiring.unused]
    return wirings


def recompute(module: BoundGraph, part: Part, plan: Plan | None, index: int = 0) -> BoundGraph:
    """`module` with the replays that `plan` has for `part`, which is its part number `index`."""
    wirings = plan and _wire(plan, index, part)
    if not wirings:
        return module
    graph, sites, taken = module.copy_graph(), {}, Counter[str]()
    nodes = list(graph.nodes)
    with graph.inserting_before(next(node for node in nodes if node.op.startswith("call"))):
        start = graph.create_node("call_function", tape.start_tape, name="tape")
    for position, node in enumerate(nodes):
        if node.name not in wirings:
            continue
        wiring = wirings[node.name]
        name, wiring.subject = _site_name(node, wiring, taken), describe(node)
        with graph.inserting_before(node):
            function, args = _callable(node, graph)
        if node.name in part.shortcuts and (shortcut := _shortcut(node, part.step)):
            wiring.shortcut = _by_name(*shortcut)
        sites[name] = Site(position, function, wiring)
        node.op, node.target, node.args = "call_module", name, (start, *args)
    sites[name].warns = part.has_budget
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
