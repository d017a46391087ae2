"""Which calls Dynamo traces.

A function is traced only so many times. Evaluation and `generate()` come in many shapes and keep
nothing for backward, so they must not use those times up. A call without gradients is traced only
where a tiled loss would help, and on an account of its own.

A function whose trace fails runs as in eager, and the functions that it calls are traced alone. So
does one that has used up its traces, which are counted apart for each module that shares it.
"""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch import nn

from memsave_fx.capture import input_hook
from memsave_fx.compat import as_eager, breaks, frames, private
from memsave_fx.errors import CaptureError
from memsave_fx.ir import source
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.runtime.scope import running
from memsave_fx.runtime.state import StepState
from memsave_fx.trace.snapshot import Snapshot

_MOST_TRACES = 4  # of one function without gradients: in two modes, at fixed sizes and at any
_MOST_SHARED = 64  # traces of one function, for all the modules that share it
_PATIENCE = 8  # after each failure of its trace, a function waits this many times longer
# Traced alone, these would serve one op with the graph of another.
_PROTOCOLS = ("__torch_function__", "__torch_dispatch__")
_BYTES_PER_LOGIT = 12  # the logits, their copy in float32, and the log-probabilities
_COVER = "A budget would cover it too."
_USED_UP = (
    "runs as in eager for any new kind of call, as it has been traced {} times. Run with "
    "TORCH_LOGS=recompiles to see what keeps changing."
)
_tracing = ContextVar["TraceFilter | None"]("tracing", default=None)
_log = logging.getLogger("memsave_fx")


class TraceFilter:
    """For one compiled model or function."""

    def __init__(self, state: StepState, traces_first_call: bool = False) -> None:
        """With `traces_first_call`, code that switches gradients on by itself can be noticed."""
        self.state = state
        self.failures: dict[str, None] = {}  # of traces, in words
        self.is_full_graph = False  # whether it was compiled with `fullgraph=True`
        self._is_first = traces_first_call
        self._can_tile = "tile" in state.options.enabled
        self._words: int | None = None
        self._traces = Counter[CodeType]()  # without gradients
        self._trainings = Counter[CodeType | tuple[CodeType, int]]()  # in all, and by module
        self._integers: breaks.Integers = {}
        self._failed = Counter[CodeType]()
        self._waits = Counter[CodeType]()  # how many more calls run without a new try

    def __getstate__(self) -> dict[str, object]:
        """A copy of a compiled model starts afresh. Code objects cannot be pickled."""
        return (
            vars(self)
            | {n: Counter() for n, v in vars(self).items() if isinstance(v, Counter)}
            | {"_integers": {}}
        )

    def __call__(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code = frame.f_code
        if code.co_name in _PROTOCOLS:
            return frames.skip(with_callees=True)
        if self._waits[code] > 0:
            self._waits[code] -= 1
            return frames.skip(with_callees=False)
        if not (torch.is_grad_enabled() or self.state.enables_gradients or self._is_first):
            if code.co_name == "generate" or not self._may_help():
                return frames.skip(with_callees=True)
            arguments = dict(frame.f_locals)
            scope = running.get()
            if scope and scope.is_in_step:  # a teacher or a reference, within a step
                if not tensors_in(arguments):
                    return frames.skip(with_callees=not source.is_user_file(code.co_filename))
            elif not self.would_overflow(arguments):
                return frames.skip(with_callees=True)
            if self._traces[code] >= _MOST_TRACES:
                return frames.skip(with_callees=True)
            self._traces[code] += 1
        elif not self._may_trace_again(frame):
            return frames.skip(with_callees=False)
        try:
            return self._trace(frame, trace)
        except Exception as error:
            if frames.is_asked_for(error):
                raise
            if frames.is_too_early(error):
                return frames.skip(with_callees=True)
            self._note_failure(code, error)
            return frames.skip(with_callees=False)

    def _may_trace_again(self, frame: Any) -> bool:
        """With gradients. If so, that trace is counted."""
        code, owner = frame.f_code, frame.f_locals.get("self")
        own = code, id(owner) if issubclass(type(owner), nn.Module) else 0
        if self._leaves_limit_to_dynamo():
            return True
        counts = self._trainings
        if counts[own] >= private.recompile_limit() or counts[code] >= _MOST_SHARED:
            self._note(code, _USED_UP.format(counts[code]))
            return False
        counts.update((code, own))
        return True

    def _leaves_limit_to_dynamo(self) -> bool:
        """Whether the user has asked for its error at the limit of recompiles."""
        return self.is_full_graph or private.fails_at_recompile_limit()

    def _trace(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code = frame.f_code
        if source.is_user_file(code.co_filename):
            roots = dict(frame.f_locals), [frame.f_globals.get(name) for name in code.co_names]
            input_hook.replace_input_hooks(Snapshot(*roots).modules())
        filter_token, hook_token = _tracing.set(self), input_hook.is_tracing.set(True)
        try:
            broken = scope.broken_calls if (scope := running.get()) else {}
            with as_eager.tracing(broken, self._integers, has_limit=self._leaves_limit_to_dynamo()):
                return trace()
        finally:
            _tracing.reset(filter_token)
            input_hook.is_tracing.reset(hook_token)

    def _note_failure(self, code: CodeType, error: Exception) -> None:
        """The mistake may be the user's, and be mended, so later calls try again."""
        cause = getattr(error, "inner_exception", error)
        is_final = isinstance(cause, CaptureError)
        self._waits[code] = sys.maxsize if is_final else _PATIENCE ** self._failed[code] - 1
        self._failed[code] += 1
        note = self._note(code, f"runs as in eager. {source.summary(cause)}")
        is_followed = (scope := running.get()) and scope.follower
        if self._waits[code] and not is_followed:
            self.state.warn(_COVER, f"cannot see into a function: {note} {_COVER}")

    def _note(self, code: CodeType, news: str) -> str:
        line = source.Line(code.co_filename, code.co_firstlineno)
        note = f"`{code.co_name}`{source.at(line)} {news}"
        if note not in self.failures:
            self.failures[note] = None
            _log.info("%s", note)
            self.state.payoffs.items.clear()  # as following may now pay
        return note

    @staticmethod
    def note_graph() -> bool:
        """For a backend, when a trace has made a graph. Says whether that trace passed a filter."""
        if found := _tracing.get():
            found._is_first = False
        return found is not None

    def _may_help(self) -> bool:
        is_in_function = private.in_autograd_function() and not torch.is_inference_mode_enabled()
        return self._can_tile and not is_in_function and private.backward_pass_id() < 0

    def would_overflow(self, arguments: Any, function: Any = None) -> bool:
        """Whether the logits of an evaluation may break the limit. It is a guess from the number
        of tokens and the widest layer, since to know more would take the trace that is in question.
        """
        if not self.state.limit or not self._can_tile:
            return False
        tokens = max((t.numel() for t in tensors_in(arguments) if _is_index(t)), default=0)
        if tokens and self._words is None:
            layers = Snapshot(function, arguments).modules()
            widths = (layer.out_features for layer in layers if isinstance(layer, nn.Linear))
            self._words = max(widths, default=None)
        if tokens * (self._words or 0) * _BYTES_PER_LOGIT <= self.state.limit:
            return False
        return all(frame.f_code.co_name != "generate" for frame in source.frames(sys._getframe()))


def _is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)
