"""The report of `explain` for a whole run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.devices import speeds
from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.explain.costs import Extrapolated, Planned
from memsave_fx.explain.depth import Stack
from memsave_fx.explain.plot import Curve
from memsave_fx.explain.report import Report
from memsave_fx.explain.run import Run, Sizes, frozen_products, judge, optimizer_named
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine.limit import MemoryLimit
from memsave_fx.options import Options
from memsave_fx.trace.snapshot import Snapshot


def explain_run(
    model: Any,
    inputs: list[Tensor],
    explain: Callable[[Options], Report],
    rehearse: Callable[[], Curve],
    options: Options,
    gpu: str | None,
    optimizer: Any,
    frozen_bits: int | None,
    needs_all: bool = False,
) -> Report:
    """`explain` and `rehearse` are for the model's step as it is when they are called.

    `needs_all` is as for a `Run`.
    """
    if frozen_bits not in (None, 4, 8):
        raise OptionError(f"`frozen_bits` must be 4 or 8, not {frozen_bits!r}.")
    if options.budget:
        advice = "For a whole run, give `memory` or `gpu` alone."
        raise OptionError(f"`budget` bounds one step. {advice}")
    optimizer = optimizer_named("adamw" if optimizer is None else optimizer)
    modules = Snapshot(model).modules()
    members = (t for m in modules for t in (*m.parameters(False), *m.buffers(False)))
    tensors = list(dict.fromkeys(members))
    quantised = frozen_products(model) if frozen_bits and isinstance(model, nn.Module) else []
    if frozen_bits and not quantised:
        raise OptionError("No linear layer is frozen, so there are no weights to quantise.")
    device = next((t.device for t in (*tensors, *inputs) if t.is_cuda), torch.device("cpu"))
    is_gpu = gpu is not None or device.type == "cuda"
    run = Run.of(
        tensors, quantised, frozen_bits, optimizer, is_gpu, bool(options.offload), needs_all
    )
    limit, place = _limit(options, gpu, device)

    def explain_within(budget: Budget | None) -> Report:
        report = explain(replace(options, budget=budget, memory=None, offload=None))
        if report.stopped:
            raise MemsaveError(f"A verdict needs the whole step. {report.stopped}")
        return report

    stack = Stack.of(model)
    step = (
        Extrapolated(explain_within, rehearse, stack, run.offloads)
        if stack
        else Planned(explain_within)
    )
    is_absent = gpu is not None and not speeds.is_present(gpu)
    return replace(step.report, fit=judge(run, step, Sizes.of(inputs), limit, place, is_absent))


def _limit(options: Options, gpu: str | None, device: torch.device) -> tuple[int | None, str]:
    if gpu is not None:
        size, asked = speeds.memory_of_card(gpu), options.memory
        if not isinstance(asked, int):
            return size, f"the {speeds.gpu_named(gpu).name}'s {format_bytes(size)}"
        if 0.9 * asked > size:  # a card has a little less than its name says
            raise OptionError(
                f"`memory` is {format_bytes(asked)}, but the {gpu} has {format_bytes(size)}. Leave "
                "`memory` out, or name a larger card."
            )
    (room := MemoryLimit(options)).enter([device])
    return room.limit or None, format_bytes(room.limit)
