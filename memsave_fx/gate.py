"""Which calls are worth tracing.

Dynamo traces a function only so many times, and then runs it eagerly for good. Evaluation and
`generate()` come in many shapes and keep nothing for backward, so they must not use those times up.
A call without gradients is traced only where a tiled loss would help, and on an account of its own.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import Any

import torch
from torch import nn

from memsave_fx.analysis.snapshot import Snapshot
from memsave_fx.compat import frames, private
from memsave_fx.frontend import input_hook
from memsave_fx.frontend.dynamo import Caller
from memsave_fx.ir import source
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.runtime.room import Room
from memsave_fx.step_scope import running

_MOST_TRACES = 4  # of one function without gradients: in two modes, at fixed sizes and at any
_BYTES_PER_LOGIT = 12  # the logits, their copy in float32, and the log-probabilities


class Gate:
    """For one compiled model or function."""

    def __init__(self, options: Options, is_late: bool = False) -> None:
        self.is_late, self.room = is_late, Room(options)
        self.limit = options.budget and options.budget.nbytes  # a share sets it once it is known
        self.is_open = False  # set once the code is seen to switch gradients on by itself
        self._can_tile = "tile" in options.enabled
        self._words: int | None = None
        self._traces = Counter[CodeType]()

    def __call__(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code = frame.f_code
        if not torch.is_grad_enabled() and not self.is_open:
            if code.co_name == "generate" or not self._may_help():
                return frames.skip(with_callees=True)
            arguments = dict(frame.f_locals)
            if running.get():  # a teacher or a reference, within a step
                if not tensors_in(arguments):
                    return frames.skip(with_callees=not source.is_user_file(code.co_filename))
            elif not self.would_overflow(arguments):
                return frames.skip(with_callees=True)
            if self._traces[code] >= _MOST_TRACES:
                return frames.skip(with_callees=True)
            self._traces[code] += 1
        if source.is_user_file(code.co_filename):
            roots = dict(frame.f_locals), [frame.f_globals.get(name) for name in code.co_names]
            input_hook.replace_input_hooks(Snapshot(*roots).modules())
        token = input_hook.is_tracing.set(True)
        try:
            with frames.tracing(more_recompiles=self._traces[code]):
                return trace()
        finally:
            input_hook.is_tracing.reset(token)

    def catch_up(self, caller: Caller) -> None:
        """Call it at the first graph of a call that is not one graph.

        Dynamo calls a backend only after its first trace, which no gate guards. If that broke at
        Transformers' checkpoints, the next call is traced anew.
        """
        modules = caller.model.modules() if self.is_late and caller.model is not None else ()
        if any(vars(m).get("gradient_checkpointing") and m.training for m in modules):
            stack = takewhile(
                lambda frame: frame is not caller.entry, source.frames(sys._getframe())
            )
            codes = [f.f_code for f in stack if source.is_user_file(f.f_code.co_filename)]
            caller.call().is_provisional = True
            weakref.finalize(caller.call(), frames.forget, codes)
        self.is_late = False

    def _may_help(self) -> bool:
        is_in_function = private.in_autograd_function() and not torch.is_inference_mode_enabled()
        return self._can_tile and not is_in_function and private.backward_pass_id() < 0

    def would_overflow(self, arguments: Any, function: Any = None) -> bool:
        """Whether the logits of an evaluation may break the limit. It is a guess from the number
        of tokens and the widest layer, since to know more would take the trace that is in question.
        """
        if not self.limit or not self._can_tile:
            return False
        tokens = max((t.numel() for t in tensors_in(arguments) if _is_index(t)), default=0)
        if tokens and self._words is None:
            layers = Snapshot(function, arguments).modules()
            widths = (layer.out_features for layer in layers if isinstance(layer, nn.Linear))
            self._words = max(widths, default=None)
        if tokens * (self._words or 0) * _BYTES_PER_LOGIT <= self.limit:
            return False
        return all(frame.f_code.co_name != "generate" for frame in source.frames(sys._getframe()))


def _is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)
