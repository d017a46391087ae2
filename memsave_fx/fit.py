"""Choosing the plan for a step: by the default's taste, or to fit a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memsave_fx.analysis.probe import measure_workspaces
from memsave_fx.capture.canonical import op_name
from memsave_fx.capture.graph import BoundGraph
from memsave_fx.errors import BudgetError, MemsaveError
from memsave_fx.plan.budget import Budget
from memsave_fx.plan.problem import Part, Problem
from memsave_fx.plan.search import Ladder
from memsave_fx.plan.simulate import Plan, simulate
from memsave_fx.plan.step import Step
from memsave_fx.plan.units import format_bytes
from memsave_fx.source import at, origin

MAX_NODES = 50_000
_LOSS_TENSORS = 4  # the reserve for a loss outside the graph, in float32 copies of the outputs
_SLACK = 12 * 1024  # for the scalars and generator states that kernels allocate unseen
_PROBE_TO_EXPLAIN = 2**30  # how far probes may exceed a budget that is going to be refused


class Choice(NamedTuple):
    plan: Plan | None = None
    budget: int | None = None  # in bytes


def choose(
    part: Part, eager: Step, budget: Budget | None, is_whole: bool, module: BoundGraph
) -> Choice:
    """The plan for one graph, with no knowledge of any other."""
    if budget and is_whole:
        return fit(
            [replace(part, held_until=[1] * len(part.step.outputs))], [eager], budget, [module]
        )
    if budget:
        measure_workspaces([part.step, eager], budget.nbytes or math.inf)
    problem = Problem([part])
    if not is_whole and part.step.loss_input_bytes:
        # Later graphs pile on top of what this one keeps, so let that set the peak.
        problem = Problem([part], reserve=max(problem.during, default=0))
    ladder = Ladder(problem)
    return Choice(ladder.leanest() if budget else ladder.default())


def fit(
    parts: Sequence[Part], eager: Sequence[Step], budget: Budget, modules: Sequence[BoundGraph]
) -> Choice:
    """The cheapest plan with which all the `parts` of a step stay within `budget`."""
    steps = [*eager, *(part.step for part in parts)]

    def in_bytes() -> int | None:
        return budget.in_bytes(simulate(Problem([Part(step) for step in eager]), {}).own_peak)

    def ladder() -> Ladder:
        return Ladder(Problem(parts, _LOSS_TENSORS * parts[-1].step.loss_input_bytes, _SLACK))

    measure_workspaces(steps, math.inf if (guess := in_bytes()) is None else guess)
    plans, limit = ladder(), in_bytes()
    if limit is None:
        return Choice(plans.leanest(), plans.leanest().peak)
    if plans.within(limit) is None and measure_workspaces(steps, _PROBE_TO_EXPLAIN):
        plans, limit = ladder(), in_bytes() or 0
    if plan := plans.within(limit):
        return Choice(plan, limit)
    raise _refusal(plans, limit, modules)


def check_size(module: BoundGraph) -> str | None:
    if (count := len(module.graph.nodes)) <= MAX_NODES:
        return None
    return (
        f"The graph has {count:,} nodes, and at most {MAX_NODES:,} can be planned. "
        "Compile the model's blocks one by one."
    )


def _refusal(plans: Ladder, limit: int, modules: Sequence[BoundGraph]) -> MemsaveError:
    problem, leanest = plans.problem, plans.leanest()
    time = leanest.peak_time
    index, name = problem.working[time]
    node = next((node for node in modules[index].graph.nodes if node.name == name), None)
    if node is None:
        where = "between forward and backward"
    else:
        path, line = origin(node)
        way = "forward" if time < problem.turn else "backward"
        where = f"in the {way} of {op_name(node)}{f' in {path}' if path else ''}{at(line)}"
    shares = {
        "gradients and tensors in use": problem.during[time],
        "kernel workspace": problem.workspace[time],
        "outputs, and the reserve for the loss": problem.outside[time] - _SLACK,
    }
    shares["saved and recomputed tensors"] = leanest.peak - _SLACK - sum(shares.values())
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    held = "; ".join(f"{format_bytes(size)} of {what}" for what, size in ranked if size > 0)
    return BudgetError(
        f"The step does not fit in {format_bytes(limit)}. The smallest budget that it fits is "
        f"{leanest.peak} bytes ({format_bytes(leanest.peak)}), which is reached {where}: {held}. "
        'Raise the budget, pass budget="min", or use a smaller batch.',
        leanest.peak,
    )
