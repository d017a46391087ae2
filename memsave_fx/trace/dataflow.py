"""The kernels of a forward pass with the tensors that pass between them, for tiling and fusing.

At this level a few dozen ops cover every spelling, autocast has made its casts, and each size that
the code computed is a number.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout, is_plain, tensors_in
from memsave_fx.ir.trace import Kernel, Storage
from memsave_fx.ops.dropout import draw_bits
from memsave_fx.trace.kernels import run_kernel
from memsave_fx.trace.lowering import lower, out_of_place
from memsave_fx.trace.traits import Trait, is_mutating, named_arguments, traits_of


@dataclass(eq=False)
class Operand:
    """A tensor at one moment. An op that works in place makes a new value."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    op: Op | None = None
    base: Operand | None = None  # the value that it is a view of
    users: list[Op] = field(default_factory=list)
    last_read: int = -1  # a position
    is_saved: bool = False

    @property
    def root(self) -> Operand:
        return self.base or self

    def __post_init__(self) -> None:
        self.numel = math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        return Layout(torch.Size(self.shape), self.stride, self.dtype, self.device)

    @property
    def packed_stride(self) -> tuple[int, ...]:
        """`stride` in the same order, without gaps or overlaps."""
        stride, step = list(self.stride), 1
        for dim in sorted(range(len(stride)), key=lambda d: (self.stride[d] or math.inf, -d)):
            if self.shape[dim] > 1:
                stride[dim], step = step, step * self.shape[dim]
        return tuple(stride)


