"""The nodes that a tiled or fused region may contain, with their kernels."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from torch import fx

from memsave_fx.capture.functions import autograd_function
from memsave_fx.ir.graph import NUMBER
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Storage
from memsave_fx.options import Options
from memsave_fx.trace.dataflow import Op
from memsave_fx.trace.observe import Traced


class Survey:
    """Nodes go by their position in the graph."""

    def __init__(self, traced: Traced, options: Options) -> None:
        self.traced, self.nodes = traced, list(traced.graph.body.nodes)
        self.records = [traced.trace.nodes[node.name] for node in self.nodes]
        self.untouched = {
            position
            for position, (node, record) in enumerate(zip(self.nodes, self.records, strict=True))
            if options.excludes(origin(node).module) or record.is_overwritten
        }
        ops: dict[int, list[Op]] = {p: [] for p in range(len(self.nodes)) if self._is_open(p)}
        for op in traced.ops:
            ops.get(op.position, []).append(op)
        # It lacks the nodes that end a region.
        self.ops = {at: own for at, own in ops.items() if all(op.is_movable for op in own)}

    def _is_open(self, position: int) -> bool:
        node, call = self.nodes[position], self.traced.calls.get(self.nodes[position].name)
        return stays_outside(node) or (
            node.op in ("call_function", "call_method")
            and node.target is not autograd_function
            and position not in self.untouched
            and not self.records[position].hazard
            and bool(call and call.is_for_result)
        )

    @cached_property
    def last_writes(self) -> dict[Storage | None, int]:
        records = enumerate(self.records)
        return {record.reads[i][0]: position for position, record in records for i in record.writes}

    def is_changed_later(self, window: range, makers: Collection[int]) -> bool:
        """Whether the graph goes on to change what `window` reads and `makers` did not make."""
        own = {storage for position in makers for storage in self.records[position].made}
        held = {storage for position in window for storage, _ in self.records[position].reads}
        return any(self.last_writes.get(storage, -1) >= window.stop for storage in held - own)


def stays_outside(node: fx.Node) -> bool:
    """Whether `node` only fetches an input, so that a region may run past it but not take it in."""
    return node.op in ("placeholder", "get_attr") or bool(node.meta.get(NUMBER))
