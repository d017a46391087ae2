"""Running a captured graph: finding, loading or making the plans for each kind of call."""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from memsave_fx.capture.lengths import OpenSizes
from memsave_fx.compat import modes, private
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import BudgetError, MemsaveError
from memsave_fx.ir import source
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import FIXED, Graph
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.pipeline import Planned, eager_footprint, plan_graph
from memsave_fx.planner.choose import Goal, Role
from memsave_fx.runtime import cache, keys, sizes
from memsave_fx.runtime.module import BoundModule, emit
from memsave_fx.runtime.progress import doing
from memsave_fx.trace import observe
from memsave_fx.trace.fake import stand_ins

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
    is_exact: bool = True  # whether they were made for the very sizes of a call
    measured_peak: int | None = None  # of a step that was this one graph
    plan_as_part: Callable[[], list[Plan]] = list
    _choices: list[Plan] | None = None

    def choices(self) -> list[Plan]:
        """For a graph that has been followed: the plans to choose among, with a lean one first."""
        if self._choices is None:
            self._choices = self.plan_as_part()
            self.plan_as_part = list
        return self._choices


class Runner:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.known = LRU[Plans | None](64)  # None for a bucket whose top has no plan
        inputs = enumerate(graph.body.find_nodes(op="placeholder"))
        self._varying = [position for position, node in inputs if not node.meta.get(FIXED)]
        self._name = f"a graph of {len(graph.body.nodes):,} nodes"
        self._open_sizes = OpenSizes(graph)
        self._modules = LRU[tuple[Plan, BoundModule]](256)
        self._emitted = LRU[BoundModule](64)

    def inherit(self, earlier: Runner) -> None:
        """Takes the plans that still suit, from a runner for another share of the same `memory`."""
        is_resident = self.options.budget and self.options.budget.is_resident
        if is_resident and _apart_from_room(earlier.options) == _apart_from_room(self.options):
            self._modules, self._emitted = earlier._modules, earlier._emitted
            known = earlier.known.items.items()
            self.known.items.update(pair for pair in known if pair[1] and self._suit(pair[1].plans))

    def _suit(self, plans: list[Plan]) -> bool:
        """What `memory` leaves differs a little in each run, and after each trace."""
        budget, plan = self.options.budget, plans[0]
        if not (budget and budget.is_resident and budget.nbytes and plan.footprint):
            return False
        peak = plan.footprint.retained_peak if budget.is_retained else plan.footprint.peak
        return peak <= budget.nbytes < 2 * (plan.budget or 0) and not (plan.minimum or plan.warning)

    def plans_for(
        self, inputs: Sequence[Any], role: Role = Role.MODEL, prefix: Callable[[], str] = str
    ) -> Plans:
        """`prefix` gives the path of the module from which the paths in the graph start."""
        varying = [inputs[position] for position in self._varying]
        kind = keys.situation(), role, *map(keys.kind_of, varying)
        found = keys.sizes_of(varying)
        if (kind, found) not in self.known.items:
            if bucket := sizes.bucket_of(self._open_sizes.read(inputs), self.options):
                plan_bucket = partial(self._plan_bucket, bucket, inputs, role, prefix)
                if plans := self.known.get(((kind, "bucket"), bucket.tops), plan_bucket):
                    return plans
            known: Any = list(self.known.items)
            near = (s for k, s in known if k == kind and sizes.is_near(found, s, self.options))
            found = next(near, found)
        plans = self.known.get((kind, found), lambda: self._plan(inputs, role, prefix()))
        assert plans
        return plans

    def _plan_bucket(
        self, bucket: sizes.Bucket, inputs: Sequence[Any], role: Role, prefix: Callable[[], str]
    ) -> Plans | None:
        """None if the top of the bucket does not fit, or is longer than the model can take."""
        longest = self._open_sizes.resized(inputs, bucket.tops)
        shortest = bucket.bottoms and self._open_sizes.resized(inputs, bucket.bottoms)
        try:
            plans = longest and self._plan(longest, role, prefix(), False, shortest)
        except BudgetError:
            return None
        if not plans or not (plan := plans.plans[0]).footprint or plan.warning or plan.minimum:
            return None
        return plans

    @modes.no_garbage_collection()  # also while a stored plan is read and emitted
    def _plan(
        self,
        inputs: Sequence[Any],
        role: Role,
        prefix: str,
        is_exact: bool = True,
        shortest: Sequence[Any] | None = None,
    ) -> Plans:
        """A fault of the compiler's loses this graph's savings, and nothing else."""
        options = self.options
        if role in (Role.FOLLOWED, Role.EVALUATION):  # no tape can follow Inductor's kernels
            options = options.without_inductor()
        goal = Goal(options.budget, self.device_for(inputs), role, is_for_bucket=not is_exact)
        if role is Role.FOLLOWED:
            data = (t for t in tensors_in(inputs) if not isinstance(t, torch.nn.Parameter))
            goal = goal._replace(has_trained_data=any(t.requires_grad and t.is_leaf for t in data))
            goal = goal._replace(may_offload=options.offload is not None)
        try:
            if shortest:
                goal = goal._replace(eager=eager_footprint(self.graph, shortest, options, goal))
            plans = self.make_plans(inputs, options, goal, prefix)
            self.module(plans[0])
        except (MemsaveError, Warning):
            raise
        except Exception as error:
            plans = [self.on_failure(error)]
        found = Plans(plans, is_exact)
        if role is Role.FOLLOWED:
            found.plan_as_part = partial(self._choices, stand_ins(inputs), modes.settings(), prefix)
        return found

    def _choices(self, inputs: Sequence[Any], settings: tuple[Any, ...], prefix: str) -> list[Plan]:
        with modes.Switched(modes.switches_to(settings)):
            return self._plan(inputs, Role.PART, prefix).plans

    def device_for(self, inputs: Sequence[Any]) -> Device:
        return device_of((*tensors_in(inputs), *self.graph.attributes()))

    # `explain` overrides the next three.

    def on_failure(self, error: Exception) -> Plan:
        _log.info("Could not plan %s", self._name, exc_info=error)
        return Plan(warning=f"leaves {self._name} as it is in eager, after {source.summary(error)}")

    def make_plans(
        self, inputs: Sequence[Any], options: Options, goal: Goal, prefix: str
    ) -> list[Plan]:
        start = time.perf_counter()
        is_resident = bool(options.budget and options.budget.is_resident)
        is_shared = is_resident and goal.is_whole  # by all the budgets that its plan suits
        named = _apart_from_room(options) if is_shared else options
        settings = goal._replace(budget=named.budget), keys.situation(), named.to_dict()
        key = keys.stored_key(self.graph, inputs, *settings)
        if key and (stored := cache.load(key)) and (not is_shared or self._suit(stored)):
            _log.info("Loaded the plan for %s in %.2f s", self._name, time.perf_counter() - start)
            return stored
        plans = self.compile(inputs, options, goal).plans
        if is_resident:
            gc.collect()  # the traces, which the step has no room for
        if key and plans[0].footprint and not any(plan.is_provisional for plan in plans):
            cache.store(key, plans)
        return plans

    def run(self, plan: Plan, inputs: Sequence[Any]) -> Any:
        return self.module(plan).forward(*inputs)

    def compile(self, inputs: Sequence[Any], options: Options, goal: Goal) -> Planned:
        start = time.perf_counter()
        with doing(f"memsave is planning {self._name}", _QUIET_SECONDS):
            planned = plan_graph(self.graph, inputs, options, goal)
        is_too_large = len(self.graph.body.nodes) > observe.MAX_NODES
        if options.budget and goal.role is Role.MODEL and is_too_large:
            raise MemsaveError(planned.traces[()].trace.stopped)
        seconds = time.perf_counter() - start
        _log.info("Planned %s for %s in %.2f s", self._name, goal.device.name, seconds)
        for note in filter(None, (*planned.plans[0].notes, planned.plans[0].warning)):
            _log.info("%s", note)
        return planned

    def module(self, plan: Plan) -> BoundModule:
        def find() -> tuple[Plan, BoundModule]:
            key = plan.candidates, plan.sites, plan.uses_inductor
            return plan, self._emitted.get(key, partial(emit, self.graph, plan, self.options))

        return self._modules.get(id(plan), find)[1]  # which spares hashing it


def _apart_from_room(options: Options) -> Options:
    budget = options.budget
    return replace(options, budget=replace(budget, nbytes=None)) if budget else options
