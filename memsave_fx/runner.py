"""Running a captured graph: finding, loading or making the plans for each kind of call."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from memsave_fx.analysis import observe
from memsave_fx.compat import private
from memsave_fx.devices.speeds import device_of
from memsave_fx.emit.module import BoundModule, emit, readable
from memsave_fx.errors import MemsaveError
from memsave_fx.ir.budget import RETAINED
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import FIXED, Graph
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.pipeline import Planned, plan_graph
from memsave_fx.planner.choose import Goal, Role
from memsave_fx.report.graph import report_on
from memsave_fx.runtime import cache, keys
from memsave_fx.runtime.progress import doing
from memsave_fx.runtime.recent import Recent

_NEAR = 0.75  # a plan for a budget in bytes also serves sizes down to this share of its own
_QUIET_SECONDS = 5
_log = logging.getLogger("memsave_fx")


def records_gradients() -> bool:
    """Whether a call now would keep anything that a plan could save."""
    return torch.is_grad_enabled() and not private.is_transformed()


@dataclass(eq=False)
class Plans:
    """For one kind of call."""

    plans: list[Plan]
    device: Device
    planned: Planned | None = None  # how they came about, if a report may be wanted


class Runner:
    def __init__(
        self, graph: Graph, options: Options, explains: bool = False, device: Device | None = None
    ) -> None:
        """`device` is the one to plan for, if it is not that of the inputs."""
        self.graph, self.options, self.known = graph, options, Recent[Plans](64)
        self._explains, self._device = explains or options.verbose, device
        inputs = enumerate(graph.body.find_nodes(op="placeholder"))
        self._varying = [position for position, node in inputs if not node.meta.get(FIXED)]
        self._modules = Recent[tuple[Plan, BoundModule]](64)
        self._warned: set[str] = set()

    def plans_for(
        self, inputs: Sequence[Any], role: Role = Role.MODEL, prefix: Callable[[], str] = str
    ) -> Plans:
        """`prefix` gives the path of the module from which the paths in the graph start."""
        varying = [inputs[position] for position in self._varying]
        kind = keys.situation(), role, *map(keys.kind_of, varying)
        key = kind, self._planned_sizes(kind, keys.sizes_of(varying))
        return self.known.get(key, lambda: self._load_or_plan(inputs, role, prefix))

    def _planned_sizes(self, kind: Hashable, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Every plan is right at any size, so sizes need only be near enough for it to be good."""
        budget = self.options.budget
        if self.options.compiler == "inductor":
            return sizes  # its kernels, and the choice of layout, are for exact sizes
        if budget is None:
            return tuple(size.bit_length() for size in sizes)
        if budget.share is None and (kind, sizes) not in self.known.items:
            known: Any = list(self.known.items)
            for other_kind, planned in known:
                pairs = zip(sizes, planned, strict=False)
                if other_kind == kind and all(_NEAR * b <= a <= b for a, b in pairs):
                    return planned
        return sizes

    def _load_or_plan(self, inputs: Sequence[Any], role: Role, prefix: Callable[[], str]) -> Plans:
        graph, options, start = self.graph, self.options, time.perf_counter()
        name = f"a graph of {len(graph.body.nodes):,} nodes"
        device = self._device or device_of((*tensors_in(inputs), *graph.attributes()))
        goal = Goal(options.budget, device, role)
        key = keys.stored_key(graph, inputs, goal, keys.situation(), options.to_dict())
        if key and not self._explains and (stored := cache.load(key)):
            _log.info("Loaded the plan for %s in %.2f s", name, time.perf_counter() - start)
            return Plans(stored, device)
        with doing(f"memsave is planning {name}", _QUIET_SECONDS):
            planned = plan_graph(graph, inputs, options, goal)
        first = planned.plans[0]
        if (
            options.budget
            and role in (Role.MODEL, Role.PART)
            and len(graph.body.nodes) > observe.MAX_NODES
        ):
            raise MemsaveError(planned.traces[()].trace.stopped)
        _log.info("Planned %s for %s in %.2f s", name, device.name, time.perf_counter() - start)
        for note in filter(None, (*first.notes, first.warning)):
            _log.info("%s", note)
        if (
            key
            and not self._explains
            and first.footprint
            and not any(p.is_provisional for p in planned.plans)
        ):
            cache.store(key, planned.plans)
        if options.verbose:
            module = self.module(first)
            print(
                readable(module),
                report_on(planned, first, module, inputs, device, prefix()),
                sep="\n\n",
            )
        return Plans(planned.plans, device, planned if self._explains else None)

    def module(self, plan: Plan) -> BoundModule:
        return self._modules.get(id(plan), lambda: (plan, emit(self.graph, plan, self.options)))[1]

    def run(self, plan: Plan, inputs: Sequence[Any]) -> Any:
        output, budget = self.module(plan).forward(*inputs), self.options.budget
        if plan.footprint and plan.budget and budget and budget.is_limit and not budget.is_retained:
            self._watch_retention(output, plan.footprint.retained_peak - plan.budget)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if plan.warning and plan.warning not in self._warned:
            self._warned.add(plan.warning)
            warnings.warn(f"memsave {plan.warning}", stacklevel=2)
        return output

    def _watch_retention(self, output: Any, excess: int) -> None:
        @private.never_compiled
        def on_backward(_: Any) -> None:
            budget = self.options.budget
            if private.keeps_graph() and budget and not budget.is_retained:
                self.options = replace(self.options, budget=replace(budget, is_retained=True))
                self.known.items.clear()
                warnings.warn(RETAINED.format(format_bytes(excess)), stacklevel=2)

        for tensor in tensors_in(output) if excess > 0 else ():
            if tensor.grad_fn is not None and not private.is_fake(tensor):
                tensor.grad_fn.register_prehook(on_backward)
