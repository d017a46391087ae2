"""Telling which kind of trainer an object is, without importing any library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from memsave_fx.errors import OptionError
from memsave_fx.options import Options
from memsave_fx.ways.attach import lightning, transformers

T = TypeVar("T")
_KINDS = {
    "transformers.trainer.Trainer": transformers.attach,
    "lightning.pytorch.core.module.LightningModule": lightning.attach,
    "pytorch_lightning.core.module.LightningModule": lightning.attach,
}


def attach(trainer: T, /, **options: Any) -> T:
    """Plans a trainer's model and its loss as one step, and returns the trainer.

    Its loop, callbacks and checkpoints stay the trainer's. Under a limit, the update of a
    Transformers `Trainer` is planned too.
    A second call replaces the options of the first.

    Args:
        trainer: A Transformers `Trainer` or a subclass, such as TRL's, or a `LightningModule`.
    """
    return attach_parsed(trainer, Options.for_training(options))


def is_transformers_trainer(value: object) -> bool:
    return _way_to_attach(value) is transformers.attach


def _way_to_attach(trainer: object) -> Callable[[Any, Options], None] | None:
    names = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(trainer).__mro__)
    return next(filter(None, map(_KINDS.get, names)), None)


def attach_parsed(trainer: T, options: Options) -> T:
    if attach_to := _way_to_attach(trainer):
        attach_to(trainer, options)
        return trainer
    given = f"the class {trainer.__name__}" if isinstance(trainer, type) else type(trainer).__name__
    raise OptionError(
        "`attach` takes a Transformers Trainer or a subclass of it (such as TRL's SFTTrainer, "
        "DPOTrainer or GRPOTrainer), or a LightningModule (not Lightning's Trainer), but got "
        f"{given}. For a loop of your own, use memsave_fx.step."
    )
