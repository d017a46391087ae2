"""The backend behind `torch.compile(model, backend="memsave")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from memsave_fx.capture.dynamo import Caller, adopt, find_caller, modules_in
from memsave_fx.capture.sharding import is_sharded, sharding_of
from memsave_fx.compat import frames, private
from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.plan import Kind, Plan
from memsave_fx.ir.source import Line, best_line, user_line
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.units import format_bytes
from memsave_fx.options import NO_OFFLOAD, Options
from memsave_fx.planner.choose import Role
from memsave_fx.runtime import reach
from memsave_fx.runtime.branching import divert_formulas
from memsave_fx.runtime.runner import Plans, Runner, evaluating, records_gradients
from memsave_fx.runtime.scope import MANY_CALLS, UNSEEN, Scope, SharedBudget
from memsave_fx.runtime.step_scope import StepScope, running
from memsave_fx.runtime.trace_filter import TraceFilter

_NO_INDUCTOR = (
    "runs this step without Inductor. The step is not one graph, so its budget is held by "
    "following every kernel, and Inductor's kernels cannot be followed."
)
_OUT_OF_REACH = (
    "memsave cannot reach about {size} that this step keeps for backward, over a quarter of its "
    "peak. It is saved outside the graphs that Dynamo captured, from {line} on. {fix}"
)
_WRAPPED = (
    "memsave is called through another function, so it cannot hold Dynamo's trace to eager's "
    'results. Pass backend="memsave" itself to torch.compile, with its settings in `options`.'
)
_USE_STEP = (
    "To plan the whole step, put the model and its loss in one function:\n"
    '    train = memsave_fx.step(lambda x, y: loss_fn(model(x), y), budget="50%")\n'
    "    loss = train(x, y)  # runs backward too"
)


_budgets = WeakIdKeyDictionary()  # by compiled model or function, then by options


class CompiledGraph:
    """One graph from Dynamo. It may serve many modules, of many models."""

    def __init__(
        self, module: fx.GraphModule, options: Options, gate: TraceFilter | None = None
    ) -> None:
        self._module, self.graph, self.options = module, adopt(module), options
        self._gate = gate or TraceFilter(options)
        self._ends_in_break = private.ends_in_graph_break(module)
        self._ends_in_branch = private.ends_in_branch(module)
        self._break = best_line(starmap(Line, private.break_stack(module)))
        self._runners: dict[Options, Runner] = {}
        self._seen, self._surveyed = WeakIdKeyDictionary(), WeakSet[SharedBudget]()

    def __call__(self, *inputs: Any) -> Any:
        if not records_gradients():
            if not self.graph.enables_gradients:
                return self._evaluate(inputs)
            self._gate.is_open |= not running.get()
        caller = find_caller()
        call = caller.call()
        call.graphs += 1
        is_whole = caller.is_direct and call.graphs == 1 and not self._ends_in_break
        is_whole &= not is_sharded(caller.model)
        if not is_whole and "tile" in self.options.enabled:
            divert_formulas(caller, self._ends_in_branch, self.options, CompiledGraph)
        if (step := running.get()) and step.experience.options is self.options:
            return self._run_in(step, is_whole and step.is_untouched, inputs, caller)
        run = partial(self._run_alone, is_whole, inputs, caller)
        if call.options:
            return run(call.options)
        model = caller.model
        return self._gate.room.run(
            lambda: [*model.parameters()] if model is not None else tensors_in(inputs), run
        )

    def _run_alone(self, is_whole: bool, inputs: Any, caller: Caller, options: Options) -> Any:
        """Outside any `step`."""
        caller.call().options = options
        if options.offload:
            self.shared_budget(caller).warn(NO_OFFLOAD)
        if options.budget:
            return self._run_within(self.shared_budget(caller), is_whole, inputs, caller)
        plans, run = self._planned(Role.MODEL if is_whole else Role.PART, inputs, caller)
        return run(plans.plans[0])

    def _evaluate(self, inputs: Sequence[Any]) -> Any:
        """Nothing is kept for backward, so only tiles can lower the peak."""
        is_bound = torch.is_inference_mode_enabled() and self.graph.writes_inputs
        if torch.is_grad_enabled() or is_bound or not (running.get() or self._gate.limit):
            return self._module.forward(*inputs)
        options = self.options.without_inductor()
        if options.memory is not None:
            options = replace(options, memory=None, budget=Budget(self._gate.limit or None))
        with evaluating():
            plans, run = self._planned(Role.EVALUATION, inputs, find_caller(), options)
            return run(plans.plans[0])

    def tiles(self, inputs: Sequence[Any]) -> bool:
        """Whether it would have a tiled region with no budget."""
        if not records_gradients():
            return False
        options = replace(self.options.without_inductor(), budget=None, memory=None)
        plans, _ = self._planned(Role.PART, inputs, find_caller(), options)
        return any(candidate.kind is Kind.TILE for candidate in plans.plans[0].candidates)

    def _options_of(self, caller: Caller) -> Options:
        return caller.call().options or self.options

    def _planned(
        self, role: Role, inputs: Sequence[Any], caller: Caller, options: Options | None = None
    ) -> tuple[Plans, Callable[[Plan], Any]]:
        runner, step = self._runner_for(caller, options or self._options_of(caller)), running.get()
        with private.no_mode(step.tape if step else None):
            plans = runner.plans_for(inputs, role, caller.path)
        return plans, partial(self.run, runner, plans, inputs, caller)

    def _run_within(self, shared: SharedBudget, is_whole: bool, inputs: Any, caller: Caller) -> Any:
        call = caller.call()
        if call.scope and call.scope.is_open:
            plans, run = self._planned(Role.PART, inputs, caller)
            return (
                call.scope.run(plans, inputs, run) if plans.plans[0].eager else run(plans.plans[0])
            )
        if (earlier := shared.waiting()) and not earlier.scope:
            shared.has_many_calls = True
            shared.warn(MANY_CALLS)
        is_whole &= not shared.has_many_calls
        plans, run = self._planned(Role.MODEL if is_whole else Role.PART, inputs, caller)
        if plans.plans[0].eager is None or (earlier and not earlier.scope):
            output = run(plans.plans[0])
        else:
            reserves = partial(sharding_of, caller.model)
            call.scope = earlier.scope if earlier else Scope(shared, reserves)
            call.scope.add_call(call.argument_storages)
            output = call.scope.run(plans, inputs, run)
        if not earlier and (is_whole or call.scope):
            shared.wait_for(output, call.scope)
        return output

    def _run_in(self, step: StepScope, is_whole: bool, inputs: Any, caller: Caller) -> Any:
        options = step.settle()
        if is_whole and not step.experience.is_spilling:
            try:
                plans, run = self._planned(Role.STEP, inputs, caller, options)
            except BudgetError:
                if not step.make_way():
                    raise
                plans = None
            if plans is None:
                return self._run_in(step, is_whole, inputs, caller)
            if (plan := plans.plans[0]).footprint:
                return step.run_whole(plan, partial(run, plan), inputs)
        if step.is_higher_order:
            options = replace(options, enabled=options.enabled & {"recompute"})
        if options.budget and options.compiler == "inductor":
            step.experience.warn("inductor", _NO_INDUCTOR)
            options = options.without_inductor()
        role = Role.EVICTED if options.budget else Role.PART
        plans, run = self._planned(role, inputs, caller, options)
        step.add_part(plans.plans[0])
        return run(plans.plans[0])

    def _on_survey(self, shared: SharedBudget, fix: str, formulas: list[Any], found: Any) -> None:
        if formulas:  # the next step will be another
            return
        self._surveyed.add(shared)
        if found:
            size, line = format_bytes(found[0]), found[1] or "the model's call"
            shared.warn(_OUT_OF_REACH.format(size=size, line=line, fix=fix), UNSEEN)

    # `explain` overrides the next three.

    def run(
        self, runner: Runner, plans: Plans, inputs: Sequence[Any], caller: Caller, plan: Plan
    ) -> Any:
        first, output = private.next_sequence_number(), runner.run(plan, inputs)
        shared = self.shared_budget(caller)
        self._gate.limit = plan.budget or shared.limit or self._gate.limit
        line, step = self._break or user_line(caller.entry), running.get()
        reach.runs.append(reach.Run(first, private.next_sequence_number(), plan.footprint, line))
        if not (step and step.tape) and shared not in self._surveyed:
            fix = "A budget would cover it too." if step else _USE_STEP
            reach.survey_backward(
                output, partial(self._on_survey, shared, fix, caller.call().found)
            )
        return output

    def shared_budget(self, caller: Caller) -> SharedBudget:
        compiled = caller.compiled()
        budgets = _budgets.setdefault(self if compiled is None else compiled, {})
        if (options := self._options_of(caller)) not in budgets:
            budgets[options] = SharedBudget(options.budget or Budget())
        return budgets[options]

    def make_runner(self, options: Options) -> Runner:
        return Runner(self.graph, options)

    def _runner(self, options: Options) -> Runner:
        if options not in self._runners:
            self._runners[options] = self.make_runner(options)
        return self._runners[options]

    def _runner_for(self, caller: Caller, options: Options) -> Runner:
        """The runner whose `exclude` is spelled in the paths of this graph, for this caller."""
        if not options.exclude or caller.model is None or caller.innermost is None:
            return self._runner(options)
        if options not in (seen := self._seen.setdefault(caller.innermost, {})):
            wide = options.for_model(caller.model) if caller.is_compiled_model else options
            prefix, paths = caller.path(), modules_in(self.graph)
            local = (path for path in paths if wide.excludes(f"{prefix}.{path}".strip(".")))
            seen[options] = self._runner(replace(options, exclude=(*sorted(local),)))
        return seen[options]


def memsave(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Planning waits for the first call, which has real sizes where `example_inputs` may not."""
    try:
        if mode is not None:
            raise OptionError(f"The memsave backend has no mode {mode!r}. Pass `options` instead.")
        if not (gate := TraceFilter.of_new_graph()):
            warnings.warn(_WRAPPED, stacklevel=2)
        return CompiledGraph(module, Options.parse(options or {}), gate)
    except OptionError as error:
        message = str(error)

    def refuse(*inputs: Any) -> NoReturn:
        raise OptionError(message)  # from here, as Dynamo would wrap an error of the backend's

    return refuse


def _gate_for(options: Mapping[str, Any] | None) -> TraceFilter:
    try:
        return TraceFilter(Options.parse(options or {}), traces_first_call=True)
    except OptionError:  # which the first graph raises
        return TraceFilter(Options(), traces_first_call=True)


frames.guard_backend(memsave, _gate_for)
