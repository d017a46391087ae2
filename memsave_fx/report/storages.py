"""Saying, for each storage that eager keeps, what was done to it or why nothing was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from memsave_fx.ir.calls import op_name
from memsave_fx.ir.graph import OPAQUE, BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Key, Step, Storage
from memsave_fx.passes.swap import Offers
from memsave_fx.passes.variants import Variant
from memsave_fx.planner.problem import refusal
from memsave_fx.planner.simulate import Plan
from memsave_fx.report.data import KeptStorage


@dataclass(frozen=True)
class Decisions:
    """All that the passes saw and chose for one graph."""

    original: BoundGraph
    baseline: Step  # of `original`
    captured: BoundGraph  # with some ops respelled for the passes
    offers: Offers
    eager: Step
    all_swapped: Step  # which shows who would still hold a storage
    variant: Variant
    variants: Sequence[Variant] = ()  # by level, if the graph may be planned again
    plan: Plan | None = None
    budget: int | None = None
    index: int = 0  # which part of the plan this graph is
    notes: Sequence[str] = ()


def kept_storages(decisions: Decisions, prefix: str = "") -> list[KeptStorage]:
    """`prefix` is the path of the module from which the paths in the graph start."""
    describer = _Describer(decisions, prefix)
    kept = decisions.eager.kept.items()
    return [describer.row(key, storage) for key, storage in kept if not storage.is_input]


def opaque_modules(captured: BoundGraph) -> list[str]:
    nodes = (node for node in captured.graph.nodes if OPAQUE in node.meta)
    return list({f"`{origin(n).module}` is left whole: it {n.meta[OPAQUE]}.": 0 for n in nodes})


class _Describer:
    def __init__(self, decisions: Decisions, prefix: str) -> None:
        self._decisions, self._prefix = decisions, prefix
        variant, eager = decisions.variant, decisions.eager
        graphs = variant.module.graph, decisions.captured.graph
        self._nodes = {node.name: node for graph in graphs for node in graph.nodes}
        self._regions = {name: region for region in variant.regions for name in region.nodes}
        # What comes out of a region has another name there.
        self._renamed = {
            old: new
            for name in self._regions.keys() & variant.part.step.nodes.keys()
            for old, new in zip(
                eager.nodes[name].results, variant.part.step.nodes[name].results, strict=False
            )
        }
        servers = decisions.plan.servers if decisions.plan else ()
        self._served = Counter(n.value.storage for n, _ in servers if n.part == decisions.index)

    def row(self, key: Key, storage: Storage) -> KeptStorage:
        node = self._nodes[key.node]
        where = self._path(node), str(origin(node).line or ""), op_name(node)
        renamed = self._renamed.get(storage)
        final = self._decisions.variant.part.step.kept.get((renamed and renamed.key) or key)
        region = next(filter(None, map(self._regions.get, (key.node, *storage.holders))), None)
        if final is None and region and region.size:
            fate = "tiled", "backward makes it again, a tile at a time"
        elif final is None and region:
            fate = "recomputed", "Inductor's backward kernel makes it again, or keeps a bit mask"
        elif final is None:
            fate = self._how_freed(storage)
        elif final.saves and self._served[final] == len(final.saves):
            fate = "recomputed", f"backward makes it again for {self._name(final.holders[-1])}"
        else:
            fate = "kept", self._why_kept(key, storage) + self._why_not_recomputed(key)
        return KeptStorage(storage.nbytes, storage.shape, storage.dtype, *where, *fate)

    def _path(self, node: fx.Node) -> str:
        return f"{self._prefix}.{origin(node).module}".strip(".")

    def _how_freed(self, storage: Storage) -> tuple[str, str]:
        rules = self._decisions.offers.rules
        swaps = {op_name(self._nodes[n]): rules[n] for n in storage.holders if n in rules}
        action = min((rule.action for rule in swaps.values()), default="dropped")
        return action, "; ".join(f"{op} keeps {rule.keeps}" for op, rule in swaps.items())

    def _why_kept(self, key: Key, storage: Storage) -> str:
        stubborn = self._decisions.all_swapped.kept.get(key)
        if stubborn is None and self._regions.keys() & storage.holders:
            return "a tiled or fused region starts from it"
        if stubborn is None:
            return "a swap would not lower the peak"
        if storage.is_output:
            return "it is a result of the graph"
        refusals = self._decisions.offers.refusals
        # A holder that needs the values is the better reason, as no option would free them.
        name = min(stubborn.holders or [key.node], key=refusals.__contains__)
        return f"{self._name(name)} {refusals.get(name, 'needs its values')}"

    def _why_not_recomputed(self, key: Key) -> str:
        part = self._decisions.variant.part
        is_whole = key.node in self._regions or OPAQUE in self._nodes[key.node].meta
        if is_whole or key.node in part.untouchable:
            return ""
        hazard = refusal(part, part.step.nodes[key.node])
        return f"; the op that makes it {hazard}" if hazard else ""

    def _name(self, name: str) -> str:
        node = self._nodes[name]
        op = "" if node.op == "call_module" else op_name(node)
        return " in ".join(filter(None, (op, self._path(node))))
