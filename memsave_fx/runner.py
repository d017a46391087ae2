"""Running a captured graph, with a plan for each kind of call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx import _torch, modes
from memsave_fx.analysis.fake import is_activation
from memsave_fx.analysis.observe import observe
from memsave_fx.capture.graph import BoundGraph
from memsave_fx.ops.common import is_dense
from memsave_fx.options import Options
from memsave_fx.pipeline import Program, compile_graph
from memsave_fx.recent import Recent
from memsave_fx.report import Report, make_report
from memsave_fx.report.storages import kept_storages, opaque_modules

_NEAR = 0.75  # a plan for a budget in bytes also serves sizes down to this share of its own


def records_gradients() -> bool:
    """Whether a call now would keep anything that a plan could save."""
    return torch.is_grad_enabled() and not _torch.is_transformed()


def _traits(value: Any) -> Any:
    """All that a plan depends on, but for sizes."""
    if not isinstance(value, Tensor):
        return type(value)
    traits = value.dtype, value.device, value.requires_grad, is_activation(value)
    if not is_dense(value):
        return traits
    if (
        value.dim() == 0
        and value.is_cpu
        and value.dtype == torch.float64
        and not _torch.is_fake(value)
    ):
        return (
            traits,
            value.item() == 0,
            value.item() == 1,
        )  # one of Dynamo's floats, such as dropout's `p`
    if value.is_contiguous():
        return traits, value.dim()
    return traits, tuple(sorted(range(value.dim()), key=value.stride))


def _sizes(inputs: Sequence[Any]) -> tuple[int, ...]:
    sizes: list[int] = []
    for value in inputs:
        if isinstance(value, Tensor) and not value.is_nested:
            sizes += value.shape
        elif type(value) is int:
            sizes.append(value)
    return tuple(sizes)


class Runner:
    def __init__(self, captured: BoundGraph, options: Options) -> None:
        self.captured, self.options = captured, options
        self._programs = Recent[Program](64)
        self._warned: set[str] = set()

    def program_for(
        self, inputs: Sequence[Any], is_whole: bool = True, prefix: Callable[[], str] = str
    ) -> Program:
        def plan() -> Program:
            program = compile_graph(self.captured, inputs, self.options, is_whole)
            if self.options.verbose:
                print(program.module.code.strip(), report(program, inputs, prefix()), sep="\n\n")
            return program

        context = modes.autocast_state(), _torch.attention_backends(), is_whole
        kind = *context, _torch.saved_tensor_hooks() is None, *map(_traits, inputs)
        return self._programs.get((kind, self._planned_sizes(kind, _sizes(inputs))), plan)

    def _planned_sizes(self, kind: Hashable, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Every plan is right at any size, so sizes need only be near enough for it to be good."""
        budget = self.options.budget
        if self.options.compiler == "inductor":
            return sizes  # its kernels, and the choice of layout, are for exact sizes
        if budget is None:
            return tuple(size.bit_length() for size in sizes)
        if budget.share is None and (kind, sizes) not in self._programs.items:
            keys: Any = self._programs.items
            for other_kind, planned in keys:
                pairs = zip(sizes, planned, strict=False)
                if other_kind == kind and all(_NEAR * b <= a <= b for a, b in pairs):
                    return planned
        return sizes

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        output = program.module.forward(*inputs)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if program.warning and program.warning not in self._warned:
            self._warned.add(program.warning)
            warnings.warn(
                f"memsave left part of the model as it is. {program.warning}", stacklevel=2
            )
        return output


def report(
    program: Program,
    inputs: Sequence[Any],
    prefix: str = "",
    loss_fn: Callable[[Any], Any] = lambda output: output,
) -> Report:
    """The report on one graph, followed by `loss_fn`."""
    decisions = program.decisions
    eager, final = (observe(m, inputs, loss_fn) for m in (decisions.original, program.module))
    with torch.no_grad():
        floor = observe(decisions.original, inputs, loss_fn)
    notes = *opaque_modules(decisions.captured), *decisions.notes
    rows = kept_storages(decisions, prefix)
    return make_report(eager, final, floor, rows, notes, decisions.budget, [program.module])
