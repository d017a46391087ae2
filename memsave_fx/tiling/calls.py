"""Tracing one call of a function or a module, so that its kernels can stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.compat.private import pytree
from memsave_fx.ir.tensors import Layout, is_plain, map_tensors, tensors_in
from memsave_fx.ir.trace import Kernel
from memsave_fx.ops.common import noting_saves
from memsave_fx.trace.dataflow import Dataflow, Op, Operand
from memsave_fx.trace.kernels import run_kernel
from memsave_fx.trace.recorder import Recorder
from memsave_fx.trace.snapshot import RandomState, preserved
from memsave_fx.trace.traits import Trait, draws, traits_of, written_tensors

CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class _Untileable(BaseException):
    """Ends a trace. No `except Exception` in the model may stop it."""


@dataclass(frozen=True)
class TracedCall:
    ops: Sequence[Op]
    inputs: Sequence[Operand]  # for the tensors among the arguments
    others: dict[Operand, Tensor]  # what the code read besides
    output: Any  # with values in the place of tensors

    def run(
        self, kernels: Callable[[dict[Operand, Tensor]], dict[Operand, Tensor]], args: Any
    ) -> Any:
        """The output for `args`. `kernels` adds, to the values from outside, those of the ops."""
        tensors = self.others | dict(zip(self.inputs, tensors_in(args), strict=True))
        return pytree.tree_map_only(Operand, kernels(tensors).__getitem__, self.output)


class _StandIns(Recorder):
    """Records a call in which fakes stand in for the arguments.

    What does not depend on them runs for real, so that the code may branch on its weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mode = private.new_fake_mode()
        self._flow = self.dataflow = Dataflow(self.storage_of)
        self._read: dict[Operand, Tensor] = {}

    def _is_ours(self, tensor: Tensor) -> bool:
        return getattr(tensor, "fake_mode", None) is self.mode

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            raise _Untileable
        return private.fake_empty(self.mode, *Layout.of(tensor))

    def _value(self, tensor: Tensor) -> Operand:
        self._read[value := self._flow.read(tensor)] = tensor
        return value

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if func is torch.ops.prim.device.default:
            return super().__torch_dispatch__(func, types, args, kwargs)
        # The code may yet have to be called again, so nothing may leave a mark.
        is_written = not all(map(self._is_ours, written_tensors(func, args, kwargs)))
        is_all_fake = private.active_fake_mode() is self.mode
        if (
            Trait.ATEN not in traits
            or is_written
            or (not is_all_fake and draws(func, args, kwargs))
        ):
            raise _Untileable
        tensors = list(tensors_in((args, kwargs)))
        if not is_all_fake and not any(map(self._is_ours, tensors)):
            return func(*args, **kwargs)
        for tensor in tensors:
            self._value(tensor)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run_kernel(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Kernel]:
        if func is torch.ops.aten.lift_fresh.default:  # a constant, whose value torch keeps
            return run_kernel(func, args, kwargs)
        with private.no_dispatch_modes(), self.mode:
            fakes = map_tensors(lambda t: t if self._is_ours(t) else self._stand_in(t), args)
            return run_kernel(func, tuple(fakes), kwargs)

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any) -> TracedCall | None:
        def argument(tensor: Tensor) -> Tensor:
            return self._stand_in(tensor).requires_grad_(tensor.requires_grad)

        try:
            with private.no_dispatch_modes():
                args, kwargs = pytree.tree_map_only(Tensor, argument, (args, kwargs))
            with self, modes.uncached_casts(), noting_saves(self._flow.note_saved):
                inputs = list(map(self._value, tensors_in((args, kwargs))))
                output = function(*args, **kwargs)
                self._flow.position += 1
                output = pytree.tree_map_only(Tensor, self._value, output)
        except (_Untileable, Exception):  # the real call will say what is wrong
            return None
        finally:
            read, self._read = self._read, {}
            self.close()
        ops = self._flow.finish()
        others = {value: t for value, t in read.items() if not value.op and value not in inputs}
        is_faithful = (
            all(op.is_movable and not op.writes_before(0) for op in ops)
            and all(type(leaf) in (Operand, *CONSTANTS) for leaf in pytree.tree_leaves(output))
            and not any(map(self._is_ours, others.values()))
            and not any(private.has_hooks(t) for t in read.values() if self._is_ours(t))
        )
        return TracedCall(ops, inputs, others, output) if is_faithful else None


def trace_function(function: Callable[..., Any], args: Sequence[Any]) -> TracedCall | None:
    """The kernels of a `function` that reads no tensors but `args`. None of them is really run."""
    recorder = _StandIns()
    with private.compile_lock(), private.no_dispatch_modes(), recorder.mode:
        return recorder.trace(function, args, {})


def trace_module(module: nn.Module, args: Any, kwargs: Any) -> TracedCall | None:
    """One call of `module`, unless it does more than run kernels. That is then undone."""
    with preserved(module) as state:
        if state.has_hooks() or state.unwatched:
            return None
        streams, call = RandomState(), _StandIns().trace(module, args, kwargs)
        return None if state.changes() or streams.has_moved() else call
