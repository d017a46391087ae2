"""Attaching to a Transformers `Trainer`, on which TRL's trainers build."""

from __future__ import annotations

import contextlib
import inspect
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

import torch

from memsave_fx.capture.input_hook import replace_input_hooks
from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices.speeds import device_of
from memsave_fx.options import Options
from memsave_fx.runtime.scope import running
from memsave_fx.ways.attach.method import Attached
from memsave_fx.ways.attach.transformers_loop import LoadWeights, TrainingLoop
from memsave_fx.ways.step import Step

_is_loss_only = ContextVar("is_loss_only", default=False)
_BUDGET_PER_ELEMENT = 128  # bytes, so that six blocks in float32 take a fifth of a budget
_WORDS = 128  # a block of the vocabulary has a multiple of this many


def attach(trainer: Any, options: Options) -> None:
    _ComputeLoss.install(trainer, "compute_loss", options)
    has_limit = bool(options.budget) or options.memory is not None
    for kind, name, is_needed in (
        (TrainingLoop, private.TRAINING_LOOP, has_limit),
        (LoadWeights, private.LOAD_WEIGHTS, options.memory is not None),
    ):
        if is_needed:
            kind.install(trainer, name, options)
        elif isinstance(earlier := vars(trainer).get(name), kind):
            earlier.remove()
    # Another `prediction_step` may read the outputs, whatever it is asked for.
    if type(trainer).prediction_step.__module__.startswith("transformers."):
        _PredictionStep.install(trainer, "prediction_step", options)


class _ComputeLoss(Attached):
    @cached_property
    def _loss_alone(self) -> Step:
        return Step(partial(_without_outputs, self.__wrapped__), False, self.options)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step = self.step
        replace_input_hooks(self.owner.model.modules())
        if _is_loss_only.get() and kwargs.get("return_outputs") and not torch.is_grad_enabled():
            step = self._loss_alone
            step.state.limit = self.step.state.limit
            step.fitter = self.step.fitter  # which streams the weights
        with _smaller_blocks() if "tile" in self.options.enabled else contextlib.nullcontext():
            return step(*args, **kwargs)


def _without_outputs(compute_loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Logits that leave a graph must exist whole."""
    return compute_loss(*args, **kwargs)[0], ()


class _PredictionStep(Attached):
    def __call__(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        token = _is_loss_only.set(prediction_loss_only)
        try:
            return self.__wrapped__(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            _is_loss_only.reset(token)


def _smaller_blocks() -> contextlib.AbstractContextManager[Any]:
    """TRL has a fused head and loss of its own, on blocks of 4,096 tokens by 32,768 words. Without
    Triton it holds six such blocks at once, which for most batches is more than the logits."""
    place = private.trl_fused_head()
    if place is None or not isinstance(getattr(*place), type | _InBlocks):
        return contextlib.nullcontext()
    return wrapped(*place, _in_blocks)


class _InBlocks:
    """Calls TRL's own function, with blocks about as large as our tiles."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._names = list(inspect.signature(function.forward).parameters)[1:]

    @torch.compiler.disable  # or Dynamo would unroll its loops, for every length anew
    def apply(self, *args: Any) -> Any:
        given = dict(zip(self._names, args, strict=False))
        if given.keys() >= {"hidden", "chunk_size"} and len(given) == len(args):
            size, step = device_of([given["hidden"]]).tile, running.get()
            if step and step.follower:
                size = min(size, (step.follower.tape.limit.asked or 0) // _BUDGET_PER_ELEMENT)
            words = size // max(1, len(given["hidden"]))
            given["chunk_size"] = min(given["chunk_size"], _WORDS * max(1, words // _WORDS))
            args = (*given.values(),)
        return self._function.apply(*args)


_in_blocks = cache(_InBlocks)  # Dynamo guards on its identity
