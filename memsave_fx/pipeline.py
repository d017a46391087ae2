"""The compiler, from a captured graph and its inputs to plans for it.

    Graph -> analysis -> Trace -> passes -> Candidates -> planner -> Plan -> emit -> GraphModule

`emit` needs only the graph and a plan, so a stored plan skips all that is here.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from memsave_fx.analysis.observe import Traced, observe
from memsave_fx.analysis.probe import measure_workspaces
from memsave_fx.compat.modes import no_garbage_collection
from memsave_fx.emit.candidates import apply
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.plan import Candidates, Form, Plan, only_respells
from memsave_fx.ir.trace import Trace
from memsave_fx.options import Options
from memsave_fx.passes.offer import offer
from memsave_fx.planner.choose import Goal, choose


class Planned(NamedTuple):
    plans: list[Plan]
    candidates: Candidates  # these and the traces are for a report
    traces: dict[Form, Traced]


@no_garbage_collection()  # planning makes millions of objects, which all stay alive
def plan_graph(graph: Graph, inputs: Sequence[Any], options: Options, goal: Goal) -> Planned:
    """Reads only the sizes of `inputs`, and changes nothing."""
    traces: dict[Form, Traced] = {}

    def traced(form: Form) -> Traced:
        """Candidates change how gradients flow, so the peak of a form needs a trace of its own."""
        if form not in traces:
            edited, is_for_passes = apply(graph, form, options), only_respells(form)
            traces[form] = observe(
                edited, inputs, options, goal.device, with_dataflow=is_for_passes
            )
        return traces[form]

    @cache
    def measured(form: Form, limit: float) -> Trace:
        trace = traced(form).trace
        return measure_workspaces([trace], limit)[0] if limit else trace

    candidates, plans = choose(offer(traced, options, goal.device), measured, goal)
    return Planned(plans, candidates, traces)
