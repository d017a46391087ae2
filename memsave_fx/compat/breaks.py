"""Sparing Dynamo the traces that a graph break would make it repeat.

After a break deep in a call, Dynamo traces each function on the way down anew, and runs through all
the code up to the break each time. It also guards on every tensor that it hands to the breaking
call, so a batch with another number of labels would have the whole model traced again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from memsave_fx.compat.frames import break_graph
from memsave_fx.compat.patching import wrapped

with contextlib.suppress(ImportError):  # which `features.check` reports
    from torch._dynamo import exc, variables

BrokenCalls = dict[CodeType, int]
"""For each function on the way to the latest break, the place of its call that leads there."""


def call(broken: BrokenCalls, run: Callable[..., None], tx: Any, *arguments: Any) -> None:
    """Wraps the tracing of a call."""
    place = tx.instruction_pointer
    if tx.parent is None and broken.get(tx.f_code) == place:
        del broken[tx.f_code]
        break_graph("a call that has just broken the graph")
    try:
        run(tx, *arguments)
    except exc.Unsupported:
        if tx.parent is not None:
            broken[tx.f_code] = place
        raise


def stack_at_break(collect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the collecting of the values that the code after a graph takes over.

    One that has a source is loaded from there, so nothing depends on what it holds.
    """

    def unless_sourced(realize: Callable[..., Any]) -> Callable[..., Any]:
        def realize_all(value: Any, *rest: Any, **options: Any) -> Any:
            has_source = issubclass(type(value), variables.VariableTracker) and value.source
            return value if has_source else realize(value, *rest, **options)

        return realize_all

    with wrapped(variables.LazyVariableTracker, "realize_all", unless_sourced):
        return collect(*args, **kwargs)
