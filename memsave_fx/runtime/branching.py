"""Formulas that branch on their own weights, such as an activation with a trained order.

Dynamo cuts such a module into many graphs, and runs what lies in its loops eagerly, so none of it
can be tiled. Once a graph is seen to end that way, calls of the module go to a graph of one node
instead, which tiles it as `rewrite` does. That lasts only while the compiled model is running.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from memsave_fx.capture.dynamo import Caller
from memsave_fx.compat import private
from memsave_fx.runtime.scope import Scope
from memsave_fx.tiling.search import SMALLEST

_formulas = WeakIdKeyDictionary()  # by model: the detour of each module
_Compile = Callable[[fx.GraphModule], Any]


def divert_formulas(caller: Caller, is_branch: bool, scope: Scope, compile: _Compile) -> None:
    """Call it before each graph. `is_branch` says whether that one ends at a branch on a value.

    What `compile` returns is called as its graph is, and says whether it `tiles` a call.
    """
    model, module = caller.model, caller.innermost
    if model is None:
        return
    detours = _formulas.setdefault(model, WeakIdKeyDictionary())
    if is_branch and module is not model and module not in detours and _is_formula(module):
        for other in model.modules():
            if type(other) is type(module) and other is not model and _is_formula(other):
                detours.setdefault(other, _Detour(other, compile))
    for formula, detour in list(detours.items()):
        if private.divert_calls(formula, detour):
            scope.on_return.callback(private.divert_calls, formula, None)


def _is_formula(module: Any) -> bool:
    return all(weight.dim() < 2 for weight in module.parameters())


class _Detour:
    def __init__(self, module: nn.Module, compile: _Compile) -> None:
        self._module = weakref.ref(module)
        self._compile = compile
        self._graphs: dict[int, Any] = {}  # by the number of arguments
        self._is_running = False

    @private.passed_through
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tiled = [] if kwargs or self._is_running else self._try(args)
        return tiled[0] if tiled else private.call_undiverted(self._module())(*args, **kwargs)

    @private.never_compiled
    def _try(self, args: Any) -> list[Any]:
        is_plain = all(isinstance(arg, Tensor) and not private.is_fake(arg) for arg in args)
        if not is_plain or all(arg.numel() <= SMALLEST for arg in args):
            return []
        if len(args) not in self._graphs:
            self._graphs[len(args)] = self._compile(self._graph(len(args)))
        graph, self._is_running = self._graphs[len(args)], True
        try:
            return [graph(*args)] if graph.tiles(args) else []
        finally:
            self._is_running = False

    def _graph(self, count: int) -> fx.GraphModule:
        body = fx.Graph()
        inputs = tuple(body.placeholder(f"input_{index}") for index in range(count))
        body.output(body.call_module("formula", inputs))
        return fx.GraphModule({"formula": self._module()}, body)
