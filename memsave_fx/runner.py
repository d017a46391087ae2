"""Running a captured graph, with a plan for each kind of call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from memsave_fx.analysis.fake import is_activation
from memsave_fx.analysis.observe import observe
from memsave_fx.compat import modes, private
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.common import is_dense
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.pipeline import Program, compile_graph
from memsave_fx.report import Report, make_report
from memsave_fx.report.storages import kept_storages, opaque_modules
from memsave_fx.runtime.recent import Recent

RETAINED = (
    "memsave may go over the budget by {} in this step. Backward retains the graph "
    "(retain_graph=True or create_graph=True), so it frees nothing that was kept. Later steps "
    "leave room for that where a plan can."
)
_NEAR = 0.75  # a plan for a budget in bytes also serves sizes down to this share of its own


def records_gradients() -> bool:
    """Whether a call now would keep anything that a plan could save."""
    return torch.is_grad_enabled() and not private.is_transformed()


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
        and not private.is_fake(value)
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

        context = modes.settings(), private.default_device(), torch.get_num_threads(), is_whole
        kind = *context, private.saved_tensor_hooks() is None, *map(_traits, inputs)
        return self._programs.get((kind, self._planned_sizes(kind, _sizes(inputs))), plan)

    def _planned_sizes(self, kind: Hashable, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Every plan is right at any size, so sizes need only be near enough for it to be good."""
        budget = self.options.budget
        if self.options.compiler == "inductor":
            return sizes  # its kernels, and the choice of layout, are for exact sizes
        if budget is None:
            return tuple(size.bit_length() for size in sizes)
        if budget.share is None and (kind, sizes) not in self._programs.items:
            keys: Any = list(self._programs.items)
            for other_kind, planned in keys:
                pairs = zip(sizes, planned, strict=False)
                if other_kind == kind and all(_NEAR * b <= a <= b for a, b in pairs):
                    return planned
        return sizes

    def run(self, program: Program, inputs: Sequence[Any]) -> Any:
        output, plan = program.module.forward(*inputs), program.decisions.plan
        budget, limit = self.options.budget, program.decisions.budget
        if plan and limit and budget and budget.is_limit and not program.decisions.index:
            self._watch_retention(output, plan.retained_peak - limit)
        # Only now, because the analysis also stops at a mistake that the real run will name.
        if program.warning and program.warning not in self._warned:
            self._warned.add(program.warning)
            warnings.warn(
                f"memsave left part of the model as it is. {program.warning}", stacklevel=2
            )
        return output

    def _watch_retention(self, output: Any, excess: int) -> None:
        @private.never_compiled
        def on_backward(_: Any) -> None:
            budget = self.options.budget
            if private.keeps_graph() and budget and not budget.is_retained:
                self.options = replace(self.options, budget=replace(budget, is_retained=True))
                self._programs.items.clear()
                warnings.warn(RETAINED.format(format_bytes(excess)), stacklevel=2)

        for tensor in tensors_in(output) if excess > 0 else ():
            if tensor.grad_fn is not None and not private.is_fake(tensor):
                tensor.grad_fn.register_prehook(on_backward)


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
