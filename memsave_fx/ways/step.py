"""`step`: the user's own function, with its loss and its backward, under one plan or one budget."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from memsave_fx.capture.ddp import InlinedWrappers
from memsave_fx.compat import features, frames, modes, private
from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.explain.rehearsal import Subject, explain_compiled, make_runner
from memsave_fx.explain.report import Report
from memsave_fx.ir.tensors import Layout, is_dense, replace_tensors
from memsave_fx.machine.fitter import Fitter
from memsave_fx.machine.updater import Updater, check_arguments
from memsave_fx.options import Options
from memsave_fx.runtime.graph import CompiledGraph
from memsave_fx.runtime.scope import Scope
from memsave_fx.runtime.state import Limits, StepState
from memsave_fx.runtime.trace_filter import TraceFilter
from memsave_fx.trace.snapshot import Snapshot

Backward = Callable[[Tensor], Any] | Literal[False] | None


class Step:
    """What `step` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        backward: Backward,
        options: Options,
        update: tuple[Optimizer, int, float | None] | None = None,
    ) -> None:
        """`update` has the `optimizer`, `accumulate` and `clip` of `step`."""
        if not callable(function):
            raise OptionError(
                f"`step` takes a function that returns the loss, not {type(function).__name__}."
            )
        features.check(options.has_limit)  # since a pickle has options that were parsed elsewhere
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.options = options
        self.optimizer = update[0] if update else None
        self.state = StepState(options, sees_loss=True)
        self.state.has_plain_backward = backward is None
        self._backward = backward
        self._update = update
        self.fitter = fitter = Fitter(self.state, (function, backward))
        if update:
            fitter.drive(Updater(*update, fitter.store, options.has_limit, bool(backward)))
        self._filter = TraceFilter(self.state)
        self._compiled = frames.compiled_apart(function, graph_for, self._filter)
        self._has_checked_exclude = not options.exclude
        self._mode = private.new_fake_mode()
        self._wrappers = InlinedWrappers(self._has_one_loss)
        self._latest: tuple[Any, Options, int | None] | None = None
        self.measured_peak: int | None = None  # of the latest step
        self._report: Report | None = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.function, self._backward, self.options, self._update)

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_checked_exclude:
            check_exclude(self.options, self.function, args, kwargs)
            self._has_checked_exclude = True
        if not torch.is_grad_enabled():
            with self.fitter.evaluating((args, kwargs)):
                if self._filter.would_overflow((args, kwargs), self.function):
                    return Scope(Limits(self.state)).forward(self._compiled, args, kwargs)
                return self.function(*args, **kwargs)
        return self.fitter.run(
            (args, kwargs), functools.partial(self._call, args, kwargs), find_loss
        )

    def _call(self, args: Any, kwargs: Any, scope: Scope) -> Any:
        arguments = replace_tensors((args, kwargs), self._stand_in)
        result = self._finish(scope, self._forward(scope, args, kwargs))
        self._latest = arguments, scope.options, self.state.limit
        self.measured_peak = scope.peak
        self._report = None
        return result

    def _forward(self, scope: Scope, args: Any, kwargs: Any) -> Any:
        if not modes.is_distributed():
            return scope.forward(self._compiled, args, kwargs)
        self._wrappers.find(self.function, (*args, *kwargs.values()))
        with self._wrappers.inlined():
            result = scope.forward(self._compiled, args, kwargs)
            self._wrappers.arm(find_loss(result))
        return result

    @property
    def _has_one_loss(self) -> bool:
        return self._backward is not False

    def _finish(self, scope: Scope, result: Any) -> Any:
        with scope.closed_on_error():
            loss = loss_in(result)
        if self._backward is False:
            self.fitter.leave_backward(scope, loss)
            return result
        result = replace_tensors(result, Tensor.detach)  # which frees what leads to no loss
        backward = self._backward or Tensor.backward
        if self.optimizer:
            backward = functools.partial(self.fitter.backward, scope, backward)
        scope.backward(loss, backward)
        return result

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """For the report, which must not keep a batch alive."""
        with private.no_subclass_overrides():
            if not is_dense(tensor) or not tensor.dim() or isinstance(tensor, torch.nn.Parameter):
                return tensor
            fake = private.fake_empty(self._mode, *Layout.of(tensor))
            return fake.requires_grad_() if tensor.requires_grad else fake

    @property
    def report(self) -> Report:
        """On the latest step. It is worked out when first read, by a rehearsal on fake tensors."""
        if self._latest is None:
            raise MemsaveError("No step has run yet. Run one, or use memsave_fx.explain().")
        if self._report is None:
            (args, kwargs), options, limit = self._latest
            state = _QuietState(replace(options, strict=False), sees_loss=True)
            state.is_offloading = self.state.is_offloading
            limits = Limits(state)
            limits.store = self.fitter.store
            report = explain_compiled(Subject(self.function, args, kwargs, find_loss), limits)
            if (updater := self.fitter.updater) and (note := updater.why_ordinary()):
                report = replace(report, notes=(*report.notes, f"memsave {note}"))
            notes = dict.fromkeys((*report.notes, *self._filter.failures))
            report = replace(report, notes=(*notes,))
            self._report = replace(
                report, measured_peak=self.measured_peak, budget=limit or report.budget
            )
        return self._report


