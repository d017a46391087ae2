"""Standing between Dynamo and the frames that it has no compiled code for yet."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, wraps
from types import CodeType
from typing import Any, NoReturn

import torch
import torch._dynamo

from memsave_fx.compat import private

Decider = Callable[[Any, Callable[[], Any]], Any]
"""Takes a frame and a function that traces it. Returns what that does, or else `skip(...)`."""

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a compiled function and the arguments of a call, and makes that call."""

_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


class NotYet(Exception):
    """Ends a trace, so that this one call runs as in eager."""


_Callback: Any = private.found(lambda: torch._dynamo.convert_frame.CatchErrorsWrapper)
_Context: Any = private.found(lambda: torch._dynamo.eval_frame.OptimizeContext)


class _GuardedCallback(_Callback):
    decider: Decider

    def __call__(self, frame: Any, *rest: Any) -> Any:
        trace = super().__call__
        return self.decider(frame, lambda: trace(frame, *rest))


class _GuardedContext(_Context):
    def __call__(self, function: Any) -> Any:
        """For a module or a class, Dynamo calls this again with the method to compile."""
        compiled = super().__call__(function)
        if not inspect.isfunction(compiled):
            return compiled
        around = self.callback.decider.around(function)

        @wraps(compiled)
        @private.never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            return around(compiled, args, kwargs)

        vars(call).update(_torchdynamo_wrapper_id=id(call))  # so that it passes for Dynamo's own
        return call


def _guard(callback: Any, decider: Decider) -> None:
    """Dynamo has no hook for this, so its callback becomes one of a subclass."""
    if type(callback) is torch._dynamo.convert_frame.CatchErrorsWrapper:
        callback.__class__ = _GuardedCallback
        vars(callback).update(decider=decider)


def guard_backend(backend: Callable[..., Any], decider_for: Callable[[Any], Decider]) -> None:
    """Gives each `torch.compile` with `backend` a decider, which is made from its `options`.

    The decider also has a method `around`, which gives an `Around` for the compiled function,
    and gets the attribute `is_full_graph`.
    Dynamo calls a backend only after the first trace, and tells it nothing of where a call begins
    and ends. So this wraps the function that makes Dynamo's contexts. Other backends' stay as
    they are.
    """
    make = private.found(lambda: torch._dynamo.eval_frame._optimize_catch_errors)

    def make_guarded(*args: Any, **kwargs: Any) -> Any:
        context: Any = make(*args, **kwargs)
        inner: Any = context.callback
        while hasattr(inner, "_torchdynamo_orig_backend"):
            inner = inner._torchdynamo_orig_backend
        if getattr(inner, "compiler_fn", inner) is backend:
            _guard(context.callback, decider_for(getattr(inner, "kwargs", {}).get("options")))
            context.__class__ = _GuardedContext
            vars(context.callback.decider).update(is_full_graph=context.fullgraph)
        return context

    vars(torch._dynamo.eval_frame).update(_optimize_catch_errors=make_guarded)


def is_too_early(error: Exception) -> bool:
    """Dynamo raises an error of its own while it handles ours."""
    return isinstance(error, NotYet) or isinstance(error.__context__, NotYet)


def is_asked_for(error: Exception) -> bool:
    """Whether Dynamo raises `error` only on request, as with `fullgraph=True`."""
    errors = torch._dynamo.exc
    return isinstance(error, errors.Unsupported | errors.FailOnRecompileLimitHit)


def break_graph(what: str) -> NoReturn:
    why = f"memsave leaves {what} to run as in eager."
    torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])
    raise AssertionError("unreachable")


def callers(tx: Any) -> Iterator[Any]:
    """Dynamo's trace of a function, and those of the functions that it is inlined in."""
    while tx is not None:
        yield tx
        tx = tx.parent


def package_of(namespace: dict[str, Any]) -> str:
    """From the globals of one of its modules."""
    return (namespace.get("__name__") or "").partition(".")[0]


@cache
def skip(with_callees: bool) -> Any:
    """Runs a frame eagerly, this once."""
    frames: Any = torch._C._dynamo.eval_frame
    below = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, below)
    return torch._dynamo.types.ConvertFrameReturn(strategy, apply_to_code=False)


def forget(codes: Iterable[CodeType]) -> None:
    """Makes Dynamo trace these functions anew. A code object may be one that it has rewritten."""
    for code in codes:
        torch._C._dynamo.eval_frame.reset_code(torch._dynamo.utils.orig_code_map.get(code, code))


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
    # Dynamo shares its graphs among equal backends, so each use gets one that equals no other.
    compile = torch._dynamo.optimize(partial(backend), **options, **isolated)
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
        forget(compiled_codes() - known)


def homes_of(function: Any) -> set[str]:
    """The packages of its code, and of all that it wraps, whose names a wrapper may copy."""
    inner = getattr(function, "__func__", None) or getattr(function, "func", None)
    if inner is not None:  # of a method, or a `partial`
        return homes_of(inner)
    scope = getattr(function, "__globals__", None) or {"__name__": type(function).__module__}
    wraps = getattr(function, "__wrapped__", None)
    return {package_of(scope), *(homes_of(wraps) if wraps else ())}
