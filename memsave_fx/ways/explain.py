"""`explain`, for each way in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.capture import symbolic
from memsave_fx.capture.symbolic import Arguments
from memsave_fx.compat import private
from memsave_fx.devices.absent import planning_for
from memsave_fx.devices.speeds import gpu_named
from memsave_fx.errors import OptionError
from memsave_fx.explain.plot import Curve
from memsave_fx.explain.rehearsal import Subject, explain_compiled, explain_graph
from memsave_fx.explain.report import Report
from memsave_fx.explain.verdict import explain_run
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.runtime.state import Limits, StepState
from memsave_fx.ways.attach.api import is_transformers_trainer
from memsave_fx.ways.attach.method import Attached
from memsave_fx.ways.attach.transformers_run import TrainersRun, with_measured
from memsave_fx.ways.rewrite import example_call, original
from memsave_fx.ways.step import Step, check_exclude, find_loss

_ARGUMENTS = ("loss_fn", "capture", "gpu", "optimizer", "frozen_bits")
_CAPTURES = ("backend", "rewrite", "step")


def explain(
    model: Callable[..., Any],
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
    capture: str = "backend",
    gpu: str | None = None,
    optimizer: Any = None,
    frozen_bits: int | None = None,
    **options: Any,
) -> Report:
    """Predicts the peaks of one training step, and says what becomes of each kept storage.

    The step runs on fake tensors, so the model may be too big to train, or on the meta device.
    A Transformers `Trainer` gets a verdict on its own model, first batch and arguments, and once
    it has trained under `attach`, the measured figures too.

    Args:
        loss_fn: Takes the model's output and returns the loss. By default the loss is the output's
            `loss` if it has one; otherwise every output gets a gradient.
        capture: The way in to explain: `"backend"`, `"rewrite"`, or `"step"`, which is implied
            for a function that `step` has wrapped.
        gpu: A card to plan for, such as `"H100"`, which need not be present.
        optimizer: An optimizer, or a name such as `"adamw"`. With this or `memory`, the report
            starts with a verdict on the whole run.
        frozen_bits: For that verdict, counts frozen linear layers as quantised to 4 or 8 bits.
    """
    if capture not in _CAPTURES:
        raise OptionError(
            f"Unknown `capture`: {capture!r}. The valid ones are: {', '.join(_CAPTURES)}."
        )
    run = _Verdict(gpu, optimizer, frozen_bits)
    with contextlib.nullcontext() if gpu is None else planning_for(gpu_named(gpu)):
        if not is_transformers_trainer(model):
            return _explain_model(
                model, example_args, example_kwargs, loss_fn, capture, run, options
            )
        if any(given is not None for given in (example_args, example_kwargs, loss_fn)):
            raise OptionError("A Trainer has its own data and loss, so give neither.")
        return _explain_trainer(model, run, options)


class _Verdict(NamedTuple):
    """The arguments of `explain` that describe a whole run."""

    gpu: str | None
    optimizer: Any
    frozen_bits: int | None


def _explain_model(
    model: Any,
    example_args: Any,
    example_kwargs: Any,
    loss_fn: Any,
    capture: str,
    run: _Verdict,
    options: dict[str, Any],
) -> Report:
    gpu, optimizer, frozen_bits = run
    if isinstance(step := getattr(model, "__func__", model), Step):
        model = step.function if step is model else MethodType(step.function, model.__self__)
        capture, options = "step", step.options.to_dict() | options
        is_for_run = options.get("memory") is not None
        optimizer = step.optimizer if optimizer is None and is_for_run else optimizer
    parsed = Options.parse(options, _ARGUMENTS)
    if loss_fn is not None and not callable(loss_fn):
        raise OptionError(f"`loss_fn` must be a function of the model's output, not {loss_fn!r}.")
    if capture == "rewrite" or isinstance(private.uncompiled(model), nn.Module):
        model = original(model)
        parsed.for_model(model)
    elif not callable(model := private.uncompiled(model)):
        raise OptionError(f"Expected a module or a function, not {type(model).__name__}.")
    args, kwargs = example_call(model, example_args, example_kwargs)
    if capture == "step" and loss_fn is not None:
        raise OptionError("A step returns its own loss, so leave `loss_fn` out.")
    if capture == "step" and parsed.exclude:
        check_exclude(parsed, model, args, kwargs)
    loss_fn = find_loss if capture == "step" else loss_fn or own_loss
    explain_with = partial(_explain, model, args, kwargs, loss_fn, capture)
    if parsed.memory is None and optimizer is None and frozen_bits is None:
        return explain_with(replace(parsed, offload=None))

    @torch.enable_grad()
    def rehearse() -> Curve:
        return Curve.of((call := Subject(model, args, kwargs, loss_fn)).eager(), call.device)

    if capture == "backend" and isinstance(model, nn.Module):
        # A run goes through `step`, so what the model returns beside its loss need not exist.
        loss = partial(_loss_alone, model, loss_fn)
        explain_with = partial(_explain, loss, args, kwargs, lambda loss: loss, capture)
    inputs = tensors_in((args, kwargs))
    return explain_run(model, inputs, explain_with, rehearse, parsed, gpu, optimizer, frozen_bits)


def _explain_trainer(trainer: Any, verdict: _Verdict, given: dict[str, Any]) -> Report:
    gpu, optimizer, frozen_bits = verdict
    attached = trainer.compute_loss if isinstance(trainer.compute_loss, Attached) else None
    options = Options.parse((attached.options.to_dict() if attached else {}) | given, _ARGUMENTS)
    with TrainersRun.rehearsed(trainer) as run:
        # A trainer branches on values for its metrics, which take no memory to speak of.
        subject = partial(Subject, run.loss, (), run.batch, find_loss, guesses=True)

        def explain_with(parsed: Options) -> Report:
            return explain_compiled(subject(), Limits(StepState(parsed, sees_loss=True)))

        @torch.enable_grad()
        def rehearse() -> Curve:
            return Curve.of((call := subject()).eager(), call.device)

        if options.budget and options.memory is None and gpu is None:
            report = explain_with(replace(options, offload=None))
        else:
            whole = replace(options, budget=None), gpu, optimizer or run.optimizer, frozen_bits
            inputs = tensors_in(run.batch)
            report = explain_run(
                trainer.model, inputs, explain_with, rehearse, *whole, run.needs_all
            )
    report = replace(report, notes=(*report.notes, *run.notes))
    return with_measured(report, trainer, attached.step) if attached else report


def _loss_alone(model: Any, loss_fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return loss_fn(model(*args, **kwargs))


def _explain(
    model: Any, args: Any, kwargs: Any, loss_fn: Any, capture: str, parsed: Options
) -> Report:
    if capture != "rewrite":
        state = StepState(parsed, sees_loss=capture == "step")
        return explain_compiled(Subject(model, args, kwargs, loss_fn), Limits(state))
    arguments = Arguments(args, kwargs)
    with torch.enable_grad():
        graph = symbolic.capture(model, arguments, parsed).graph
        return explain_graph(graph, arguments.inputs, parsed.for_model(model), loss_fn)


def own_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else output