@dataclass(eq=False)
class Op:
    func: Any
    args: list[Any]  # with values in the place of tensors
    kwargs: dict[str, Any]  # likewise
    inputs: list[Operand]
    kernel: Kernel
    position: int  # of the node that ran it
    records_grad: bool
    is_movable: bool  # whether it can run at another time, or twice, to the same effect
    index: int  # among the ops
    overwrites: Operand | None = None  # if so, `func` is the form that does not
    results: list[Operand] = field(default_factory=list)

    @property
    def packet(self) -> Any:
        """`func` without its overload."""
        return getattr(self.func, "overloadpacket", self.func)

    @property
    def is_view(self) -> bool:
        return bool(self.results) and self.results[0].base is not None

    def writes_before(self, position: int) -> bool:
        """Whether it overwrites a tensor that was there before the node at `position` ran."""
        target = self.overwrites
        return target is not None and (target.op is None or target.op.position < position)

    def argument(self, name: str) -> Any:
        return named_arguments(self.func, self.args, self.kwargs).get(name)

    def filled(self, operands: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """`args` and `kwargs`, with `operands` for `inputs`."""
        rest = iter(operands)
        args, named = _fill(self.args, rest), self.kwargs
        return args, named and dict(zip(named, _fill([*named.values()], rest), strict=True))


def _fill(args: Sequence[Any], operands: Iterator[Tensor]) -> list[Any]:
    return [
        next(operands) if type(a) is Operand else _fill(a, operands) if type(a) is list else a
        for a in args
    ]


class Dataflow:
    """Collects the kernels that the recorder sees, as ops. It keeps no tensor alive."""

    def __init__(self, storage_of: Callable[[Tensor], Storage | None]) -> None:
        self.position = 0
        self._storage_of = storage_of
        self._ops: list[Op] = []
        self._bound: dict[int, tuple[weakref.ref[Tensor], Operand, Storage | None]] = {}
        self._roots: dict[Storage | None, Operand] = {}
        self._overwritten: dict[Operand, Op] = {}  # by root

    def read(self, tensor: Tensor) -> Operand:
        known, storage = self._bound.get(id(tensor)), self._storage_of(tensor)
        # It has another storage after `tensor.data = ...`.
        if known is None or known[0]() is not tensor or known[2] is not storage:
            value = self._bind(tensor, _value(tensor, tensor.requires_grad, None), storage)
        else:
            value = known[1]
        value.last_read = self.position
        if value.op and value.requires_grad != tensor.requires_grad:
            # Code can change a tensor's history without running a kernel.
            value.op.is_movable &= value is not value.op.results[0]
            value.requires_grad = tensor.requires_grad
        if self._overwritten and (write := self._overwritten.get(value.root)):
            write.is_movable = False  # the write shows through another view, as a new value cannot
        return value

    def note_saved(self, tensor: Tensor) -> None:
        if root := self._roots.get(self._storage_of(tensor)):
            root.is_saved = True

    def note(self, func: Any, args: Any, kwargs: Any, result: Any, kernel: Kernel) -> None:
        inputs: list[Operand] = []
        described, results = self._described(args, inputs), list(tensors_in(result))
        named = dict(zip(kwargs, self._described([*kwargs.values()], inputs), strict=True))
        op = self._op(func, described, named, inputs, kernel, results)
        op.is_movable &= all(map(is_plain, tensors_in((args, kwargs, results))))
        if lowered := op.is_movable and lower(self._emit, func, described, named):
            values = list(lowered)
            if is_mutating(func, args, kwargs):
                self._note_overwrite(self._ops[-1], inputs[0], args[0])
        else:
            op.is_movable &= not kernel.is_random
            values = op.results
            self._ops.append(op)
            if is_mutating(func, args, kwargs):
                self._note_write(op, args[0])
        for tensor, value in zip(results, values, strict=True):
            self._bind(tensor, value, self._storage_of(tensor))

    def _described(self, args: Sequence[Any], inputs: list[Operand]) -> list[Any]:
        found = []
        for item in args:
            if isinstance(item, Tensor):
                inputs.append(item := self.read(item))
            elif isinstance(item, list | tuple):
                item = self._described(item, inputs)
            found.append(item)
        return found

    def _op(
        self, func: Any, args: Any, kwargs: Any, inputs: Any, kernel: Kernel, results: list[Tensor]
    ) -> Op:
        traits, grad = traits_of(func), torch.is_grad_enabled()
        is_movable = (
            Trait.ATEN in traits
            and Trait.READS_STORAGE not in traits
            and not private.in_autograd_function()  # whose backward is not that of its kernels
            and not private.is_transformed()
            and bool(results)
        )
        op = Op(func, args, kwargs, inputs, kernel, self.position, grad, is_movable, len(self._ops))
        # Autograd has yet to mark the results.
        # Even under `no_grad`, a view of a weight says that it requires a gradient.
        passes = (grad or Trait.VIEW in traits) and Trait.CUTS_HISTORY not in traits
        passes = passes and any(value.requires_grad for value in inputs)
        op.results = [
            _value(t, passes and (t.is_floating_point() or t.is_complex()), op) for t in results
        ]
        return op

    def _emit(self, func: Any, *args: Any, gives: Layout | None = None, **kwargs: Any) -> Operand:
        """Adds an op that never ran, and returns its first result.

        A `func` that is no kernel of torch's comes with the layout that it `gives`.
        """
        inputs, mode = [a for a in args if type(a) is Operand], private.active_fake_mode()
        with private.no_dispatch_modes(), mode or private.new_fake_mode() as mode:
            if gives:
                result = private.fake_empty(mode, *gives)
                kernel = Kernel(func.__name__, gives.nbytes, is_random=func is draw_bits)
            else:
                fakes = iter([private.fake_empty(mode, *value.layout) for value in inputs])
                result, kernel = run_kernel(func, tuple(_fill(args, fakes)), kwargs)
        self._ops.append(op := self._op(func, [*args], kwargs, inputs, kernel, tensors_in(result)))
        op.is_movable |= gives is not None
        return op.results[0]

    def _bind(self, tensor: Tensor, value: Operand, storage: Storage | None) -> Operand:
        if storage and (root := self._roots.setdefault(storage, value)) is not value:
            value.base = root
        self._bound[id(tensor)] = weakref.ref(tensor), value, storage
        return value

    def _note_write(self, op: Op, target: Any) -> None:
        # Under `no_grad`, a write changes the values of a tensor but leaves its history.
        has_no_history = not any(value.requires_grad for value in op.inputs[:1])
        if not (
            op.is_movable
            and (op.records_grad or has_no_history)
            and (func := out_of_place(op.func))
        ):
            op.is_movable = False
            return
        op.func = func
        self._note_overwrite(op, op.inputs[0], target)

    def _note_overwrite(self, op: Op, old: Operand, target: Tensor) -> None:
        op.overwrites = old.root
        self._overwritten[op.overwrites] = op
        del self._roots[self._storage_of(target)]

    def finish(self) -> list[Op]:
        """The ops in order, without those whose results nobody reads."""
        live = []
        for op in reversed(self._ops):
            is_read = any(v.users or v.last_read > op.position for v in op.results)
            if is_read or op.overwrites or op.kernel.is_random or not op.is_movable:
                live.append(op)
                for value in op.inputs:
                    value.users.append(op)
        return live[::-1]


def _value(tensor: Tensor, requires_grad: bool, op: Op | None) -> Operand:
    stride = tensor.stride() if is_plain(tensor) else ()
    return Operand(tuple(tensor.shape), stride, tensor.dtype, tensor.device, requires_grad, op)
