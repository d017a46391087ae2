"""Running a captured graph, with a plan for each kind of call."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from memsave_fx import _torch, modes
from memsave_fx.analysis.fake import is_activation
from memsave_fx.analysis.observe import observe
from memsave_fx.capture.graph import BoundGraph
from memsave_fx.options import Options
from memsave_fx.pipeline import Program, compile_graph
from memsave_fx.report import Report
from memsave_fx.report.storages import kept_storages, largest_first, opaque_modules

T = TypeVar("T")


class Recent(Generic[T]):
    """A cache that forgets what was used longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.items: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.items:
            self.items[key] = make()
            if len(self.items) > self._size:
                self.items.popitem(last=False)
        self.items.move_to_end(key)
        return self.items[key]


def records_gradients() -> bool:
    """Whether a call now would keep anything that a plan could save."""
    return torch.is_grad_enabled() and not _torch.is_transformed()


def _kind(value: Any) -> Any:
    """What a plan depends on. Every plan is right at any size, so sizes need only be near."""
    if isinstance(value, Tensor):
        sizes = () if value.is_nested else tuple(size.bit_length() for size in value.shape)
        traits = value.dtype, value.device, value.requires_grad, is_activation(value)
        return sizes, traits, value.layout == torch.strided and value.is_contiguous()
    return value.bit_length() if type(value) is int else type(value)


class Runner:
    def __init__(self, captured: BoundGraph, options: Options) -> None:
        self.captured, self.options = captured, options
        self._programs = Recent[Program](64)
        self._warning: str | None = None

    def program_for(self, inputs: Sequence[Any], prefix: Callable[[], str] = str) -> Program:
        def plan() -> Program:
            program = compile_graph(self.captured, inputs, self.options)
            self._warning = program.decisions.eager.stopped
            if self.options.verbose:
                print(program.module.code.strip(), report(program, inputs, prefix()), sep="\n\n")
            return program

        return self._programs.get((modes.autocast_state(), *map(_kind, inputs)), plan)

    def run(self, module: BoundGraph, inputs: Sequence[Any]) -> Any:
        output = module.forward(*inputs)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if warning := self._warning:
            self._warning = None
            warnings.warn(f"memsave left a part of the model as it is. {warning}", stacklevel=2)
        return output


def report(
    program: Program,
    inputs: Sequence[Any],
    prefix: str = "",
    loss_fn: Callable[[Any], Any] | None = None,
) -> Report:
    """The report on one graph, followed by `loss_fn` if there is one."""
    decisions = program.decisions
    eager, final = decisions.eager, decisions.final
    if loss_fn is not None:
        eager, final = (observe(m, inputs, loss_fn) for m in (decisions.captured, program.module))
    with torch.no_grad():
        floor = observe(decisions.captured, inputs, loss_fn or (lambda output: output))
    rows = largest_first(kept_storages(decisions, prefix))
    notes = (*opaque_modules(decisions.captured), *eager.notes)
    return Report(eager.peak, final.peak, floor.peak, rows, notes, eager.stopped)
