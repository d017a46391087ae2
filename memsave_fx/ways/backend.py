"""The backend behind `torch.compile(model, backend="memsave")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from torch import fx

from memsave_fx.compat import frames
from memsave_fx.errors import OptionError
from memsave_fx.explain.rehearsal import make_runner
from memsave_fx.machine.fitter import Fitter
from memsave_fx.options import Options
from memsave_fx.runtime.graph import CompiledGraph
from memsave_fx.runtime.state import StepState
from memsave_fx.runtime.trace_filter import TraceFilter

_WRAPPED = (
    "memsave is called through another function, so it cannot hold Dynamo's trace to eager's "
    'results, and each graph has any budget to itself. Pass backend="memsave" itself to '
    "torch.compile, with its settings in `options`."
)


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
        parsed = Options.for_training(options or {})
    except OptionError as error:
        return partial(_refuse, str(error))
    graph = CompiledGraph(module, make_runner)
    if TraceFilter.note_graph():
        return graph
    warnings.warn(_WRAPPED, stacklevel=2)
    fitter = Fitter(StepState(parsed), ())
    return lambda *inputs: fitter.call(graph, inputs, {})


def _refuse(message: str, *inputs: object) -> NoReturn:
    """Stands for a graph, as Dynamo would wrap an error of the backend's in one of its own."""
    raise OptionError(message)


class _Compiled(TraceFilter):
    """For one call of `torch.compile`."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        try:
            parsed = Options.for_training(options or {})
        except OptionError:  # which the first graph raises
            parsed = Options()
        super().__init__(StepState(parsed), traces_first_call=True)

    def around(self, function: Callable[..., Any]) -> frames.Around:
        return Fitter(self.state, function).call


frames.guard_backend(memsave, _Compiled)
