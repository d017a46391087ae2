"""The kernels that a piece of code runs, and the tensors that pass between them.

At this level a few dozen ops cover every spelling, autocast has made its casts, and each size that
the code computed is a number.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memsave_fx.analysis.kernels import run_kernel
from memsave_fx.analysis.lowering import lower, out_of_place
from memsave_fx.analysis.traits import named_arguments, written_tensors
from memsave_fx.compat import private
from memsave_fx.ir.trace import Kernel
from memsave_fx.ops.common import is_dense
from memsave_fx.ops.tensors import map_tensors, tensors_in


@dataclass(eq=False)
class Value:
    """A tensor at one moment. An op that works in place makes a new value."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    op: Op | None = None
    base: Value | None = None  # the value that it is a view of
    users: list[Op] = field(default_factory=list)
    last_read: int = -1  # a position
    requires_grad: bool = False
    is_saved: bool = False

    @property
    def root(self) -> Value:
        return self.base or self

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def packed_stride(self) -> tuple[int, ...]:
        """`stride` in the same order, without gaps or overlaps."""
        stride, step = list(self.stride), 1
        for dim in sorted(range(len(stride)), key=lambda d: (self.stride[d] or math.inf, -d)):
            if self.shape[dim] > 1:
                stride[dim], step = step, step * self.shape[dim]
        return tuple(stride)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(eq=False)
class Op:
    func: Any
    args: tuple[Any, ...]  # with values in the place of tensors
    kwargs: dict[str, Any]
    inputs: list[Value]
    kernel: Kernel
    position: int  # of the node that ran it
    records_grad: bool
    is_movable: bool  # whether it can run at another time, or twice, to the same effect
    overwrites: Value | None = None  # if so, `func` is the form that does not
    results: list[Value] = field(default_factory=list)

    @property
    def is_view(self) -> bool:
        return bool(self.results) and self.results[0].base is not None

    def writes_before(self, position: int) -> bool:
        """Whether it overwrites a tensor that was there before the node at `position` ran."""
        target = self.overwrites
        return target is not None and (target.op is None or target.op.position < position)

    def argument(self, name: str) -> Any:
        return named_arguments(self.func, self.args, self.kwargs).get(name)

    def filled(self, operands: Sequence[Tensor]) -> list[Any]:
        """`args`, with `operands` for `inputs`."""
        return _fill(self.args, iter(operands))


def _fill(args: Sequence[Any], operands: Iterator[Tensor]) -> list[Any]:
    return [
        next(operands) if type(a) is Value else _fill(a, operands) if type(a) is list else a
        for a in args
    ]


class Tracer(private.TorchDispatchMode):
    """Records the kernels that run on fake tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.position = 0
        self.outside: dict[Value, Tensor] = {}  # what no recorded op has made
        self._ops: list[Op] = []
        self._bound: dict[int, tuple[Tensor, Value, int | None]] = {}  # with its storage
        self._roots: dict[int | None, Value] = {}  # by storage
        self._overwritten: dict[Value, Op] = {}  # by root
        self._lowered: set[Value] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        first = len(self._ops)
        if (result := lower(self.record, func, args, kwargs or {})) is None:
            return self.record(func, *args, **(kwargs or {}))
        self._lowered.update(value for op in self._ops[first:] for value in op.results)
        self._lowered -= {self._bound[id(tensor)][1] for tensor in tensors_in(result)}
        return result

    def run_kernel(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Kernel]:
        return run_kernel(func, args, kwargs)

    def read(self, tensor: Tensor) -> Value:
        known = self._bound.get(id(tensor))
        if known is None or known[2] != _storage(tensor):  # as after `tensor.data = ...`
            self.outside[self._bind(tensor, None)] = tensor
        value = self._bound[id(tensor)][1]
        value.last_read = self.position
        if write := self._overwritten.get(value.root):
            write.is_movable = False  # the write shows through another view, as a new value cannot
        return value

    def note_saved(self, tensor: Tensor) -> None:
        if root := self._roots.get(_storage(tensor)):
            root.is_saved = True

    def _bind(self, tensor: Tensor, op: Op | None) -> Value:
        stride = tensor.stride() if is_dense(tensor) else ()
        value = Value(tuple(tensor.shape), stride, tensor.dtype, tensor.device, op)
        if is_dense(tensor):
            root = self._roots.setdefault(_storage(tensor), value)
            value.base = None if root is value else root
        if old := self._bound.get(id(tensor)):
            old[1].requires_grad = tensor.requires_grad
        self._bound[id(tensor)] = tensor, value, _storage(tensor)
        return value

    def record(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Value] = []

        def read(tensor: Tensor) -> Value:
            inputs.append(self.read(tensor))
            return inputs[-1]

        described = tuple(map_tensors(read, args))
        result, kernel = self.run_kernel(func, args, kwargs)
        is_movable = _is_movable(func, args, kwargs, result) and not kernel.is_random
        grad = torch.is_grad_enabled()
        op = Op(func, described, kwargs, inputs, kernel, self.position, grad, is_movable)
        if private.is_aten(func) and (
            private.schema(func).is_mutable or written_tensors(func, args, kwargs)
        ):
            self._note_write(op, args)
        op.results = [self._bind(tensor, op) for tensor in tensors_in(result)]
        self._ops.append(op)
        return result

    def _note_write(self, op: Op, args: tuple[Any, ...]) -> None:
        # Under `no_grad`, a write changes the values of a tensor but leaves its history.
        if not (op.is_movable and op.records_grad and (func := out_of_place(op.func))):
            op.is_movable = False
            return
        op.func, op.overwrites = func, op.inputs[0].root
        self._overwritten[op.overwrites] = op
        del self._roots[_storage(args[0])]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, *_ in self._bound.values()]

    def finish(self) -> list[Op]:
        """The ops in order, without those whose results nobody reads."""
        for tensor, value, _ in self._bound.values():
            value.requires_grad = tensor.requires_grad
        for op in self._ops:
            for value in self._lowered.intersection(op.results):  # autograd has not seen them
                value.requires_grad = _passes_grad(op, value)
            # Code can also change a tensor's history without running a kernel.
            op.is_movable &= all(v.requires_grad == _passes_grad(op, v) for v in op.results[:1])
        live = []
        for op in reversed(self._ops):
            is_read = any(v.users or v.last_read > op.position for v in op.results)
            if is_read or op.overwrites or not op.is_movable:
                live.append(op)
                for value in op.inputs:
                    value.users.append(op)
        return live[::-1]


def _storage(tensor: Tensor) -> int | None:
    return private.storage_id(tensor) if is_dense(tensor) else None


def _passes_grad(op: Op, result: Value) -> bool:
    is_cut = op.func is torch.ops.aten.detach.default or "_like" in op.func.__name__
    has_source = op.records_grad and not is_cut and any(v.requires_grad for v in op.inputs)
    return has_source and result.dtype.is_floating_point


def _is_movable(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    tensors = list(tensors_in((args, result)))
    return (
        private.is_aten(func)
        and "as_strided" not in func.__name__  # which reads the storage, not the values
        and not private.in_autograd_function()  # whose backward is not that of its kernels
        and not private.is_transformed()
        and next(tensors_in(result), None) is not None
        and next(tensors_in(kwargs), None) is None
        and all(is_dense(tensor) and not tensor.is_complex() for tensor in tensors)
    )
