"""The compiler: from a captured graph and its inputs to the graph that runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from memsave_fx.analysis.observe import observe
from memsave_fx.capture.graph import BoundGraph
from memsave_fx.options import Options
from memsave_fx.passes.swap import find_offers, swap
from memsave_fx.plan.swaps import blameless, paying_groups
from memsave_fx.report.storages import Decisions


@dataclass(frozen=True)
class Program:
    module: BoundGraph
    decisions: Decisions


def compile_graph(captured: BoundGraph, inputs: Sequence[Any], options: Options) -> Program:
    eager = observe(captured, inputs)
    offers = find_offers(captured, options, eager)

    # Try every swap at once, which shows what all the holders of each storage can let go of.
    module = swap(captured, offers.rules)
    step = all_swapped = observe(module, inputs) if offers.rules else eager
    is_comparable = (all_swapped.stopped, all_swapped.observed) == (eager.stopped, eager.observed)
    groups = paying_groups(eager, all_swapped, offers.rules) if is_comparable else []

    # Keep those that pay, but never let the peak rise above eager's.
    tried = set(offers.rules)
    while True:
        chosen = {node for group in groups for node in group.nodes}
        if chosen != tried:
            module, tried = swap(captured, chosen), chosen
            step = observe(module, inputs) if chosen else eager
        if step.peak <= eager.peak:
            return Program(module, Decisions(captured, offers, eager, all_swapped, step))
        groups = blameless(groups, step)
