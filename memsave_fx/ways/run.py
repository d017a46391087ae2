"""Finding the training steps of a script that knows nothing of memsave.

A trainer gets `attach`. In a loop of the script's own, each outermost call of a module that records
gradients runs as through the backend. All those calls share one limit, until their backward. No
module is changed, so copies, pickles and the keys of `state_dict` stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import frames, private
from memsave_fx.compat.patching import after_import, wrapped
from memsave_fx.errors import OptionError
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.machine.fitter import Fitter
from memsave_fx.options import Options
from memsave_fx.runtime.runner import records_gradients
from memsave_fx.runtime.scope import has_begun_step, running
from memsave_fx.runtime.state import StepState
from memsave_fx.runtime.trace_filter import TraceFilter
from memsave_fx.ways.attach.api import attach_parsed
from memsave_fx.ways.attach.method import Attached
from memsave_fx.ways.rewrite import RewrittenModule
from memsave_fx.ways.step import graph_for

# By module: the method that trains, and the name of its argument that takes `attach`.
_TRAINERS = {
    "transformers.trainer": ("train", None),
    "lightning.pytorch.trainer.trainer": ("fit", "model"),
    "pytorch_lightning.trainer.trainer": ("fit", "model"),
}
_NO_STEP = (
    "memsave has found no training step before this backward, so that step has no limit. It looks "
    "for a call such as `model(x)`, outside any checkpoint. For other code, such as "
    "`model.forward(x)`, wrap the function that computes the loss in memsave_fx.step()."
)
_is_inside = ContextVar("is_inside", default=False)  # a call that has been looked at


@contextlib.contextmanager
def finding_steps(options: Options) -> Iterator[None]:
    """For all that the block trains, on the main thread."""
    with contextlib.ExitStack() as stack:

        def attach_in(method: str, argument: str | None, module: Any) -> None:
            attaching = functools.partial(_attaching, options, argument)
            stack.enter_context(wrapped(module.Trainer, method, attaching))

        for name, how in _TRAINERS.items():
            stack.enter_context(after_import(name, functools.partial(attach_in, *how)))
        stack.enter_context(wrapped(nn.Module, private.DIVERSION, lambda _: _Diversion(options)))
        if options.budget or options.memory not in (None, "auto"):
            stack.enter_context(_warning_of_no_step())
        yield


def _warning_of_no_step() -> contextlib.ExitStack:
    """At the first backward, if the limit has been applied to nothing by then."""
    until_called = contextlib.ExitStack()

    def checking(backward: Callable[..., None]) -> Callable[..., None]:
        @private.never_compiled
        def checked(*args: Any, **kwargs: Any) -> None:
            until_called.close()
            if not has_begun_step.is_set():
                warnings.warn(_NO_STEP, stacklevel=2)
            backward(*args, **kwargs)

        return checked

    has_begun_step.clear()
    until_called.enter_context(wrapped(Tensor, "backward", checking))
    return until_called


def _attaching(options: Options, argument: str | None, train: Any) -> Callable[..., Any]:
    @functools.wraps(train)
    def attached(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        owner = trainer if argument is None else kwargs.get(argument, *args[:1])
        own = dict(getattr(owner, "__dict__", {}))
        if not any(isinstance(value, Attached) for value in own.values()):
            with contextlib.suppress(OptionError):  # its modules are then found one by one
                attach_parsed(owner, options)
        try:
            return train(trainer, *args, **kwargs)
        finally:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if isinstance(value, Attached) and value is not own.get(name):
                    value.remove()

    return attached


class _SharedFitter(Fitter):
    """For models that come and go."""

    def __init__(self, options: Options) -> None:
        super().__init__(StepState(options), ())
        self.models = weakref.WeakSet[nn.Module]()

    def _modules(self) -> list[nn.Module]:
        return [module for model in self.models for module in model.modules()]


class _Diversion:
    """Stands on the class of all modules, where `module.compile()` would put a module's own."""

    def __init__(self, options: Options) -> None:
        self._fitter = _SharedFitter(options)
        self._filter = TraceFilter(self._fitter.state)
        self._compiled: dict[type, Callable[..., Any]] = {}

    @private.passed_through
    def __get__(self, module: nn.Module | None, _: type) -> Callable[..., Any] | None:
        if module is None or _is_inside.get() or private.is_under_dynamo() or not _may_train():
            return None
        return functools.partial(self._call, module)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper's own work, and a lone layer of torch's, are best left as they are.
        is_layer = type(module).__module__.startswith("torch.nn") and not any(module.children())
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if is_layer or is_wrapper or not _has_gradients(module, (args, kwargs)):
            return private.call_undiverted(module)(*args, **kwargs)
        token = _is_inside.set(True)
        try:
            if _is_compiled(module):
                return module(*args, **kwargs)
            self._fitter.models.add(module)
            compiled = functools.partial(self._compiled_for(type(module)), module)
            return self._fitter.call(compiled, args, kwargs)
        finally:
            _is_inside.reset(token)

    def _compiled_for(self, kind: type) -> Callable[..., Any]:
        if kind not in self._compiled:
            self._compiled[kind] = frames.compiled_apart(_forward, graph_for, self._filter)
        return self._compiled[kind]


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The trace filter counts the traces for each `self` apart."""
    return self(*args, **kwargs)


def _may_train() -> bool:
    """Not in a checkpoint, whose second run would differ, nor under any tracer."""
    if not records_gradients() or running.get():
        return False
    is_checkpointed = private.saved_tensor_hooks() or private.backward_pass_id() >= 0
    is_traced = torch.jit.is_tracing() or private.is_fx_tracing() or torch.compiler.is_compiling()
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not (is_checkpointed or is_traced or private.active_fake_mode())


def _has_gradients(module: nn.Module, arguments: object) -> bool:
    tensors: list[Tensor] = tensors_in(arguments)
    return any(t.requires_grad for t in tensors) or any(
        w.requires_grad for w in module.parameters()
    )


def _is_compiled(module: nn.Module) -> bool:
    is_own_kind = isinstance(module, RewrittenModule | torch.jit.ScriptModule)
    return is_own_kind or private.uncompiled(module) is not module