class _QuietState(StepState):
    """For the rehearsal of a step that has run, and has said all that there was to say."""

    def warn(self, kind: object, message: str) -> None:
        pass


def graph_for(module: fx.GraphModule, inputs: object) -> CompiledGraph:
    """The backend for a function that is called inside a scope of its own."""
    return CompiledGraph(module, make_runner)


def check_exclude(options: Options, *roots: Any) -> None:
    """Paths start from each model that the function calls, which may be any that it can reach."""
    models = Snapshot(*roots).modules()
    try:
        options.check_exclude(models)
    except OptionError as error:
        try:  # for a model that is out of a snapshot's reach
            alive = (item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module))
            options.check_exclude([*models, *alive])
        except OptionError:
            raise error from None


def find_loss(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    if isinstance(result, tuple | list) and not hasattr(result, "loss"):
        return result[0] if result else None
    return result if isinstance(result, Tensor) else getattr(result, "loss", None)


def loss_in(result: Any) -> Tensor:
    if not isinstance(loss := find_loss(result), Tensor):
        raise MemsaveError(
            f"The function given to `step` returned {type(result).__name__} with no loss. Return "
            "the loss, a tuple that starts with it, or a mapping or an object with `loss`."
        )
    if loss.numel() != 1:
        raise MemsaveError(
            f"The loss has the shape {list(loss.shape)}. Reduce it to one number, as by `.mean()`."
        )
    if not loss.requires_grad:
        raise MemsaveError(
            "The loss does not depend on any tensor that requires a gradient. Unfreeze some "
            "weights, or call the step under `torch.no_grad()` to evaluate."
        )
    return loss


def step(
    function: Any = ...,
    /,
    backward: Backward = None,
    *,
    optimizer: Optimizer | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    **options: Any,
) -> Any:
    """Wraps or decorates a function that returns a loss, so that a call of it also runs backward.

    The call returns what the function does, detached.

    Args:
        backward: Takes the loss, in place of `Tensor.backward`. With `False` the result comes back
            as it is, for the caller's own backward.
        optimizer: Updates the weights and clears the gradients. Without one they stay in `.grad`.
        accumulate: Updates on every n-th call, with the mean of the losses' gradients.
        clip: The limit on the norm of all the gradients, as for `clip_grad_norm_`.
    """
    parsed = Options.for_training(options, ("backward", "optimizer", "accumulate", "clip"))
    if backward is not None and backward is not False and not callable(backward):
        raise OptionError(f"`backward` must be a function of the loss or False, not {backward!r}.")
    check_arguments(optimizer, accumulate, clip, backward)
    update = None if optimizer is None else (optimizer, accumulate, clip)
    wrap = functools.partial(Step, backward=backward, options=parsed, update=update)
    return wrap if function is ... else wrap(function)
