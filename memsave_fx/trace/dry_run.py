"""Keeping the user's code from acting on the world while it runs on proxies or fake tensors."""

from __future__ import annotations

import builtins
import contextlib
import cProfile
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TextIO

from memsave_fx.compat import modes, private
from memsave_fx.compat.frames import package_of
from memsave_fx.compat.patching import wrapped
from memsave_fx.ir.source import frames, is_user_file

# What the model's code may call. A call into the standard library or into compiled code has an
# effect unless it is listed here. Other Python code is judged by the calls that it makes in turn.
_HARMLESS = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "bisect"),
    *("heapq", "numbers", "fractions", "decimal", "statistics", "string", "re", "textwrap", "abc"),
    *("typing", "types", "enum", "dataclasses", "copy", "copyreg", "contextlib"),
    *("inspect", "weakref", "weakrefset", "importlib", "frozen_importlib", "sys", "thread"),
    *("torch", "pybind11_builtins", "numpy", "memsave_fx"),
    "random",  # which `RandomState` follows
}
_EFFECTFUL_CALLS = (
    *("builtins.print", "builtins.input", "builtins.breakpoint", "numpy.tofile", "numpy.dump"),
    *("torch.serialization.", "torch.utils.tensorboard."),
    *("torch._C.manual_seed", "torch._C.seed", "torch._C.set_state"),  # of a generator
)
# These may go ahead in an analysis, where they are muted, undone, or only read.
_MUTED_CALLS = (
    *("logging.", "warnings.", "_warnings.", f"{__name__}._muted.", "torch.random."),
    *("torch.cuda.random.", "time.", "os.getenv", "os._Environ.__getitem__", "_contextvars."),
)
# What runs under these is not the model's doing, or happens once however often it is asked for.
_NOT_THE_MODEL = ("__torch_dispatch__", "_find_and_load", "__del__", "finalize.__call__", "_once")


def _name_of_builtin(function: Any) -> str:
    home = function.__module__
    if home is None:  # a method, which belongs to the class that defines it
        owner = function.__self__
        kind = owner if issubclass(type(owner), type) else type(owner)
        home = next((b for b in kind.__mro__ if function.__name__ in vars(b)), kind).__module__
    return f"{home}.{function.__name__}"


def _is_users(frame: FrameType | None) -> bool:
    if frame is None or not is_user_file(frame.f_code.co_filename):
        return False
    return package_of(frame.f_globals) not in sys.stdlib_module_names


def _effect_of(frame: FrameType, event: str, function: Any) -> str | None:
    """The name of what the user's code calls at this event of a profiler, unless it is harmless."""
    if event == "c_call" and _is_users(frame):
        name = _name_of_builtin(function)
    elif event == "call" and frame.f_code.co_name == "fork_rng":  # which `contextlib` calls
        name = "torch.random.fork_rng"
    elif event == "call" and _is_users(frame.f_back) and not _is_users(frame):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
    else:
        return None
    if name.startswith((*_EFFECTFUL_CALLS, *_MUTED_CALLS)):
        return name
    is_harmless = name.partition(".")[0].lstrip("_") in _HARMLESS
    return None if is_harmless else name


class _Stream:
    """Stands for `sys.stdout` or `sys.stderr`, so that muting leaves the real one unchanged."""

    def __init__(self, stream: TextIO, mute: Callable[[Any], Any]) -> None:
        self._stream = stream
        self.write, self.flush = mute(stream.write), mute(stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Makes printing and logging do nothing on this thread."""
    threads = {threading.get_ident()}

    def mute(function: Callable[..., Any]) -> Callable[..., Any]:
        def output(*args: Any, **kwargs: Any) -> Any:
            return None if threading.get_ident() in threads else function(*args, **kwargs)

        return output

    with contextlib.ExitStack() as stack:
        stack.callback(threads.clear)  # for code that has kept a muted function
        stack.enter_context(wrapped(builtins, "print", mute))
        stack.enter_context(wrapped(logging.Logger, "isEnabledFor", mute))
        for name in ("stdout", "stderr"):
            if hasattr(getattr(sys, name), "flush"):
                stack.enter_context(wrapped(sys, name, lambda stream: _Stream(stream, mute)))
        yield


@contextlib.contextmanager
def without_effects(note: Callable[[str], Any]) -> Iterator[None]:
    """Keeps the user's code in the block from acting on the world, and tells `note` when it tries.

    Printing and logging are muted. Any other call that may have an effect raises before it runs.
    """
    outside = {*frames(sys._getframe())}

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if (name := _effect_of(frame, event, function)) is None:
            return
        inside = (caller for caller in frames(frame) if caller not in outside)
        if any(caller.f_code.co_qualname.endswith(_NOT_THE_MODEL) for caller in inside):
            return
        effect = "prints" if name.startswith(__name__) else f"calls `{name}`"
        try:
            note(effect)
            if not name.startswith(_MUTED_CALLS):
                raise RuntimeError(f"it {effect}, which only a real call may do")
        except Exception:
            resume_at_next_call()
            raise

    def resume_at_next_call() -> None:
        """Python removes a profiler that raises, and the error may be caught."""
        tracer = sys.gettrace()

        def resume(*_: Any) -> None:
            sys.settrace(tracer)
            sys.setprofile(on_event)

        sys.settrace(resume)

    # The callbacks of the garbage collector are not the model's doing.
    with _muted(), modes.no_garbage_collection(), _without_profiler():
        sys.setprofile(on_event)
        try:
            yield
        finally:
            outside.clear()  # a frame keeps its tensors alive
            sys.setprofile(None)


@contextlib.contextmanager
def _without_profiler() -> Iterator[None]:
    """A profiler that is written in C is no function, and has to put itself back."""
    profiler = sys.getprofile()
    is_torchs = private.is_torch_profiler(profiler)
    if is_torchs:
        private.collect_profile(False)
    try:
        yield
    finally:
        if is_torchs:
            private.collect_profile(True)
        elif isinstance(profiler, cProfile.Profile):
            profiler.enable()
        elif callable(profiler):
            sys.setprofile(profiler)
