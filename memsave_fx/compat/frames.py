"""Standing between Dynamo and the frames that it has no compiled code for yet."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from unittest import mock

import torch

from memsave_fx.compat import private

Decider = Callable[[Any, Callable[[], Any]], Any]
"""Takes a frame and a function that traces it. Returns what that does, or else `skip(...)`."""

_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


@cache
def _guarded_callback() -> type:
    class Guarded(torch._dynamo.convert_frame.CatchErrorsWrapper):
        decider: Decider

        def __call__(self, frame: Any, *rest: Any) -> Any:
            trace = super().__call__
            return self.decider(frame, lambda: trace(frame, *rest))

    return Guarded


def _guard(callback: Any, decider: Decider) -> Any:
    """Dynamo has no hook for this, so its callback becomes one of a subclass."""
    if type(callback) is torch._dynamo.convert_frame.CatchErrorsWrapper:
        callback.__class__ = _guarded_callback()
        vars(callback).update(decider=decider)
    return getattr(callback, "decider", decider)


def guard_every_compile(backend: Any, decider_for: Callable[[dict[str, Any]], Any]) -> None:
    """Gives each later `torch.compile` with this backend a decider, before its first trace.

    `decider_for` takes the keyword arguments that the backend will get.
    """
    kind: Any = torch._dynamo.convert_frame.CatchErrorsWrapper
    usual = kind.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        usual(self, *args, **kwargs)
        asked: Any = torch._dynamo.eval_frame.innermost_backend(self)
        if getattr(asked, "compiler_fn", None) is backend and (
            decider := decider_for(asked.kwargs)
        ):
            _guard(self, decider)

    kind.__init__ = initialise


def guard_running_compile(decider: Decider) -> Any:
    """For a backend: the decider of the `torch.compile` that calls it, by default `decider`."""
    code = torch._dynamo.convert_frame.CatchErrorsWrapper.__call__.__code__
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is code)
    return _guard(next((frame.f_locals["self"] for frame in stack), None), decider)


@cache
def skip(with_callees: bool) -> Any:
    """Runs a frame eagerly, this once."""
    frames: Any = torch._C._dynamo.eval_frame
    below = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, below)
    return torch._dynamo.types.ConvertFrameReturn(strategy, apply_to_code=False)


@contextlib.contextmanager
def tracing(more_recompiles: int) -> Iterator[None]:
    """Lets Dynamo capture what it refuses only for the sake of backends that make their own
    backward: a side effect under a checkpoint, and `requires_grad_()` on a computed tensor."""
    tensor, config = torch._dynamo.variables.TensorVariable, torch._dynamo.config
    with private.compile_lock():
        usual = tensor.call_method

        def call_method(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
            if name == "requires_grad_" and not self.source:
                example = self.as_proxy().node.meta["example_value"]
                is_on = all(flag.as_python_constant() for flag in (*args, *kwargs.values()))
                if is_on and example.is_floating_point() and not example.requires_grad:
                    tracer.output.create_proxy("call_method", name, (self.as_proxy(),), {})
                    self.requires_grad = example.requires_grad_().requires_grad
                    return self
            return usual(self, tracer, name, args, kwargs)

        with (
            mock.patch.object(tensor, "call_method", call_method),
            config.patch(
                skip_fwd_side_effects_in_bwd_under_checkpoint=True,
                recompile_limit=config.recompile_limit + more_recompiles,
            ),
        ):
            yield


def _is_disabled(function: Any) -> bool:
    """By `torch.compiler.disable`, which `torch.compile` would take off again."""
    return getattr(function, "_torchdynamo_disable", False) is True


def compiled_apart(
    function: Any, backend: Callable[..., Any], decider: Decider, **options: Any
) -> Any:
    """`torch.compile` with a recompile limit of its own, in the releases that have one."""
    if _is_disabled(function):
        return function
    isolated: dict[str, Any] = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
    compile = torch._dynamo.optimize(backend, **options, **isolated)
    _guard(getattr(compile, "callback", None), decider)
    return compile(function)


@contextlib.contextmanager
def compiled_once(
    function: Callable[..., Any], backend: Callable[..., Any], decider: Decider
) -> Iterator[Any]:
    """`torch.compile` for one use, which does not count towards the model's recompile limit."""
    from torch._dynamo.convert_frame import input_codes

    def compiled_codes() -> set[Any]:
        codes = () if _CAN_ISOLATE else (reference() for reference in input_codes.seen)
        return {code for code in codes if private.cache_entries(code)}

    known = compiled_codes()
    try:
        yield compiled_apart(function, backend, decider, dynamic=False)
    finally:
        for code in compiled_codes() - known:
            torch._C._dynamo.eval_frame.reset_code(code)
