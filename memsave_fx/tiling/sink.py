"""The pass that brings a loss and the heads that feed it side by side, so that they can be tiled.

A teacher's head runs under `no_grad`, long before the loss. A student's may run under autocast, and
its loss outside. Such nodes move down to the last of them, and take their modes along.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from memsave_fx.compat import modes
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.tiling.loop import BIG
from memsave_fx.tiling.search import SMALLEST, is_head
from memsave_fx.tiling.survey import Survey
from memsave_fx.trace.dataflow import Operand

_UNSEEN_MODES = ("stream", "inference_mode")  # which a node cannot take along


def offer_sinks(survey: Survey) -> Form:
    found, taken = list[Candidate](), set[int]()
    for group in _groups(survey):
        moved = _with_dependents(survey, group)
        if taken.isdisjoint(moved) and _is_scattered(survey, moved) and _may_move(survey, moved):
            taken.update(moved)
            found += filter(None, [_candidate(survey, moved)])
    return tuple(found)


def _groups(survey: Survey) -> list[set[int]]:
    """The positions of the largest heads, each with the nodes that reduce what it makes."""
    ops, output = survey.traced.ops, len(survey.nodes) - 1
    largest = max((v.numel for op in ops for v in op.results if not v.base), default=0)
    groups, leaks = dict[Operand, set[int]](), {output}
    for op in ops if largest > SMALLEST else ():
        read = [groups[value] for value in op.inputs if value in groups]
        if not read and not is_head(op, largest):
            continue
        if op.position not in survey.ops or (read and op.kernel.is_heavy):
            leaks.add(op.position)
        merged = {op.position}.union(*read)
        groups = {v: merged if any(g is r for r in read) else g for v, g in groups.items()}
        groups.update((v, merged) for v in op.results if v.numel >= BIG * largest / 2)
    distinct = {id(group): group for group in groups.values()}
    return [group for group in distinct.values() if group.isdisjoint(leaks)]


def _with_dependents(survey: Survey, group: set[int]) -> list[int]:
    moved = {}
    for position in range(min(group), max(group) + 1):
        node = survey.nodes[position]
        if position in group or any(given in moved for given in node.all_input_nodes):
            moved[node] = position
    return list(moved.values())


def _is_scattered(survey: Survey, moved: list[int]) -> bool:
    """Whether something lies among these nodes that no region could take in."""
    others = set(range(moved[0], moved[-1])).difference(moved)
    return any(
        position not in survey.ops or any(op.kernel.is_heavy for op in survey.ops[position])
        for position in others
    )


def _may_move(survey: Survey, moved: list[int]) -> bool:
    own = {storage for position in moved for storage in survey.records[position].made}
    for position in moved:
        record = survey.records[position]
        outside = (storage for storage, _ in record.reads if storage not in own)
        is_changed = any(survey.last_writes.get(storage, -1) >= position for storage in outside)
        if position not in survey.ops or is_changed:
            return False
        if any(op.kernel.is_random for op in survey.ops[position]):
            return False
    names = (str(node.target) for node in survey.nodes[: moved[-1]] if node.op == "call_function")
    return not any(word in name for name in names for word in _UNSEEN_MODES)


def _candidate(survey: Survey, moved: list[int]) -> Candidate | None:
    names = tuple(survey.nodes[position].name for position in moved)
    there, changes = survey.traced.calls[names[-1]].settings, []
    for name, position in zip(names, moved, strict=True):
        own = survey.traced.calls[name].settings if survey.ops[position] else there
        if (found := modes.mode_changes(own, there)) is None:
            return None
        changes.append(found)
    return Candidate(Kind.SINK, names, modes=tuple(changes))


def emit_sink(first: fx.Node, candidate: Candidate) -> None:
    nodes = {node.name: node for node in first.graph.nodes}
    last = nodes[candidate.nodes[-1]]
    for name, changes in zip(candidate.nodes[:-1], candidate.modes, strict=False):
        last.prepend(node := nodes[name])
        if changes:
            node.op, node.target = "call_function", in_modes(node.target, changes)


def in_modes(target: str | Callable[..., Any], changes: modes.ModeChanges) -> Callable[..., Any]:
    """`target` is a function or the name of a method."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # Outside an autocast block, nothing would ever clear the cache of casts.
        with modes.Switched(modes.switches_in(changes)), modes.uncached_casts():
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"moved_{getattr(target, '__name__', target)}"
    return call
