"""The backend behind `torch.compile(model, backend="memsave")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from memsave_fx.compat import private
from memsave_fx.errors import OptionError
from memsave_fx.frontend.dynamo import Caller, adopt, find_caller
from memsave_fx.frontend.sharding import is_sharded, sharding_of
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.source import origin
from memsave_fx.options import Options
from memsave_fx.runner import Plans, Runner, records_gradients
from memsave_fx.runtime.scope import Scope, SharedBudget

_budgets = WeakIdKeyDictionary()  # by compiled model or function, then by options


class CompiledGraph:
    """One graph from Dynamo. It may serve many modules, of many models."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module, self.graph, self.options = module, adopt(module), options
        self._ends_in_break = private.ends_in_graph_break(module)
        self._runners: dict[Options, Runner] = {}
        self._seen = WeakIdKeyDictionary()

    def __call__(self, *inputs: Any) -> Any:
        if not records_gradients() and not self.graph.enables_gradients:
            return self._module.forward(*inputs)
        caller, budget = find_caller(), self.options.budget
        call = caller.call()
        call.graphs += 1
        is_whole = caller.is_direct and call.graphs == 1 and not self._ends_in_break
        is_whole &= not is_sharded(caller.model)
        runner = self._runner_for(caller)
        plans = runner.plans_for(inputs, is_whole, caller.path)
        run = partial(self.run, runner, plans, inputs, caller)
        if plans.plans[0].eager is None or budget is None:
            return run(plans.plans[0])
        if call.scope is None or not call.scope.is_open:
            shared = self.shared_budget(caller.compiled(), budget)
            call.scope = Scope(shared, call.argument_storages, partial(sharding_of, caller.model))
        return call.scope.run(plans, inputs, run)

    # `explain` overrides the next three.

    def run(
        self, runner: Runner, plans: Plans, inputs: Sequence[Any], caller: Caller, plan: Plan
    ) -> Any:
        return runner.run(plan, inputs)

    def shared_budget(self, compiled: Any, budget: Budget) -> SharedBudget:
        budgets = _budgets.setdefault(self if compiled is None else compiled, {})
        return budgets.setdefault(self.options, SharedBudget(budget))

    def make_runner(self, options: Options) -> Runner:
        return Runner(self.graph, options)

    def _runner(self, options: Options) -> Runner:
        if options not in self._runners:
            self._runners[options] = self.make_runner(options)
        return self._runners[options]

    def _runner_for(self, caller: Caller) -> Runner:
        """The runner whose `exclude` is spelled in the paths of this graph, for this caller."""
        options = self.options
        if not options.exclude or caller.model is None or caller.innermost is None:
            return self._runner(options)
        if caller.innermost not in self._seen:
            if caller.is_compiled_model:
                options = options.for_model(caller.model)
            prefix, paths = caller.path(), {origin(n).module for n in self.graph.body.nodes}
            local = (path for path in paths if options.excludes(f"{prefix}.{path}".strip(".")))
            self._seen[caller.innermost] = self._runner(replace(options, exclude=(*sorted(local),)))
        return self._seen[caller.innermost]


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
        return CompiledGraph(module, Options.parse(options or {}))
    except OptionError as error:
        message = str(error)

    def refuse(*inputs: Any) -> NoReturn:
        raise OptionError(message)  # from here, as Dynamo would wrap an error of the backend's

    return refuse
