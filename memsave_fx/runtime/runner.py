"""Running a captured graph: finding, loading or making the plans for each kind of call."""

from __future__ import annotations

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from memsave_fx.capture.lengths import OpenSizes
from memsave_fx.compat import private
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import MemsaveError
from memsave_fx.explain.storages import report_on
from memsave_fx.ir import source
from memsave_fx.ir.budget import RETAINED
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import FIXED, Graph
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import Options
from memsave_fx.pipeline import Planned, plan_graph, plan_lengths
from memsave_fx.planner.choose import Goal, Role
from memsave_fx.runtime import cache, keys, sizes
from memsave_fx.runtime.module import BoundModule, emit, readable
from memsave_fx.runtime.progress import doing
from memsave_fx.trace import observe

_WHOLE_ROLES = (Role.STEP, Role.MODEL, Role.EVICTED)  # in which a graph has one plan for a limit
_QUIET_SECONDS = 5
_log = logging.getLogger("memsave_fx")


def records_gradients() -> bool:
    """Whether a call now would keep anything that a plan could save."""
    return torch.is_grad_enabled() and not private.is_transformed()


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """In inference mode torch hides the kernels of a layer, so tiles are made under `no_grad`."""
    with torch.inference_mode(False), torch.no_grad():
        yield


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
        self.graph, self.options, self.known = graph, options, LRU[Plans](64)
        self._explains, self._device = explains or options.verbose, device
        inputs = enumerate(graph.body.find_nodes(op="placeholder"))
        self._varying = [position for position, node in inputs if not node.meta.get(FIXED)]
        self._modules = LRU[tuple[Plan, BoundModule]](256)
        self._name, self._open_sizes = (
            f"a graph of {len(graph.body.nodes):,} nodes",
            OpenSizes(graph),
        )
        self._ahead = LRU[dict[tuple[int, ...], list[Plans]]](16)  # by the lengths first seen
        self._emitted = LRU[BoundModule](64)
        self._warned: set[str] = set()

    def plans_for(
        self, inputs: Sequence[Any], role: Role = Role.MODEL, prefix: Callable[[], str] = str
    ) -> Plans:
        """`prefix` gives the path of the module from which the paths in the graph start."""
        varying = [inputs[position] for position in self._varying]
        kind = keys.situation(), role, *map(keys.kind_of, varying)
        found = keys.sizes_of(varying)
        if (kind, found) not in self.known.items:
            if ahead := self._planned_ahead(kind, inputs, role):
                return ahead
            known: Any = list(self.known.items)
            reach = sizes.reach_of(self.options)
            near = (s for k, s in known if k == kind and sizes.is_within(found, s, reach))
            found = next(near, found)
        return self.known.get((kind, found), lambda: self._plan_or_leave(inputs, role, prefix))

    def _plan_or_leave(self, inputs: Sequence[Any], role: Role, prefix: Callable[[], str]) -> Plans:
        """A fault of the compiler's loses this graph's savings, and nothing else."""
        try:
            found = self._load_or_plan(inputs, role, prefix)
            self.module(found.plans[0])
        except (MemsaveError, Warning):
            raise
        except Exception as error:
            if self._explains and not self.options.verbose:
                raise
            _log.info("Could not plan %s", self._name, exc_info=True)
            warning = f"leaves {self._name} as it is in eager, after {source.summary(error)}"
            return Plans([Plan(warning=warning)], device_of(tensors_in(inputs)))
        return found

    def _planned_ahead(self, kind: Hashable, inputs: Sequence[Any], role: Role) -> Plans | None:
        """Once Dynamo has left a length open, a limit gets plans for all lengths at once."""
        budget = self.options.budget
        if not budget or not budget.is_limit or budget.is_retained or self._explains:
            return None
        lengths, others = self._open_sizes.read(inputs)
        if not lengths or role not in _WHOLE_ROLES or self.options.compiler == "inductor":
            return None
        known = self._ahead.get((kind, others), dict)
        for _ in range(2):
            for planned, spans in known.items():
                for plans in spans:
                    if sizes.is_in_span(lengths, planned, plans.plans[0].span, bool(budget.share)):
                        return plans
            reach = sizes.reach_of(self.options)
            if any(sizes.is_within(lengths, planned, reach) for planned in known):
                break
            try:
                known[lengths] = self._load_or_plan_lengths(inputs, role)
            except (MemsaveError, Warning):
                raise
            except Exception:  # each length then gets a plan of its own
                _log.info("Could not plan %s at many lengths", self._name, exc_info=True)
                known[lengths] = []
        return None

    def _load_or_plan_lengths(self, inputs: Sequence[Any], role: Role) -> list[Plans]:
        start, name = time.perf_counter(), f"{self._name} at many lengths"
        goal, key = self._goal(inputs, role, "lengths")
        if not (plans := key and cache.load(key)):
            with doing(f"memsave is planning {name}", _QUIET_SECONDS):
                plans = plan_lengths(self.graph, inputs, self.options, goal)
            _log.info("Planned %s in %.2f s", name, time.perf_counter() - start)
            if key and plans and not any(plan.is_provisional for plan in plans):
                cache.store(key, plans)
        for plan in plans:
            self.module(plan)
        return [Plans([plan], goal.device) for plan in plans]

    def _goal(self, inputs: Sequence[Any], role: Role, *more: str) -> tuple[Goal, str | None]:
        """With the key under which its plans are stored."""
        graph, options = self.graph, self.options
        device = self._device or device_of((*tensors_in(inputs), *graph.attributes()))
        goal = Goal(options.budget, device, role)
        settings = goal, keys.situation(), options.to_dict(), *more
        return goal, keys.stored_key(graph, inputs, *settings)

    def _load_or_plan(self, inputs: Sequence[Any], role: Role, prefix: Callable[[], str]) -> Plans:
        graph, options, start = self.graph, self.options, time.perf_counter()
        (goal, key), name = self._goal(inputs, role), self._name
        device = goal.device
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
        def find() -> tuple[Plan, BoundModule]:
            make = partial(emit, self.graph, plan, self.options)
            return plan, self._emitted.get((plan.candidates, plan.sites), make)

        return self._modules.get(id(plan), find)[1]  # which spares hashing it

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
