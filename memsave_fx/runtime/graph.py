"""What Dynamo calls in the place of one of its graphs."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from memsave_fx.capture.dynamo import Caller, adopt, find_caller, modules_in, without_inputs_of_loss
from memsave_fx.capture.sharding import is_sharded
from memsave_fx.compat import private
from memsave_fx.ir import source
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.plan import Kind
from memsave_fx.options import Options
from memsave_fx.planner.choose import Role
from memsave_fx.runtime.branching import divert_formulas
from memsave_fx.runtime.runner import Runner, evaluating, records_gradients
from memsave_fx.runtime.scope import GraphCall, Scope, running


class CompiledGraph:
    """It may serve many modules, of many models. Each call goes to the scope that is running."""

    def __init__(
        self, module: fx.GraphModule, make_runner: Callable[[Graph, Options], Runner]
    ) -> None:
        self._module = module
        self._graph = adopt(module)
        self._make_runner = make_runner
        self._ends_in_break = private.ends_in_graph_break(module)
        self._ends_in_branch = private.ends_in_branch(module)
        self._runners: dict[Options, Runner] = {}
        self._excluding = WeakIdKeyDictionary()  # runners by module, and then by options

    def __call__(self, *inputs: Any) -> Any:
        if not (scope := running.get()):
            return self._module.forward(*inputs)
        if not records_gradients():
            if not self._graph.enables_gradients:
                return self._evaluate(scope, inputs)
            scope.state.enables_gradients |= not scope.is_in_step
        if self._ends_forward_of(scope.state.loss_frame) and self._for_loss:
            return self._for_loss(*inputs)
        caller = find_caller()
        call = self._call(caller, inputs)
        if not call.may_be_whole and "tile" in scope.options.enabled:
            compile = partial(CompiledGraph, make_runner=self._make_runner)
            divert_formulas(caller, self._ends_in_branch, scope, compile)
        return scope.run(call)

    def _ends_forward_of(self, module: object) -> bool:
        """Whether the graph is called by that module's `forward`, which then returns."""
        if module is None or self._ends_in_break:
            return False
        frames = source.frames(sys._getframe())
        frame = next((f for f in frames if source.is_model_file(f.f_code.co_filename)), None)
        is_forward = frame and "forward" in frame.f_code.co_name
        return bool(frame and is_forward and frame.f_locals.get("self") is module)

    @cached_property
    def _for_loss(self) -> CompiledGraph | None:
        """A twin that need not make the logits whole. None if it would be no different."""
        if not (graph := without_inputs_of_loss(self._graph)):
            return None
        twin = copy.copy(self)
        vars(twin).update(
            _graph=graph, _runners={}, _excluding=WeakIdKeyDictionary(), _for_loss=None
        )
        return twin

    def _evaluate(self, scope: Scope, inputs: Sequence[Any]) -> Any:
        """Nothing is kept for backward, so only tiles can lower the peak."""
        is_bound = torch.is_inference_mode_enabled() and self._graph.writes_inputs
        if torch.is_grad_enabled() or is_bound or not (scope.is_in_step or scope.state.limit):
            return self._module.forward(*inputs)
        with evaluating():
            return scope.evaluate(self._call(find_caller(), inputs))

    def tiles(self, inputs: Sequence[Any]) -> bool:
        """Whether it would have a tiled region with no budget."""
        if not (scope := running.get()) or not records_gradients():
            return False
        options = replace(scope.state.options.without_inductor(), budget=None, memory=None)
        _, plans = scope.plans_for(self._call(find_caller(), inputs), options, Role.PART)
        return any(candidate.kind is Kind.TILE for candidate in plans.plans[0].candidates)

    def _call(self, caller: Caller, inputs: Sequence[Any]) -> GraphCall:
        sharded = caller.model if is_sharded(caller.model) else None
        may_be_whole = caller.is_direct and not self._ends_in_break and sharded is None
        runner_for = partial(self._runner_for, caller)
        return GraphCall(runner_for, inputs, may_be_whole, caller.path, sharded)

    def _runner(self, options: Options) -> Runner:
        if options not in self._runners:
            runner = self._make_runner(self._graph, options)
            for earlier in self._runners.values():
                runner.inherit(earlier)
            self._runners[options] = runner
        return self._runners[options]

    def _runner_for(self, caller: Caller, options: Options) -> Runner:
        """The runner whose `exclude` is spelled in the paths of this graph, for this caller."""
        if not options.exclude or caller.model is None or caller.innermost is None:
            return self._runner(options)
        known = self._excluding.setdefault(caller.innermost, {})
        if options not in known:
            wide = options.for_model(caller.model) if caller.is_compiled_model else options
            prefix = caller.path()
            paths = modules_in(self._graph)
            local = (path for path in paths if wide.excludes(f"{prefix}.{path}".strip(".")))
            known[options] = self._runner(replace(options, exclude=(*sorted(local),)))
        return known[options]
