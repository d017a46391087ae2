"""Attaching to a `LightningModule`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat.patching import wrapped
from memsave_fx.errors import OptionError
from memsave_fx.options import Options
from memsave_fx.ways.attach.method import Attached

_METRICS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")  # of a trainer


def attach(module: Any, options: Options) -> None:
    names = [name for name in _STEPS if _is_written(module, name)]
    if "training_step" not in names:
        raise OptionError(f"{type(module).__name__} has no `training_step` to attach to.")
    if not module.automatic_optimization:
        raise OptionError(
            "`attach` needs automatic optimization, since a manual `training_step` also updates "
            "the weights. Wrap each of its losses instead: "
            "memsave_fx.step(loss_of, backward=self.manual_backward)."
        )
    for name in names:
        _Step.install(module, name, options)


_STEPS = ("training_step", "validation_step", "test_step")


def _is_written(module: Any, name: str) -> bool:
    """Lightning takes a step that is not its own default as the wish to run that loop."""
    home = getattr(getattr(module, name), "__module__", "")
    return not home.endswith(("lightning.pytorch.core.module", "pytorch_lightning.core.module"))


class _Log:
    """Keeps the calls of `self.log` for later. Each would break the graph, and a break would make
    all that the step still holds, such as the logits, exist whole."""

    def __init__(self, log: Callable[..., None]) -> None:
        self._log = log
        self._calls: list[tuple[str, Any, Any, Any]] = []

    def __call__(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, Tensor):
            value = value.clone()  # since the step may go on to change it in place
        self._calls.append((name, value, args, kwargs))
        if not isinstance(value, Tensor | int | float):  # a metric, whose state may move on
            self.flush()

    @torch.compiler.disable
    def flush(self) -> None:
        calls, self._calls = self._calls, []
        for name, value, args, kwargs in calls:
            self._log(name, value, *args, **kwargs)


class _Step(Attached):
    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.owner
        if isinstance(training := module.training_step, Attached):
            self.step.state.limit = training.step.state.limit
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped(module, "log", _Log))
            stack.callback(module.log.flush)
            kind = _kind_of_trainer(module)
            for name in _METRICS:
                if hasattr(kind, name):  # Fabric's stand-in for a trainer has none
                    stack.enter_context(wrapped(kind, name, _flushing))
            return self.step(*args, **kwargs)


def _kind_of_trainer(module: Any) -> type | None:
    try:
        return type(module.trainer)
    except RuntimeError:  # it has none
        return None


@cache  # so that Dynamo finds the same property in every step
def _flushing(metrics: property) -> property:
    @torch.compiler.disable
    def read(trainer: Any) -> Any:
        if isinstance(log := trainer.lightning_module.log, _Log):
            log.flush()
        return metrics.__get__(trainer)

    return property(read)
