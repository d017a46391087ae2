"""Taking part in the backward pass, the update and the checkpoints of a Transformers `Trainer`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor
from torch.utils import serialization

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices import checks
from memsave_fx.devices.memory import memory_of
from memsave_fx.machine.driven import DrivenUpdater
from memsave_fx.machine.weights import why_inseparable
from memsave_fx.ways.attach.method import Attached, TrainersStep

_KNOWN = ("transformers", "trl", "accelerate")
_SEE_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")  # of a callback
_WHOLE_STATE = ("NO", "MULTI_CPU", "MULTI_GPU")  # under the rest, another library shards it


class TrainingLoop(Attached):
    """The update is ours only while the loop runs, and so not for a step that the user calls."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self.owner
        with contextlib.ExitStack() as stack:
            if isinstance(loss := trainer.compute_loss, Attached):
                _Run(trainer, loss.step, stack)
            return self.__wrapped__(*args, **kwargs)


class _Run:
    """One run of the loop. It stands in for methods of the trainer's until `stack` is closed."""

    def __init__(self, trainer: Any, step: TrainersStep, stack: contextlib.ExitStack) -> None:
        self.accumulate = trainer.args.gradient_accumulation_steps
        self._trainer, self._step, self._stack = trainer, step, stack
        self._fitter = step.fitter
        self._optimizer = None
        self._updater: DrivenUpdater | None = None
        step.is_driven = True
        stack.callback(self._end)
        if step.options.memory is not None and trainer.args.device.type != "cpu":
            # The loop is about to move the model there.
            self._fitter.prepare(trainer.args.device, trainer.model.parameters())
        self._wrap(trainer, "compute_loss_context_manager", self._begin_step)
        if step.options.has_limit:
            self._wrap(trainer, private.LOAD_STATE, self._load_state)
            self._wrap(trainer, private.SAVE, self._save)
        # What the accelerator has under each name for as long as the user has not replaced it.
        self._stand_ins = {}
        for name, method in ("backward", self._backward), ("clip_grad_norm_", self._clip):
            is_known = _is_known(trainer.accelerator, name)
            self._wrap(trainer.accelerator, name, method)
            self._stand_ins[name] = is_known and getattr(trainer.accelerator, name)

    def _end(self) -> None:
        self._step.is_driven, self._step.waiting = False, None
        self._fitter.drive(None)

    def _wrap(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """`method` takes the one that it stands in for, and then that one's arguments."""
        wrap = lambda own: update_wrapper(partial(method, own), own)  # noqa: E731
        self._stack.enter_context(wrapped(owner, name, wrap))

    # What the updater asks

    def clip(self) -> float | None:
        most = self._trainer.args.max_grad_norm
        return most if most and most > 0 else None

    def is_last(self) -> bool:
        return self._trainer.accelerator.sync_gradients

    def clipped(self) -> Iterable[Tensor]:
        return self._trainer.model.parameters()

    def why_unknown(self) -> str | None:
        trainer = self._trainer
        if trainer.accelerator.gradient_accumulation_steps not in (1, self.accumulate):
            return "the accelerator scales the loss by itself"
        for name in (private.TRAINING_LOOP, *private.ROUND_THE_UPDATE):
            if not _is_known(trainer, name):
                return f"the trainer's own `{name}` may read the gradients"
        for name, stand_in in self._stand_ins.items():
            if getattr(trainer.accelerator, name) is not stand_in:
                return f"the accelerator's `{name}` is replaced, and may read the gradients"
        for callback in trainer.callback_handler.callbacks:
            if not all(_is_known(callback, name) for name in _SEE_GRADIENTS):
                return f"the callback {type(callback).__name__} may read the gradients"
        return None

    # What the trainer calls

    def _take_optimizer(self) -> DrivenUpdater | None:
        """The loop makes it and wraps it in one of Accelerate's, and a callback may replace it."""
        outer, accelerator = self._trainer.optimizer, self._trainer.accelerator
        is_known = accelerator.scaler is None and accelerator.distributed_type in _WHOLE_STATE
        if outer is self._optimizer or not (is_known and self._step.options.has_limit):
            return self._updater
        inner = self._optimizer = outer
        while type(inner).__module__ == "accelerate.optimizer":
            inner = inner.optimizer
        self._updater = None
        if inner is not outer and not why_inseparable(inner):
            self._updater = DrivenUpdater(inner, self, self._fitter.store)
            self._wrap(outer, "step", partial(self._update, self._updater))
        self._fitter.drive(self._updater)
        return self._updater

    def _begin_step(self, own: Any) -> Any:
        self._take_optimizer()
        return own()

    def _backward(self, own: Any, loss: Tensor, **kwargs: Any) -> None:
        scope, self._step.waiting = self._step.waiting, None
        run = partial(own, loss, **kwargs)
        if loss.is_cpu:
            memory_of(loss.device).held()  # for `explain`, as much is resident now
        with contextlib.ExitStack() as stack:
            if self._updater and scope and not kwargs:
                stack.enter_context(self._updater.naming_the_updated())
                stack.enter_context(self._fitter.memory.bounding())
                run = partial(self._fitter.backward, scope, own, loss)
            elif self._updater:
                self._updater.check_untouched()
            if scope:
                scope.measure_backward(run)
                self._step.measured_peak = scope.peak
            else:
                run()

    def _clip(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        """Before the last backward pass of an update, the caller is a callback."""
        updater = self._updater
        return (
            updater.norm()
            if updater and updater.has_moved and self.is_last()
            else own(*args, **kwargs)
        )

    def _update(self, updater: DrivenUpdater, own: Any, closure: Any = None) -> Any:
        if closure or not self.is_last():
            return own(closure)
        with self._fitter.memory.bounding():
            return updater.step(own)

    def _load_state(self, own: Any, checkpoint: str | None) -> None:
        is_offloaded = False
        if checkpoint and (updater := self._take_optimizer()):
            self._fitter.prepare(self._trainer.args.device)
            is_offloaded = updater.order.offloads_state
        # Mapped, the checkpoint's state passes through memory one tensor at a time.
        with serialization.config.patch({"load.mmap": True} if is_offloaded else {}):  # type: ignore[attr-defined]
            own(checkpoint)

    def _save(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        checks.raise_late_failure(waits=True)  # before wrong weights could be saved
        with self._fitter.memory.bounding(), self._fitter.residency.stream.running():
            return own(*args, **kwargs)


def _is_known(owner: Any, name: str) -> bool:
    """Whether all the code behind that method is the libraries' own."""
    homes = (kind.__module__ for kind in type(owner).__mro__ if name in vars(kind))
    is_replaced = name in vars(owner) and not isinstance(vars(owner)[name], Attached)
    return not is_replaced and all(home.split(".")[0] in _KNOWN for home in homes)
