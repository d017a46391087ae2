"""Tracing one call of a function or a module, so that its kernels can stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.analysis.dataflow import Op, Tracer, Value
from memsave_fx.analysis.kernels import run_kernel
from memsave_fx.analysis.loop import find_loop
from memsave_fx.analysis.snapshot import RandomState, preserved
from memsave_fx.analysis.traits import written_tensors
from memsave_fx.compat import modes, private
from memsave_fx.compat.private import pytree
from memsave_fx.ir.trace import Kernel
from memsave_fx.ops.common import is_dense
from memsave_fx.ops.guard import Care
from memsave_fx.ops.tensors import map_tensors, tensors_in
from memsave_fx.runtime.tape import checked_saves
from memsave_fx.runtime.tiles import Compiler, Schedule

CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class _Untileable(BaseException):
    """Ends a trace. No `except Exception` in the model may stop it."""


@dataclass(frozen=True)
class Trace:
    ops: Sequence[Op]
    inputs: Sequence[Value]  # for the tensors among the arguments
    others: dict[Value, Tensor]  # what the code read besides
    output: Any  # with values in the place of tensors

    def schedule(
        self, size: int, compiler: Compiler | None = None, care: Care | None = None
    ) -> Schedule | None:
        loop = find_loop(self.ops, 0, size)
        return None if loop is None else Schedule(loop, size, compiler, care)

    def run(self, schedule: Schedule, arguments: Any) -> Any:
        tensors = self.others | dict(zip(self.inputs, tensors_in(arguments), strict=True))
        return pytree.tree_map_only(Value, schedule.run(tensors).__getitem__, self.output)


class _StandIns(Tracer):
    """Traces a call in which fakes stand in for the arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.mode = private.FakeTensorMode(allow_non_fake_inputs=True)

    def is_ours(self, tensor: Tensor) -> bool:
        return getattr(tensor, "fake_mode", None) is self.mode

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not is_dense(tensor):
            raise _Untileable
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return private.fake_empty(self.mode, *layout)

    def _argument(self, tensor: Tensor) -> Tensor:
        return self.stand_in(tensor).requires_grad_(tensor.requires_grad)

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Trace | None:
        try:
            with private.no_dispatch_modes():
                args, kwargs = pytree.tree_map_only(Tensor, self._argument, (args, kwargs))
            with self, modes.uncached_casts(), checked_saves(self.note_saved):
                inputs = list(map(self.read, tensors_in((args, kwargs))))
                output = function(*args, **kwargs)
                self.position += 1
                output = pytree.tree_map_only(Tensor, self.read, output)
        except (_Untileable, Exception):  # the real call will say what is wrong
            return None
        ops = self.finish()
        others = {value: t for value, t in self.outside.items() if value not in inputs}
        is_faithful = (
            all(op.is_movable and not op.writes_before(0) for op in ops)
            and all(type(leaf) in (Value, *CONSTANTS) for leaf in pytree.tree_leaves(output))
            and not any(map(self.is_ours, others.values()))
            and not any(private.has_hooks(t) for t in self.tensors() if self.is_ours(t))
        )
        return Trace(ops, inputs, others, output) if is_faithful else None


def trace_function(function: Callable[..., Any], args: Sequence[Any]) -> Trace | None:
    """The kernels of a `function` that reads no tensors but `args`. None of them is really run."""
    tracer = _StandIns()
    with private.compile_lock(), private.no_dispatch_modes(), tracer.mode:
        return tracer.trace(function, args, {})


class _Deferring(_StandIns):
    """Runs for real what does not depend on the arguments, so that code may branch on it."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(map(self.is_ours, tensors_in((args, kwargs)))):
            return super().__torch_dispatch__(func, types, args, kwargs)
        # The module may yet have to be called again, so nothing may leave a mark.
        if func is not torch.ops.prim.device.default and (
            not private.is_aten(func)
            or torch.Tag.nondeterministic_seeded in func.tags
            or written_tensors(func, args, kwargs)
        ):
            raise _Untileable
        return func(*args, **kwargs)

    def run_kernel(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Kernel]:
        def fake(tensor: Tensor) -> Tensor:
            return tensor if self.is_ours(tensor) else self.stand_in(tensor)

        if not private.is_aten(func) or not all(
            map(self.is_ours, written_tensors(func, args, kwargs))
        ):
            raise _Untileable
        with private.no_dispatch_modes(), self.mode:
            return run_kernel(func, tuple(map_tensors(fake, args)), kwargs)


def trace_module(module: nn.Module, args: Any, kwargs: Any) -> Trace | None:
    """One call of `module`, unless it does more than run kernels. That is then undone."""
    with preserved(module) as state:
        if state.has_hooks():
            return None
        streams, trace = RandomState(), _Deferring().trace(module, args, kwargs)
        return None if state.changes() or streams.has_moved() else trace
