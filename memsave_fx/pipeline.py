"""The compiler, from a captured graph and its inputs to plans for it.

    Graph -> analysis -> Trace -> passes -> Candidates -> planner -> Plan -> emit -> GraphModule

`emit` needs only the graph and a plan, so a stored plan skips all that is here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memsave_fx.compat.modes import no_garbage_collection
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.plan import Candidates, Footprint, Form, Plan, only_respells
from memsave_fx.ir.trace import Trace
from memsave_fx.options import Options
from memsave_fx.passes.emit.candidates import apply
from memsave_fx.passes.offer import offer
from memsave_fx.planner.choose import Goal, choose
from memsave_fx.planner.levels import Search
from memsave_fx.trace.observe import Traced, observe
from memsave_fx.trace.probe import measure_workspaces


class Planned(NamedTuple):
    plans: list[Plan]
    candidates: Candidates  # these and the traces are for a report
    traces: dict[Form, Traced]


class _Forms:
    """The traces of a graph's forms, for some inputs. It reads only their sizes."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], options: Options, goal: Goal) -> None:
        if options.budget and not goal.is_whole:  # another graph may add to the same gradients
            options = replace(options, budget=replace(options.budget, update=None))
        self._graph, self._inputs, self._options, self._device = graph, inputs, options, goal.device
        self.traces: dict[Form, Traced] = {}
        self._measured: dict[tuple[Form, float], Trace] = {}

    def traced(self, form: Form) -> Traced:
        """Candidates change how gradients flow, so the peak of a form needs a trace of its own."""
        if form not in self.traces:
            edited, is_for_passes = apply(self._graph, form, self._options), only_respells(form)
            self.traces[form] = observe(
                edited, self._inputs, self._options, self._device, with_dataflow=is_for_passes
            )
        return self.traces[form]

    def measured(self, form: Form, limit: float) -> Trace:
        if (form, limit) not in self._measured:
            trace = self.traced(form).trace
            self._measured[form, limit] = measure_workspaces([trace], limit)[0] if limit else trace
        return self._measured[form, limit]


@no_garbage_collection()  # planning makes millions of objects, which all stay alive
def plan_graph(graph: Graph, inputs: Sequence[Any], options: Options, goal: Goal) -> Planned:
    forms = _Forms(graph, inputs, options, goal)
    candidates, plans = choose(
        offer(forms.traced, options, goal.device, goal.is_whole), forms.measured, goal
    )
    uses_inductor = options.compiler == "inductor"
    plans = [plan._replace(uses_inductor=uses_inductor) for plan in plans]
    return Planned(plans, candidates, forms.traces)


def eager_footprint(graph: Graph, inputs: Sequence[Any], options: Options, goal: Goal) -> Footprint:
    forms = _Forms(graph, inputs, options, goal)
    probed = goal.budget.in_bytes(forms.measured((), 0).peak) if goal.budget else 0
    return Search(forms.measured, goal.device, has_budget=True).eager(probed or 0)
