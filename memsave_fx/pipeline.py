"""The compiler: from a captured graph and its inputs to the graph that runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memsave_fx.analysis.observe import observe
from memsave_fx.compat import modes, private
from memsave_fx.emit.sites import as_part, recompute
from memsave_fx.errors import MemsaveError
from memsave_fx.fit import Choice, Graph, check_size, choose
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.trace import Step
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.passes.attention import split_attention
from memsave_fx.passes.layout import to_channels_last
from memsave_fx.passes.statistics import defer_statistics
from memsave_fx.passes.swap import Offers, find_offers, swap
from memsave_fx.passes.variants import Variant, variants_of
from memsave_fx.planner.choose import LEVELS
from memsave_fx.planner.swaps import blameless, paying_groups
from memsave_fx.report.storages import Decisions
from memsave_fx.runtime.inductor import check_toolchain


@dataclass(frozen=True, eq=False)
class Program:
    module: BoundGraph
    decisions: Decisions
    warning: str | None = None


@modes.no_garbage_collection()  # planning makes millions of objects, which all stay alive
def compile_graph(
    captured: BoundGraph, inputs: Sequence[Any], options: Options, is_whole: bool
) -> Program:
    """`is_whole` is false for one of several graphs in a step."""
    if too_big := check_size(captured):
        if options.budget:
            raise MemsaveError(too_big)
        eager = Step(stopped=too_big)
    else:
        eager = observe(captured, inputs)
    notes = []
    if options.compiler == "inductor" and (obstacle := eager.stopped or _hooks_in_the_way()):
        notes.append(f"A graph runs without Inductor. {obstacle}")
    elif options.compiler == "inductor":
        for module in _forms_for_inductor(captured, inputs, eager, options):
            program = _run_passes(captured, eager, module, inputs, options, is_whole)
            if program.decisions.plan and program.decisions.plan.own_peak <= eager.peak:
                return program
        notes.append("A graph runs without Inductor, which would lift its peak above eager's.")
    options = replace(options, compiler="eager")
    program = _run_passes(captured, eager, captured, inputs, options, is_whole)
    return replace(program, decisions=replace(program.decisions, notes=notes))


def _run_passes(
    original: BoundGraph,
    baseline: Step,
    captured: BoundGraph,
    inputs: Sequence[Any],
    options: Options,
    is_whole: bool,
) -> Program:
    """`captured` is `original`, whose step is `baseline`, or a respelling of it."""
    eager = baseline if captured is original else observe(captured, inputs)
    if (split := split_attention(captured, eager, options)) is not captured:
        captured, eager = split, observe(split, inputs)

    offers = find_offers(captured, options, eager)
    swapped, step, all_swapped = _swap_what_pays(captured, inputs, offers, eager)

    plain = Variant(swapped, as_part(swapped, step, options))
    decisions = Decisions(original, baseline, captured, offers, eager, all_swapped, plain)
    if obstacle := step.stopped or _hooks_in_the_way():
        warning = f"The budget is not enforced. {obstacle}" if options.budget else eager.stopped
        return Program(swapped, decisions, warning)

    variants = variants_of(plain, captured, inputs, eager, options)
    choice = choose(Graph(baseline, variants), options.budget, is_whole)
    # The graphs of a step are planned again together, by when their inputs are gone.
    kept = [variants(level) for level in range(LEVELS)] if options.budget and not is_whole else ()
    return carry_out(replace(decisions, variants=kept), variants(choice.level), choice)


def carry_out(decisions: Decisions, variant: Variant, choice: Choice, index: int = 0) -> Program:
    """`index` says which graph of the plan's step this is."""
    final = replace(decisions, variant=variant, plan=choice.plan, budget=choice.budget, index=index)
    return Program(recompute(variant.module, variant.part, choice.plan, index), final)


def _forms_for_inductor(
    captured: BoundGraph, inputs: Sequence[Any], eager: Step, options: Options
) -> Iterator[BoundGraph]:
    """The fastest first. A change of layout takes copies, which may lift the peak."""
    tensors = (*tensors_in(inputs), *captured.parameters())
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        check_toolchain()
    for module in dict.fromkeys((to_channels_last(captured, inputs, eager, options), captured)):
        yield defer_statistics(module, eager, options)


def _swap_what_pays(
    captured: BoundGraph, inputs: Sequence[Any], offers: Offers, eager: Step
) -> tuple[BoundGraph, Step, Step]:
    # Try every swap at once, which shows what all the holders of each storage can let go of.
    module = swap(captured, offers.rules)
    step = all_swapped = observe(module, inputs) if offers.rules else eager
    is_comparable = (step.stopped, len(step.nodes)) == (eager.stopped, len(eager.nodes))
    if not is_comparable:
        return captured, eager, eager
    groups = paying_groups(eager, all_swapped, offers.rules)

    # Keep those that pay, but never let the peak rise above eager's.
    tried = set(offers.rules)
    while True:
        chosen = {node for group in groups for node in group.nodes}
        if chosen != tried:
            module = swap(captured, chosen)
            if not all(step.does_the_same(eager, node) for node in tried - chosen):
                step = observe(module, inputs) if chosen else eager
            tried = chosen
        if step.peak <= eager.peak:
            return module, step, all_swapped
        groups = blameless(groups, step)


def _hooks_in_the_way() -> str | None:
    if private.why_hooks_are_forbidden() is not None:
        return "Saved-tensor hooks, which replays need, are disabled."
    if private.saved_tensor_hooks() is None:
        return None
    return "A checkpoint or saved-tensor hooks round the model decide what it keeps."
