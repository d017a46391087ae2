"""For each storage that eager keeps in one graph: what was done, or why nothing was."""

from __future__ import annotations

from collections import Counter

from torch import fx

from memsave_fx.explain.report import KeptStorage
from memsave_fx.ir.calls import op_name
from memsave_fx.ir.graph import OPAQUE
from memsave_fx.ir.plan import Kind, Plan
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Key, Storage
from memsave_fx.passes.rules import rule_for
from memsave_fx.pipeline import Planned
from memsave_fx.planner.swaps import freed_by


def kept_storages(planned: Planned, plan: Plan, prefix: str = "") -> list[KeptStorage]:
    """`prefix` is the path of the module from which the paths in the graph start."""
    describer = _Describer(planned, plan, prefix)
    kept = describer.eager.kept.items()
    return [describer.row(key, storage) for key, storage in kept if not storage.is_input]


class _Describer:
    def __init__(self, planned: Planned, plan: Plan, prefix: str) -> None:
        self._candidates, self._prefix = planned.candidates.of(plan.candidates), prefix
        before, after = (planned.traces[f] for f in (self._candidates.respellings, plan.candidates))
        self.eager, self._final = before.trace, after.trace
        self._nodes = {node.name: node for t in (after, before) for node in t.graph.body.nodes}
        regions = (c for c in plan.candidates if c.kind in (Kind.TILE, Kind.FUSE, Kind.PIECES))
        self._regions = {name: region.kind for region in regions for name in region.nodes}
        self._swappable = freed_by(self._candidates.swaps)
        self._releases = {swap.node: swap.releases for swap in self._candidates.swaps}
        # What comes out of a region has another key there.
        self._renamed = {
            old: new
            for name in self._regions.keys() & self._final.nodes.keys() & self.eager.nodes.keys()
            for old, new in zip(
                self.eager.nodes[name].results, self._final.nodes[name].results, strict=False
            )
        }
        self._released = Counter(
            storage
            for site in plan.sites
            for storage, source in zip(
                self._final.nodes[site.node].saved, site.releases, strict=True
            )
            if source
        )

    def row(self, key: Key, storage: Storage) -> KeptStorage:
        node = self._nodes[key.node]
        where = self._path(node), str(origin(node).line or ""), op_name(node)
        renamed = self._renamed.get(storage)
        final = self._final.kept.get((renamed and renamed.key) or key)
        region = next(filter(None, map(self._regions.get, (key.node, *storage.holders))), None)
        if final is None and region is Kind.TILE:
            fate = "tiled", "backward makes it again, a tile at a time"
        elif final is None and region is Kind.PIECES:
            fate = "recomputed", "the layer runs in pieces along time, which backward can replay"
        elif final is None and region:
            fate = "recomputed", "Inductor's backward kernel makes it again, or keeps a bit mask"
        elif final is None:
            fate = self._how_freed(storage)
        elif final.saves and self._released[final] == len(final.saves):
            fate = "recomputed", f"backward makes it again for {self._name(final.holders[-1])}"
        else:
            fate = "kept", self._why_kept(key, storage) + self._why_not_recomputed(key)
        return KeptStorage(storage.nbytes, storage.shape, storage.dtype, *where, *fate)

    def _path(self, node: fx.Node) -> str:
        return f"{self._prefix}.{origin(node).module}".strip(".")

    def _how_freed(self, storage: Storage) -> tuple[str, str]:
        holders = (self._nodes[name] for name in storage.holders)
        swaps = {op_name(node): rule for node in holders if (rule := rule_for(node))}
        action = min((rule.action for rule in swaps.values()), default="dropped")
        return action, "; ".join(f"{op} keeps {rule.keeps}" for op, rule in swaps.items())

    def _why_kept(self, key: Key, storage: Storage) -> str:
        if storage in self._swappable and key.output is not None:
            is_in_region = self._regions.keys() & storage.holders
            return "a tiled or fused region starts from it" if is_in_region else _NO_GAIN
        if storage.is_output:
            return "it is a result of the graph"
        refusals = self._candidates.refusals
        stubborn = [name for name in storage.holders if storage not in self._releases.get(name, ())]
        # A holder that needs the values is the better reason, as no option would free them.
        name = min(stubborn or [key.node], key=refusals.__contains__)
        return f"{self._name(name)} {refusals.get(name, 'needs its values')}"

    def _why_not_recomputed(self, key: Key) -> str:
        is_whole = key.node in self._regions or OPAQUE in self._nodes[key.node].meta
        if is_whole or (record := self._final.nodes[key.node]).pinned or not record.refusal:
            return ""
        return f"; the op that makes it {record.refusal}"

    def _name(self, name: str) -> str:
        node = self._nodes[name]
        op = "" if node.op == "call_module" else op_name(node)
        return " in ".join(filter(None, (op, self._path(node))))


_NO_GAIN = "a swap would not lower the peak"
