"""The compiler, from a captured graph and its inputs to plans for it.

    Graph -> analysis -> Trace -> passes -> Candidates -> planner -> Plan -> emit -> GraphModule

`emit` needs only the graph and a plan, so a stored plan skips all that is here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from memsave_fx.capture.lengths import OpenSizes
from memsave_fx.compat.modes import no_garbage_collection
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.plan import Candidates, Form, Plan, only_respells
from memsave_fx.ir.trace import Kernel, Trace
from memsave_fx.options import Options
from memsave_fx.passes.emit.candidates import apply
from memsave_fx.passes.offer import offer
from memsave_fx.planner.choose import Goal, choose, choose_for_lengths
from memsave_fx.planner.growth import Growth
from memsave_fx.trace.observe import Traced, observe
from memsave_fx.trace.probe import measure_workspaces

_FACTORS = (8, 4, 2)  # how many times the present length to plan ahead for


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
    return Planned(plans, candidates, forms.traces)


@no_garbage_collection()
def plan_lengths(graph: Graph, inputs: Sequence[Any], options: Options, goal: Goal) -> list[Plan]:
    """Plans within a limit for these inputs, and for shorter and longer ones. There may be none."""
    short, sizes = _Forms(graph, inputs, options, goal), OpenSizes(graph)
    eager = short.traced(()).trace
    if eager.stopped or not all(map(_grows_evenly, eager.kernels)):
        return []
    assert goal.budget
    probed = goal.budget.in_bytes(eager.peak) or 0
    for factor in _FACTORS:  # a model may have a longest length
        long = _Forms(graph, longer := sizes.longer(inputs, factor) or (), options, goal)
        if longer and not long.traced(()).trace.stopped:
            break
    else:
        return []

    @cache
    def growth_of(form: Form) -> Growth:
        traced = long.traced(form)
        regions = {node.name for node in traced.graph.body.nodes if node.op == "call_module"}
        return Growth(short.measured(form, probed), traced.trace, factor, goal.device, regions)

    candidates = next(offer(long.traced, options, goal.device, goal.is_whole))
    return choose_for_lengths(candidates, long.measured, growth_of, factor, goal)


def _grows_evenly(kernel: Kernel) -> bool:
    """A convolution or a recurrent layer picks its algorithm, and so its workspace, by size."""
    return not kernel.is_heavy or "mm" in kernel.name or "attention" in kernel.name
