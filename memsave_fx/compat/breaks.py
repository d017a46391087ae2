"""Sparing Dynamo the traces that a graph break or a counter would make it repeat.

After a break deep in a call, Dynamo traces each function on the way down anew, and runs through all
the code up to the break each time. It also guards on every tensor that it hands to the breaking
call, so a batch with another number of labels would have the whole model traced again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.fx.experimental.symbolic_shapes import DimDynamic

from memsave_fx.compat.frames import break_graph
from memsave_fx.compat.patching import wrapped

with contextlib.suppress(ImportError):  # which `features.check` reports
    from torch._dynamo import config, exc, variables

BrokenCalls = dict[CodeType, int]
"""For each function on the way to the latest break, the place of its call that leads there."""

Integers = dict[tuple[CodeType, int, str], int]
"""The first that traces have read: by the function, the id of its `self`, and the place."""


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


def literal(seen: Integers, wrap: Callable[..., Any], maker: Any, value: object) -> Any:
    """Wraps the reading of a value. An integer that has grown since a trace is left open.

    Dynamo takes that of a module to be fixed, so one that counts its calls is traced at each.
    """
    if type(value) is not int or config.specialize_int or not config.automatic_dynamic_shapes:
        return wrap(maker, value)
    root = maker.tx.output.root_tx
    key = root.f_code, id(root.f_locals.get("self")), maker.source.name
    if value > seen.setdefault(key, value):
        return maker.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    return wrap(maker, value)
