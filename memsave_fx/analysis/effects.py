"""Whether a node can be run a second time unseen, and how."""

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

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from memsave_fx import ops
from memsave_fx.analysis.snapshot import RandomState, Snapshot
from memsave_fx.compat import private
from memsave_fx.ir.calls import Call, canonical
from memsave_fx.ir.source import frames, is_user_file, origin
from memsave_fx.ir.trace import Node
from memsave_fx.ops.context import tensors_of
from memsave_fx.ops.shortcuts import SHORTCUTS
from memsave_fx.ops.tensors import is_plain, tensors_in
from memsave_fx.options import Options

_PURE_PACKAGES = ("torch", "_operator", "builtins", "math")
_OUR_OPS = ("memsave_fx.ops", "memsave_fx.frontend")
_NUMBERS = (bool, int, float, complex, slice, type(None), torch.dtype, torch.device)
_CONSTANTS = (*_NUMBERS, str, type(...), fx.GraphModule, torch.layout, torch.memory_format)
_TENSOR_NAMES = ("input", "weight", "bias", "running_mean", "running_var")

# What the model's code may call. A call into the standard library or into compiled code has an
# effect unless it is listed here. Other Python code is judged by the calls that it makes in turn.
_HARMLESS = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "bisect"),
    *("heapq", "numbers", "fractions", "decimal", "statistics", "string", "re", "textwrap", "abc"),
    *("typing", "types", "enum", "dataclasses", "copy", "copyreg", "contextlib", "contextvars"),
    *("inspect", "weakref", "weakrefset", "importlib", "frozen_importlib", "sys", "thread"),
    *("torch", "pybind11_builtins", "numpy", "memsave_fx"),
    "random",  # which `RandomState` follows
}
_HARMLESS_CALLS = ("os.getenv", "os._Environ.__getitem__")
_EFFECTFUL_CALLS = (
    *("builtins.print", "builtins.input", "builtins.breakpoint", "numpy.tofile", "numpy.dump"),
    *("torch.serialization.", "torch.utils.tensorboard."),
)
# These may go ahead in an analysis, where they are muted or only read the clock.
_MUTED_CALLS = ("logging.", "warnings.", "_warnings.", "time.", f"{__name__}._muted.")
# What runs under these is not the model's doing, or happens once however often it is asked for.
_NOT_THE_MODEL = ("__torch_dispatch__", "_find_and_load", "__del__", "finalize.__call__", "_once")


def has_plain_arguments(*values: Any) -> bool:
    """Whether the tape can take the tensors out of `values`, and put others in."""
    for value in values:
        if isinstance(value, Tensor):
            is_fit = is_plain(value)
        elif type(value) in (tuple, torch.Size, list, immutable_list):
            is_fit = has_plain_arguments(*value)
        elif type(value) in (dict, immutable_dict):
            is_fit = has_plain_arguments(*value.values())
        else:
            is_fit = isinstance(value, _CONSTANTS)
        if not is_fit:
            return False
    return True


def is_known_code(node: fx.Node) -> bool:
    """Whether a function or a method is torch's own or ours, and so runs nothing but kernels."""
    if node.op == "call_method":
        return "hook" not in str(node.target) and node.target not in ("backward", "retain_grad")
    home = getattr(node.target, "__module__", None) or "torch"
    if private.is_higher_order(node.target) or home.startswith(
        ("torch.utils", "torch.distributed")
    ):
        return False
    return home.partition(".")[0] in _PURE_PACKAGES or home.startswith(_OUR_OPS)


def hazard_of(node: fx.Node) -> str | None:
    is_unknown = node.op.startswith("call") and not is_known_code(node)
    return "runs code whose effects are unknown" if is_unknown else None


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
    return frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names


def _effect_of(frame: FrameType, event: str, function: Any) -> str | None:
    """The name of what the user's code calls at this event of a profiler, unless it is harmless."""
    if event == "c_call" and _is_users(frame):
        name = _name_of_builtin(function)
    elif event == "call" and _is_users(frame.f_back) and not _is_users(frame):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
    else:
        return None
    if name.startswith((*_EFFECTFUL_CALLS, *_MUTED_CALLS)):
        return name
    is_harmless = name.partition(".")[0].lstrip("_") in _HARMLESS or name in _HARMLESS_CALLS
    return None if is_harmless else name


