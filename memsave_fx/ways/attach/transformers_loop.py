"""Taking part in the backward pass, the update and the checkpoints of a Transformers `Trainer`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices.memory import memory_of
from memsave_fx.ir.tensors import Layout, is_plain
from memsave_fx.machine.driven import DrivenUpdater
from memsave_fx.machine.streaming import WeightStream
from memsave_fx.ways.attach.method import Attached, TrainersStep

_KNOWN = ("transformers", "trl")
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


class LoadWeights(Attached):
    """A checkpoint is mapped, and would be resident beside the weights that it is copied to."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.memory is None:
            return self.__wrapped__(*args, **kwargs)
        model = self.owner.model
        with wrapped(model, "load_state_dict", lambda load: partial(_load_streamed, model, load)):
            return self.__wrapped__(*args, **kwargs)


def _load_streamed(
    model: torch.nn.Module, load: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """A frozen weight that has its values already is not written, so it can stay in its file."""
    frozen = {name: w for name, w in model.named_parameters() if not w.requires_grad}
    stream, given = WeightStream(), dict(state_dict)
    stream.take([*frozen.values(), *(t for t in given.values() if isinstance(t, Tensor))])
    with stream.running():
        for name in frozen.keys() & given.keys():
            if _has_same_bits(frozen[name], given[name]):
                given[name] = frozen[name]
        return load(given, *args, **kwargs)


def _has_same_bits(old: Tensor, new: Tensor) -> bool:
    is_alike = is_plain(old) and Layout.of(old) == Layout.of(new) and old.is_contiguous()
    return is_alike and torch.equal(*(each.view(-1).view(torch.uint8) for each in (old, new)))


class _Run:
    """One run of the loop. It stands in for methods of the trainer's until `stack` is closed."""

    def __init__(self, trainer: Any, step: TrainersStep, stack: contextlib.ExitStack) -> None:
        self.accumulate = trainer.args.gradient_accumulation_steps
        clip = trainer.args.max_grad_norm
        self.clip = clip if clip and clip > 0 else None
        self._trainer, self._step, self._stack = trainer, step, stack
        self._fitter = step.fitter
        self._updater: DrivenUpdater | None = None
        step.is_driven = True
        stack.callback(self._end)
        if step.options.memory is not None and trainer.args.device.type != "cpu":
            self._fitter.prepare(trainer.args.device)  # before the loop moves the model there
        self._wrap(trainer, "compute_loss_context_manager", self._begin_step)
        self._wrap(trainer, private.LOAD_STATE, self._load_state)
        self._wrap(trainer, private.SAVE, self._save)
        self._wrap(trainer.accelerator, "backward", self._backward)
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip)

    def _end(self) -> None:
        self._step.is_driven, self._step.waiting = False, None
        self._fitter.drive(None)

    def _wrap(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """`method` takes the one that it stands in for, and then that one's arguments."""
        wrap = lambda own: update_wrapper(partial(method, own), own)  # noqa: E731
        self._stack.enter_context(wrapped(owner, name, wrap))

    # What the updater asks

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
        for callback in trainer.callback_handler.callbacks:
            if not all(_is_known(callback, name) for name in _SEE_GRADIENTS):
                return f"the callback {type(callback).__name__} may read the gradients"
        return None

    # What the trainer calls

    def _take_optimizer(self) -> DrivenUpdater | None:
        """The loop makes it, and then wraps it in one of Accelerate's."""
        outer, accelerator = self._trainer.optimizer, self._trainer.accelerator
        is_known = accelerator.scaler is None and accelerator.distributed_type in _WHOLE_STATE
        if self._updater is None and is_known and self._step.options.has_limit:
            inner = outer
            while type(inner).__module__ == "accelerate.optimizer":
                inner = inner.optimizer
            if inner is not outer:
                self._updater = DrivenUpdater(inner, self, self._fitter.store)
                self._fitter.drive(self._updater)
                self._wrap(outer, "step", self._update)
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
        updater = self._updater
        return updater.norm() if updater and updater.has_moved else own(*args, **kwargs)

    def _update(self, own: Any, closure: Any = None) -> Any:
        if closure or not (self._updater and self.is_last()):
            return own(closure)
        with self._fitter.memory.bounding():
            return self._updater.step(own)

    def _load_state(self, own: Any, checkpoint: str | None) -> None:
        with self._loading() if checkpoint else contextlib.nullcontext():
            own(checkpoint)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        if updater := self._take_optimizer():
            self._fitter.prepare(self._trainer.args.device)
        is_offloaded = updater and updater.order.offloads_state
        with updater.loading_state() if updater and is_offloaded else contextlib.nullcontext():
            yield

    def _save(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        with self._fitter.memory.bounding(), self._fitter.residency.stream.running():
            return own(*args, **kwargs)


def _is_known(owner: Any, name: str) -> bool:
    """Whether all the code behind that method is the libraries' own."""
    homes = (kind.__module__ for kind in type(owner).__mro__ if name in vars(kind))
    is_replaced = name in vars(owner) and not isinstance(vars(owner)[name], Attached)
    return not is_replaced and all(home.split(".")[0] in _KNOWN for home in homes)
