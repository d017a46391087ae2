"""Attaching to a Transformers `Trainer`, on which TRL's trainers build."""

from __future__ import annotations

import contextlib
import inspect
import sys
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.capture.input_hook import replace_input_hooks
from memsave_fx.compat import modes, private
from memsave_fx.compat.frames import homes_of
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices import kernels
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import OptionError
from memsave_fx.options import Options
from memsave_fx.runtime.scope import running
from memsave_fx.ways.attach.method import Attached
from memsave_fx.ways.attach.transformers_loop import TrainingLoop
from memsave_fx.ways.attach.transformers_weights import LoadWeights
from memsave_fx.ways.step import Step

_is_loss_only = ContextVar("is_loss_only", default=False)
_BUDGET_PER_ELEMENT = 21  # bytes, so that the blocks in float32 take a fifth of a budget
_BLOCKS_WITHOUT_TRITON = 6  # that TRL holds at once
_TOKENS = 4096  # the most in one of TRL's blocks
# By package: the oldest major release that will do, one that is tested, and what is wrong before.
_RELEASES = {
    "transformers": (5, "5.27", "makes its masks under `vmap`, where no plan can be made"),
    "trl": (1, "1.21", "reads the whole logits for its metrics"),
}
_LIBRARIES = {
    "builtins",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "bitsandbytes",
    "kernels",
    "memsave_fx",
}
_WORDS = 128  # a block of the vocabulary has a multiple of this many


def attach(trainer: Any, options: Options) -> None:
    _check_releases(trainer)
    if options.has_limit and (name := private.missing_from_trainer(trainer)):
        raise OptionError(
            f"A limit needs the Trainer's `{name}`, which this release of Transformers lacks. "
            f"Upgrade memsave_fx, or install transformers {_RELEASES['transformers'][1]}."
        )
    options = _with_compiler(trainer.args, options)
    _ComputeLoss.install(trainer, "compute_loss", options)
    TrainingLoop.install(trainer, private.TRAINING_LOOP, options)
    for name in private.LOAD_WEIGHTS:
        LoadWeights.install(trainer, name, options)
    # Another `prediction_step` may read the outputs, whatever it is asked for.
    if type(trainer).prediction_step.__module__.startswith("transformers."):
        _PredictionStep.install(trainer, "prediction_step", options)


def _check_releases(trainer: Any) -> None:
    for package in dict.fromkeys(kind.__module__.split(".")[0] for kind in type(trainer).__mro__):
        if package in _RELEASES:
            (oldest, tested, cause), found = _RELEASES[package], sys.modules[package].__version__
            if int(found.split(".")[0]) < oldest:
                raise OptionError(
                    f"`attach` cannot save memory with {package} {found}, which {cause}. Install "
                    f"{oldest} or later; {tested} is tested: pip install --upgrade {package}"
                )


def _with_compiler(args: Any, options: Options) -> Options:
    """The trainer's own compiler would only be traced through."""
    if not args.torch_compile or options.compiler == "inductor":
        return options
    if args.torch_compile_backend == "memsave":
        return options
    if args.torch_compile_backend != "inductor":
        raise OptionError(
            f"`attach` compiles the model itself, and cannot use {args.torch_compile_backend!r}. "
            'Leave `torch_compile_backend` out, or make it "inductor".'
        )
    compiler = {"compiler": "inductor", "inductor_mode": args.torch_compile_mode}
    return Options.parse(options.to_dict() | compiler)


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
        if args and torch.is_grad_enabled():
            args = private.uncompiled(args[0]), *args[1:]
            wants_outputs = any(args[2:3]) or kwargs.get("return_outputs")
            # A wrapper for several processes ends the graph where the model returns.
            is_distributed = modes.is_distributed()
            step.state.loss_frame = (
                self._loss_frame(args[0]) if is_distributed and not wants_outputs else None
            )
        with smaller_blocks() if "tile" in self.options.enabled else contextlib.nullcontext():
            return step(*args, **kwargs)

    def _loss_frame(self, model: nn.Module) -> nn.Module | None:
        """The module that makes the loss, if no code could read its logits but the libraries'."""
        trainer = self.owner
        is_stock = homes_of(self.__wrapped__) == {"transformers"}
        if not is_stock or trainer.label_smoother or trainer.compute_loss_func:
            return None
        code = [*private.global_forward_hooks().values()]
        for module in model.modules():
            code += (type(module).forward, *private.forward_hooks(module).values())
            code += filter(callable, vars(module).values())
        if not set().union(*map(homes_of, code)) <= _LIBRARIES:
            return None
        return getattr(trainer.model, "get_base_model", lambda: trainer.model)()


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


def smaller_blocks() -> contextlib.AbstractContextManager[Any]:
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
            given["chunk_size"] = _words_in_block(given["hidden"], given["chunk_size"])
            args = (*given.values(),)
        return self._function.apply(*args)


def _words_in_block(hidden: Tensor, most: int) -> int:
    """With Triton TRL holds one block, so only a budget is a reason to make that smaller."""
    tokens, step = max(1, min(len(hidden), _TOKENS)), running.get()
    has_triton = kernels.are_for(hidden)
    size = most * tokens if has_triton else device_of([hidden]).tile
    if step and step.follower:
        blocks = 1 if has_triton else _BLOCKS_WITHOUT_TRITON
        size = min(size, (step.follower.tape.limit.asked or 0) // (_BUDGET_PER_ELEMENT * blocks))
    return min(most, _WORDS * max(1, size // tokens // _WORDS))


_in_blocks = cache(_InBlocks)  # Dynamo guards on its identity