class _Stream:
    """Stands for `sys.stdout` or `sys.stderr`, so that muting leaves the real one unchanged."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.write, self.flush = stream, stream.write, stream.flush

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Makes printing and logging do nothing on this thread."""
    threads = {threading.get_ident()}

    def replace(holder: Any, name: str, value: Any) -> None:
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    def mute(holder: Any, name: str) -> None:
        def output(*args: Any, **kwargs: Any) -> Any:
            return None if threading.get_ident() in threads else function(*args, **kwargs)

        function = getattr(holder, name)
        replace(holder, name, output)

    with contextlib.ExitStack() as undo:
        undo.callback(threads.clear)  # for code that has kept a muted function
        mute(builtins, "print")
        mute(logging.Logger, "isEnabledFor")
        for name in ("stdout", "stderr"):
            if hasattr(stream := getattr(sys, name), "flush"):
                replace(sys, name, stream := _Stream(stream))
                mute(stream, "write")
                mute(stream, "flush")
        yield


@contextlib.contextmanager
def without_effects(note: Callable[[str], Any]) -> Iterator[None]:
    """Keeps the user's code in the block from acting on the world, and tells `note` when it tries.

    Printing and logging are muted. Any other call that may have an effect raises before it runs.
    """
    outside, profiler = {*frames(sys._getframe())}, sys.getprofile()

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

    with _muted():
        sys.setprofile(on_event)
        try:
            yield
        finally:
            outside.clear()  # a frame keeps its tensors alive
            if isinstance(profiler, cProfile.Profile):  # which is no function
                profiler.enable()
            else:
                sys.setprofile(profiler)


@contextlib.contextmanager
def watching(module: nn.Module, record: Node) -> Iterator[None]:
    """Sets `record.hazard` if `module`, which runs in the block, is not safe to run again."""
    state, streams = Snapshot(module), RandomState()
    effects: list[str] = []
    with without_effects(effects.append):
        yield
    if state.has_hooks():
        record.hazard = "has hooks"
    elif not has_plain_arguments(*tensors_of(module)):
        record.hazard = "has a weight that is no plain tensor"
    elif state.changes() or streams.has_moved():
        record.hazard = "changes Python state"
    elif effects:
        record.hazard = effects[0]


def why_pinned(node: fx.Node, options: Options) -> str | None:
    if not node.op.startswith("call"):
        return None
    if "recompute" not in options.enabled:
        return "is not recomputed, as `recompute` is off"
    if options.excludes(origin(node).module):
        return "is excluded"
    is_checkpoint = "checkpoint" in getattr(node.target, "__name__", "")
    return "is the model's own checkpoint" if is_checkpoint else None


def shortcut_call(node: fx.Node) -> Call | None:
    """`node` as a call of an op in `SHORTCUTS`, if it is one."""
    if node.target is ops.dropout_bitmask:
        names = ("input", "p", "training", "inplace")
        return Call(node, "dropout", dict(zip(names, node.args, strict=False)) | node.kwargs)
    call = canonical(node)
    is_training = (
        call and call.op in SHORTCUTS.keys() - {"dropout"} and call.arguments.get("training")
    )
    return call if is_training is True else None


def unused_by_shortcut(node: fx.Node, record: Node) -> tuple[int, ...] | None:
    """None if the node has no shortcut."""
    if not (call := shortcut_call(node)) or (call.op == "dropout" and record.writes):
        return None
    tensors = [name for name, value in call.arguments.items() if name in _TENSOR_NAMES and value]
    return tuple(index for index, name in enumerate(tensors) if name.startswith("running"))


def is_for_result(node: fx.Node, value: Any) -> bool:
    """Whether `node`, which gave `value`, does nothing else. One that does may switch a mode."""
    if isinstance(value, Tensor) or getattr(node.target, "is_check", False):
        return node.target not in ("requires_grad_", "detach_")
    leaves = private.pytree.tree_leaves(tuple(value) if isinstance(value, tuple) else value)
    is_read = bool(node.users) or node.target in (getattr, "size", "dim")
    return (is_read or bool(tensors_in(value))) and all(
        isinstance(leaf, (Tensor, torch.finfo, *_NUMBERS)) for leaf in leaves
    )
