"""The run that a Transformers `Trainer` would make, for `explain`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memsave_fx.capture.input_hook import replace_input_hooks
from memsave_fx.devices.memory import memory_of
from memsave_fx.errors import OptionError
from memsave_fx.explain.report import Report
from memsave_fx.ir.units import format_bytes
from memsave_fx.trace.snapshot import preserved
from memsave_fx.ways.attach.method import Attached
from memsave_fx.ways.attach.transformers import smaller_blocks
from memsave_fx.ways.step import Step

_FIRST_BATCH = "The figures are for the trainer's first batch, of {}. A longer one takes more."
_OTHER_OPTIMIZER = "The state of {} is counted as AdamW's."


@dataclass(frozen=True)
class TrainersRun:
    loss: Callable[..., Tensor]  # takes the batch by its names
    batch: dict[str, Any]
    optimizer: Any  # as `explain` takes it
    needs_all: bool  # whether it clips or accumulates
    notes: tuple[str, ...]

    @staticmethod
    @contextlib.contextmanager
    def rehearsed(trainer: Any) -> Iterator[TrainersRun]:
        """Sets the model up as `train` would, and undoes that and every random draw at the end."""
        model, args = trainer.model, trainer.args
        if trainer.train_dataset is None:
            raise OptionError("The Trainer has no `train_dataset` to take a batch from.")
        is_stream = isinstance(data := trainer.train_dataset, torch.utils.data.IterableDataset)
        if is_stream and not type(data).__module__.startswith("datasets."):
            raise OptionError(
                "Taking a batch from this IterableDataset may use it up. Call `explain` with the "
                "trainer's model and a batch like its own."
            )
        quiet = warnings.catch_warnings(action="ignore", category=FutureWarning)
        with preserved(model), smaller_blocks(), trainer.accelerator.autocast(), quiet:
            model.train()
            if args.gradient_checkpointing and not model.is_gradient_checkpointing:
                model.gradient_checkpointing_enable()
            replace_input_hooks(model.modules())
            with torch.random.fork_rng(devices=[]):
                batch = next(iter(trainer.get_train_dataloader()))
            if not hasattr(batch, "keys"):
                raise OptionError(
                    f"{type(trainer).__name__} makes its batches as it trains. Call `explain` "
                    "with its model and a batch like those."
                )
            own = trainer.compute_loss
            compute_loss = own.__wrapped__ if isinstance(own, Attached) else own
            loss = partial(_loss, compute_loss, model)  # in which a rehearsal finds the weights
            optimizer, notes = _optimizer(trainer)
            shapes = (list(value.shape) for value in batch.values() if isinstance(value, Tensor))
            notes = (_FIRST_BATCH.format(next(shapes, [])), *notes)
            needs_all = bool(args.max_grad_norm) or args.gradient_accumulation_steps > 1
            yield TrainersRun(loss, dict(batch), optimizer, needs_all, notes)


def _loss(compute_loss: Callable[..., Tensor], model: Any, /, **inputs: Any) -> Tensor:
    return compute_loss(model, inputs)


def _optimizer(trainer: Any) -> tuple[Any, tuple[str, ...]]:
    """Its own, or one like that which it will make."""
    if made := trainer.optimizer:
        return getattr(made, "optimizer", made), ()
    given = trainer.optimizer_cls_and_kwargs
    kind, settings = given or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    if not kind.__module__.startswith("torch.optim"):
        return "adamw", (_OTHER_OPTIMIZER.format(getattr(kind, "__name__", kind)),)
    return kind([torch.zeros(2, 2, device="cpu")], **settings), ()


def with_measured(report: Report, trainer: Any, step: Step) -> Report:
    """With what `step` has seen of a run, if there has been one."""
    if not trainer.state.global_step:
        return report
    held, limit = memory_of(trainer.args.device).highest(), step.fitter.memory.limit
    figures = [f"the most memory seen in use was {format_bytes(held)}"]
    figures += [f"the limit was {format_bytes(limit)}"] if limit else []
    if peak := step.measured_peak:
        figures.append(f"the latest step's tensors took {format_bytes(peak)} at their peak")
    note = f"Measured in training: {'; '.join(figures)}."
    return replace(report, measured_peak=peak, notes=(note, *report.notes))
