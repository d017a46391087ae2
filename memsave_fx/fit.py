"""Choosing the plan for a step: by the default's taste, or to fit a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsave_fx.analysis.probe import measure_workspaces
from memsave_fx.errors import BudgetError, MemsaveError
from memsave_fx.ir.budget import Budget, doubt
from memsave_fx.ir.calls import op_name
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import at, origin
from memsave_fx.ir.trace import Step
from memsave_fx.ir.units import format_bytes
from memsave_fx.passes.variants import Variants
from memsave_fx.planner.choose import Levels, Rung
from memsave_fx.planner.problem import Part, Problem
from memsave_fx.planner.simulate import Plan, simulate

MAX_NODES = 50_000
_LOSS_TENSORS = 4  # the reserve for a loss outside the graph, in float32 copies of the outputs
_SLACK = 12 * 1024  # for the scalars and generator states that kernels allocate unseen
_PROBE_TO_EXPLAIN = 2**30  # how far probes may exceed a budget that is going to be refused


@dataclass(frozen=True)
class Graph:
    """One graph of a step, as the planner is given it."""

    eager: Step
    variants: Variants
    held_until: Sequence[int] = ()  # as in `Part`
    last_reader: Sequence[int] = ()
    shards: int = 1

    def part(self, level: int) -> Part:
        part = self.variants(level).part
        return replace(
            part, held_until=self.held_until, last_reader=self.last_reader, shards=self.shards
        )


class Choice(NamedTuple):
    level: int = 0
    plan: Plan | None = None
    budget: int | None = None  # in bytes


def choose(graph: Graph, budget: Budget | None, is_whole: bool) -> Choice:
    """The plan for one graph, with no knowledge of any other."""
    if budget and is_whole:
        return fit([replace(graph, held_until=[1] * len(graph.eager.outputs))], budget)
    probed = 0 if budget is None else budget.nbytes or math.inf
    if probed:
        measure_workspaces([graph.eager], probed)
    # Later graphs pile on top of what this one keeps, so let that set the peak.
    is_followed = not is_whole and graph.eager.loss_input_bytes
    reserve = max(Problem([graph.part(0)]).during, default=0) if is_followed else 0
    levels = _levels([graph], probed, reserve, 0)
    level, _, plan = levels.leanest() if budget else levels.default()
    return Choice(level, plan)


def fit(graphs: Sequence[Graph], budget: Budget, taken: int = 0) -> Choice:
    """The cheapest plan within `budget` for all the `graphs` of a step, beside `taken` bytes."""
    eager = [graph.eager for graph in graphs]

    def in_bytes() -> float:
        parts = [Part(graph.eager, shards=graph.shards) for graph in graphs]
        peak = simulate(Problem(parts), {}).own_peak + taken
        return math.inf if (size := budget.in_bytes(peak)) is None else size

    reserve = _LOSS_TENSORS * eager[-1].loss_input_bytes
    for probed in sorted({guess := in_bytes(), max(guess, _PROBE_TO_EXPLAIN)}):
        measure_workspaces(eager, probed)
        levels, limit = _levels(graphs, probed, reserve, _SLACK + taken), in_bytes()
        if limit == math.inf:
            level, _, plan = levels.leanest()
            return Choice(level, plan, plan.peak)
        if rung := levels.within(limit, budget.is_retained):
            return Choice(rung.level, rung.plan, int(limit))
    raise _refusal(levels.leanest(), int(limit), graphs, taken)


def _levels(graphs: Sequence[Graph], probed: float, reserve: int, slack: int) -> Levels:
    """Kernels of up to `probed` bytes have their workspace measured."""

    def problem_at(level: int) -> Problem | None:
        if level and all(graph.variants(level) is graph.variants(level - 1) for graph in graphs):
            return None
        parts = [graph.part(level) for graph in graphs]
        if probed:
            measure_workspaces([part.step for part in parts], probed)
        return Problem(parts, reserve, slack)

    return Levels(problem_at)


def check_size(module: BoundGraph) -> str | None:
    if (count := len(module.graph.nodes)) <= MAX_NODES:
        return None
    return (
        f"The graph has {count:,} nodes, and at most {MAX_NODES:,} can be planned. "
        "Compile the model's blocks one by one."
    )


def _refusal(last: Rung, limit: int, graphs: Sequence[Graph], taken: int) -> MemsaveError:
    level, problem, leanest = last
    time = leanest.peak_time
    index, name = problem.working[time]
    nodes = graphs[index].variants(level).module.graph.nodes
    node = next((node for node in nodes if node.name == name), None)
    if node is None:
        where = "between forward and backward"
    else:
        path, line = origin(node)
        way = "forward" if time < problem.turn else "backward"
        where = f"in the {way} of {op_name(node)}{f' in {path}' if path else ''}{at(line)}"
    shares = {
        "gradients and tensors in use": problem.during[time],
        "kernel workspace": problem.workspace[time],
        "outputs, and the reserve for the loss": problem.outside[time] - _SLACK - taken,
        "the reserve for FSDP": taken,
    }
    shares["saved and recomputed tensors"] = leanest.peak - _SLACK - sum(shares.values())
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    held = "; ".join(f"{format_bytes(size)} of {what}" for what, size in ranked if size > 0)
    return BudgetError(
        f"The step does not fit in {format_bytes(limit)}. The smallest budget that it fits is "
        f"{leanest.peak} bytes ({format_bytes(leanest.peak)}), which is reached {where}: {held}. "
        f'Raise the budget, pass budget="min", or use a smaller batch.{doubt(limit)}',
        leanest.peak,
    )
